"""Runs a cell's equations on symbolic values, and cuts the graph into stages."""

from collections.abc import Sequence
from dataclasses import dataclass

from rnnprims.cells import expr
from rnnprims.cells.derive import derive_backward
from rnnprims.cells.expr import Expr, TraceError
from rnnprims.cells.program import Part, Place, Program, Stage
from rnnprims.runtime import options

MAX_NODES = 2000  # values and operations in one cell; an LSTM has about 20

_RESERVED_WEIGHTS = ("layer", "iter", "projection", "bias")  # and the same with "_scale"
_PART_ORDER = ("input", "recurrent", "projection", "operand", "attention", "vectors")


@dataclass
class _Product:
    operand: Expr
    operand_part: int | None
    target: int


class Step:
    """What a cell's `equations` may ask for. Every value stands for all rows and hidden units.

    Attributes:
        reverse: true while tracing the second direction of a bidirectional network.
    """

    def __init__(self, gates: Sequence[str], n_states: int, reverse: bool) -> None:
        self.reverse = reverse
        self._loads: set[Expr] = set()  # all that this step has handed out
        self._states = tuple(self._load("state", index) for index in range(n_states))
        self._gates = tuple(gates)
        self._unused_gates = list(gates)
        self._n_bias = len(gates)
        self._parts: list[Part] = []
        self._products: list[_Product] = []
        self._vectors: dict[str, int] = {}
        self._scalars: list[float] = []
        self._attention: Expr | None = None
        self._projection_size: int | None = None

    @property
    def states(self) -> tuple[Expr, ...]:
        """The states that enter the step, in the order of the cell's `states`."""
        return self._states

    @property
    def h(self) -> Expr:
        """The first state, which is the previous step's output."""
        return self._states[0]

    def sums(self, operand: Expr, *gates: str) -> tuple[Expr, ...]:
        """`x W + operand U + bias` for each named gate, or for all gates if none is named."""
        indices = self._take_gates(gates)
        target = self._add_part(Part("input", len(indices), indices, indices))
        self._add_product(operand, target)
        return self._read(target)

    def split_sums(
        self, operand: Expr, *gates: str, biased: Sequence[str] = ()
    ) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
        """`x W + bias` for each gate and, apart from those, `operand U`.

        Each gate in `biased` adds a bias of its own to `operand U`: a further row of the bias.
        """
        indices = self._take_gates(gates)
        names = [self._gates[index] for index in indices]
        if unknown := set(biased) - set(names):
            raise TraceError(f"biased: expected gates among {names}, found {sorted(unknown)}")
        rows = {name: self._n_bias + i for i, name in enumerate(n for n in names if n in biased)}
        self._n_bias += len(rows)
        inputs = self._add_part(Part("input", len(indices), indices, indices))
        target = self._add_part(Part("recurrent", len(indices), indices, (*map(rows.get, names),)))
        self._add_product(operand, target)
        return self._read(inputs), self._read(target)

    def project(self, operand: Expr, size: int) -> Expr:
        """`operand P`, which is `size` wide. It is the second and last product, for the new h."""
        if len(self._products) != 1:
            # All gates share one recurrent matrix, whose rows are as many as h is wide.
            raise TraceError("step.project must follow a single step.sums or step.split_sums")
        target = self._add_part(Part("projection"))
        self._add_product(operand, target)
        self._projection_size = options.integer("size", size, 1)
        return self._read(target)[0]

    def vectors(self, name: str, count: int) -> tuple[Expr, ...]:
        """Learned per-unit weights: the rows of `weights[name]`, of shape (count, hidden)."""
        if not (isinstance(name, str) and name.isidentifier()):
            raise TraceError(f"name: expected an identifier for these weights, found {name!r}")
        if name in self._vectors or name.removesuffix("_scale") in _RESERVED_WEIGHTS:
            raise TraceError(f"name: expected a new name for these weights, found {name!r}")
        first = sum(self._vectors.values())
        self._vectors[name] = options.integer("count", count, 1)
        return tuple(self._load("vector", first + row) for row in range(count))

    def scalar(self, value: float) -> Expr:
        """A number that is passed at run time, so that changing it compiles nothing."""
        self._scalars.append(options.real("value", value))
        return self._load("scalar", len(self._scalars) - 1)

    @property
    def attention(self) -> Expr:
        """The row's entry of the call's `attention` argument."""
        if self._attention is None:
            self._attention = self._load("attention", self._add_part(Part("attention")))
        return self._attention

    def _take_gates(self, names: Sequence[str]) -> tuple[int, ...]:
        names = names or self._gates
        for name in names:
            if name not in self._unused_gates:
                raise TraceError(
                    f"each of the gates {self._gates} is summed once, but {name!r} "
                    + ("is summed twice" if name in self._gates else "is not one of them")
                )
            self._unused_gates.remove(name)
        return tuple(self._gates.index(name) for name in names)

    def _add_part(self, part: Part) -> int:
        self._parts.append(part)
        return len(self._parts) - 1

    def _load(self, buffer: str, number: int, slot: int = 0) -> Expr:
        value = expr.load(Place(buffer, number, slot))
        self._loads.add(value)
        return value

    def _read(self, part: int) -> tuple[Expr, ...]:
        return tuple(self._load("gates", part, slot) for slot in range(self._parts[part].slots))

    def _add_product(self, operand: Expr, target: int) -> None:
        if self._projection_size is not None:
            raise TraceError("step.project must be the last product of a cell")
        if not self._products and operand is not self.h:
            raise TraceError("the first product of a cell must multiply step.h itself")
        part = self._add_part(Part("operand")) if self._products else None
        self._products.append(_Product(expr.as_expr(operand), part, target))

    def _finish(self, returned: object) -> Program:
        """The program that computes `returned`, the new states."""
        values = returned if isinstance(returned, tuple | list) else (returned,)
        if returned is None or len(values) != len(self.states):
            raise TraceError(f"equations must return the {len(self.states)} new state(s)")
        if self._unused_gates:
            raise TraceError(f"the gates {self._unused_gates} are never summed")
        if self._vectors:
            self._add_part(Part("vectors", sum(self._vectors.values())))
        self._sort_parts()
        forward = self._assign_to_stages([expr.as_expr(value) for value in values])
        self._check_graph(expr.walk(value for stage in forward for value in stage.values()))
        if self._projection_size is not None:
            self._check_widths(forward)
        operands = [product.operand_part for product in self._products]
        backward = derive_backward(self._parts, len(self.states), forward)
        return Program(
            parts=tuple(self._parts),
            stages=tuple(
                Stage(operands[i], product.target, tuple(forward[i].items()), backward[i])
                for i, product in enumerate(self._products)
            ),
            n_gates=len(self._gates),
            n_bias=self._n_bias,
            n_states=len(self.states),
            vectors=tuple(self._vectors.items()),
            projection_size=self._projection_size,
            scalars=tuple(self._scalars),
        )

    def _sort_parts(self) -> None:
        """Puts the input parts side by side, so that one GEMM fills them all."""
        order = sorted(
            range(len(self._parts)), key=lambda i: _PART_ORDER.index(self._parts[i].kind)
        )
        self._parts = [self._parts[old] for old in order]
        for value in self._loads:
            if value.payload.buffer in ("gates", "attention"):
                value.payload = value.payload._replace(number=order.index(value.payload.number))
        for product in self._products:
            product.target = order.index(product.target)
            if product.operand_part is not None:
                product.operand_part = order.index(product.operand_part)

    def _assign_to_stages(self, states: list[Expr]) -> list[dict[Place, Expr]]:
        """A stage computes the next one's operand; the last of each width computes the states."""
        stages: list[dict[Place, Expr]] = [
            {Place("gates", product.operand_part): product.operand}
            for product in self._products
            if product.operand_part is not None
        ]
        stages.append({Place("next_state", 0): states[0]})
        last_hidden = stages[-1 if self._projection_size is None else -2]
        for index, value in enumerate(states[1:], start=1):
            last_hidden[Place("next_state", index)] = value
        return stages

    def _check_graph(self, nodes: list[Expr]) -> None:
        if len(nodes) > MAX_NODES:
            raise TraceError(
                f"equations: expected at most {MAX_NODES} values and operations, found {len(nodes)}"
            )
        # Such a value names a place in another cell's buffers.
        if any(node.op == "load" and node not in self._loads for node in nodes):
            raise TraceError(
                "equations used a value from another trace: do not keep a step or its values "
                "from one call of equations to the next"
            )

    def _check_widths(self, stages: list[dict[Place, Expr]]) -> None:
        projected = Place("gates", self._products[-1].target)
        as_wide_as_output = {projected, Place("state", 0)}
        for stage in stages:
            for place in expr.places(stage.values()):
                if place.buffer == "scalar":
                    continue
                if (place in as_wide_as_output) != (stage is stages[-1]):
                    raise TraceError(
                        "with step.project, the new h depends only on the projection and the "
                        "old h, and no other value depends on those two elementwise"
                    )
