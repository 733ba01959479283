"""A recurrence whose states have an *inner* axis, and the order in which an engine computes it.

Each unit carries a short vector. Values broadcast along any axis, and the only reduction is
`inner_sum`. So units never meet, and an engine takes a *block* of them through all of time.

An array's `Axes`, such as "n t gh u", has a word for each dimension, made of these letters:

    t  time      g, h  two axes of heads, so that an input can serve a group of them
    n  rows      i  the inner axis      u  the units

Several letters share a dimension in C order, and "1" is a dimension of size 1. A state or an
output has the rows, and every axis of heads that it depends on. An axis that no array has is 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from rnnprims.cells import expr
from rnnprims.cells.expr import Expr
from rnnprims.cells.program import Assignments, Place
from rnnprims.runtime.lazy import lazy

Axes: TypeAlias = str
LETTERS = "tnghiu"


class MatrixPort(NamedTuple):
    name: str  # in errors
    axes: Axes


@dataclass(frozen=True, eq=False)
class MatrixProgram:
    """A call gives the states and then the inputs, and gets the outputs and then the last states.
    Outputs have the type of the first input. The equations load `Place("given", index)` and
    `Place("scalar", index)`."""

    given: tuple[MatrixPort, ...]
    outputs: tuple[Axes, ...]
    new: tuple[Expr, ...]  # one for each state
    results: tuple[Expr, ...]  # one for each output
    n_scalars: int = 0

    @lazy
    def returned(self) -> tuple[tuple[Axes, int], ...]:
        """The axes of each, and the given array whose type it has."""
        count = len(self.new)
        outputs = ((axes, count % len(self.given)) for axes in self.outputs)
        return *outputs, *((self.given[index].axes, index) for index in range(count))


class Strip(NamedTuple):
    """Straight-line code: it computes `nodes` in order, and then writes `stores`. If it `loops`, it
    runs for each inner index, and adds to each of `sums` the value of its argument."""

    loops: bool
    nodes: tuple[Expr, ...]
    sums: tuple[Expr, ...]
    stores: Assignments


def strips_of(assignments: Assignments, has_inner: Callable[[Place], bool]) -> tuple[Strip, ...]:
    """The fewest loops over the inner axis. Each computes anew the inner values that it needs, and
    only the last writes any, so a state can be replaced where it lies."""
    nodes = expr.walk(value for _, value in assignments)
    inner, depth = expr.inner_nodes(nodes, has_inner), dict[Expr, int]()
    for node in nodes:  # the loops that must run before it is known
        depth[node] = max((depth[arg] for arg in node.args), default=0) + (node.op == "inner_sum")
    wide = tuple(pair for pair in assignments if has_inner(pair[0]))
    count = max([0, *depth.values(), *(depth[value] + 1 for _, value in wide)])
    strips, known = list[Strip](), set[Expr]()
    for loop in range(1, count + 1):
        sums = tuple(node for node in nodes if node.op == "inner_sum" and depth[node] == loop)
        stores = wide if loop == count else ()
        roots = [*(node.args[0] for node in sums), *(value for _, value in stores)]
        needed = [node for node in expr.walk(roots, known.__contains__) if node not in known]
        before = tuple(node for node in needed if node not in inner)
        inside = tuple(node for node in needed if node in inner)
        strips += Strip(False, before, (), ()), Strip(True, inside, sums, stores)
        known.update(before, sums)
    stores = tuple(pair for pair in assignments if not has_inner(pair[0]))
    last = expr.walk((value for _, value in stores), known.__contains__)
    return *strips, Strip(False, tuple(node for node in last if node not in known), (), stores)
