"""The program of a *general* cell, whose values have widths of their own."""

import dataclasses
import math
from collections.abc import Sequence

from rnnprims.cells import expr
from rnnprims.cells.expr import Expr, TraceError
from rnnprims.cells.phases import GridShape, PhaseCutter, broadcast
from rnnprims.cells.pieces import Cutter, Given, widths_of
from rnnprims.cells.program import DRAWS, Interface, Origin, Place, Program
from rnnprims.cells.scheduling import Scheduler
from rnnprims.cells.staging import Trace
from rnnprims.cells.trace import NetworkSizes

GENERAL_OPERATIONS = {"cat", "split", "total", "dense", "custom", "shaped", "inner_sum"}


def general_program(
    trace: Trace, sizes: NetworkSizes, shapes: Sequence[tuple[int, ...]], states: list[Expr]
) -> Program:
    """`shapes` are the states': a width, or (heads, inner, units)."""
    if trace.heads > 1:
        raise TraceError("heads: expected 1 in a cell with widths, dense layers, cat or split")
    graph = _Graph(trace, sizes, shapes)
    graph.of(trace.layers)  # one that is not used has its weights too
    new, outputs = graph.of(states), graph.of(trace.outputs)
    new = [graph.spread(*each) for each in zip(new, graph.states, strict=True)]
    outputs = outputs or new[:1]
    interface = Interface(
        weights=tuple(graph.weights.items()),
        state_sizes=tuple(map(math.prod, shapes)),
        side_input_sizes=tuple(trace.side_widths.get(name, 0) for name in trace.side_inputs),
        output_sizes=tuple(map(graph.width, outputs)),
        states=(), inputs=(), outputs=(), input_size=sizes.input_size,
    )  # fmt: skip
    whole = trace.program(parts=(), stages=(), projection_size=None, interface=interface)
    if not graph.shapes:
        return _staged(whole, interface, graph.states, new, outputs)
    unused = graph.weights.keys() - _weights_in([*new, *outputs])

    def flat(
        level: int, old: list[Expr], new: list[Expr], outputs: list[Expr], inputs: dict[str, int]
    ) -> Program:
        """The first has the call's own inputs, and the weights that no phase reads."""
        used = _weights_in([*new, *outputs]) | (set() if level else unused)
        own = interface._replace(weights=tuple(w for w in interface.weights if w[0] in used))
        if level:
            own = own._replace(side_input_sizes=(*inputs.values(),), input_size=1)
        names = (*inputs,) if level else whole.side_inputs
        program = dataclasses.replace(whole, side_inputs=names, asks_for_training=False)
        return _staged(program, own, old, new, outputs)

    cutter = PhaseCutter(graph.states, new, outputs, graph.shapes, graph.width)
    return dataclasses.replace(whole, phases=cutter.phases(flat, len(trace.scalars)))


def _weights_in(roots: list[Expr]) -> set[str]:
    given = (node.payload for node in expr.walk(roots) if node.op in ("source", "dense"))
    return {each.key.name for each in given if each.kind in ("vector", "dense")}


def _staged(
    like: Program, interface: Interface, old: list[Expr], new: list[Expr], outputs: list[Expr]
) -> Program:
    pieces = Cutter(old, new, outputs, scalars := list(like.scalars))
    found = Scheduler(pieces)
    interface = interface._replace(
        state_sizes=tuple(state.payload.width for state in old),
        output_sizes=tuple(pieces.widths[value] or 1 for value in outputs),
        states=found.states, inputs=found.inputs, outputs=found.outputs,
    )  # fmt: skip
    return dataclasses.replace(
        like, parts=found.parts, stages=found.stages, n_states=len(old), scalars=tuple(scalars),
        interface=interface,
    )  # fmt: skip


class _Graph:
    """Says what each of a trace's places stands for. Gates are dense layers like any other."""

    def __init__(
        self, trace: Trace, sizes: NetworkSizes, shapes: Sequence[tuple[int, ...]]
    ) -> None:
        self._trace, self._sizes = trace, sizes
        self._copies: dict[Expr, Expr] = {}
        self._sources: dict[Given, Expr] = {}
        self._widths: dict[Expr, int | None] = {}
        self.states = [self.source("state", k, math.prod(each)) for k, each in enumerate(shapes)]
        self.shapes = {s: each for s, each in zip(self.states, shapes, strict=True) if each[1:]}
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
        if (shape := self.shapes.get(like)) and (own := self.shapes.get(value, shape)) != shape:
            raise TraceError(f"equations: expected a new state of shape {shape}, found {own}")
        if (width := self.width(value)) not in (1, self.width(like)):
            raise TraceError(
                f"equations: expected a new state of width {self.width(like)}, found {width}"
            )
        if shape and value not in self.shapes:
            return self._with_shape(Expr("shaped", (value,)), shape)
        return value if shape or width > 1 else Expr("spread", (value, like))

    def of(self, roots: Sequence[Expr]) -> list[Expr]:
        for node in expr.walk(roots, self._copies.__contains__):
            if node not in self._copies:
                self._copies[node] = self._copy(node, *(self._copies[arg] for arg in node.args))
        return [self._copies[root] for root in roots]

    def _with_shape(self, node: Expr, shape: GridShape) -> Expr:
        self.shapes[node], self._widths[node] = shape, math.prod(shape)
        return node

    def _shaped(self, value: Expr, shape: GridShape) -> Expr:
        if (width := self.width(value)) != math.prod(shape):
            sizes = " * ".join(map(str, shape))
            raise TraceError(f"shaped: expected a value of width {sizes}, found {width}")
        if self.shapes.get(value) == shape or self._own_width(value) is None:
            return value
        return self._with_shape(Expr("shaped", (value,)), shape)

    def _apply(self, node: Expr, *args: Expr) -> Expr:
        """A flat value that meets a shaped one is (1, 1, units)."""
        copy = Expr(node.op, args, node.payload)
        if node.op in expr.ACROSS_UNITS or self.shapes.keys().isdisjoint(args):
            return copy
        shapes = [self.shapes.get(arg) or (1, 1, self.width(arg)) for arg in args]
        return self._with_shape(copy, broadcast(shapes))

    def _copy(self, node: Expr, *args: Expr) -> Expr:
        if node.op == "shaped":
            return self._shaped(args[0], node.payload)
        if node.op == "inner_sum":
            if not (shape := self.shapes.get(args[0])):
                raise TraceError("inner_sum: expected a value that has a shape. See cells.shaped")
            return self._with_shape(Expr(node.op, args), (shape[0], 1, shape[2]))
        if node.op == "dense":
            return self._dense(args[0], Origin(node.payload), 1, self._trace.dense[node.payload])
        if node.op == "less" and node.args[0].op == "load" and node.args[0].payload.buffer in DRAWS:
            return self._drops(node.args[0].payload, args[1])  # as `Step.dropout` wrote it
        if node.op != "load" or node.payload.buffer in ("scalar", *DRAWS):
            return self._apply(node, *args)
        (buffer, number, _), trace = node.payload, self._trace
        if buffer == "state":
            return self.states[number]
        if buffer == "vector":
            origin = self._vectors[number]
            return self.source("vector", origin, self.weights[origin.name][1])
        if buffer == "side":
            index = [*trace.side_inputs.values()].index(number)
            return self.source(
                "input", 1 + index, trace.side_widths.get([*trace.side_inputs][index], 1)
            )
        return self._gate(node.payload)

    def _drops(self, place: Place, threshold: Expr) -> Expr:
        """For each unit of the dropped value. A number has H, as in a cell of gates alone."""
        (like,) = self.of([self._trace.dropped[place.slot - 1]])
        shape, width = self.shapes.get(like), self._own_width(like)
        if shape or width is None:
            like = self.source("draw", place, width or self._sizes.hidden_size)
        drops = Expr("draw", (like,), place) < threshold
        if not shape:
            return drops
        kept = self._shaped(expr.where(drops, 0, 1), shape)  # only a flat phase can draw
        return self._apply(drops, kept, expr.as_expr(0.5))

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
