"""The program of a *general* cell, whose values have widths of their own.

A *shaped* value is a *grid* of ordinary ones: a run of units for each head and inner index.
"""

import itertools
import math
from collections.abc import Sequence

from rnnprims.cells import expr
from rnnprims.cells.expr import Expr, TraceError
from rnnprims.cells.pieces import Cutter, Given, widths_of
from rnnprims.cells.program import DRAWS, Interface, Origin, Place, Program
from rnnprims.cells.scheduling import Scheduler
from rnnprims.cells.staging import Trace
from rnnprims.cells.trace import NetworkSizes

GENERAL_OPERATIONS = {"cat", "split", "total", "dense", "custom", "shaped", "inner_sum"}
_MOST_RUNS = 128  # of a grid. Each has code of its own
_Grid = list[list[Expr]]


def general_program(
    trace: Trace, sizes: NetworkSizes, shapes: Sequence[tuple[int, ...]], states: list[Expr]
) -> Program:
    """`shapes` are the states': a width, or (heads, inner, units)."""
    state_sizes = list(map(math.prod, shapes))
    if trace.heads > 1:
        raise TraceError("heads: expected 1 in a cell with widths, dense layers, cat or split")
    graph, scalars = _Graph(trace, sizes, shapes), list(trace.scalars)
    graph.of(trace.layers)  # one that is not used has its weights too
    new, outputs = graph.of(states), graph.of(trace.outputs)
    old = [graph.source("state", index, width) for index, width in enumerate(state_sizes)]
    new = [graph.spread(*each) for each in zip(new, old, shapes, strict=True)]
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

    def __init__(
        self, trace: Trace, sizes: NetworkSizes, shapes: Sequence[tuple[int, ...]]
    ) -> None:
        self._trace, self._sizes, self._shapes = trace, sizes, shapes
        self._grids: dict[Expr, _Grid] = {}  # by the flat copy of each shaped value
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

    def spread(self, value: Expr, like: Expr, shape: tuple[int, ...]) -> Expr:
        """A new state may be given as one number."""
        if len(shape) == 3 and (own := self._shape_of(value)) not in (None, shape):
            raise TraceError(f"equations: expected a new state of shape {shape}, found {own}")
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

    def _shaped(self, value: Expr, heads: int, inner: int, units: int) -> Expr:
        if heads * inner > _MOST_RUNS:
            raise TraceError(
                f"equations: expected heads * inner of at most {_MOST_RUNS}, found {heads * inner}"
                ". rnnprims.torch.scan takes a matrix of any size"
            )
        if (width := self.width(value)) != heads * inner * units:
            raise TraceError(
                f"shaped: expected a value of width {heads} * {inner} * {units}, found {width}"
            )
        runs = iter(expr.split(value, heads * inner))
        return self._flat([[*itertools.islice(runs, inner)] for _ in range(heads)])

    def _flat(self, grid: _Grid) -> Expr:
        self._grids[flat := Expr("cat", tuple(itertools.chain(*grid)))] = grid
        return flat

    def _shape_of(self, value: Expr) -> tuple[int, int, int] | None:
        grid = self._grids.get(value)
        return None if grid is None else (len(grid), len(grid[0]), self.width(grid[0][0]))

    def _broadcast(self, node: Expr, args: Sequence[Expr]) -> Expr:
        """A flat value is (1, 1, units)."""
        shapes = [shape for shape in map(self._shape_of, args) if shape]
        heads, inner, _ = whole = tuple(map(max, zip(*shapes, strict=True)))
        if any(a not in (1, b) for shape in shapes for a, b in zip(shape, whole, strict=True)):
            raise TraceError(f"equations: expected shapes that broadcast, found {shapes}")
        grids = [self._grids.get(arg, [[arg]]) for arg in args]

        def run(head: int, index: int) -> Expr:
            own = (grid[head % len(grid)][index % len(grid[0])] for grid in grids)
            return Expr(node.op, tuple(own), node.payload)

        return self._flat([[run(head, index) for index in range(inner)] for head in range(heads)])

    def _copy(self, node: Expr, *args: Expr) -> Expr:
        if node.op == "shaped":
            return self._shaped(args[0], *node.payload)
        if node.op == "inner_sum":
            if args[0] not in self._grids:
                raise TraceError("inner_sum: expected a value that has a shape. See cells.shaped")
            return self._flat([[sum(runs[1:], runs[0])] for runs in self._grids[args[0]]])
        if node.op not in expr.ACROSS_UNITS and not self._grids.keys().isdisjoint(args):
            return self._broadcast(node, args)
        if node.op == "dense":
            return self._dense(args[0], Origin(node.payload), 1, self._trace.dense[node.payload])
        if node.op == "less" and node.args[0].op == "load" and node.args[0].payload.buffer in DRAWS:
            draw = self._draw(node.args[0].payload)  # as `Step.dropout` wrote it
            return self._broadcast(node, [draw, args[1]]) if draw in self._grids else draw < args[1]
        if node.op != "load" or node.payload.buffer in ("scalar", *DRAWS):
            return Expr(node.op, args, node.payload)
        (buffer, number, _), trace = node.payload, self._trace
        if buffer == "state":
            state = self.source("state", number, math.prod(shape := self._shapes[number]))
            return self._shaped(state, *shape) if len(shape) == 3 else state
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
        draw, shape = Expr("draw", (like,), place), self._shape_of(like)
        return self._shaped(draw, *shape) if shape else draw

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
