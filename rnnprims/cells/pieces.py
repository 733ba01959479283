"""Cuts a graph with `cat` and `split` into *pieces*, so that an engine sees neither.

Elementwise work commutes with slicing. So each value is cut wherever anything that it meets is, and
a piece of it is the same work on pieces of its leaves: columns of a dense layer's weights, of a
state, of an input or of a vector. A dense layer on several pieces is a sum of products.

The result has these kinds of node beside the elementwise ones:

    leaf     payload `Leaf`
    affine   payload `Affine`; its arguments are the operands
    total    payload: the width of its argument
"""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rnnprims.cells import expr
from rnnprims.cells.expr import Expr, TraceError
from rnnprims.cells.program import Origin, Place

_MOST_CUTS = 4000  # of all values together
# Compiling and planning take time that grows faster than these.
_MOST_RESULTS = 512  # pieces of the states and outputs
_MOST_PRODUCTS = 20_000  # pairs of a piece of a dense layer and one of its operand


class Given(NamedTuple):
    """What a general cell reads: a "state", an "input" (x is 0), a "vector" or a "draw"."""

    kind: str
    key: Any  # its number; or a vector's `Origin`, or a draw's `Place`
    width: int | None  # None fits any


class Leaf(NamedTuple):
    source: Given
    column: int
    width: int


class Affine(NamedTuple):
    """bias + x W + the sum of each operand's product."""

    width: int
    products: tuple[tuple[Origin, int], ...] = ()  # with the operand's width
    of_x: Origin | None = None
    bias: Origin | None = None


class ResultPiece(NamedTuple):
    """Columns of one of the step's results."""

    array: int
    column: int
    width: int
    value: Expr


def widths_of(nodes: Iterable[Expr], known: dict[Expr, int | None]) -> dict[Expr, int | None]:
    """Adds those of a `walk`. A number has None."""
    for node in (node for node in nodes if node not in known):
        sizes = [known[arg] for arg in node.args]
        if node.op in ("source", "dense"):
            known[node] = node.payload.width
        elif node.op in expr.REDUCTIONS:
            known[node] = 1
        elif node.op == "cat":
            known[node] = sum(size or 1 for size in sizes)
        elif node.op == "split":
            start, stop = _bounds(node, sizes[0] or 1)
            known[node] = stop - start
        elif len(wide := {size for size in sizes if size not in (None, 1)}) > 1:
            raise TraceError(f"equations: expected values of one width, found {sorted(wide)}")
        else:
            known[node] = max((size for size in sizes if size), default=None)
            if node.op == "custom" and {size or 1 for size in sizes[:2]} != {known[node] or 1}:
                raise TraceError(
                    f"custom_gradient: expected an input and a rule of width {sizes[0] or 1}, "
                    f"found {sizes[1] or 1} and {sizes[2] or 1}"
                )
    return known


def _bounds(node: Expr, width: int) -> tuple[int, int]:
    index, sizes = node.payload
    if isinstance(sizes, int):
        if width % sizes:
            raise TraceError(f"split: expected a count that divides {width}, found {sizes}")
        sizes = [width // sizes] * sizes
    if sum(sizes) != width:
        raise TraceError(f"split: expected sizes that add up to {width}, found {list(sizes)}")
    return sum(sizes[:index]), sum(sizes[: index + 1])


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise TraceError(
            f"equations: expected cat and split to make at most {most} {what}. "
            "A value that meets itself shifted by a few units is cut into pieces of that size"
        )


class Cutter:
    """Attributes:
    states: the pieces of the new states, cut as the old ones are.
    outputs: those of the outputs.
    scalars: the cell's, and further ones for the widths of sums.
    """

    def __init__(
        self,
        old: Sequence[Expr],
        new: Sequence[Expr],
        outputs: Sequence[Expr],
        scalars: list[float],
    ) -> None:
        self._nodes, self.scalars = expr.walk([*old, *new, *outputs]), scalars
        self.widths = widths_of(self._nodes, {})
        self._cuts: dict[Expr, set[int]] = {node: set() for node in self._nodes}
        self._spread_cuts(zip(old, new, strict=True))
        count = sum(len(self._ranges(value)) for value in {*new, *outputs})
        _check_count(count, _MOST_RESULTS, "pieces of states and outputs")
        self._n_products = 0
        self._pieces: dict[tuple[Expr, int], Expr] = {}
        self._leaves: dict[Leaf, Expr] = {}
        for node in self._nodes:
            for start, stop in self._ranges(node):
                self._pieces[node, start] = self._cut(node, start, stop)
        results = [
            ResultPiece(array, start, stop - start, self._piece(value, start))
            for array, value in enumerate([*new, *outputs])
            for start, stop in self._ranges(value)
        ]
        merged = _merge_sums([piece.value for piece in results])
        values = expr.with_rounded_products([merged[piece.value] for piece in results])
        results = [p._replace(value=value) for p, value in zip(results, values, strict=True)]
        self.states = [piece for piece in results if piece.array < len(old)]
        self.outputs = [p._replace(array=p.array - len(old)) for p in results[len(self.states) :]]

    def _spread_cuts(self, states: Iterable[tuple[Expr, Expr]]) -> None:
        """From each cat and split to all values that share those units."""
        overlaps, pending = [(old, new, 0) for old, new in states], []  # (whole, part, its start)
        for node in self._nodes:
            if node.op == "cat":
                starts = [0, *itertools.accumulate(self.widths[arg] or 1 for arg in node.args)]
                pending += [(node, start) for start in starts]
                overlaps += zip(itertools.repeat(node), node.args, starts, strict=False)
            elif node.op == "split":
                start, stop = _bounds(node, self.widths[node.args[0]] or 1)
                pending += (node.args[0], start), (node.args[0], stop)
                overlaps.append((node.args[0], node, start))
            elif node.op not in ("dense", *expr.REDUCTIONS):
                overlaps += [(node, a, 0) for a in node.args if self.widths[a] == self.widths[node]]
        shifts, count = collections.defaultdict(list), 0
        for whole, part, start in overlaps:
            shifts[whole].append((part, -start))
            shifts[part].append((whole, start))
        while pending:
            node, cut = pending.pop()
            if 0 < cut < (self.widths[node] or 1) and cut not in self._cuts[node]:
                self._cuts[node].add(cut)
                pending += [(other, cut + shift) for other, shift in shifts[node]]
                _check_count(count := count + 1, _MOST_CUTS, "cuts")

    def _ranges(self, node: Expr) -> list[tuple[int, int]]:
        return list(itertools.pairwise([0, *sorted(self._cuts[node]), self.widths[node] or 1]))

    def _piece(self, node: Expr, start: int) -> Expr:
        """A value of width 1 serves for any columns."""
        return self._pieces[node, start if (self.widths[node] or 1) > 1 else 0]

    def _cut(self, node: Expr, start: int, stop: int) -> Expr:
        op, args = node.op, node.args
        if op == "source":
            return self._leaf(Leaf(node.payload, start, stop - start))
        if op == "dense":
            return self._product(node, start, stop)
        if op == "split":
            return self._piece(args[0], start + _bounds(node, self.widths[args[0]] or 1)[0])
        if op == "cat":
            for arg in args:
                if start < (self.widths[arg] or 1):
                    return self._piece(arg, start)
                start -= self.widths[arg] or 1
        if op in expr.REDUCTIONS:
            return self._reduced(op, args[0])
        if op == "draw":  # for the units of its argument
            return self._leaf(Leaf(Given("draw", node.payload, None), start, stop - start))
        if op == "spread":  # over those of its second
            return self._piece(args[0], start)
        if op == "incoming":
            return Expr(op)
        payload = stop - start if op == "custom" else node.payload
        return Expr(op, tuple(self._piece(arg, start) for arg in args), payload)

    def _leaf(self, leaf: Leaf) -> Expr:
        return self._leaves.setdefault(leaf, Expr("leaf", payload=leaf))

    def _product(self, node: Expr, start: int, stop: int) -> Expr:
        """The first whole x among the operands is left to the layer GEMM."""
        origin, of_x, k = node.payload.key._replace(unit=start), None, 0
        operands, products, pending = [], [], [node.args[0]]
        while pending:
            if (value := pending.pop()).op == "cat":
                pending += reversed(value.args)
                continue
            if not of_x and value.op == "source" and value.payload[:2] == ("input", 0):
                of_x = origin._replace(k=k)
            else:
                for first, last in self._ranges(value):
                    operands.append(self._piece(value, first))
                    products.append((origin._replace(k=k + first), last - first))
            k += self.widths[value] or 1
        self._n_products += len(products)
        _check_count(self._n_products, _MOST_PRODUCTS, "products of pieces")
        return Expr("affine", tuple(operands), Affine(stop - start, tuple(products), of_x))

    def _reduced(self, op: str, value: Expr) -> Expr:
        """A mean is a total divided by the width. The reverse would make counts inexact."""
        by_width, whole = collections.defaultdict(list), self.widths[value] or 1
        for start, stop in self._ranges(value):
            by_width[stop - start].append(self._piece(value, start))
        terms = []
        for width, (first, *others) in by_width.items():
            term = sum(others, first)
            if width > 1:
                term = Expr("total", (term, scalar(self.scalars, width)), width)
            terms.append(term)
        total = sum(terms[1:], terms[0])
        return total / scalar(self.scalars, whole) if op == "mean" and whole > 1 else total


def scalar(scalars: list[float], value: float) -> Expr:
    """A number that follows from widths, which no kernel has compiled in."""
    scalars.append(value)
    return expr.load(Place("scalar", len(scalars) - 1))


def _merge_sums(roots: list[Expr]) -> dict[Expr, Expr]:
    """A copy of the graph in which dense layers and a vector that are only added share one
    accumulator."""
    nodes = expr.walk(roots)
    uses = collections.Counter([*roots, *(arg for node in nodes for arg in node.args)])
    copies: dict[Expr, Expr] = {}
    terms: dict[Expr, list[Expr]] = {}  # of each sum that may still be regrouped
    layers: set[Expr] = set()  # the copies that only one sum reads
    for node in nodes:
        copy = Expr(node.op, tuple(copies[arg] for arg in node.args), node.payload)
        if node.op == "add":
            found = [term for arg in node.args for term in terms.get(arg, [copies[arg]])]
            copy = copy if layers.isdisjoint(found) else _regrouped(found, layers)
            terms |= {node: found} if uses[node] == 1 else {}
        elif node.op == "affine" and uses[node] == 1:
            layers.add(copy)
        copies[node] = copy
    return copies


def _regrouped(terms: list[Expr], layers: set[Expr]) -> Expr:
    affine, *others = sorted(terms, key=lambda term: term not in layers)
    operands, ours, rest = affine.args, affine.payload, []
    for term in others:
        theirs = term.payload
        is_vector = term.op == "leaf" and theirs.source.kind == "vector"
        if term in layers and theirs.width == ours.width and not (ours.of_x and theirs.of_x):
            operands, products = operands + term.args, ours.products + theirs.products
            ours = ours._replace(products=products, of_x=ours.of_x or theirs.of_x)
        elif is_vector and theirs.width == ours.width and not ours.bias:
            ours = ours._replace(bias=theirs.source.key._replace(unit=theirs.column))
        else:
            rest.append(term)
    return sum(rest, Expr("affine", operands, ours))
