"""A cell as the recurrent kernels see it: a list of phases, each a GEMM and its postgemm.

All units of a phase must be done before the next phase starts. Forward, a phase is a stage of the
cell. Backward, it is the transposed GEMM of one stage and then the postgemm of the stage that
precedes it in the forward pass. That GEMM needs the gate gradients of all units, but the postgemm
of a unit needs only that unit's result, so no barrier is needed between the two.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from rnnprims.cells.program import Assignments, Program
from rnnprims.conf.desc import RnnDesc, programs_of
from rnnprims.conf.layout import WeightsLayout
from rnnprims.cuda.kernels.formats import NumberFormat, format_of


class CellPhase(NamedTuple):
    stage: int  # the stage whose equations the postgemm runs
    product: int  # the stage whose weights the GEMM uses
    operand: int | None  # the GEMM's input: a part of the gate row or its gradient; None is h
    lag: int  # 1 if the operand is that of the following step
    slots: int  # accumulators per unit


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

    @property
    def phases(self) -> list[CellPhase]:
        """The phases of one step, in the order in which they run."""
        parts, stages = self.programs[0].parts, self.programs[0].stages
        if not self.backward:
            return [
                CellPhase(i, i, s.operand, 0, parts[s.target].slots) for i, s in enumerate(stages)
            ]
        following = [(i, (i + 1) % len(stages)) for i in reversed(range(len(stages)))]
        return [CellPhase(i, j, stages[j].target, int(j == 0), 1) for i, j in following]

    def assignments(self, program: Program, phase: CellPhase) -> Assignments:
        stage = program.stages[phase.stage]
        return stage.backward if self.backward else stage.forward

    def sizes(self, layout: WeightsLayout) -> tuple[GemmSize, ...]:
        cell, stages = layout.cells[0], self.programs[0].stages
        matrices = cell.stages_t if self.backward else cell.stages
        return tuple(
            GemmSize(layout.parts[stages[phase.stage].target].units, matrices[phase.product].k)
            for phase in self.phases
        )


def cell_spec(desc: RnnDesc, backward: bool, layer: int = 0) -> CellSpec:
    distinct = {program.listing: program for program in programs_of(desc)}
    n_scalars = max(len(program.scalars) for program in programs_of(desc))
    form = format_of(desc.dtype, desc.layer_dtype(layer), desc.quantization is not None)
    return CellSpec(tuple(distinct), form, backward, n_scalars, tuple(distinct.values()))


Cell = CellSpec  # the name in released pickles
