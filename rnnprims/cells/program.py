"""A traced cell: a list of stages, each a GEMM followed by elementwise work.

Engines run a `Program` and name no cell. Everything that one step computes for one batch row,
apart from the states, lives in that row's *gate row*, which is a list of `Part`s. The backward
pass fills a second row with the same parts, holding the gradient of each value.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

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
    diff_side         part            the first element of a relay part of that gradient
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
    "input", "recurrent", "projection", "first_operand", "operand", "x", "side", "output", "keys",
    "relay", "vectors",
)  # fmt: skip


def is_uniform(place: Place) -> bool:
    """Whether it is the same in all units of a row."""
    return place.buffer in ("scalar", "side", "diff_side", "shared")


class Origin(NamedTuple):
    """Where a slot's weights start in a plain weight."""

    name: str
    gate: int = 0  # the index along its gate (or row) axis
    k: int = 0
    unit: int = 0

    def columns(self, units: int) -> tuple[Any, ...]:
        """The index of so many units there, for every k."""
        run = slice(self.unit, self.unit + units)
        return (..., run) if self.name == "projection" else (..., self.gate, run)


class Link(NamedTuple):
    """Columns of one of a call's arrays, and the part or the state that holds them."""

    array: int  # among the states; or 0 for x or y, and then the side inputs or outputs
    column: int
    width: int
    place: int


class Interface(NamedTuple):
    """How a program meets a call's arrays and the plain weights."""

    weights: tuple[tuple[str, tuple[int, ...]], ...]  # names and shapes
    state_sizes: tuple[int, ...]
    side_input_sizes: tuple[int, ...]  # 0 for one that has no axis of units
    output_sizes: tuple[int, ...]  # y's, and then those of the side outputs
    states: tuple[Link, ...]  # h first
    inputs: tuple[Link, ...]
    outputs: tuple[Link, ...]  # none is of y if y is h
    input_size: int

    @property
    def y_is_h(self) -> bool:
        return all(link.array for link in self.outputs)


@dataclass(frozen=True)
class Part:
    """A run of the gate row, with `slots` values per unit.

    kind
    input           bias + x W. A stage that targets it adds its own product
    recurrent       bias + operand U, for a stage that keeps it apart from the input part
    projection      operand P
    first_operand   the left operand of the first GEMM, unless that is h itself
    operand         the left operand of a later GEMM, or any value that a later stage reads
    x               the layer's input
    side            a side input's number; in the gradient row, each unit's part of its gradient
    output          columns of y, unless y is h, or of a side output
    relay           in the gradient row only: see `scheduling`
    keys            one block, which starts with an int64 key for each of the `DRAWS`
    vectors         in a GPU's gradient row only: this row's term of each vector's gradient
    """

    kind: str
    slots: int = 1
    gates: tuple[int, ...] = ()  # each slot's gate in the plain weights
    biases: tuple[int | None, ...] = ()  # each slot's row in the plain bias, if it has one
    # A general program has these in place of the last two.
    width: int = field(default=0, repr=False)
    of_x: tuple[Origin, ...] = field(default=(), repr=False)
    rows: tuple[Origin | None, ...] = field(default=(), repr=False)

    @property
    def layer_origins(self) -> tuple[Origin, ...]:
        """Of each slot's weights for x."""
        return self.of_x or tuple(Origin("layer", g) for g in self.gates if self.kind == "input")

    @property
    def bias_origins(self) -> tuple[Origin | None, ...]:
        rows = tuple(None if row is None else Origin("bias", row) for row in self.biases)
        return rows or (self.rows if self.kind != "vectors" else ())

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

    operand: int | None  # a part; None stands for h
    target: int | None  # a part; None in a stage that has no GEMM
    forward: Assignments
    backward: Assignments
    width: int = 0  # this and the next are for a general program: see `width_part` and `weights_of`
    origins: tuple[Origin, ...] = ()
    traced: Assignments = ()  # `forward` with its `stop` and `custom` nodes
    adds_to_diff_operand: bool = False  # backward has written to it before the GEMM

    @lazy
    def has_reduction(self) -> bool:
        """Its postgemms then work on whole rows."""
        return expr.has_reduction(value for _, value in self.forward + self.backward)


@dataclass(frozen=True, eq=False)
class Program:
    parts: tuple[Part, ...]  # input parts come first, and those of vectors last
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
    # A *general* program has widths of its own, and so knows these. See `desc.interface_of`.
    interface: Interface | None = None
    phases: tuple[Any, ...] = ()  # each a `matrix.Phase`. With these, it has no parts or stages

    @property
    def y_is_h(self) -> bool:
        return self.interface is None or self.interface.y_is_h

    @property
    def n_vectors(self) -> int:
        return len(self.vector_places)

    @lazy
    def vector_places(self) -> list[tuple[int, int]]:
        """Each vector's part and slot in the gradient row."""
        return vector_places(self.parts)

    @lazy
    def vector_rows(self) -> list[Origin]:
        """Where each is in the plain weights."""
        rows = [row for part in self.parts if part.kind == "vectors" for row in part.rows if row]
        return rows or [Origin(name, row) for name, count in self.vectors for row in range(count)]

    @lazy
    def recurrent_gates(self) -> list[int]:
        """Those that have recurrent weights, in their order there."""
        targets = (self.parts[s.target] for s in self.stages if s.target is not None)
        return sorted(gate for part in targets for gate in part.gates)

    @property
    def input_matrices(self) -> set[str]:
        """The plain weights that multiply x in the layer GEMM, with some or all of their rows."""
        return {origin.name for part in self.parts for origin in part.layer_origins}

    def weights_of(self, stage: Stage) -> list[Origin]:
        """For each slot of the stage's target."""
        if stage.target is None or stage.origins:
            return list(stage.origins)
        gates = self.parts[stage.target].gates
        return [Origin("iter", self.recurrent_gates.index(g)) for g in gates] or [
            Origin("projection")
        ]

    def starts_from_bias(self, stage: Stage) -> bool:
        """Whether its GEMM is the first to write to its target."""
        first = next(other for other in self.stages if other.target == stage.target)
        return first is stage and (stage.target is None or self.parts[stage.target].kind != "input")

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
    def listing(self) -> str:
        """Text that determines the generated code. Sizes and scalars are not in it.

        Released pickles of users' cells hold it, so `_pickles` must undo any change to the text.
        """
        lines = [repr(self.parts), f"states {self.n_states}"]
        lines += [f"heads {self.heads}"] * (self.heads > 1)
        lines += [f"pieces {len(self.interface.states)}"] if self.interface else []
        lines += ["y is not h"] * (not self.y_is_h)
        lines += [f"side input {name}" for name in self.side_inputs]
        for stage in self.stages:
            lines.append(f"stage {stage.operand} {stage.target} {[p for p, _ in stage.forward]}")
            lines.append(expr.listing(value for _, value in stage.forward))
            if stage.width or any(
                a is not b for (_, a), (_, b) in zip(stage.forward, stage.traced, strict=False)
            ):
                lines.append(str([place for place, _ in stage.backward]))
                lines.append(expr.listing(value for _, value in stage.backward))
        return "\n".join(lines)


def vector_places(parts: Sequence[Part]) -> list[tuple[int, int]]:
    return [
        (i, slot) for i, p in enumerate(parts) if p.kind == "vectors" for slot in range(p.slots)
    ]


def with_rounded_output(program: Program, scale: float, shift: float) -> Program:
    """For static int8 inference: the new h takes the value that it is quantized to."""
    factor, offset = (expr.load(Place("scalar", len(program.scalars) + i)) for i in range(2))

    def rounded(h: Expr) -> Expr:
        # In float32, adding 1.5 * 2**23 leaves no bits for a fraction.
        level = expr.clamp(h * factor + offset, 0, 255) + 1.5 * 2**23 - 1.5 * 2**23
        return (level - offset) / factor

    *earlier, last = program.stages
    forward = tuple((p, rounded(v) if p == Place("next_state") else v) for p, v in last.forward)
    stages = (*earlier, replace(last, forward=forward, traced=forward))
    return replace(program, stages=stages, scalars=(*program.scalars, scale, shift))
