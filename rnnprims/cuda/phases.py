"""A cell as the recurrent kernels see it: a list of phases, each a GEMM and its postgemm.

All units of a phase must be done before the next phase starts. Forward, a phase is a stage of the
cell. Backward, it is the transposed GEMM of one stage and then the postgemm of the stage that
precedes it in the forward pass. That GEMM needs the gate gradients of all units, but the postgemm
of a unit needs only that unit's result, so no barrier is needed between the two.

A postgemm that takes means needs all units of a row, so it runs `by_rows`, in a kernel of its own.
So does one that has no GEMM before it and, backward, one whose stage did not compute that GEMM's
operand: the two may then differ in width.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from rnnprims.cells.program import Assignments, Place, Program
from rnnprims.conf.rnn import RnnConf
from rnnprims.cuda.kernels.formats import NumberFormat, format_of
from rnnprims.cuda.kernels.plain import PlainRows
from rnnprims.runtime.lazy import lazy


class CellPhase(NamedTuple):
    stage: int  # the stage whose equations the postgemm runs
    product: int  # the stage whose weights the GEMM uses
    operand: int | None  # the GEMM's input: a part of the gate row or its gradient; None is h
    lag: int  # 1 if the operand is that of the following step
    slots: int  # accumulators per unit; 0 if there is no GEMM
    has_reduction: bool
    by_rows: bool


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
    in_place: PlainRows = ()  # if it reads plain weights, and no packed ones

    @lazy
    def phases(self) -> list[CellPhase]:
        """The phases of one step, in the order in which they run."""
        stages = range(len(self.programs[0].stages))
        return [self._phase(index) for index in stages[:: -1 if self.backward else 1]]

    def _phase(self, index: int) -> CellPhase:
        parts, stages = self.programs[0].parts, self.programs[0].stages
        product = (index + self.backward) % len(stages)
        operand, target, lag = stages[product].operand, stages[product].target, 0
        slots = 0 if target is None else parts[target].slots
        has_reduction = any(program.stages[index].has_reduction for program in self.programs)
        results = [dict(program.stages[index].forward) for program in self.programs]
        if self.backward:
            lag = int(product == 0)
            source = (
                Place("next_state" if lag else "state")
                if operand is None
                else Place("gates", operand)
            )
            operand, slots, fuses = target, min(slots, 1), all(source in r for r in results)
        else:  # an epilogue hands on the same states in both directions
            fuses = len({frozenset(p for p in r if p.buffer == "next_state") for r in results}) == 1
        by_rows = has_reduction or not (slots and fuses)
        return CellPhase(index, product, operand, lag, slots, has_reduction, by_rows)

    @property
    def is_scan(self) -> bool:
        """Whether it has no recurrent product."""
        return not any(phase.slots for phase in self.phases)

    @property
    def can_persist(self) -> bool:
        """Whether the persistent kernels can run it."""
        program = self.programs[0]
        is_chain = not program.interface or len(program.stages) == 1
        return is_chain and program.heads == 1 and not any(phase.by_rows for phase in self.phases)

    def operand_slots(self, index: int) -> int:
        """How many values of a phase's operand belong to one unit."""
        operand = self.phases[index].operand
        return 1 if operand is None else self.programs[0].parts[operand].slots

    def assignments(self, program: Program, phase: CellPhase) -> Assignments:
        stage = program.stages[phase.stage]
        return stage.backward if self.backward else stage.forward

    def sizes(self, conf: RnnConf) -> tuple[GemmSize, ...]:
        layout, h = conf.weights_layout, conf.sic
        cell, stages = layout.cells[0], layout.program.stages
        units, k = [layout.units_of(s).units for s in stages], [m.k for m in cell.stages]
        if self.backward:
            units = [h if s.operand is None else layout.parts[s.operand].units for s in stages]
            k = [matrix.k for matrix in cell.stages_t]
        return tuple(GemmSize(units[phase.product], k[phase.product]) for phase in self.phases)


def cell_spec(conf: RnnConf, layer: int) -> CellSpec:
    desc, distinct = conf.desc, {program.listing: program for program in conf.programs}
    n_scalars = max(len(program.scalars) for program in conf.programs)
    form = format_of(desc.dtype, desc.layer_dtype(layer), desc.quantization is not None)
    return CellSpec(tuple(distinct), form, not conf.is_fwd, n_scalars, tuple(distinct.values()))


Cell = CellSpec  # the name in released pickles
