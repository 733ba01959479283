"""From tensors of any shape to a cell's values, which are one vector for each row.

In a tensor's place goes one of its shape that holds *tags*: each element's value, row and unit.
PyTorch's own operators then work out every view, slice and concatenation, and the tags show exactly
whether rows stay apart, whatever N is.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rnnprims import cells
from rnnprims.cells import expr
from rnnprims.torch.steps import refusal
from rnnprims.torch.steps.refusal import Refusal

_VALUE, _ROW = 48, 28  # the lowest bit of each field
NO_ROW, _UNITS = 2**20 - 1, 2**28 - 1
# Each piece of a value has code of its own. Beyond so many, or so many narrow ones, a matrix of
# zeros and ones moves the units.
_MOST_PIECES, _MOST_NARROW, _NARROW = 16, 4, 16
_MOST_ELEMENTS = 2**22  # of such a matrix
_FINITE = 2  # as `by_product`: the product need not spare infinities
_TOO_WIDE = "works along an inner axis that is too long", "Use a Python loop"


@dataclass(eq=False)
class Feed:
    """A tensor that the cell gets at each call: the elements at `index` of a node's tensor, of
    a fixed `tensor`, or of one of Python's numbers."""

    node: int | None
    index: Tensor | None = None
    tensor: Tensor | None = None
    number: int | None = None
    prepare: Callable[[Tensor], Tensor] | None = None  # applied before the index


@dataclass(eq=False)
class RowValue:
    """By its `role`, `detail` is:

    compute             a function of the arguments' `Expr`
    state, input, row   a `Feed`. A *row* is a constant that differs from row to row
    vector, dense       a `Feed` of weights
    source              a `Feed` with no index yet: it has no rows, and each use takes elements
    gradient            nothing: it is what a custom gradient's rule is given
    custom              nothing. Its arguments are a value, its gradient, and pairs of an input
                        and the gradient of that
    """

    number: int
    role: str
    width: int
    detail: Any = None
    args: tuple["RowValue", ...] = ()


class Values:
    """`guards` has states that count faults, each with its new value and what to raise.

    Args:
        cuts_freely: if false, values are only split in equal wide parts. Any other move is a
            product. That is slower, but a shift, as in a stencil, then cuts nothing.
    """

    def __init__(self, batch: int, dtype: torch.dtype, cuts_freely: bool) -> None:
        self.batch, self.dtype, self.all = batch, dtype, list[RowValue]()
        self._cuts_freely = cuts_freely
        self.guards: list[tuple[RowValue, RowValue, Refusal]] = []
        self._known: dict[object, RowValue] = {}
        self._all_rows = torch.arange(batch)[:, None]

    def add(self, role: str, width: int, detail: Any = None, *args: RowValue) -> RowValue:
        self.all.append(RowValue(len(self.all), role, width, detail, args))
        if len(self.all) >> (63 - _VALUE) or self.batch >= NO_ROW or width > _UNITS:
            raise Refusal("has too many operators, rows or weights", "Use a Python loop")
        return self.all[-1]

    def _once(self, key: object, *value: Any) -> RowValue:
        if key not in self._known:
            self._known[key] = self.add(*value)
        return self._known[key]

    def compute(self, function: Callable[..., Any], *args: RowValue, width: int = 0) -> RowValue:
        return self.add("compute", width or max(arg.width for arg in args), function, *args)

    def tags(self, value: RowValue, order: Tensor, shape: Sequence[int]) -> Tensor:
        """`order` is (N, width): where each unit of each row lies in a tensor of this shape."""
        units = torch.arange(order.shape[1]) * (value.width > 1)
        table = value.number << _VALUE | self._all_rows << _ROW | units
        return order.flatten().scatter(0, order.flatten(), table.flatten()).view(tuple(shape))

    def rowless(self, value: RowValue, shape: Sequence[int] = ()) -> Tensor:
        units = torch.arange(value.width).view(tuple(shape))
        return value.number << _VALUE | NO_ROW << _ROW | units

    def source(self, feed: Feed, shape: Sequence[int]) -> Tensor:
        return self.rowless(self.add("source", torch.Size(shape).numel(), feed), shape)

    def fixed(self, tensor: Tensor) -> Tensor:
        return self.source(Feed(None, tensor=tensor.to(self.dtype)), tensor.shape)

    def of(self, operand: Any) -> Tensor:
        """The tags of a number that is compiled in; or these tags."""
        if isinstance(operand, Tensor):
            return operand
        number = functools.partial(expr.as_expr, float(operand))
        return self.rowless(self._once(float(operand), "compute", 1, number))

    def feed_of(self, tags: Tensor) -> Feed | None:
        """If they all come from one source."""
        first, last = (tags >> _VALUE).aminmax()
        if first != last or (source := self.all[int(first)]).role != "source":
            return None
        return replace(source.detail, index=tags & _UNITS)

    def order(self, rows: Tensor) -> Tensor:
        """(N, width): the places of each row's elements. One that has no row goes with its axis."""
        if (is_free := rows == NO_ROW).any():
            for axis in (axis for axis, size in enumerate(rows.shape) if size == self.batch):
                along = torch.arange(self.batch).view(-1, *[1] * (rows.dim() - axis - 1))
                if (is_free | (rows == along)).all():
                    rows = along.expand(rows.shape)
                    break
        rows = rows.flatten() * (self.batch > 1)
        if rows.max() >= self.batch or len(rows.bincount(minlength=self.batch).unique()) > 1:
            raise Refusal(*refusal.MIXING)
        return rows.argsort(stable=True).view(self.batch, -1)

    def gather(self, table: Tensor, narrow: bool = False, by_product: int = False) -> RowValue:
        """The value whose units have these tags, (N, width). If they are all the same and it may be
        `narrow`, its width is 1. If it is made `by_product`, it is cut nowhere."""
        is_weight = self.feed_of(table) and (table == table[0]).all()  # which costs less if wide
        if narrow and not is_weight and (table == table[:, :1]).all():
            table = table[:, :1]
        numbers, rows, units = table >> _VALUE, rows_of(table), table & _UNITS
        is_foreign = (rows != NO_ROW) & ((rows != self._all_rows) | (units != units[0]))
        if is_foreign.any() or (numbers != numbers[0]).any():
            raise Refusal(*refusal.MIXING)
        pairs = [
            (self.all[n], u)
            for n, u in zip(*(t[0].tolist() for t in (numbers, units)), strict=True)
        ]
        for source in dict.fromkeys(value for value, _ in pairs if value.role == "source"):
            columns = [i for i, (value, _) in enumerate(pairs) if value is source]
            taken = self._take(source, table[:, columns])
            for unit, column in enumerate(columns):
                pairs[column] = taken, unit
        key = by_product, *pairs
        if key not in self._known:
            self._known[key] = self._select(pairs, by_product)
        return self._known[key]

    def _take(self, source: RowValue, table: Tensor) -> RowValue:
        table = table[:1] if (table == table[0]).all() else table
        key = source, table.shape, table.numpy().tobytes()
        return self._once(
            key, "row" if len(table) > 1 else "vector", table.shape[1], self.feed_of(table)
        )

    def _select(self, pairs: list[tuple[RowValue, int]], by_product: int) -> RowValue:
        runs: list[list[Any]] = []  # value, first unit, count, and the step between units
        for value, unit in pairs:
            last: list[Any] = runs[-1] if runs else [None, 0, 0, 0]
            stride = unit - last[1] if last[2] == 1 else last[3]
            if last[0] is value and stride in (0, 1) and unit == last[1] + stride * last[2]:
                last[2:] = last[2] + 1, stride
            else:
                runs.append([value, unit, 1, 1])
        n_narrow = sum(n < _NARROW and n * stride != value.width for value, _, n, stride in runs)
        if not (self._cuts_freely or by_product):
            value, first, count, stride = runs[0]
            is_chunk = stride and count >= _NARROW and first % count == value.width % count == 0
            by_product = not (len(runs) == 1 and (is_chunk or count * stride in (0, value.width)))
        if len(runs) <= _MOST_PIECES and n_narrow <= _MOST_NARROW and not by_product:
            return self.cat([self._run(*run) for run in runs])
        used = list(dict.fromkeys(value for value, _ in pairs))
        starts = dict(zip(used, itertools.accumulate([0, *(v.width for v in used)]), strict=False))
        columns = torch.tensor([starts[value] + unit for value, unit in pairs])
        return self._by_matrix(
            self.cat(used), len(pairs), torch.arange(len(pairs)), columns, by_product == _FINITE
        )

    def _run(self, value: RowValue, first: int, count: int, stride: int) -> RowValue:
        if (taken := count if stride else 1) < value.width:
            sizes = [size for size in (first, taken, value.width - first - taken) if size]
            value = self.compute(lambda v: cells.split(v, sizes)[first > 0], value, width=taken)
        if taken == count:
            return value
        zeros = Feed(None, tensor=torch.zeros(1, count, dtype=self.dtype))
        return self.compute(
            operator.add, value, self._once(("zeros", count), "vector", count, zeros)
        )

    def cat(self, values: Sequence[RowValue]) -> RowValue:
        if len(values) == 1:
            return values[0]
        return self.compute(cells.cat, *values, width=sum(value.width for value in values))

    def _by_matrix(
        self, value: RowValue, width: int, targets: Tensor, columns: Tensor, is_finite: bool = False
    ) -> RowValue:
        if width * value.width > _MOST_ELEMENTS:
            raise Refusal(*_TOO_WIDE)
        matrix = torch.zeros(width, value.width, dtype=self.dtype)
        matrix[targets, columns] = 1
        dense = functools.partial(self.add, "dense", width, Feed(None, tensor=matrix))
        return dense(value) if is_finite else self.sparing_infinities(self.compute, dense, value)

    def sparing_infinities(self, each: Callable[..., Any], product: Any, x: Any) -> Any:
        """A product with zeros and ones, in which 0 times an infinity is 0, forward and backward.
        `each` works element by element. One product has the finite numbers, and a second counts
        the others."""
        custom, infinities = cells.custom_gradient, functools.partial(_infinities, self.dtype)
        sums = product(each(lambda v: custom(_finite(v), (v, expr.as_expr)), x))
        counts = product(each(lambda v: custom(_coded(v), (v, infinities)), x))
        return each(self._joined, sums, counts)

    def look_up(self, product: Any, table: Tensor) -> Tensor:
        """The same for a product that picks rows of a table. PyTorch makes the table's parts."""
        if not (feed := self.feed_of(table)) or feed.node is None:
            return product(table)
        dtype = self.dtype

        def part(function: Any) -> Tensor:
            def prepare(tensor: Tensor) -> Tensor:
                own = tensor.flatten()[feed.index]
                own = own.to(dtype) if own.is_floating_point() else own
                own.detach().copy_(function(own.detach(), torch.where))  # it keeps its history
                if function is _coded and own.requires_grad:
                    own.register_hook(
                        lambda g: g if g is None else _infinities(dtype, g, torch.where).to(g)
                    )
                return own

            return product(self.source(Feed(feed.node, prepare=prepare), table.shape))

        return self.map(self._joined, part(_finite), part(_coded))

    def _joined(self, sums: expr.Expr, counts: expr.Expr) -> expr.Expr:
        value = sums + _infinities(self.dtype, counts)
        return cells.custom_gradient(value, (sums, _finite), (counts, _coded))

    def map(self, function: Callable[..., Any], *operands: Any) -> Tensor:
        """Element by element, with broadcasting. `function` takes and gives `Expr`."""
        tags = torch.broadcast_tensors(*map(self.of, operands))
        if not tags[0].numel():
            return tags[0]
        order = self.order(functools.reduce(torch.minimum, map(rows_of, tags)))
        args = [self.gather(each.flatten()[order], narrow=True) for each in tags]
        return self.tags(self.compute(function, *args), order, tags[0].shape)

    def guard(self, error: Refusal, is_fault: Callable[..., Any], *operands: Any) -> None:
        """The call raises if this is ever other than 0, in any element."""
        if (tags := self.map(is_fault, *operands)).numel():
            faults = self.gather(tags.flatten()[self.order(rows_of(tags))])
            zeros = Feed(None, tensor=torch.zeros(self.batch, faults.width))
            count = self.add("state", faults.width, zeros)
            self.guards.append((count, self.compute(operator.add, count, faults), error))

    def _vectors(self, tags: Tensor) -> tuple[Tensor, Tensor]:
        """The order of the vectors along the last axis, and their tags: (N, groups, length)."""
        order = self.order(rows_of(tags).amin(-1))
        return order, tags.reshape(-1, tags.shape[-1])[order]

    def repeated(self, tags: Tensor, axis: int, count: int, is_finite: bool = False) -> Tensor:
        """Along a new axis. It is made by a product, and so is cut nowhere."""
        tags = torch.stack([tags] * count, axis)
        order = self.order(rows_of(tags))
        value = self.gather(tags.flatten()[order], by_product=_FINITE if is_finite else True)
        return self.tags(value, order, tags.shape)

    def total(self, tags: Tensor, is_finite: bool = False) -> Tensor:
        """Over the last axis."""
        order, table = self._vectors(tags)
        _, groups, length = table.shape
        if groups > _MOST_NARROW:
            columns = torch.arange(groups * length)
            value = self._by_matrix(
                self.gather(table.flatten(1)), groups, columns // length, columns, is_finite
            )
        else:
            sums = [self.compute(cells.total, self.gather(t), width=1) for t in table.unbind(1)]
            value = self.cat(sums)
        return self.tags(value, order, tags.shape[:-1])

    def peak(self, tags: Tensor) -> Tensor:
        """The largest along the last axis, of finite values. It has no gradient. Each round picks
        eight runs of units by a product, which is exact, and keeps the largest of those."""
        order, table = self._vectors(self.map(cells.stop_gradient, tags))
        while (length := table.shape[2]) > 1:
            count = min(length, 8)
            table = table[..., torch.arange(-(-length // count) * count) % length]
            table = table.unflatten(2, (count, -1)).transpose(1, 2)
            picked = self.gather(table.flatten(1), by_product=_FINITE)
            largest = functools.partial(_largest_run, count)
            value = self.compute(largest, picked, width=picked.width // count)
            places = torch.arange(self.batch * value.width).view(self.batch, -1)
            table = self.tags(value, places, table[:, 0].shape)
        return self.tags(self.gather(table[..., 0]), order, tags.shape[:-1])

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """(B, M, K) times (B, K, P)."""
        if not (left.numel() and right.numel()):
            return self.of(0).expand(*left.shape[:2], right.shape[2])
        if self.feed_of(left) and not self.feed_of(right):
            return self.product(right.mT, left.mT).mT
        order, table = self._vectors(left)
        matrices = order // left.shape[1]
        if not self.feed_of(right) or (matrices != matrices[0]).any():
            if right[0].numel() * left.numel() // left.shape[2] > _MOST_ELEMENTS * 4:
                raise Refusal(*_TOO_WIDE)
            return self.total(self.map(operator.mul, left[:, :, None], right.mT[:, None]))
        if order.shape[1] > 2 * _MOST_PIECES:
            raise Refusal(*_TOO_WIDE)
        width, results = right.shape[2], []
        for operand, number in zip(table.unbind(1), matrices[0].tolist(), strict=True):
            matrix = right[number].T.contiguous()
            key = matrix.shape, matrix.numpy().tobytes()  # equal weights are shared
            weights = self._once(key, "weights", width, self.feed_of(matrix)).detail
            results.append(self.add("dense", width, weights, self.gather(operand)))
        places = (order[..., None] * width + torch.arange(width)).flatten(1)
        return self.tags(self.cat(results), places, (*left.shape[:2], width))


def _finite(v: Any, where: Any = cells.where) -> Any:
    return where(abs(v) < math.inf, v, 0)


def _coded(v: Any, where: Any = cells.where) -> Any:
    """0 if it is finite, a small fraction for infinity, 1 for its negative, and both for a NaN."""
    return where(v < math.inf, where(v > -math.inf, 0, 1), where(v > 0, 2**-12, 1 + 2**-12))


def _infinities(dtype: torch.dtype, count: Any, where: Any = cells.where) -> Any:
    """What those add up to whose codes add up to this."""
    whole = 1 / torch.finfo(dtype).eps
    mixed = where(abs(count + whole - whole - count) > 0, math.nan, -math.inf)
    return where(count <= 0, 0, where(count < 1, math.inf, mixed))


def _largest_run(count: int, runs: expr.Expr) -> expr.Expr:
    return cells.stop_gradient(functools.reduce(cells.maximum, cells.split(runs, count)))


def rows_of(tags: Tensor) -> Tensor:
    return tags >> _ROW & NO_ROW
