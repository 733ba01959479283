"""The nodes of a step that the carry both feeds and needs, as a cell's graph."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rnnprims.cells import TraceError, expr
from rnnprims.cells.derive import substituted
from rnnprims.cells.expr import Expr
from rnnprims.jax import rules
from rnnprims.jax.graph import CONSTANT, INPUT, STATE, JaxprGraph, JaxprNode, UnfusedError, of_some
from rnnprims.jax.values import MOST_GROUPS, RowTags, Supply, rows_of

_CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_CAST = "convert_element_type"
_PASSING = ("broadcast_in_dim", "pvary", _CAST, *rules.SAME)  # a literal stays one through these
_NOT_ELEMENTWISE = "has a gradient that does not work element by element"


class JaxprLowering:
    """Args:
        kinds: of the step's arguments.
        batch: N. Each leaf of the carry is taken as (N, the rest).
        joins: products of x and weights are the cell's, so that they can join the layer GEMM.

    Attributes:
        own: the variables that the cell computes. It takes all others from JAX.
    """

    def __init__(
        self, graph: JaxprGraph, kinds: dict[int, int], dtype: np.dtype, batch: int, joins: bool
    ) -> None:
        self.graph, self.dtype, self.values = graph, dtype, RowTags(batch)
        self._elementwise, self._joins = rules.elementwise(dtype.name), joins
        self._kinds, self._tags, self.own = dict(kinds), dict[int, Any](), set[int]()
        self._numbers: dict[int, float] = {}  # of variables that are one literal throughout
        self._in_rule = False

    def kind(self, var: int) -> int:
        return self._kinds.get(var, CONSTANT)

    def state(self, var: int) -> Expr:
        shape = self.graph.avals[var].shape
        rows = self.values.batch, math.prod(shape) // self.values.batch
        value = expr.load(Supply("state", rows[1], var, lambda array: array.reshape(rows)))
        self._tags[var] = self.values.tags(value, rows[1], shape)
        return value

    def _number(self, var: int) -> float | None:
        value = self.graph.fixed.get(var)
        if value is None or isinstance(value, jax.core.Tracer) or self.graph.avals[var].shape:
            return self._numbers.get(var)
        return float(value) if is_real(self.graph.avals[var].dtype) else None

    def is_number(self, var: int) -> bool:
        return self._number(var) is not None

    def tags(self, var: int) -> np.ndarray:
        if var not in self._tags:
            shape = self.graph.avals[var].shape
            node = self.graph.nodes[self.graph.makers[var]] if var in self.graph.makers else None
            if (number := self._number(var)) is not None:
                self._tags[var] = self.values.number(number, shape)
            elif node and node.name == "broadcast_in_dim":  # which JAX would write out in full
                self._apply(node)
            else:
                self._tags[var] = self.values.source(var, shape, self.kind(var) == INPUT)
        return self._tags[var]

    def lower(self, roots: Sequence[int]) -> None:
        for node in self.graph.ancestors(roots, self._tags.__contains__)[0]:
            kinds = [*map(self.kind, node.operands)]
            self._kinds |= dict.fromkeys(node.results, kind := max(kinds, default=CONSTANT))
            number = self._number(node.operands[0]) if node.name in _PASSING else None
            if number is not None and is_real(dtype := self.graph.avals[node.results[0]].dtype):
                self._numbers[node.results[0]] = float(np.array(number).astype(dtype))
            elif kind == STATE or (kind == INPUT and self._is_joined(node, kinds)):
                try:
                    self._check_types(node)
                    self._apply(node)
                except UnfusedError as error:
                    raise node.refusal(error) from None

    def _is_joined(self, node: JaxprNode, kinds: list[int]) -> bool:
        """A product of x and weights is, and so are the sums and slices of one."""
        avals = [self.graph.avals[var] for var in (*node.operands, *node.results)]
        if not self._joins or any(aval.dtype != self.dtype or not aval.size for aval in avals):
            return False
        if node.name != "dot_general":
            is_linear = node.name in ("add", "split", "slice", "transpose", "reshape")
            return is_linear and any(v in self.own and self.kind(v) for v in node.operands)
        summed, (shared, _) = node.eqn.params["dimension_numbers"]
        x, axes = avals[kinds.index(INPUT)], summed[kinds.index(INPUT)]
        has_rows = x.size == self.values.batch * math.prod(x.shape[axis] for axis in axes)
        return CONSTANT in kinds and has_rows and not shared

    def _check_types(self, node: JaxprNode) -> None:
        """A cell has one type of real number, and holds booleans in it. Any other type may only
        pass through, from x or from a boolean to a cast."""
        given, made = ([self.graph.avals[v] for v in side] for side in node[1:3])
        others = [aval.dtype for aval in given + made if aval.dtype not in (self.dtype, np.bool_)]
        passes = node.name in (*rules.MOVES, "select_n") or (
            node.name == _CAST and (made[0].dtype == self.dtype or given[0].dtype == np.bool_)
        )
        if others and not (passes and all(map(is_real, others))):
            raise UnfusedError(f"works on {others[0]}, in a recurrence of {self.dtype}")
        if not all(aval.size for aval in made):
            raise UnfusedError("makes an empty array")

    def _apply(self, node: JaxprNode) -> None:
        name, params, values = node.name, node.eqn.params, self.values
        found: Any
        if name in _CUSTOM:
            found = self._custom(node)
        elif name == "dot_general":
            found = self._product(node)
        elif name in rules.MOVES:
            found = rules.MOVES[name](*map(self.tags, node.operands), **params)
        elif name == "reduce_sum":
            found = self._total(self.tags(node.operands[0]), params["axes"])
        elif name in self._elementwise:
            taken = {key: params[key] for key in rules.PARAMETERS if key in params}
            rule = functools.partial(self._elementwise[name], **taken)
            found = values.map(rule, *map(self.tags, node.operands))
        else:
            raise UnfusedError("both reads the carry and feeds it, and no cell has that primitive")
        found = found if isinstance(found, list) else [found]
        self._tags.update(zip(node.results, map(np.asarray, found), strict=True))
        self.own.update(node.results)

    def _total(self, tags: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        return self.values.along_last(expr.total, 1, _as_factor(tags, axes)[0])[..., 0]

    def _product(self, node: JaxprNode) -> np.ndarray:
        """Each factor is taken as (heads, the free axes, K)."""
        axes = [*zip(*node.eqn.params["dimension_numbers"], strict=True)]
        shape, kinds = self.graph.avals[node.results[0]].shape, [*map(self.kind, node.operands)]
        heads = math.prod(shape[: len(axes[0][1])])
        if CONSTANT in kinds and (heads == 1 or self.values.batch != heads <= MOST_GROUPS):
            side = kinds.index(CONSTANT)
            data = _as_factor(self.tags(node.operands[1 - side]), *axes[1 - side])
            var, found = node.operands[side], []
            for head, tags in enumerate(data):
                layer = self._dense(
                    var, axes[side], head, math.prod(shape) // data[..., 0].size, tags
                )
                found.append(layer if side else np.moveaxis(layer, -1, 0))
            return np.reshape(found, shape)
        if math.prod(shape) > MOST_GROUPS * self.values.batch:
            raise UnfusedError("has no factor that all steps and rows share")
        left, right = (
            _as_factor(self.tags(v), *a) for v, a in zip(node.operands, axes, strict=True)
        )
        left, right = (each.reshape(heads, -1, each.shape[-1]) for each in (left, right))
        terms = self.values.map(Expr.__mul__, left[:, :, None], right[:, None])
        return self._total(terms, [3]).reshape(shape)

    def _dense(self, var: int, axes: Any, head: int, width: int, tags: np.ndarray) -> np.ndarray:
        def take(array: Any) -> Any:
            return _as_factor(array, *axes)[head].reshape(width, -1)

        weights = self.values.once((var, axes, head), lambda: Supply("dense", width, var, take))
        return self.values.along_last(lambda value: Expr("dense", (value,), weights), width, tags)

    def _custom(self, node: JaxprNode) -> list[np.ndarray]:
        """The function's own body, and JAX's pullback of it as the rule for its gradient."""
        avals, values = self.graph.avals, self.values
        callers, body = (*node.callers, node.eqn), node.eqn.params["call_jaxpr"]
        self.lower(results := self.graph.inline(body, node.operands, *callers))
        found = [*map(self.tags, results)]
        varies = [avals[v].dtype == self.dtype and not self.is_number(v) for v in node.operands]
        if self._in_rule or not any(varies):
            return found
        if len(found) > 1:
            raise UnfusedError("has several results")

        def pullback(gradient: Any, *operands: Any) -> Any:
            function, some = of_some(node.apply, operands, varies)
            return jax.vjp(function, *some)[1]([gradient])

        value, width, outer = values.whole(found[0])
        gradient, mark = self.graph.variable(avals[node.results[0]]), Expr("gradient")
        self._kinds[gradient] = STATE
        self._tags[gradient] = values.tags(mark, width, found[0].shape, outer)
        operands, self._in_rule, pairs = [gradient, *node.operands], True, []
        body = jax.make_jaxpr(pullback)(*(avals[var] for var in operands))
        slopes = self.graph.inline(body, operands, *callers)
        for var, slope in zip(itertools.compress(node.operands, varies), slopes, strict=True):
            if gradient not in self.graph.ancestors([slope], self._tags.__contains__)[1]:
                continue  # it gets no gradient
            if avals[var].shape != found[0].shape:
                raise UnfusedError(_NOT_ELEMENTWISE)
            self.lower([slope])
            source, rule = (
                values.gather(values.table(self.tags(v), outer))[0] for v in (var, slope)
            )
            pairs.append((source, functools.partial(substituted, rule, mark)))
        self._in_rule = False
        try:
            return [values.tags(expr.custom_gradient(value, *pairs), width, found[0].shape, outer)]
        except TraceError:
            raise UnfusedError(_NOT_ELEMENTWISE) from None

    def result(self, var: int, is_state: bool) -> tuple[Expr, int, int]:
        """As `RowTags.whole`. A new state has its rows first, as the old one has."""
        tags = self.tags(var)
        try:
            outer = 1 if is_state else self.values.outer(rows_of(tags))
            return *self.values.gather(self.values.table(tags, outer)), outer
        except UnfusedError as error:
            if var in self.graph.makers:
                raise self.graph.nodes[self.graph.makers[var]].refusal(error) from None
            raise TraceError(f"f: its carry {error}. Use jax.lax.scan.") from None


def is_real(dtype: Any) -> bool:
    """Neither complex nor a random key."""
    return any(
        jax.dtypes.issubdtype(dtype, kind) for kind in (jnp.bool_, jnp.integer, jnp.floating)
    )


def _as_factor(array: Any, summed: Sequence[int], shared: Sequence[int] = ()) -> Any:
    """With the `shared` axes as one before the others, and the `summed` ones as one after them."""
    free = [axis for axis in range(array.ndim) if axis not in (*shared, *summed)]
    heads = math.prod(array.shape[axis] for axis in shared)
    return array.transpose(*shared, *free, *summed).reshape(
        heads, *(array.shape[a] for a in free), -1
    )
