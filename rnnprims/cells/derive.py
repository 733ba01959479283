"""Derives the backward half of each stage from its forward half.

Backward keeps nothing but the gate row and the states: it recomputes the activations, which is
cheap beside the GEMMs and needs no knowledge of the cell.
"""

from collections.abc import Mapping, Sequence

from rnnprims.cells import expr
from rnnprims.cells.expr import Expr
from rnnprims.cells.program import Assignments, Part, Place, is_uniform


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
        for source, gradient in expr.gradients(seeds, is_uniform).items():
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
        case "gates" | "attention":
            return source._replace(buffer="diff_gates")
        case "state":
            return source._replace(buffer="diff_state")
        case "vector":
            return Place("diff_gates", len(parts) - 1, source.number)
    return None
