"""A cell as the recurrent kernels see it: a list of phases, each a GEMM and its postgemm.

All units of a phase must be done before the next phase starts. Forward, a phase is a stage of the
cell. Backward, it is the transposed GEMM of one stage and then the postgemm of the stage that
precedes it in the forward pass. That GEMM needs the gate gradients of all units, but the postgemm
of a unit needs only that unit's result, so no barrier is needed between the two.

A postgemm that takes means needs all units of a row, so it runs `by_rows`, in a kernel of its own.
So does one that has no GEMM before it.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from rnnprims.cells.program import Assignments, Program
from rnnprims.conf.layout import WeightsLayout
from rnnprims.conf.rnn import RnnConf
from rnnprims.cuda.kernels.formats import NumberFormat, format_of


class CellPhase(NamedTuple):
    stage: int  # the stage whose equations the postgemm runs
    product: int  # the stage whose weights the GEMM uses
    operand: int | None  # the GEMM's input: a part of the gate row or its gradient; None is h
    lag: int  # 1 if the operand is that of the following step
    slots: int  # accumulators per unit; 0 if there is no GEMM
    has_means: bool

    @property
    def by_rows(self) -> bool:
        return self.has_means or not self.slots


class GemmSize(NamedTuple):
    """The size of a phase's GEMM, in elements."""

    units: int
    k: int


@dataclass(frozen=True)
class CellSpec:
    """What a recurrent kernel is compiled for, apart from sizes. Equal cells share kernels."""

    listings: tuple[str, ...]
    format: NumberFormat
    backward: bool
    n_scalars: int
    programs: tuple[Program, ...] = field(compare=False, repr=False)  # the distinct directions
    in_place: bool = False  # it reads plain weights, and no packed ones: see `kernels.plain`
    biases: tuple[tuple[int, int], ...] = ()  # then, its `bias_sources`

    @property
    def phases(self) -> list[CellPhase]:
        """The phases of one step, in the order in which they run."""
        parts, stages = self.programs[0].parts, self.programs[0].stages
        slots = [0 if stage.target is None else parts[stage.target].slots for stage in stages]
        means = [any(p.stages[i].has_means for p in self.programs) for i in range(len(stages))]
        if not self.backward:
            return [CellPhase(i, i, s.operand, 0, slots[i], means[i]) for i, s in enumerate(stages)]
        following = [(i, (i + 1) % len(stages)) for i in reversed(range(len(stages)))]
        return [
            CellPhase(i, j, stages[j].target, int(j == 0), min(slots[j], 1), means[i])
            for i, j in following
        ]

    @property
    def is_scan(self) -> bool:
        """Whether it has no recurrent product."""
        return not any(phase.slots for phase in self.phases)

    @property
    def can_persist(self) -> bool:
        """Whether the persistent kernels can run it."""
        return self.programs[0].heads == 1 and not any(phase.by_rows for phase in self.phases)

    def assignments(self, program: Program, phase: CellPhase) -> Assignments:
        stage = program.stages[phase.stage]
        return stage.backward if self.backward else stage.forward

    def sizes(self, layout: WeightsLayout) -> tuple[GemmSize, ...]:
        cell, program = layout.cells[0], self.programs[0]
        units = [layout.parts[program.width_part(stage)].units for stage in program.stages]
        matrices = cell.stages_t if self.backward else cell.stages
        return tuple(GemmSize(units[p.stage], matrices[p.product].k) for p in self.phases)


def cell_spec(conf: RnnConf, layer: int) -> CellSpec:
    desc, distinct = conf.desc, {program.listing: program for program in conf.programs}
    n_scalars = max(len(program.scalars) for program in conf.programs)
    form = format_of(desc.dtype, desc.layer_dtype(layer), desc.quantization is not None)
    return CellSpec(tuple(distinct), form, not conf.is_fwd, n_scalars, tuple(distinct.values()))


Cell = CellSpec  # the name in released pickles
