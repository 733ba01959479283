"""Orders a postgemm that takes means or totals into *sweeps* over the units of one row.

Such a *reduction* needs every unit, so what follows from it waits for the next sweep. Only the last
sweep writes the stage's results. A value that a later sweep needs again is recomputed there or, if
that is costly, kept in a temporary.
"""

from typing import NamedTuple

from rnnprims.cells import expr
from rnnprims.cells.expr import Expr
from rnnprims.cells.program import Assignments, Place, is_uniform

_CHEAP = ("load", "add", "sub", "mul", "neg", "abs", "less", "less_equal", "where")
_MOST_RECOMPUTED = 4  # cheap operations


class Sweep(NamedTuple):
    """Its values have no reduction in them, but loads of what earlier sweeps left."""

    shared: Assignments  # first, in order and once for the row: places of the buffer "shared"
    assignments: Assignments  # for each unit
    reductions: Assignments  # each "shared" place gets the sum of its value over the units
    means: frozenset[Place]  # those of the places that are then divided by the number of units


def sweeps_of(assignments: Assignments) -> list[Sweep]:
    """One sweep, and one more for each reduction in their longest chain."""
    nodes = expr.walk(value for _, value in assignments)
    uniform = expr.uniform_nodes(nodes, is_uniform)
    level: dict[Expr, int] = {}  # the first sweep that can know each value
    for node in nodes:
        level[node] = max((level[arg] for arg in node.args), default=0)
        level[node] += node.op in expr.REDUCTIONS
    sums = [node for node in nodes if node.op in expr.REDUCTIONS]
    last = max(level.values(), default=0)
    sums_by_sweep = [
        [node for node in sums if level[node] == index + 1] for index in range(last + 1)
    ]
    roots = [[node.args[0] for node in each] for each in sums_by_sweep[:last]]
    roots.append([value for _, value in assignments])

    derived = [n for n in nodes if n in uniform and level[n] and n.op not in expr.COMPARISONS]
    shared = {node: Place("shared", index) for index, node in enumerate(derived)}
    kept = _worth_keeping(roots, uniform)
    temporary = {node: Place("temporary", index) for index, node in enumerate(kept)}
    sweeps = []
    for index in range(last + 1):
        ready = shared | {node: temporary[node] for node in kept if kept[node] < index}
        rewritten: dict[Expr, Expr] = {}
        for n in nodes:
            copy = Expr(n.op, tuple(rewritten[arg] for arg in n.args), n.payload)
            rewritten[n] = expr.load(ready[n]) if n in ready else copy
        temporaries = [(temporary[node], node) for node in kept if kept[node] == index]
        written = assignments if index == last else temporaries
        sweeps.append(
            Sweep(
                shared=tuple(
                    (shared[n], Expr(n.op, tuple(rewritten[arg] for arg in n.args), n.payload))
                    for n in derived
                    if level[n] == index and n.op not in expr.REDUCTIONS
                ),
                assignments=tuple((p, rewritten[v]) for p, v in written),
                reductions=tuple((shared[m], rewritten[m.args[0]]) for m in sums_by_sweep[index]),
                means=frozenset(shared[m] for m in sums_by_sweep[index] if m.op == "mean"),
            )
        )
    return sweeps


def count_temporaries(assignments: Assignments) -> int:
    return sum(len(sweep.assignments) for sweep in sweeps_of(assignments)[:-1])


def _worth_keeping(roots: list[list[Expr]], uniform: set[Expr]) -> dict[Expr, int]:
    """The values that get a temporary, and the sweep that first computes each."""
    first_sweep: dict[Expr, int] = {}
    kept: dict[Expr, int] = {}
    for index, values in enumerate(roots):
        pending, seen = list(values), set[Expr]()
        while pending:
            if (node := pending.pop()) in seen or node in uniform or node in kept:
                continue
            seen.add(node)
            is_known = first_sweep.setdefault(node, index) < index
            if is_known and node.op not in expr.COMPARISONS and _is_costly(node, {*uniform, *kept}):
                kept[node] = first_sweep[node]
            else:
                pending += node.args
    return kept


def _is_costly(value: Expr, at_hand: set[Expr]) -> bool:
    needed, pending = set[Expr](), [value]
    while pending and len(needed) <= _MOST_RECOMPUTED:
        if (node := pending.pop()) not in at_hand:
            needed.add(node)
            pending += node.args
    return len(needed) > _MOST_RECOMPUTED or any(node.op not in _CHEAP for node in needed)
