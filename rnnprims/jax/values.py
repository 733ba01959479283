"""From arrays of any shape to a cell's values, which are one vector for each row.

In an array's place goes one of its shape that holds *tags*: each element's value, row and unit.
NumPy then works out every slice and transpose, and the tags show exactly whether rows stay apart.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from rnnprims.cells import expr
from rnnprims.cells.expr import Expr
from rnnprims.jax.graph import UnfusedError

_VALUE, _ROW = 48, 28  # the lowest bit of each field
_NO_ROW, _UNITS = 2**20 - 1, 2**28 - 1
_MOST_PIECES, MOST_GROUPS = 32, 8  # of a value, and of vectors in a row. Each has code of its own
_MIXING = "mixes the rows of the batch"


@dataclass(eq=False)
class Supply:
    """An array that the cell gets at each call: what `take` makes of a variable, or of one step of
    it. By its `role` that is a "state", an "input" or a constant "row", of (N, width); a "vector"
    of (1, width); or "dense" weights of (width, K). It is zeros if it has no variable."""

    role: str
    width: int
    var: int | None = None
    take: Callable[[Any], Any] = lambda array: array


class RowTags:
    """For N = `batch`. The graph's leaves are loads of a `Supply`, which is also the payload of
    each dense layer."""

    def __init__(self, batch: int) -> None:
        self.batch, self._rows = batch, np.arange(batch)[:, None]
        self._values: list[tuple[Any, int]] = []  # an `Expr` and its width, or a source
        self._known: dict[object, Any] = {}

    def _add(self, value: Any, width: int) -> int:
        self._values.append((value, width))
        if len(self._values) >> (63 - _VALUE) or self.batch >= _NO_ROW or width > _UNITS:
            raise UnfusedError("is part of a step with too many operators, rows or weights")
        return len(self._values) - 1 << _VALUE

    def once(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def tags(self, value: Expr, width: int, shape: Any, outer: int = 1) -> np.ndarray:
        """Of an array that, flat, is (`outer`, N, the rest). A width of 1 is broadcast."""
        units = np.arange(math.prod(shape) // self.batch) * (width > 1)
        table = self._add(value, width) | self._rows << _ROW | units
        return table.reshape(self.batch, outer, -1).swapaxes(0, 1).reshape(shape)

    def number(self, value: float, shape: Any = ()) -> np.ndarray:
        return np.full(shape, self._add(expr.as_expr(value), 1) | _NO_ROW << _ROW)

    def source(self, var: int, shape: Any, is_input: bool) -> np.ndarray:
        """Of what JAX computes. It has no rows: each use takes the elements that it needs."""
        size = math.prod(shape)
        return self._add((var, is_input), size) | _NO_ROW << _ROW | np.arange(size).reshape(shape)

    def table(self, tags: np.ndarray, outer: int = 1) -> np.ndarray:
        """(N, width)."""
        return tags.reshape(outer, self.batch, -1).swapaxes(0, 1).reshape(self.batch, -1)

    def outer(self, rows: np.ndarray) -> int:
        """How many elements come before the axis of the rows, given each element's row."""
        for outer in itertools.accumulate(rows.shape, operator.mul, initial=1):
            if rows.size // outer % self.batch == 0:
                table = self.table(rows, outer)
                if ((table == self._rows) | (table == _NO_ROW)).all():
                    return outer
        raise UnfusedError(_MIXING)

    def gather(self, table: np.ndarray, narrow: bool = False) -> tuple[Expr, int]:
        """The value whose units have these tags, and its width. If they are all the same and it may
        be `narrow`, that is 1."""
        if narrow and (table == table[:, :1]).all():
            table = table[:, :1]
        numbers, rows, units = table >> _VALUE, rows_of(table), table & _UNITS
        is_foreign = (rows != _NO_ROW) & ((rows != self._rows) | (units != units[0]))
        if is_foreign.any() or (numbers != numbers[0]).any():
            raise UnfusedError(_MIXING)
        pieces: list[Expr] = []
        for part in np.split(np.arange(table.shape[1]), np.flatnonzero(np.diff(numbers[0])) + 1):
            value, width = self._values[numbers[0, part[0]]]
            if isinstance(value, Expr):
                pieces += self._runs(value, width, units[0, part].tolist())
            else:
                pieces.append(self._take(value[0], value[1], width, units[:, part]))
            if len(pieces) > _MOST_PIECES:
                raise UnfusedError(f"takes units from more than {_MOST_PIECES} places")
        return expr.cat(*pieces) if pieces[1:] else pieces[0], table.shape[1]

    def _take(self, var: int, is_input: bool, size: int, index: np.ndarray) -> Expr:
        is_shared = not is_input and (index == index[0]).all()
        role, index = ("vector", index[:1]) if is_shared else (("row", "input")[is_input], index)
        is_whole = index.size == size and (index.ravel() == np.arange(size)).all()

        def take(array: Any) -> Any:
            if is_whole:
                return array.reshape(index.shape)
            return jnp.take(array.ravel(), index, mode="clip")

        supply = Supply(role, index.shape[1], var, take)
        return self.once((var, index.shape, index.tobytes()), lambda: expr.load(supply))

    def _runs(self, value: Expr, width: int, units: list[int]) -> list[Expr]:
        """Each has consecutive units, or repeats one."""
        found, start = list[Expr](), 0
        while start < len(units) and len(found) <= _MOST_PIECES:
            first, count = units[start], 1
            step = int(units[start + 1 : start + 2] != [first])
            while units[start + count : start + count + 1] == [first + step * count]:
                count += 1
            taken, run = count if step else 1, value
            if taken < width:
                sizes = [size for size in (first, taken, width - first - taken) if size]
                run = expr.split(value, sizes)[first > 0]
            found.append(run if taken == count else run + expr.load(Supply("vector", count)))
            start += count
        return found

    def whole(self, tags: np.ndarray) -> tuple[Expr, int, int]:
        """The value, its width, and its `outer`."""
        outer = self.outer(rows_of(tags))
        return *self.gather(self.table(tags, outer)), outer

    def map(self, function: Callable[..., Any], *operands: np.ndarray) -> np.ndarray:
        """Element by element, with broadcasting. `function` takes and gives `Expr`."""
        tags = np.broadcast_arrays(*operands)
        outer = self.outer(functools.reduce(np.minimum, map(rows_of, tags)))
        args, widths = zip(*(self.gather(self.table(t, outer), True) for t in tags), strict=True)
        return self.tags(expr.as_expr(function(*args)), max(widths), tags[0].shape, outer)

    def along_last(self, function: Callable[[Expr], Expr], width: int, tags: np.ndarray) -> Any:
        """`function` takes each vector along the last axis to one of this width."""
        outer = self.outer(rows_of(tags).min(-1))
        if (groups := tags[..., 0].size // self.batch) > MOST_GROUPS:
            raise UnfusedError(f"works on more than {MOST_GROUPS} vectors in a row")
        found = [function(self.gather(t)[0]) for t in np.hsplit(self.table(tags, outer), groups)]
        value = expr.cat(*found) if found[1:] else found[0]
        return self.tags(value, groups * width, (*tags.shape[:-1], width), outer)


def rows_of(tags: np.ndarray) -> np.ndarray:
    return np.asarray(tags >> _ROW & _NO_ROW)
