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
    side              part            one number per row: the first element of its part
    step_draw         part     site   a dropout's random integer for this row, step and unit
    row_draw          part     site   one that is the same at every step
    state             state           the states that enter the step; state 0 is h
    next_state        state           the states that leave it
    vector            vector          learned per-unit weights, such as peepholes
    scalar            scalar          run-time constants, such as alpha or a clip value
    diff_gates        part     slot   gradient of the gate row
    diff_state        state           gradient of `state`
    diff_next_state   state           gradient of `next_state` from the following step
    diff_output                       gradient of the new h from the layer above
    shared            number          see `sweeps`: a mean, or what follows from means alone
    temporary         number          what one sweep leaves for another
    """

    buffer: str
    number: int = 0
    slot: int = 0


DRAWS = ("step_draw", "row_draw")  # in the order of their keys
PART_KINDS = (
    "input", "recurrent", "projection", "first_operand", "operand", "x", "side", "keys", "vectors",
)  # fmt: skip


def is_uniform(place: Place) -> bool:
    """Whether it is the same in all units of a row."""
    return place.buffer in ("scalar", "side", "shared")


@dataclass(frozen=True)
class Part:
    """A run of the gate row, with `slots` values per unit.

    kind
    input           bias + x W. A stage that targets it adds its own product
    recurrent       bias + operand U, for a stage that keeps it apart from the input part
    projection      operand P
    first_operand   the left operand of the first GEMM, unless that is h itself
    operand         the left operand of a later GEMM
    x               the layer's input
    side            a side input's number; in the gradient row, each unit's part of its gradient
    keys            one block, which starts with an int64 key for each of the `DRAWS`
    vectors         in a GPU's gradient row only: this row's term of each vector's gradient
    """

    kind: str
    slots: int = 1
    gates: tuple[int, ...] = ()  # each slot's gate in the plain weights
    biases: tuple[int | None, ...] = ()  # each slot's row in the plain bias, if it has one

    @property
    def is_as_wide_as_h(self) -> bool:
        """Otherwise it is H wide. The two differ in a cell with a projection."""
        return self.kind in ("projection", "first_operand", "x")


Assignments = tuple[tuple[Place, Expr], ...]


@dataclass(frozen=True, eq=False)
class Stage:
    """`target += operand @ weights`, then `forward`.

    Backward runs the stages last to first: `backward`, then `diff operand = diff target @
    weights.T`. All assignments of one list read their inputs before any of them writes.
    """

    operand: int | None  # a part; None stands for h, which only the first stage multiplies
    target: int | None  # a part; None in a first stage that has no GEMM
    forward: Assignments
    backward: Assignments

    @lazy
    def has_means(self) -> bool:
        """Its postgemms then work on whole rows."""
        return expr.has_mean(value for _, value in self.forward)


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
    heads: int = 1  # the blocks on the diagonal of the recurrent weights
    initial_values: tuple[tuple[str, float], ...] = ()  # of the vectors that have one
    asks_for_training: bool = False  # the equations read `step.training`, so are traced again
    side_inputs: tuple[str, ...] = ()  # their names, in the order of their parts

    @property
    def n_vectors(self) -> int:
        return sum(count for _, count in self.vectors)

    @property
    def vector_rows(self) -> list[tuple[str, int]]:
        """Each vector's plain weight, and its row there."""
        return [(name, row) for name, count in self.vectors for row in range(count)]

    @lazy
    def recurrent_gates(self) -> list[int]:
        """Those that have recurrent weights, in their order there."""
        targets = (self.parts[s.target] for s in self.stages if s.target is not None)
        return sorted(gate for part in targets for gate in part.gates)

    def weights_of(self, stage: Stage) -> list[tuple[str, int]]:
        """For each slot of the stage's target, the plain matrix and the index on its gate axis."""
        if stage.target is None:
            return []
        gates = self.parts[stage.target].gates
        return [("iter", self.recurrent_gates.index(g)) for g in gates] or [("projection", 0)]

    def width_part(self, stage: Stage) -> int:
        """A part that has as many units as the stage."""
        return (self.find_part("first_operand") or 0) if stage.target is None else stage.target

    def find_part(self, kind: str) -> int | None:
        """The index of the first part of this kind."""
        return next((i for i, part in enumerate(self.parts) if part.kind == kind), None)

    @property
    def side_parts(self) -> list[int]:
        """The part of each side input."""
        return [index for index, part in enumerate(self.parts) if part.kind == "side"]

    @lazy
    def reads_h(self) -> bool:
        """Whether `backward` writes a gradient of h, to which the first stage's GEMM then adds."""
        written = (place for stage in self.stages for place, _ in stage.backward)
        return Place("diff_state", 0) in written

    @lazy
    def listing(self) -> str:
        """Text that determines the generated code. Sizes and scalars are not in it.

        Released pickles of users' cells hold it, so `_pickles` must undo any change to the text.
        """
        lines = [repr(self.parts), f"states {self.n_states}"]
        lines += [f"heads {self.heads}"] * (self.heads > 1)
        lines += [f"side input {name}" for name in self.side_inputs]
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
