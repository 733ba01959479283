"""Derives the backward half of each stage from its forward half.

Backward keeps nothing but the gate row and the states: it recomputes the activations, which is
cheap beside the GEMMs and needs no knowledge of the cell.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rnnprims.cells import expr
from rnnprims.cells.expr import Expr, where
from rnnprims.cells.program import Assignments, Part, Place, is_uniform

# op: (gradient g of the result, the result y, arguments) -> gradient of each argument
_RULES: dict[str, Callable[..., tuple[Expr | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g / b) * y),
    "neg": lambda g, y, a: (-g,),
    "abs": lambda g, y, a: (where(a < 0, -g, where(a <= 0, 0, g)),),  # slope 0 at 0
    "sqrt": lambda g, y, a: (0.5 * g / y,),
    "where": lambda g, y, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
    "tanh": lambda g, y, a: (g * (1 - y * y),),
    "sigmoid": lambda g, y, a: (g * Expr("sigmoid_slope", (a,)),),  # y - y * y cancels near 1
    "exp": lambda g, y, a: (g * y,),
    "expm1": lambda g, y, a: (g * expr.exp(a),),  # y + 1 cancels near -1
    "log1p": lambda g, y, a: (g / (a + 1),),
    "log": lambda g, y, a: (g / a,),
    "erf": lambda g, y, a: (g * expr.exp(-a * a) * (2 / math.sqrt(math.pi)),),
    "sin": lambda g, y, a: (g * expr.cos(a),),
    "cos": lambda g, y, a: (-g * expr.sin(a),),
    "mean": lambda g, y, a: (g,),  # `gradients` has averaged g
}
_UNBOUNDED = ("div", "sqrt", "exp", "expm1", "log", "log1p")  # in value or slope, on modest input
_PASSING = ("add", "sub", "neg", "abs", "where", "mean")  # their rules multiply nothing


def gradients(
    seeds: Iterable[tuple[Expr, Expr]], is_uniform: Callable[[Any], bool] = lambda place: False
) -> dict[Any, Expr]:
    """Reverse mode: from (value, its gradient) pairs, the gradient of each place they read.

    A uniform value is the same in all units of a row, and its gradient is the sum of one term for
    each unit. Replacing each term by their mean keeps that sum. This is done for values that are
    computed from a mean, so that their rules run once for a row and not once for each unit.
    """
    by_node: dict[Expr, Expr] = {}
    by_place: dict[Any, Expr] = {}

    def accumulate(totals: dict[Any, Expr], key: object, term: Expr) -> None:
        totals[key] = totals[key] + term if key in totals else term

    for value, gradient in seeds:
        accumulate(by_node, value, gradient)
    nodes = expr.walk(list(by_node))
    uniform = expr.uniform_nodes(nodes, is_uniform)
    guarded = _undefined_where_unused(nodes, list(by_node))
    for node in reversed(nodes):
        if node not in by_node or node.op == "constant":
            continue
        if node.op == "load":
            accumulate(by_place, node.payload, by_node[node])
            continue
        gradient = by_node[node]
        follows_from_mean = node in uniform and expr.has_mean([node])
        if follows_from_mean and gradient not in expr.uniform_nodes(
            expr.walk([gradient]), is_uniform
        ):
            gradient = expr.mean(gradient)
        terms = _RULES[node.op](gradient, node, *node.args)
        for arg, term in zip(node.args, terms, strict=True):
            if term is not None:
                if node in guarded:
                    term = where(abs(gradient) <= 0, 0, term)
                accumulate(by_node, arg, term)
    return by_place


def _undefined_where_unused(nodes: list[Expr], roots: list[Expr]) -> set[Expr]:
    """Those of a `walk` that reach the roots only as a side of a `where`, and whose rules may then
    multiply a gradient of 0 by an infinity or a NaN."""
    unbounded: set[Expr] = set()
    for node in nodes:
        if node.op in _UNBOUNDED or not unbounded.isdisjoint(node.args):
            unbounded.add(node)
    always_used = set(roots)
    for node in reversed(nodes):
        if node in always_used and node.op != "where":
            always_used.update(node.args)
    return {node for node in unbounded - always_used if node.op not in _PASSING}


def derive_backward(
    parts: Sequence[Part],
    n_states: int,
    forward: Sequence[Mapping[Place, Expr]],
    multiplies_h: bool,
) -> list[Assignments]:
    """Each stage's backward assignments. They run last stage first. If the first stage
    `multiplies_h`, its GEMM gives h a gradient."""
    backward: list[dict[Place, Expr]] = [{} for _ in forward]
    written: set[Place] = set()
    for stage in reversed(range(len(forward))):
        seeds = [(value, _incoming(place)) for place, value in forward[stage].items()]
        for source, gradient in gradients(seeds, is_uniform).items():
            if place := _gradient_place(source, parts):
                total = expr.load(place) + gradient if place in written else gradient
                backward[stage][place] = total
                written.add(place)

    # What no equation reads has gradient zero, written by the first stage of its width to run.
    projects = any(part.kind == "projection" for part in parts)
    hidden, output = backward[-2 if projects else -1], backward[-1]
    states = range(multiplies_h, n_states)
    unread = [(Place("diff_state", state), hidden if state else output) for state in states] + [
        (Place("diff_gates", index, slot), output if part.is_as_wide_as_h else hidden)
        for index, part in enumerate(parts)
        for slot in range(part.slots)
        if part.kind not in ("operand", "first_operand", "keys")  # a GEMM writes the first two
    ]
    for place, assignments in unread:
        if place not in written:
            assignments[place] = expr.as_expr(0)
    return [tuple(assignments.items()) for assignments in backward]


def _incoming(result: Place) -> Expr:
    """The gradient of a value that a forward stage wrote."""
    gradient = expr.load(result._replace(buffer=f"diff_{result.buffer}"))
    if result == Place("next_state", 0):
        return gradient + expr.load(Place("diff_output"))
    return gradient


def _gradient_place(source: Place, parts: Sequence[Part]) -> Place | None:
    match source.buffer:
        case "gates" | "side":
            return source._replace(buffer="diff_gates")
        case "state":
            return source._replace(buffer="diff_state")
        case "vector":
            return Place("diff_gates", len(parts) - 1, source.number)
    return None
