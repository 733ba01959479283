"""Derives the backward half of each stage from its forward half.

Backward keeps nothing but the gate row and the states: it recomputes the activations, which is
cheap beside the GEMMs and needs no knowledge of the cell.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rnnprims.cells import expr
from rnnprims.cells.expr import Expr, where
from rnnprims.cells.program import Part, Place, Stage, is_uniform, vector_places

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
    "total": lambda g, y, a, units: (g * units, None),
    "inner_sum": lambda g, y, a: (g,),
    "stop": lambda g, y, a: (None,),
    "custom": lambda g, y, value, source, rule, incoming: (
        g,
        substituted(rule, incoming, g),
        None,
        None,
    ),
}
_UNBOUNDED = ("div", "sqrt", "exp", "expm1", "log", "log1p")  # in value or slope, on modest input
# Their rules multiply by nothing that may be infinite.
_PASSING = ("add", "sub", "neg", "abs", "where", *expr.REDUCTIONS, "inner_sum")


def substituted(rule: Expr, incoming: Expr, gradient: Expr) -> Expr:
    return expr.rewrite([rule], lambda node: gradient if node is incoming else None)[rule]


def gradients(
    seeds: Iterable[tuple[Expr, Expr]],
    is_uniform: Callable[[Any], bool] = lambda place: False,
    has_inner: Callable[[Any], bool] = lambda place: False,
) -> dict[Any, Expr]:
    """Reverse mode: from (value, its gradient) pairs, the gradient of each place they read.

    A uniform value is the same in all units of a row, and its gradient is the sum of one term for
    each unit. Replacing each term by their mean keeps that sum. This is done for values that are
    computed from a reduction, so that their rules run once for a row and not once for each unit.
    A value that is broadcast along the inner axis gets the sum over that axis.
    """
    by_node: dict[Expr, Expr] = {}
    by_place: dict[Any, Expr] = {}

    def accumulate(totals: dict[Any, Expr], key: object, term: Expr) -> None:
        totals[key] = totals[key] + term if key in totals else term

    for value, gradient in seeds:
        accumulate(by_node, value, gradient)
    nodes = expr.walk(list(by_node))
    uniform = expr.uniform_nodes(nodes, is_uniform)
    inner = expr.inner_nodes(nodes, has_inner)
    guarded = _undefined_where_unused(nodes, list(by_node))
    for node in reversed(nodes):
        if node not in by_node or node.op == "constant":
            continue
        if node.op == "load":
            accumulate(by_place, node.payload, by_node[node])
            continue
        gradient = by_node[node]
        is_reduced = node in uniform and expr.has_reduction([node])
        if is_reduced and gradient not in expr.uniform_nodes(expr.walk([gradient]), is_uniform):
            gradient = expr.mean(gradient)
        terms = _RULES[node.op](gradient, node, *node.args)
        for arg, term in zip(node.args, terms, strict=True):
            if term is not None:
                if node in guarded:
                    term = where(abs(gradient) <= 0, 0, term)
                if (node in inner or node.op == "inner_sum") and arg not in inner:
                    term = expr.inner_sum(term)
                accumulate(by_node, arg, term)
    return by_place


def _undefined_where_unused(nodes: list[Expr], roots: list[Expr]) -> set[Expr]:
    """Those of a `walk` that reach the roots only as a side of a `where`, and whose rules may then
    multiply a gradient of 0 by an infinity or a NaN."""
    unbounded = expr.dependents(nodes, lambda node: node.op in _UNBOUNDED)
    always_used = set(roots)
    for node in reversed(nodes):
        if node in always_used and node.op != "where":
            always_used.update(node.args)
    return {node for node in unbounded.keys() - always_used if node.op not in _PASSING}


def derive_backward(
    parts: Sequence[Part], stages: Sequence[Stage], state_widths: Sequence[int],
    y_is_h: bool = True, relays: Mapping[tuple[int, int], tuple[int, Expr]] | None = None,
) -> tuple[Stage, ...]:  # fmt: skip
    """The stages with their backward halves, which run last stage first.

    `relays` gives, for a stage and the part of a number that it reads, the part that takes the
    number's gradient back, and what turns the mean of its terms into a term of the other stage.
    """
    backward: list[dict[Place, Expr]] = [{} for _ in stages]
    written = {Place("diff_gates", i) for i, part in enumerate(parts) if part.kind == "output"}
    adds, relays = [False] * len(stages), relays or {}

    def incoming(result: Place) -> list[Expr]:
        own = result._replace(buffer=f"diff_{result.buffer}")
        places = [own] * (own in written or result.buffer == "next_state")
        places += [Place("diff_output")] * (y_is_h and result == Place("next_state"))
        for (_, source), (relay, _) in relays.items():
            is_relayed = Place("gates", source) == result and Place("diff_gates", relay) in written
            places += [Place("diff_side", relay)] * is_relayed
        return list(map(expr.load, places))

    for index, stage in reversed(list(enumerate(stages))):
        terms = ((value, incoming(place)) for place, value in stage.forward)
        seeds = [(value, sum(found[1:], found[0])) for value, found in terms if found]
        for source, gradient in gradients(seeds, is_uniform).items():
            place = _gradient_place(source, parts)
            if source.buffer == "side" and (index, source.number) in relays:
                relay, share = relays[index, source.number]
                average = expr.mean(gradient) if stage.width > 1 else gradient
                place, gradient = Place("diff_gates", relay), average * share
            if place:
                backward[index][place] = (
                    expr.load(place) + gradient if place in written else gradient
                )
                written.add(place)
        if stage.target is not None:
            place = (
                Place("diff_state") if stage.operand is None else Place("diff_gates", stage.operand)
            )
            adds[index] = place in written
            written.add(place)

    # What no equation reads has gradient zero, written by the first stage of its width to run.
    last_of = {_width_class(parts, stage): index for index, stage in enumerate(stages)}
    unread = [(Place("diff_state", state), width) for state, width in enumerate(state_widths)] + [
        (Place("diff_gates", index, slot), part.width or -part.is_as_wide_as_h)
        for index, part in enumerate(parts)
        for slot in range(part.slots)
        if part.kind not in ("operand", "first_operand", "keys", "relay")
    ]
    for place, width in unread:
        if place not in written:
            backward[last_of.get(width, -1)][place] = expr.as_expr(0)
    return tuple(
        _without_marks(replace(stage, backward=tuple(found.items()), adds_to_diff_operand=flag))
        for stage, found, flag in zip(stages, backward, adds, strict=True)
    )


def _width_class(parts: Sequence[Part], stage: Stage) -> int:
    """Its width. A program that has none of its own has 0 for H, and -1 for a projection's."""
    return stage.width or -(stage.target is not None and parts[stage.target].kind == "projection")


def _without_marks(stage: Stage) -> Stage:
    plain = expr.without_marks(value for _, value in stage.forward + stage.backward)
    forward, backward = (
        tuple((p, plain[v]) for p, v in half) for half in (stage.forward, stage.backward)
    )
    return replace(stage, forward=forward, backward=backward, traced=stage.forward)


def _gradient_place(source: Place, parts: Sequence[Part]) -> Place | None:
    match source.buffer:
        case "gates" | "side":
            return source._replace(buffer="diff_gates")
        case "state":
            return source._replace(buffer="diff_state")
        case "vector":
            return Place("diff_gates", *vector_places(parts)[source.number])
    return None
