"""Splits a recording between the recurrence, which becomes a cell, and PyTorch.

PyTorch has what depends only on closed-over tensors. It also has, for all steps at once, whatever
of the rest does not depend on the carry, or feeds only y, unless that is cheaper within the cell.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnnprims.cells import expr, functions
from rnnprims.torch.steps import refusal, rules
from rnnprims.torch.steps.compound import Compound
from rnnprims.torch.steps.recording import (
    CONSTANT,
    GRADIENT,
    INPUT,
    STATE,
    AtenNode,
    Ref,
    StepRecorder,
    ancestors,
    getitem,
    name_of,
)
from rnnprims.torch.steps.refusal import Refusal, lost_phase
from rnnprims.torch.steps.rows import RowProof
from rnnprims.torch.steps.values import NO_ROW, Feed, RowValue, Values, rows_of

_EXACT = torch.bool, torch.int32, torch.int64  # whose arithmetic real numbers can follow
_SAME = rules.MOVES | {"detach", "custom"}  # these make no new numbers
_LINEAR = {"add": (2,), "sub": (2,), "neg": (1,), "mul": (1,), "div": (1,)}  # in so many gradients


class Lowering:
    """Attributes:
    states: for each leaf of the carry that has elements, its old and new values.
    outputs: by node, the value that the cell gives out, and the places of its units in the tensor.
    pinned: the numbers, by index, whose values the cell has compiled in.
    """

    def __init__(
        self,
        recording: StepRecorder,
        carry: Sequence[int],
        ys: Sequence[int],
        batch: int,
        device: Any,
        cuts_freely: bool,
    ) -> None:
        self._recording, self._device = recording, device
        self.nodes = nodes = recording.nodes
        is_wide = any(node.kind and node.dtype is torch.float64 for node in nodes)
        self.values = Values(batch, torch.float64 if is_wide else torch.float32, cuts_freely)
        self.pinned: dict[int, float] = {}
        self._elementwise = rules.elementwise(self.values.dtype)
        self._compound = Compound(self.values, self._pin)
        self._tags: dict[int, Any] = {}
        self._numbers: dict[int, Tensor] = {}
        self._seen: set[int] = set()
        self._unchanged: set[int] = set()  # nodes that pass their operand on

        live = ancestors(nodes, [*carry, *ys])
        self._backwards = {each[0]: each[1:] for each in recording.backwards}
        customs = [index for index in live if nodes[index].op == "custom"]
        slopes = [g for _, _, pairs in recording.backwards for _, g in pairs]
        self._recurrent = set(ancestors(nodes, [*carry, *customs, *slopes]))
        products = [nodes[i] for i in self._recurrent if name_of(nodes[i].op) in rules.PRODUCTS]
        factors = [index for node in products for index in node.operands()[-2:]]
        self._factors = set(
            ancestors(nodes, factors, lambda i: name_of(nodes[i].op) in rules.MOVES)
        )

        for index in carry:
            if nodes[index].dtype.is_complex:
                raise Refusal(*refusal.COMPLEX, recording.lines[index])
        old = {leaf: self._port("state", leaf) for leaf in range(len(carry)) if self._size(leaf)}
        self._lower(live)
        self.states = {
            leaf: (value, self._new_state(leaf, carry[leaf])) for leaf, value in old.items()
        }
        self.outputs: dict[int, tuple[RowValue, Tensor]] = {}
        self.after = ancestors(nodes, ys, self._is_left_to_torch)

    def _size(self, index: int) -> int:
        return self.nodes[index].shape.numel()

    def _located(self, error: Refusal, index: int) -> Refusal:
        error.lines = error.lines or self._recording.lines[index]
        return error

    def _new_state(self, leaf: int, index: int) -> RowValue:
        """A window that slides by a few units would be cut into pieces of that size."""
        try:
            old, new = (self.tags(i).reshape(self.values.batch, -1) for i in (leaf, index))
            shifts = (new[0] - old[0]).abs()
            slides = ((shifts > 0) & (shifts < len(shifts) / 8)).any()
            return self.values.gather(new, by_product=bool(slides))
        except Refusal as error:
            raise self._located(error, index) from None

    def _is_left_to_torch(self, index: int) -> bool:
        """Of a node that y needs. If the cell has it, it becomes an output."""
        if self.nodes[index].kind != STATE:
            return False
        if isinstance(tags := self._tags.get(index), Tensor) and tags.numel():
            with contextlib.suppress(Refusal):
                order = self.values.order(rows_of(tags))
                self.outputs[index] = self.values.gather(tags.flatten()[order]), order
        return index not in self.outputs

    def _port(self, role: str, index: int) -> RowValue:
        """Any axis of length N will do for the rows, since each use is checked."""
        shape, batch = self.nodes[index].shape, self.values.batch
        places = torch.arange(shape.numel()).view(shape)
        proof = RowProof(self.nodes, self._recording.lines, batch)
        if shape.count(batch) > 1 and batch > 1:
            with contextlib.suppress(Refusal):
                proof.follow(ancestors(self.nodes, [index]))
        axis = proof.axes[index].axis if index in proof.axes else shape.index(batch)
        order = places.movedim(axis, 0).reshape(batch, -1)
        value = self.values.add(role, order.shape[1], Feed(index, order))
        self._tags[index] = self.values.tags(value, order, shape)
        return value

    def tags(self, index: int) -> Any:
        """What the cell does not compute, it takes from PyTorch."""
        if index in self._tags:
            return self._tags[index]
        node = self.nodes[index]
        if node.shape is not None and not self._size(index):
            return torch.zeros(node.shape, dtype=torch.int64)
        if node.shape is None or node.kind > INPUT:
            raise Refusal("computes the carry from what we cannot hold", "Use a Python loop")
        if node.dtype.is_complex:
            raise Refusal(*refusal.COMPLEX)
        if node.op is torch.ops.aten.full.default and node.dtype.is_floating_point:
            self._tags[index] = self.values.of(self._operand(node.args[1])).expand(node.shape)
        elif node.kind == CONSTANT and self._is_move(node, rules.VIEWS):
            self._tags[index] = self._moved(node)
        elif node.kind == INPUT and self._leads_with_rows(index):
            self._port("input", index)
        else:
            self._tags[index] = self.values.source(Feed(index), node.shape)
        return self._tags[index]

    def _leads_with_rows(self, index: int) -> bool:
        """If not, its rows are found where it is used: a width may be equal to N."""
        shape, batch = self.nodes[index].shape, self.values.batch
        sources = (self.nodes[each] for each in ancestors(self.nodes, [index]))
        if not any(node.op == "draw" or (node.op == "x" and node.shape) for node in sources):
            return False  # it follows from numbers that all rows share
        if shape[:1] == (batch,):
            return self.nodes[index].op == "x" or len(shape) > 1
        return len(shape) > 2 and shape[:2] == (1, batch)

    def _operand(self, value: Any) -> Any:
        if type(value) is tuple:
            return [self._operand(each) for each in value]
        if type(value) is not Ref:
            return value
        if not value.is_number:
            return self.tags(value.index)
        if value.index not in self._numbers:
            self._numbers[value.index] = self.values.source(Feed(None, number=value.index), ())
        return self._numbers[value.index]

    def _pin(self, tags: Any) -> Any:
        for index in (index for index, each in self._numbers.items() if each is tags):
            return self.pinned.setdefault(index, self._recording.numbers[index])
        return tags

    def _lower(self, indices: list[int]) -> None:
        for index in indices:
            node = self.nodes[index]
            if (
                index in self._seen
                or index in self._tags
                or node.kind == CONSTANT
                or node.op == "carry"
            ):
                continue
            self._seen.add(index)
            is_optional = node.kind == INPUT or index not in self._recurrent
            try:
                if not is_optional or self._is_cheaper_in_cell(index):
                    self._tags[index] = self._rounded(index, self._apply(index))
                    self._guard(index)
            except Refusal as error:
                if not is_optional:
                    raise self._located(error, index) from None
            for *_, fault in self.values.guards:
                self._located(fault, index)

    def _rounded(self, index: int, tags: Any) -> Any:
        """What the loop holds in a narrower type than the cell's is rounded as it is there."""
        node, wide = self.nodes[index], self.values.dtype
        maker = self.nodes[node.args[0].index] if node.op is getitem else node
        is_single = node.dtype is torch.float32 and wide is torch.float64
        if not (is_single or rules.is_rounding(wide, node.dtype)) or self._is_move(maker, _SAME):
            return tags
        return self.values.map(functools.partial(_narrowed, wide, node.dtype, node), tags)

    def _guard(self, index: int) -> None:
        """Against what a cell's real numbers would get wrong."""
        node, values, name = self.nodes[index], self.values, name_of(self.nodes[index].op)
        whole = 1 / torch.finfo(values.dtype).eps
        if node.kind == GRADIENT:
            return
        if _is_integer(node) and name not in (*rules.MOVES, "argmax", "argmin", "where", "detach"):
            limits = torch.iinfo(node.dtype)
            low, high = max(limits.min - 1, -2 * whole), min(limits.max + 1, 2 * whole)
            error = Refusal(
                f"holds integers as {values.dtype}, and one is too large or is divided by 0",
                f"Keep them below {high:.0f}",
            )
            values.guard(error, lambda v: functions.outside(v, low, high), self._tags[index])
        elif name in rules.PERIODIC:
            error = lost_phase(name, values.dtype)
            periods = functools.partial(functions.has_lost_phase, whole)
            values.guard(error, periods, *self._operand(node.args))

    def _is_cheaper_in_cell(self, index: int) -> bool:
        """Elementwise work is. So is a product with x itself, which joins the layer GEMM."""
        node, name = self.nodes[index], name_of(self.nodes[index].op)
        operands = [self.nodes[each] for each in node.operands()]
        if name in rules.PERIODIC or any(map(_is_integer, (node, *operands))):
            return False
        if any(name_of(each.op) == "view_as_real" for each in operands):
            return False  # to take every other unit, the cell needs a product
        if node.kind == INPUT and not any(map(self._has_rows, node.operands())):
            return False
        if node.kind == INPUT and index in self._factors:
            return name in rules.VIEWS
        if node.kind == INPUT and name in ("mm", "addmm"):
            return operands[-1].kind == CONSTANT
        return name in self._elementwise or name in rules.MOVES

    def _has_rows(self, index: int) -> bool:
        if not (node := self.nodes[index]).kind or node.shape is None:
            return index in self._tags and node.shape is None
        return bool((rows_of(self.tags(index)) != NO_ROW).any())

    def _is_move(self, node: AtenNode, names: set[str]) -> bool:
        """It may widen a type, but not reinterpret or narrow one."""
        dtypes = {self.nodes[each].dtype for each in node.operands()} - {None}
        widens = "view" not in str(node.op) and node.dtype in (torch.float32, torch.float64)
        fits = (
            node.dtype in (None, each)
            or (widens and torch.promote_types(each, node.dtype) is node.dtype)
            for each in dtypes
        )
        return name_of(node.op) in names and all(fits)

    def _moved(self, node: AtenNode) -> Any:
        args = self._operand(node.args)
        if "view" in (name := name_of(node.op)) or "reshape" in name:
            return args[0].reshape(node.shape)
        if name == "overwritten":
            return node.op(*args[:2], *node.args[2:])
        if name == "getitem" and (args[1] >= len(args[0]) or args[0][args[1]] is None):
            raise Refusal("uses a result that we lack", refusal.AFTERWARDS)
        return node.op(*args, **dict(node.keywords))

    def _apply(self, index: int) -> Any:
        node, name = self.nodes[index], name_of(self.nodes[index].op)
        lacking = Refusal(
            f"computes the carry by {node.op}, which we lack, or lack with these arguments",
            "Write it with other operators, or use a Python loop",
        )
        if node.dtype and node.dtype.is_complex:
            raise Refusal(*refusal.COMPLEX)
        if name == "custom":
            return self._custom(index)
        if index in self._unchanged:
            return self.tags(node.operands()[0])
        if self._is_move(node, rules.MOVES):
            return self._moved(node)
        operands = [self.nodes[each] for each in node.operands()]
        args, keywords = self._operand(node.args), {k: self._operand(v) for k, v in node.keywords}
        is_bool, dtype = node.dtype is torch.bool, node.dtype or self.values.dtype
        if dtype.is_floating_point and dtype.itemsize == 1:
            raise lacking
        if name in ("_to_copy", "expand"):
            if keywords.get("device", self._device) != self._device:
                raise lacking
            is_cut = operands[0].dtype.is_floating_point and not dtype.is_floating_point
            name = "to_bool" if is_bool else "trunc" if is_cut else "same"
            args, keywords = [args[0].expand(node.shape)], {}
        elif not (dtype.is_floating_point or dtype in _EXACT) or (
            name[:3] in ("bit", "__a", "__o", "__x") and not is_bool
        ):
            raise lacking
        elif name == "add" and is_bool:
            name = "logical_or"
        elif name.endswith(("index", "index_put")) and any(o.dtype is torch.bool for o in operands):
            if name == "index" or len(args[1]) > 1 or args[2].numel() > 1 or any(args[3:]):
                raise lacking
            mask = args[1][0][(..., *[None] * (args[0].dim() - args[1][0].dim()))]
            name, args = "masked_fill", [args[0], mask, args[2]]
        if keywords.pop("dtype", None):  # a reduction that casts first
            if is_bool or (operands[0].dtype.is_floating_point and _is_integer(node)):
                raise lacking
            args[0] = self._rounded(index, args[0])
        if node.kind == GRADIENT and name not in self._elementwise:
            raise Refusal(
                f"has a custom Function whose backward applies {node.op} to its gradient",
                "Keep in the Function only what works element by element",
            )
        try:
            if name in self._elementwise:
                return self._map(name, node, args, keywords)
            if str(node.op).startswith("aten.") and hasattr(self._compound, name.lstrip("_")):
                return getattr(self._compound, name.lstrip("_"))(*args, **keywords)
        except TypeError as error:  # a form of the operator that its rule does not take
            raise lacking from error
        raise lacking

    def _map(self, name: str, node: AtenNode, args: list[Any], keywords: dict[str, Any]) -> Tensor:
        rule = self._elementwise[name]
        if name == "pow" and (type(power := node.args[1]) is not Ref or power.is_number):
            exponent = self._recording.numbers[power.index] if type(power) is Ref else power
            if by_products := functions.power_by_products(exponent):
                rule, args, _ = by_products, args[:1], self._pin(args[1])
        if rule is self._elementwise["pow"] and _is_integer(node):
            raise Refusal("takes powers of integers", "Use real numbers")
        given = dict(enumerate(args)) | keywords
        keys = [key for key, value in given.items() if isinstance(value, Tensor | int)]
        # In float64, the operands of the loop's float32 are rounded too, as are their gradients.
        sources: dict[Any, AtenNode] = {
            key: self.nodes[each.index]
            for key, each in enumerate(node.args)
            if type(each) is Ref and not each.is_number
        }

        def fit(value: Any, of: AtenNode | None) -> Any:
            if self.values.dtype is torch.float32 or torch.float32 not in (
                node.dtype,
                of and of.dtype,
            ):
                return value
            return _narrowed(torch.float64, torch.float32, of, value)

        def function(*values: expr.Expr) -> expr.Expr:
            bound = given | {k: fit(v, sources.get(k)) for k, v in zip(keys, values, strict=True)}
            result = rule(*(bound[i] for i in range(len(args))), **{k: bound[k] for k in keywords})
            result = expr.as_expr(result)
            return result + 0 if _is_integer(node) else result  # integers have no -0

        function(*map(expr.load, keys))  # now, so that a refusal has its line
        if name == "same" and self.values.dtype is torch.float32:
            return args[0]
        return self.values.map(function, *(given[key] for key in keys))

    def _custom(self, index: int) -> Tensor:
        values, shape = self.values, self.nodes[index].shape
        tags = self.tags(self.nodes[index].args[0].index)
        if index not in self._backwards:  # no gradient reaches it
            return tags
        slopes, pairs = self._backwards[index]
        order = values.order(rows_of(tags))
        gradient = values.add("gradient", order.shape[1])
        for slope in slopes:
            is_own, like = self.nodes[slope].args[0], self.nodes[slope].shape
            self._tags[slope] = (
                values.tags(gradient, order, shape) if is_own else values.of(0).expand(like)
            )
        args = [values.gather(tags.flatten()[order]), gradient]
        for source, result in pairs:
            like = self.nodes[source].shape
            self._put_off_sum(result, like)
            self._lower(
                steps := ancestors(self.nodes, [result], lambda i: self.nodes[i].kind > INPUT)
            )
            adds_up = self.nodes[result].kind == GRADIENT and all(map(self._is_linear, steps))
            fits = self.tags(result).shape == shape and _padded(like, shape) is not None
            if not fits or (len(slopes) > 1 and not adds_up):
                raise Refusal(
                    "has a custom Function that does not work element by element",
                    "Give it one result, of the shape of its inputs",
                )
            args += [
                values.gather(self.tags(i).expand(shape).flatten()[order]) for i in (source, result)
            ]
        return values.tags(values.add("custom", order.shape[1], None, *args), order, shape)

    def _put_off_sum(self, index: int, shape: torch.Size) -> None:
        """A backward may sum the gradient of an input of this shape that was broadcast, and then
        scale it. The cell sums it last."""
        passed: list[int] = []
        while (node := self.nodes[index]).kind == GRADIENT and node.shape.numel() == shape.numel():
            name, varying = name_of(node.op), [i for i in node.operands() if self.nodes[i].kind]
            if name == "sum":
                whole = self.nodes[varying[0]].shape
                dims = {*(node.args[1] if node.args[1:] and node.args[1] else range(len(whole)))}
                kept = [1 if {a, a - len(whole)} & dims else n for a, n in enumerate(whole)]
                self._unchanged.update([index, *passed] * (kept == _padded(shape, whole)))
            if name in ("view", "unsqueeze", "squeeze", "clone"):
                passed.append(index)
            elif not (
                name in _LINEAR
                and self._is_linear(index)
                and len(varying) == 1
                and (node.shape == shape or len(node.operands()) == 1)
            ):
                return
            index = varying[0]

    def _is_linear(self, index: int) -> bool:
        """So the gradients of a Function's results can be taken through it one at a time."""
        node, name = self.nodes[index], name_of(self.nodes[index].op)
        flags = [self.nodes[each].kind == GRADIENT for each in node.operands()]
        if node.kind != GRADIENT or not flags or name in rules.VIEWS:
            return True
        return sum(flags) in _LINEAR.get(name, ()) and (name != "div" or flags[0])


def _narrowed(wide: torch.dtype, narrow: torch.dtype, of: AtenNode | None, x: Any) -> expr.Expr:
    value = rules.narrowed(wide, narrow, x)
    return value if of and of.needs_grad else value.args[0]


def _is_integer(node: AtenNode) -> bool:
    return "int" in str(node.dtype)


def _padded(shape: torch.Size, whole: torch.Size) -> list[int] | None:
    """With as many axes as the whole, if it broadcasts to that."""
    sizes = [1] * (len(whole) - len(shape)) + [*shape]
    fits = len(sizes) == len(whole) and all(a in (1, b) for a, b in zip(sizes, whole, strict=True))
    return sizes if fits else None
