"""The program of a *general* cell, whose values have widths of their own."""

from collections.abc import Sequence

from rnnprims.cells import expr
from rnnprims.cells.expr import Expr, TraceError
from rnnprims.cells.pieces import Cutter, Given, widths_of
from rnnprims.cells.program import DRAWS, Interface, Origin, Place, Program
from rnnprims.cells.scheduling import Scheduler
from rnnprims.cells.staging import Trace
from rnnprims.cells.trace import NetworkSizes

GENERAL_OPERATIONS = {"cat", "split", "total", "dense", "custom"}


def general_program(
    trace: Trace, sizes: NetworkSizes, state_sizes: Sequence[int], states: list[Expr]
) -> Program:
    if trace.heads > 1:
        raise TraceError("heads: expected 1 in a cell with widths, dense layers, cat or split")
    graph, scalars = _Graph(trace, sizes, state_sizes), list(trace.scalars)
    graph.of(trace.layers)  # one that is not used has its weights too
    new, outputs = graph.of(states), graph.of(trace.outputs)
    old = [graph.source("state", index, width) for index, width in enumerate(state_sizes)]
    new = [graph.spread(value, like) for value, like in zip(new, old, strict=True)]
    pieces = Cutter(old, new, outputs := outputs or new[:1], scalars)
    found = Scheduler(pieces)
    interface = Interface(
        weights=tuple(graph.weights.items()),
        state_sizes=tuple(state_sizes),
        side_input_sizes=tuple(trace.side_widths.get(name, 0) for name in trace.side_inputs),
        output_sizes=tuple(pieces.widths[value] or 1 for value in outputs),
        states=found.states,
        inputs=found.inputs,
        outputs=found.outputs,
        input_size=sizes.input_size,
    )
    return Program(
        parts=found.parts, stages=found.stages, n_gates=len(trace.gates), n_bias=trace.n_bias,
        n_states=len(state_sizes), vectors=tuple(trace.vectors.items()), projection_size=None,
        scalars=tuple(scalars), initial_values=tuple(trace.initial_values.items()),
        asks_for_training=trace.asks_for_training, side_inputs=tuple(trace.side_inputs),
        interface=interface,
    )  # fmt: skip


class _Graph:
    """Says what each of a trace's places stands for. Gates are dense layers like any other."""

    def __init__(self, trace: Trace, sizes: NetworkSizes, state_sizes: Sequence[int]) -> None:
        self._trace, self._sizes, self._state_sizes = trace, sizes, state_sizes
        self._copies: dict[Expr, Expr] = {}
        self._sources: dict[Given, Expr] = {}
        self._widths: dict[Expr, int | None] = {}
        self._vectors = [
            Origin(n, row) for n, count in trace.vectors.items() for row in range(count)
        ]
        self._products = {product.target: product.operand for product in trace.products}
        self._recurrent = sorted(g for part in self._products for g in trace.parts[part].gates)
        self.weights: dict[str, tuple[int, ...]] = {}
        if trace.gates:
            self.weights["layer"] = sizes.input_size, len(trace.gates), sizes.hidden_size
        if trace.gates and sizes.bias:
            self.weights["bias"] = trace.n_bias, sizes.hidden_size
        for name, count in trace.vectors.items():
            self.weights[name] = count, trace.widths.get(name, sizes.hidden_size)

    def source(self, kind: str, key: object, width: int) -> Expr:
        found = Given(kind, key, width)
        return self._sources.setdefault(found, Expr("source", payload=found))

    def _own_width(self, value: Expr) -> int | None:
        return widths_of(expr.walk([value], self._widths.__contains__), self._widths)[value]

    def width(self, value: Expr) -> int:
        return self._own_width(value) or 1

    def spread(self, value: Expr, like: Expr) -> Expr:
        """A new state may be given as one number."""
        if (width := self.width(value)) not in (1, self.width(like)):
            raise TraceError(
                f"equations: expected a new state of width {self.width(like)}, found {width}"
            )
        return value if width > 1 else Expr("spread", (value, like))

    def of(self, roots: Sequence[Expr]) -> list[Expr]:
        for node in expr.walk(roots, self._copies.__contains__):
            if node not in self._copies:
                self._copies[node] = self._copy(node, *(self._copies[arg] for arg in node.args))
        return [self._copies[root] for root in roots]

    def _copy(self, node: Expr, *args: Expr) -> Expr:
        if node.op == "dense":
            return self._dense(args[0], Origin(node.payload), 1, self._trace.dense[node.payload])
        if node.op == "less" and node.args[0].op == "load" and node.args[0].payload.buffer in DRAWS:
            return self._draw(node.args[0].payload) < args[1]  # as `Step.dropout` wrote it
        if node.op != "load" or node.payload.buffer in ("scalar", *DRAWS):
            return Expr(node.op, args, node.payload)
        (buffer, number, _), trace = node.payload, self._trace
        if buffer == "state":
            return self.source("state", number, self._state_sizes[number])
        if buffer == "vector":
            origin = self._vectors[number]
            return self.source("vector", origin, self.weights[origin.name][1])
        if buffer == "side":
            index = [*trace.side_inputs.values()].index(number)
            return self.source(
                "input", 1 + index, trace.side_widths.get([*trace.side_inputs][index], 1)
            )
        return self._gate(node.payload)

    def _draw(self, place: Place) -> Expr:
        """One for each unit of the dropped value. A number gets H, as in a cell of gates alone."""
        (like,) = self.of([self._trace.dropped[place.slot - 1]])
        if self._own_width(like) is None:
            like = self.source("draw", place, self._sizes.hidden_size)
        return Expr("draw", (like,), place)

    def _gate(self, place: Place) -> Expr:
        part, hidden = self._trace.parts[place.number], self._sizes.hidden_size
        x, terms = self.source("input", 0, self._sizes.input_size), []
        operand = (
            self.of([self._products[place.number]])[0] if place.number in self._products else x
        )
        if part.kind == "x":
            return x
        if part.kind == "projection":
            return self._dense(operand, Origin("projection"), 0, self._trace.projection_size or 0)
        gate, row = part.gates[place.slot], part.biases[place.slot]
        if part.kind == "input":
            terms.append(self._dense(x, Origin("layer", gate), len(self._trace.gates), hidden))
        if place.number in self._products:
            origin = Origin("iter", self._recurrent.index(gate))
            terms.append(self._dense(operand, origin, len(self._recurrent), hidden))
        if row is not None and self._sizes.bias:
            terms.append(self.source("vector", Origin("bias", row), hidden))
        return sum(terms[1:], terms[0])

    def _dense(self, operand: Expr, origin: Origin, gates: int, width: int) -> Expr:
        shape = self.width(operand), *[gates][:gates], width
        if self.weights.setdefault(origin.name, shape) != shape:
            raise TraceError(
                f"{origin.name}: expected an operand of width {self.weights[origin.name][0]}, as "
                f"where these weights are first used, found {shape[0]}"
            )
        return Expr("dense", (operand,), Given("dense", origin, width))
