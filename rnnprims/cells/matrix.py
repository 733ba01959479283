"""A recurrence whose states have an *inner* axis, and the order in which an engine computes it.

Each unit carries a short vector. Values broadcast along any axis, and the only reduction is
`inner_sum`. So units never meet, and an engine takes a *block* of them through all of time.

An array's `Axes`, such as "n t gh u", has a word for each dimension, made of these letters:

    t  time      g, h  two axes of heads, so that an input can serve a group of them
    n  rows      i  the inner axis      u  the units

Several letters share a dimension in C order, and "1" is a dimension of size 1. A state or an
output has the rows, and every axis of heads that it depends on. An axis that no array has is 1.
In an array with time, one other digit may count *slots*, each of which is a value of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from rnnprims.cells import expr
from rnnprims.cells.expr import Expr
from rnnprims.cells.program import Assignments, Origin, Place
from rnnprims.runtime.lazy import lazy

Axes: TypeAlias = str
LETTERS = "tnghiu"


def count_slots(axes: Axes) -> int:
    return int(max(filter(str.isdigit, axes), default=1))


class MatrixPort(NamedTuple):
    name: str  # in errors
    axes: Axes


@dataclass(frozen=True, eq=False)
class MatrixProgram:
    """A call gives the states and then the inputs, and gets the outputs and then the last states.
    Outputs have the type of the first input. The equations load `Place("given", index, slot)`
    and `Place("scalar", index)`."""

    given: tuple[MatrixPort, ...]
    outputs: tuple[Axes, ...]
    new: tuple[Expr, ...]  # one for each state
    results: tuple[Expr, ...]  # one for each slot of each output
    n_scalars: int = 0

    @lazy
    def returned(self) -> tuple[tuple[Axes, int], ...]:
        """The axes of each, and the given array whose type it has."""
        count = len(self.new)
        outputs = ((axes, count % len(self.given)) for axes in self.outputs)
        return *outputs, *((self.given[index].axes, index) for index in range(count))

    @lazy
    def slots(self) -> list[tuple[int, int]]:
        """Each result's output, and its slot there."""
        return [(j, s) for j, axes in enumerate(self.outputs) for s in range(count_slots(axes))]

    @lazy
    def listing(self) -> str:
        return repr((self.given, self.outputs, expr.listing([*self.new, *self.results])))

    @lazy
    def masked(self) -> "MatrixProgram":
        """With a last input, of "t n", that holds each step's `flag`. None is a reset's."""
        return self._with_flags(False)

    @lazy
    def with_resets(self) -> "MatrixProgram":
        """The same for any flags."""
        return self._with_flags(True)

    def _with_flags(self, resets: bool) -> "MatrixProgram":
        own, count = expr.load(Place("given", len(self.given))), len(self.new)
        runs = (expr.where(own > 1, own - 2, own) if resets else own) > 0

        def read(node: Expr) -> Expr:
            if is_given(node) and "t" in self.given[node.payload.number].axes:
                return expr.where(runs, node, 1)  # padding may hold anything
            is_reset = resets and is_given(node) and node.payload.number < count
            return expr.where(own > 1, 0, node) if is_reset else node

        ours = expr.rewrite(roots := [*self.new, *self.results], read)
        idle = [read(expr.load(Place("given", k))) if k < count else 0 for k in range(len(roots))]
        found = tuple(expr.where(runs, ours[v], old) for v, old in zip(roots, idle, strict=True))
        given = *self.given, MatrixPort("lengths", "t n")
        return replace(self, given=given, new=found[:count], results=found[count:])


def flag(is_real: Any, runs: Any, resets: Any) -> Any:
    """1 if a row runs a step, plus 2 if it starts from zeros there. Padding has 0."""
    return (is_real & runs) + 2 * (is_real & resets)


def flags_of(
    time: Any, rank: Any, lengths: Any = None, batch_sizes: Any = None, resets: Any = None,
    mask: Any = None,
) -> Any:  # fmt: skip
    """Each `flag` of a call, (T, N), from arrays or tensors. `time` is range(T), and `rank` has
    each row's place in a packed batch."""
    shape = time.shape[0], rank.shape[0]
    if batch_sizes is None:
        is_real = time[:, None] < (shape[0] if lengths is None else lengths.reshape(-1))
    else:
        is_real = rank < batch_sizes[:, None]
    runs = True if mask is None else mask.reshape(shape)
    return flag(is_real, runs, False if resets is None else resets.reshape(shape))


def is_given(node: Expr) -> bool:
    return node.op == "load" and node.payload.buffer == "given"


class Phase(NamedTuple):
    """Part of a cell with shaped values: see `phases`."""

    program: Any  # a `MatrixProgram` if it has `sizes`, and otherwise a general `Program`
    states: tuple[int, ...]  # the cell's. A general program that has none carries an unused number
    inputs: tuple[str | Origin, ...]  # beside x: side inputs, earlier outputs, or rows of vectors
    outputs: tuple[str, ...]  # beside y
    sizes: tuple[int, ...] = ()  # along g, i and u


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
