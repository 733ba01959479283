"""A traced cell: a list of stages, each a GEMM followed by elementwise work.

Engines run a `Program` and name no cell. Everything that one step computes for one batch row,
apart from the states, lives in that row's *gate row*, which is a list of `Part`s. The backward
pass fills a second row with the same parts, holding the gradient of each value.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from rnnprims.cells import expr
from rnnprims.cells.expr import Expr
from rnnprims.runtime.lazy import lazy


class Place(NamedTuple):
    """Where a stage reads or writes a value of the current row and unit.

    buffer            number   slot
    gates             part     slot   the gate row
    attention         part            one number per row: the first element of its part
    state             state           the states that enter the step; state 0 is h
    next_state        state           the states that leave it
    vector            vector          learned per-unit weights, such as peepholes
    scalar            scalar          run-time constants, such as alpha or a clip value
    diff_gates        part     slot   gradient of the gate row
    diff_state        state           gradient of `state`
    diff_next_state   state           gradient of `next_state` from the following step
    diff_output                       gradient of the new h from the layer above
    """

    buffer: str
    number: int = 0
    slot: int = 0


@dataclass(frozen=True)
class Part:
    """A run of the gate row, with `slots` values per unit.

    kind
    input        bias + x W. A stage that targets it adds its own product
    recurrent    bias + operand U, for a stage that keeps it apart from the input part
    projection   operand P. The only part that is as wide as the output, not the hidden layer
    operand      the left operand of a later stage's GEMM
    attention    the row's attention; in the gradient row, each unit's part of its gradient
    vectors      gradient row only: this row's part of the gradient of each vector
    """

    kind: str
    slots: int = 1
    gates: tuple[int, ...] = ()  # each slot's gate in the plain weights
    biases: tuple[int | None, ...] = ()  # each slot's row in the plain bias, if it has one


Assignments = tuple[tuple[Place, Expr], ...]


@dataclass(frozen=True, eq=False)
class Stage:
    """`target += operand @ weights`, then `forward`.

    Backward runs the stages last to first: `backward`, then `diff operand = diff target @
    weights.T`. All assignments of one list read their inputs before any of them writes.
    """

    operand: int | None  # a part; None stands for h, which only the first stage multiplies
    target: int  # a part
    forward: Assignments
    backward: Assignments


@dataclass(frozen=True, eq=False)
class Program:
    parts: tuple[Part, ...]  # input parts come first, and a vectors part last
    stages: tuple[Stage, ...]
    n_gates: int
    n_bias: int
    n_states: int
    vectors: tuple[tuple[str, int], ...]  # name in the plain weights, and number of rows
    projection_size: int | None
    scalars: tuple[float, ...]

    @property
    def n_vectors(self) -> int:
        return sum(count for _, count in self.vectors)

    @property
    def vector_rows(self) -> list[tuple[str, int]]:
        """Each vector's plain weight, and its row there."""
        return [(name, row) for name, count in self.vectors for row in range(count)]

    def find_part(self, kind: str) -> int | None:
        """The index of the first part of this kind."""
        return next((i for i, part in enumerate(self.parts) if part.kind == kind), None)

    @lazy
    def reads_h(self) -> bool:
        """Whether `backward` writes a gradient of h, to which the first stage's GEMM then adds."""
        written = (place for stage in self.stages for place, _ in stage.backward)
        return Place("diff_state", 0) in written

    @lazy
    def listing(self) -> str:
        """Text that determines the generated code. Sizes and scalars are not in it."""
        lines = [repr(self.parts), f"states {self.n_states}"]
        for stage in self.stages:
            lines.append(f"stage {stage.operand} {stage.target} {[p for p, _ in stage.forward]}")
            lines.append(expr.listing(value for _, value in stage.forward))
        return "\n".join(lines)


def with_rounded_output(program: Program, scale: float, shift: float) -> Program:
    """For static int8 inference: the new h takes the value that it is quantized to."""
    factor, offset = (expr.load(Place("scalar", len(program.scalars) + i)) for i in range(2))

    def rounded(h: Expr) -> Expr:
        # In float32, adding 1.5 * 2**23 leaves no bits for a fraction.
        level = expr.clamp(h * factor + offset, 0, 255) + 1.5 * 2**23 - 1.5 * 2**23
        return (level - offset) / factor

    *earlier, last = program.stages
    forward = tuple((p, rounded(v) if p == Place("next_state") else v) for p, v in last.forward)
    stages = (*earlier, replace(last, forward=forward))
    return replace(program, stages=stages, scalars=(*program.scalars, scale, shift))
