"""What a cell's equations may ask for while they run on symbolic values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rnnprims.cells import dropout, expr
from rnnprims.cells.expr import Expr, TraceError, Value
from rnnprims.cells.program import Part, Place
from rnnprims.cells.staging import Product, Trace
from rnnprims.runtime import arrays, options

_RESERVED_WEIGHTS = ("layer", "iter", "projection", "bias")  # and the same with "_scale"
_RESERVED_INPUTS = (
    "self", "packed", "input", "x", "state", "lengths", "batch_sizes", "resets", "mask", "active",
    "return_sequence", "seed", "out", "state_out", "workspace", "scratchpad",
)  # fmt: skip


class NetworkSizes(NamedTuple):
    """What a trace knows of its network."""

    input_size: int
    hidden_size: int
    bias: bool = True


class Step:
    """What a cell's `equations` may ask for. Each value stands for an (N, width) array: all rows of
    one step. Gates are H wide, and so is all else that is given no width; with a projection, h is
    S wide. A number, or a value of width 1, goes with any other.

    W, U and P are the plain weights `layer` (C, G, H), `iter` (S, G, H) and `projection` (H, S).
    Each gate is taken exactly once, by `inputs`, `sums` or `split_sums`.

    Attributes:
        reverse: true while tracing the second direction of a bidirectional network.
        input_size, hidden_size: the network's C and H.
    """

    def __init__(
        self,
        gates: Sequence[str],
        n_states: int,
        reverse: bool,
        training: bool,
        sizes: NetworkSizes,
    ) -> None:
        self.input_size, self.hidden_size, self._has_bias = sizes
        self.reverse, self._training = reverse, training
        self._trace = Trace(tuple(gates), n_states, n_bias=len(gates))
        self._states = tuple(self._load("state", index) for index in range(n_states))
        self._unused_gates = list(gates)
        self._biases: dict[str, Expr] = {}  # of dense layers

    @property
    def states(self) -> tuple[Expr, ...]:
        """The states that enter the step, in the order of the cell's `states`."""
        return self._states

    @property
    def h(self) -> Expr:
        """The first state, which is the previous step's y unless the cell has an `output`."""
        return self._states[0]

    @property
    def x(self) -> Expr:
        """The layer's input."""
        return self._load("gates", self._only_part("x"))

    @property
    def attention(self) -> Expr:
        """The side input of this name."""
        return self.side_input("attention")

    def side_input(self, name: str, width: int | None = None) -> Expr:
        """The row's entry of a further input, which is (T, N, width); or (T, N), one number, if it
        has no width. A call gives it by this keyword, and it has a gradient."""
        parts = self._trace.side_inputs
        if not (isinstance(name, str) and name.isidentifier()) or name in _RESERVED_INPUTS:
            raise TraceError(f"name: expected an identifier that no call uses yet, found {name!r}")
        width = width if width is None else expr.checked_size("width", width)
        if name not in parts:
            parts[name] = self._add_part(Part("side"))
            if width:
                self._trace.side_widths[name] = width
        if (known := self._trace.side_widths.get(name)) != width:
            raise TraceError(f"width: expected {known}, as {name!r} first had, found {width}")
        return self._load("side", parts[name])

    @property
    def training(self) -> bool:
        """True in `vjp`, in a training primitive, and in a PyTorch module that is in that mode."""
        self._trace.asks_for_training = True
        return self._training

    def inputs(self, *gates: str) -> tuple[Expr, ...]:
        """`x W + bias` for each named gate, or for all. These gates have no recurrent weights."""
        return self._read(self._input_part(gates))

    def sums(self, operand: Expr, *gates: str, heads: int = 1) -> tuple[Expr, ...]:
        """`x W + operand U + bias` for each named gate, or for all gates if none is named.

        With `heads`, U is block-diagonal: a unit sees only the H / heads units of its own head.
        """
        target = self._input_part(gates)
        self._add_product(operand, target, heads)
        return self._read(target)

    def split_sums(
        self, operand: Expr, *gates: str, biased: Sequence[str] = (), heads: int = 1
    ) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
        """`x W + bias` for each gate and, apart from those, `operand U`.

        Each gate in `biased` adds a bias of its own to `operand U`: a further row of the bias.
        """
        trace, inputs = self._trace, self._input_part(gates)
        indices = trace.parts[inputs].gates
        names = [trace.gates[index] for index in indices]
        if unknown := set(biased) - set(names):
            raise TraceError(f"biased: expected gates among {names}, found {sorted(unknown)}")
        rows = {name: trace.n_bias + i for i, name in enumerate(n for n in names if n in biased)}
        trace.n_bias += len(rows)
        target = self._add_part(Part("recurrent", len(indices), indices, (*map(rows.get, names),)))
        self._add_product(operand, target, heads)
        return self._read(inputs), self._read(target)

    def project(self, operand: Expr, size: int) -> Expr:
        """`operand P`, which is `size` wide. It is the second and last product, for the new h."""
        if len(self._trace.products) != 1 or self._trace.heads > 1:
            # All gates share one recurrent matrix, whose rows are as many as h is wide.
            raise TraceError(
                "step.project must follow a single step.sums or step.split_sums, with one head"
            )
        target = self._add_part(Part("projection"))
        self._add_product(operand, target, 1)
        self._trace.projection_size = options.integer("size", size, 1)
        return self._read(target)[0]

    def dense(self, operand: Value, width: int, name: str, bias: bool = True) -> Expr:
        """`operand weights[name]`, of shape (the operand's width, 1, `width`), plus the row of
        `weights[name + "_bias"]`. A name that is given again shares its weights."""
        trace, width = self._trace, expr.checked_size("width", width)
        if not isinstance(bias, bool):
            raise TraceError(f"bias: expected True or False, found {arrays.describe(bias)}")
        if not (isinstance(name, str) and name in trace.dense):
            trace.dense[self._new_name(name)] = width
        if trace.dense[name] != width:
            raise TraceError(
                f"width: expected {trace.dense[name]}, as {name!r} first had, found {width}"
            )
        product = Expr("dense", (expr.as_expr(operand),), name)
        trace.layers.append(product)
        if not (bias and self._has_bias):
            return product
        if name not in self._biases:
            (self._biases[name],) = self.vectors(f"{name}_bias", 1, width=width)
        return product + self._biases[name]

    def output(self, *values: Value) -> None:
        """Makes the first value y, in place of h. Any others are *side outputs*, each
        (T, N, width), and a call then gives the tuple of them all as its y."""
        if self._trace.outputs or not values:
            raise TraceError("step.output must be called once, with all outputs")
        self._trace.outputs = list(map(expr.as_expr, values))

    def vectors(
        self, name: str, count: int, init: float | None = None, width: int | None = None
    ) -> tuple[Expr, ...]:
        """Learned per-unit weights: the rows of `weights[name]`, of shape (count, width or H).

        A new network fills them with `init` if that is given, and otherwise at random.
        """
        vectors = self._trace.vectors
        first, name = sum(vectors.values()), self._new_name(name)
        if width is not None:
            self._trace.widths[name] = expr.checked_size("width", width)
        vectors[name] = options.integer("count", count, 1)
        if init is not None:
            self._trace.initial_values[name] = options.real("init", init)
        return tuple(self._load("vector", first + row) for row in range(count))

    def scalar(self, value: float) -> Expr:
        """A number that is passed at run time, so that changing it compiles nothing."""
        self._trace.scalars.append(options.real("value", value))
        return self._load("scalar", len(self._trace.scalars) - 1)

    def dropout(self, value: Value, p: float, per_step: bool = True) -> Expr:
        """In training, `value` with each unit zeroed with probability `p`, and the others divided
        by 1 - p. Each call has a mask of its own. Unless `per_step`, a row keeps one for all steps.
        """
        p, per_step = options.real("p", p, 0, 1), options.flag("per_step", per_step)
        value = expr.as_expr(value)
        if p == 0 or not self.training:
            return value
        self._trace.dropped.append(value)
        buffer = "step_draw" if per_step else "row_draw"
        draw = self._load(buffer, self._only_part("keys"), len(self._trace.dropped))
        threshold, scale = map(self.scalar, (dropout.threshold(p), dropout.scale(p)))
        return expr.where(draw < threshold, 0, value * scale)

    def _new_name(self, name: str) -> str:
        if not (isinstance(name, str) and name.isidentifier()):
            raise TraceError(f"name: expected an identifier for these weights, found {name!r}")
        matrices, vectors = (*_RESERVED_WEIGHTS, *self._trace.dense), self._trace.vectors
        is_taken = name in matrices or name.removesuffix("_scale") in matrices
        if is_taken or name in vectors or f"{name}_scale" in (*matrices, *vectors):
            raise TraceError(f"name: expected a new name for these weights, found {name!r}")
        return name

    def _input_part(self, names: Sequence[str]) -> int:
        gates = self._trace.gates
        if not gates:
            raise TraceError("gates: expected the cell to name some, found none. See step.dense")
        for name in names or gates:
            if not isinstance(name, str):
                raise TraceError(f"gates: expected names, found {arrays.describe(name)}")
            if name not in self._unused_gates:
                raise TraceError(
                    f"each of the gates {gates} is summed once, but {name!r} "
                    + ("is summed twice" if name in gates else "is not one of them")
                )
            self._unused_gates.remove(name)
        indices = tuple(map(gates.index, names or gates))
        return self._add_part(Part("input", len(indices), indices, indices))

    def _add_part(self, part: Part) -> int:
        self._trace.parts.append(part)
        return len(self._trace.parts) - 1

    def _only_part(self, kind: str) -> int:
        part, parts = Part(kind), self._trace.parts
        return parts.index(part) if part in parts else self._add_part(part)

    def _load(self, buffer: str, number: int, slot: int = 0) -> Expr:
        place, loads = Place(buffer, number, slot), self._trace.loads
        return loads.setdefault(place, expr.load(place))

    def _read(self, part: int) -> tuple[Expr, ...]:
        slots = self._trace.parts[part].slots
        return tuple(self._load("gates", part, slot) for slot in range(slots))

    def _add_product(self, operand: Expr, target: int, heads: int) -> None:
        trace, heads, part = self._trace, options.integer("heads", heads, 1), None
        if trace.projection_size is not None:
            raise TraceError("step.project must be the last product of a cell")
        if trace.products and heads != trace.heads:  # they share one matrix
            raise TraceError(
                f"heads: expected {trace.heads}, as in the first product, found {heads}"
            )
        if trace.products or operand is not self.h:
            part = self._add_part(Part("operand" if trace.products else "first_operand"))
        trace.heads = heads
        trace.products.append(Product(expr.as_expr(operand), part, target))
