"""A cell as the recurrent kernels see it: phases, each a product and the work on its result.

All units of a phase must be done before the next phase starts. Forward, a phase is a stage.
Backward, it is a stage's elementwise work, after the product of the stage that ran before it:
that needs the gradients of all units, but each unit of its result feeds that unit alone.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from rnnprims.cells.program import Assignments, Program
from rnnprims.conf.desc import RnnDesc, programs_of
from rnnprims.conf.layout import WeightsLayout
from rnnprims.cuda.kernels.formats import Format, format_of

__all__: list[str] = []


class Phase(NamedTuple):
    stage: int  # whose equations run
    product: int  # the stage whose weights multiply
    operand: int | None  # the part of the gate row, or of its gradient; None stands for h
    lag: int  # 1 if the operand is that of the following step
    slots: int  # sums per unit


class Size(NamedTuple):
    """Of a phase's product, in elements."""

    units: int
    depth: int


@dataclass(frozen=True)
class Cell:
    """What a recurrent kernel is compiled for, apart from sizes. Equal cells share kernels."""

    listings: tuple[str, ...]
    format: Format
    backward: bool
    n_scalars: int
    programs: tuple[Program, ...] = field(compare=False, repr=False)  # the distinct directions

    @property
    def phases(self) -> list[Phase]:
        """In the order in which they run."""
        parts, stages = self.programs[0].parts, self.programs[0].stages
        if not self.backward:
            return [Phase(i, i, s.operand, 0, parts[s.target].slots) for i, s in enumerate(stages)]
        following = [(i, (i + 1) % len(stages)) for i in reversed(range(len(stages)))]
        return [Phase(i, j, stages[j].target, int(j == 0), 1) for i, j in following]

    def assignments(self, program: Program, phase: Phase) -> Assignments:
        stage = program.stages[phase.stage]
        return stage.backward if self.backward else stage.forward

    def sizes(self, layout: WeightsLayout) -> tuple[Size, ...]:
        cell, stages = layout.cells[0], self.programs[0].stages
        matrices = cell.stages_t if self.backward else cell.stages
        return tuple(
            Size(layout.parts[stages[phase.stage].target].units, matrices[phase.product].depth)
            for phase in self.phases
        )


def cell_of(desc: RnnDesc, backward: bool, layer: int = 0) -> Cell:
    distinct = {program.listing: program for program in programs_of(desc)}
    n_scalars = max(len(program.scalars) for program in programs_of(desc))
    form = format_of(desc.dtype, desc.layer_dtype(layer), desc.quantization is not None)
    return Cell(tuple(distinct), form, backward, n_scalars, tuple(distinct.values()))
