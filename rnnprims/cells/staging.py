"""Cuts the graph of a cell's equations into stages."""

from dataclasses import dataclass, field
from typing import Any

from rnnprims.cells import expr
from rnnprims.cells.derive import derive_backward
from rnnprims.cells.expr import Expr, TraceError
from rnnprims.cells.program import DRAWS, PART_KINDS, Part, Place, Program, Stage

MAX_NODES = 2000  # values and operations in one cell; an LSTM has about 20


@dataclass
class Product:
    operand: Expr
    operand_part: int | None  # None if the operand is h itself
    target: int


@dataclass
class Trace:
    """All that the equations have asked of their `Step`."""

    gates: tuple[str, ...]
    n_states: int
    n_bias: int
    loads: dict[Place, Expr] = field(default_factory=dict)
    parts: list[Part] = field(default_factory=list)
    products: list[Product] = field(default_factory=list)
    vectors: dict[str, int] = field(default_factory=dict)
    initial_values: dict[str, float] = field(default_factory=dict)
    scalars: list[float] = field(default_factory=list)
    side_inputs: dict[str, int] = field(default_factory=dict)  # the part of each
    projection_size: int | None = None
    heads: int = 1
    asks_for_training: bool = False
    dropped: list[Expr] = field(default_factory=list)  # the value of each dropout
    # Any of these makes a cell general.
    widths: dict[str, int] = field(default_factory=dict)  # of vectors, by their names
    side_widths: dict[str, int] = field(default_factory=dict)
    dense: dict[str, int] = field(default_factory=dict)  # each layer's width
    layers: list[Expr] = field(default_factory=list)  # each use of one
    outputs: list[Expr] = field(default_factory=list)

    def program(self, **others: Any) -> Program:
        """With all that does not depend on how the graph is cut."""
        return Program(
            n_gates=len(self.gates), n_bias=self.n_bias, n_states=self.n_states,
            vectors=tuple(self.vectors.items()), scalars=tuple(self.scalars), heads=self.heads,
            initial_values=tuple(self.initial_values.items()), side_inputs=tuple(self.side_inputs),
            asks_for_training=self.asks_for_training, **others,
        )  # fmt: skip


def program_of(trace: Trace, states: list[Expr]) -> Program:
    """The program that computes these new states, all of whose values are H wide, or as wide as a
    projection."""
    if trace.vectors:
        trace.parts.append(Part("vectors", sum(trace.vectors.values())))
    _sort_parts(trace)
    forward = _assign_to_stages(trace, states)
    if trace.projection_size is not None:
        _check_widths(trace, forward)
    for each in forward:  # z + stop_gradient(hard - z) cancels only if z is rounded
        if any(node.op == "stop" for node in expr.walk(each.values())):
            each.update(zip([*each], expr.with_rounded_products(each.values()), strict=True))
    gemms: list[tuple] = [(product.operand_part, product.target) for product in trace.products]
    gemms = [(None, None)] * (len(forward) - len(gemms)) + gemms
    stages = [
        Stage(operand, target, tuple(each.items()), ())
        for (operand, target), each in zip(gemms, forward, strict=True)
    ]
    return trace.program(
        parts=tuple(trace.parts),
        stages=derive_backward(trace.parts, stages, [-1] + [0] * (trace.n_states - 1)),
        projection_size=trace.projection_size,
    )


def _sort_parts(trace: Trace) -> None:
    """Puts the input parts side by side, so that one GEMM fills them all."""
    order = sorted(range(len(trace.parts)), key=lambda i: PART_KINDS.index(trace.parts[i].kind))
    trace.parts = [trace.parts[old] for old in order]
    for place, value in trace.loads.items():
        if place.buffer in ("gates", "side", *DRAWS):
            value.payload = place._replace(number=order.index(place.number))
    for product in trace.products:
        product.target = order.index(product.target)
        if product.operand_part is not None:
            product.operand_part = order.index(product.operand_part)


def _assign_to_stages(trace: Trace, states: list[Expr]) -> list[dict[Place, Expr]]:
    """A stage computes the next one's operand; the last of each width computes the states."""
    stages: list[dict[Place, Expr]] = [
        {Place("gates", product.operand_part): product.operand}
        for product in trace.products
        if product.operand_part is not None
    ]
    stages.append({Place("next_state", 0): states[0]})
    last_hidden = stages[-1 if trace.projection_size is None else -2]
    for index, value in enumerate(states[1:], start=1):
        last_hidden[Place("next_state", index)] = value
    return stages


def check_graph(trace: Trace, roots: list[Expr], nodes: list[Expr]) -> None:
    if len(nodes) > MAX_NODES:
        raise TraceError(
            f"equations: expected at most {MAX_NODES} values and operations, found {len(nodes)}"
        )
    forward = expr.rewrite(roots, lambda n: n.args[0] + n.args[1] if n.op == "custom" else None)
    if any(node.op == "incoming" for node in expr.walk(forward[root] for root in roots)):
        raise TraceError("custom_gradient: expected the gradient to be used only in its own rule")
    # Such a value names a place in another cell's buffers.
    if {node for node in nodes if node.op == "load"} - set(trace.loads.values()):
        raise TraceError(
            "equations used a value from another trace: do not keep a step or its values "
            "from one call of equations to the next"
        )


def _check_widths(trace: Trace, stages: list[dict[Place, Expr]]) -> None:
    """With a projection, the last stage but one is H wide, and the others are as wide as h. A stage
    may read only values of its own width."""
    for stage in stages:
        for place in expr.places(stage.values()):
            if place.buffer in ("scalar", *DRAWS):
                continue
            in_part = place.buffer == "gates" and trace.parts[place.number].is_as_wide_as_h
            if (in_part or place == Place("state", 0)) == (stage is stages[-2]):
                raise TraceError(
                    "with step.project, the new h and the first operand depend only on the "
                    "projection, the old h and step.x, and no other value depends on those "
                    "elementwise"
                )
