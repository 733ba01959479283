"""The ATen operators that work across units, in terms of maps, sums, maxima and products."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rnnprims import cells
from rnnprims.cells import clamp, exp, log, sigmoid, sqrt, tanh, where
from rnnprims.cells.expr import Expr
from rnnprims.cells.functions import (
    Rule,
    choose,
    equal,
    flag,
    outside,
    root,
    softplus,
    truth,
    with_slopes,
)
from rnnprims.torch.steps.refusal import OUT_OF_RANGE, Refusal
from rnnprims.torch.steps.rules import BILINEAR
from rnnprims.torch.steps.values import Feed, Values

_MOST_UNKNOWNS = 6  # of a system of equations. Each pair of them has code of its own
# Of a sort or a scatter. A sort's work grows as their cube, and at 32 a batch gains nothing.
_MOST_INDICES = 16


class Compound:
    """Each method has its operator's name. Tensors are tags, and so
    are Python's numbers; `number` gives the value of one, which the plan is then tied to."""

    def __init__(self, values: Values, number: Callable[[Any], Any]) -> None:
        self._values, self._map, self._number = values, values.map, number

    def _over(self, reduce: Rule, x: Tensor, dim: Any, keepdim: bool) -> Tensor:
        dims = [dim] if isinstance(dim, int) else dim or range(x.dim())
        dims = sorted(each % x.dim() for each in dims)
        result = reduce(x.movedim(dims, [*range(-len(dims), 0)]).flatten(-len(dims)))
        kept = [1 if axis in dims else size for axis, size in enumerate(x.shape)]
        return result.reshape(kept) if keepdim else result

    def sum(self, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        return self._over(self._values.total, x, dim, keepdim)

    def mean(self, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        total = self.sum(x, dim, keepdim)
        return self._map(operator.truediv, total, x.numel() / total.numel())

    def any(self, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        return self._map(truth, self.sum(self._map(truth, x), dim, keepdim))

    def all(self, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        zeros = self.any(self._map(lambda v: 1 - truth(v), x), dim, keepdim)
        return self._map(lambda v: 1 - v, zeros)

    def var_mean(
        self, x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False
    ) -> Any:
        mean = self.mean(x, dim, True)
        total = self.sum(self._map(lambda v, m: (v - m) ** 2, x, mean), dim, keepdim)
        count, lost = x.numel() / total.numel(), 1 if correction is None else correction
        return self._map(lambda v, c: v / cells.maximum(count - c, 0), total, lost), mean.reshape(
            total.shape
        )

    def var(self, *args: Any, **keywords: Any) -> Tensor:
        return self.var_mean(*args, **keywords)[0]

    def std_mean(self, *args: Any, **keywords: Any) -> Any:
        variance, mean = self.var_mean(*args, **keywords)
        return self._map(root, variance), mean

    def std(self, *args: Any, **keywords: Any) -> Tensor:
        return self.std_mean(*args, **keywords)[0]

    def linalg_vector_norm(self, x: Tensor, order: Any = 2, *args: Any) -> Tensor:
        if (order := self._number(order)) == math.inf:
            return self.amax(self._map(abs, x), *args)
        if order not in (1, 2):
            raise Refusal(f"takes a norm of order {order}", "Use 1, 2 or infinity")
        total = self.sum(self._map(abs if order == 1 else lambda v: v * v, x), *args)
        return total if order == 1 else self._map(root, total)

    def _ranks(self, x: Tensor) -> Tensor:
        """Finite numbers in the order of x. A finite x is halved, which leaves room for the
        infinities, and above them for a NaN."""
        most = torch.finfo(self._values.dtype).max
        return self._map(lambda v: where(v <= v, clamp(v / 2, -0.75 * most, 0.75 * most), most), x)

    def _ranks_and_top(self, x: Tensor, dim: Any) -> tuple[Tensor, Tensor]:
        return (ranks := self._ranks(x)), self._over(self._values.peak, ranks, dim, True)

    def _peak(self, x: Tensor, dim: Any) -> Tensor:
        """The largest, with no gradient. A NaN counts as an infinity."""
        return self._map(lambda rank: 2 * rank, self._ranks_and_top(x, dim)[1])

    def amax(self, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        """Equal maxima share the gradient."""
        ranks, top = self._ranks_and_top(x, dim)
        hits, most = (
            self._map(lambda v, p: flag(v >= p), ranks, top),
            torch.finfo(self._values.dtype).max,
        )
        total, count = (self.sum(t, dim, keepdim) for t in (self._map(choose, hits, x, 0), hits))
        return self._map(
            lambda p, t, n: with_slopes(where(p < most, 2 * p, math.nan), (t, 1 / n)),
            top.reshape(total.shape), total, count,
        )  # fmt: skip

    def amin(self, x: Tensor, *args: Any) -> Tensor:
        return self._map(operator.neg, self.amax(self._map(operator.neg, x), *args))

    def _places(self, x: Tensor, dim: int) -> Tensor:
        return self._values.fixed(torch.arange(x.shape[dim]).view(-1, *[1] * (~dim % x.dim())))

    def _check(self, index: Tensor, size: int, error: type[Exception]) -> None:
        self._values.guard(Refusal(*OUT_OF_RANGE, (), error), lambda i: outside(i, -1, size), index)

    def argmax(self, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        x, dim = (x.flatten(), 0) if dim is None else (x, dim)
        places, last = self._places(x, dim), x.shape[dim]
        ranks, top = self._ranks_and_top(x, dim)
        first = self._map(lambda v, p, i: where(v >= p, -i, -last), ranks, top, places)
        return self._map(abs, self._over(self._values.peak, first, dim, keepdim))

    def argmin(self, x: Tensor, *args: Any) -> Tensor:
        return self.argmax(self._map(operator.neg, x), *args)

    def max(self, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return self.amax(x)
        index = self.argmax(x, dim, True)
        return [t if keepdim else t.squeeze(dim) for t in (self._pick(x, dim, index), index)]

    def min(self, x: Tensor, *args: Any) -> Any:
        found = self.max(self._map(operator.neg, x), *args)
        return (
            [self._map(operator.neg, found[0]), found[1]]
            if args
            else self._map(operator.neg, found)
        )

    def topk(self, x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: bool) -> Any:
        if k == 1:
            return (self.max if largest else self.min)(x, dim, True)
        return self._at_positions(x, dim, torch.arange(k), largest)

    def sort(self, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
        return self._at_positions(x, dim, torch.arange(x.shape[dim]), descending)

    def kthvalue(self, x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
        found = self._at_positions(x, dim, torch.tensor([k - 1]), False)
        return [t if keepdim else t.squeeze(dim) for t in found]

    def _at_positions(self, x: Tensor, dim: int, positions: Tensor, descending: bool) -> Any:
        """The values and indices at these positions in a stable sort. A unit's position is the
        number of those that come before it."""
        if not len(positions):
            return [x.narrow(dim, 0, 0)] * 2
        if (size := x.shape[dim]) > _MOST_INDICES:
            raise Refusal(
                f"sorts {size} units", f"Sort up to {_MOST_INDICES}, or use a Python loop"
            )
        x, count = x.movedim(dim, -1), len(positions)
        fixed, repeated = self._values.fixed, self._values.repeated

        def precedes(other: Expr, own: Expr, is_earlier: Expr) -> Expr:
            low, high = (own, other) if descending else (other, own)
            return choose(is_earlier, flag(low <= high), flag(low < high))

        ranks = self._map(cells.stop_gradient, self._ranks(x))
        pairs = (repeated(ranks, axis, size, is_finite=True) for axis in (-2, -1))
        before = self._map(precedes, *pairs, fixed(torch.ones(size, size).tril(-1)))
        own = self._map(cells.stop_gradient, self._values.total(before, is_finite=True))
        hits = self._map(equal, repeated(own, -2, count, is_finite=True), fixed(positions[:, None]))
        values = self._map(choose, hits, repeated(x, -2, count), 0)
        indices = self._map(choose, hits, self._places(x, -1), 0)
        found = self._values.total(values), self._values.total(indices, is_finite=True)
        return [each.movedim(-1, dim) for each in found]

    def _pick(self, x: Tensor, dim: int, index: Tensor) -> Tensor:
        """One element along the axis, at an index that is in range."""
        hits = self._map(equal, index, self._places(x, dim))
        return self.sum(self._map(choose, hits, x, 0), dim, True)

    def gather(self, x: Tensor, dim: int, index: Tensor) -> Tensor:
        x, index = x.movedim(dim, -1), index.movedim(dim, -1)
        self._check(index, x.shape[-1], RuntimeError)
        x = x[tuple(map(slice, index.shape[:-1]))][..., None, :]
        return self._pick(x, -1, index[..., None])[..., 0].movedim(-1, dim)

    def scatter(self, x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
        """Of equal indices the last is written, but each gets the gradient, as in PyTorch."""

        def written(old: Expr, writes: list[tuple[Expr, Expr]]) -> Expr:
            value = old
            for new, hit in writes:
                value = choose(hit, new, value)
            return with_slopes(value, (old, equal(sum(hit for _, hit in writes), 0)), *writes)

        return self._scatter(written, x, dim, index, source)

    def scatter_add(self, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
        def added(old: Expr, writes: list[tuple[Expr, Expr]]) -> Expr:
            return sum((choose(hit, new, 0) for new, hit in writes), old)

        return self._scatter(added, x, dim, index, source)

    def _scatter(self, merge: Rule, x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
        """`merge` takes an element, and each new one with whether it goes there."""
        if not index.numel():
            return x
        count, source = index.shape[dim], self._values.of(source)
        if count > _MOST_INDICES or index.select(dim, 0).shape != x.select(dim, 0).shape:
            what = f"scatters to a part of a tensor, or over {_MOST_INDICES} units along an axis"
            raise Refusal(what, "Use torch.where")
        self._check(index, x.shape[dim], RuntimeError)
        source = source[tuple(map(slice, index.shape))] if source.dim() else source

        def merged(old: Expr, place: Expr, *given: Expr) -> Expr:
            hits = (equal(each, place) for each in given[:count])
            return merge(old, [*zip(given[count:], hits, strict=True)])

        columns = *index.split(1, dim), *source.expand(index.shape).split(1, dim)
        return self._map(merged, x, self._places(x, dim), *columns)

    def embedding(self, weight: Tensor, index: Tensor, padding: int = -1, *flags: bool) -> Tensor:
        if any(flags):
            raise Refusal("has a sparse or scaled embedding", "Use a plain one")
        self._check(index, len(weight), IndexError)
        hits = self._map(equal, index.reshape(-1, 1), self._places(weight.T, 1))
        rows = self._values.look_up(functools.partial(self.mm, hits), weight).view(*index.shape, -1)
        if padding < 0:
            return rows
        return self._map(
            lambda v, i: choose(equal(i, padding), cells.stop_gradient(v), v),
            rows,
            index[..., None],
        )

    def index_select(self, x: Tensor, dim: int, index: Tensor, wraps: bool = False) -> Tensor:
        """By a matrix that PyTorch makes of the indices at each call."""
        if dim % x.dim() == 0 and self._values.feed_of(x) and not self._values.feed_of(index):
            index = self._map(lambda i: where(i < 0, i + len(x), i), index) if wraps else index
            return self.embedding(x.reshape(len(x), -1), index).view(*index.shape, *x.shape[1:])
        feed: Any = self._values.feed_of(index)
        size = x.shape[dim]
        if not feed or index.dim() > 1 or (dim % x.dim() == 0 and size == self._values.batch > 1):
            raise Refusal("picks rows, or units that change from step to step", "Use torch.gather")

        def matrix(indices: Tensor) -> Tensor:
            eye, flat = (
                torch.eye(size, device=indices.device),
                indices.flatten()[feed.index.flatten()],
            )
            return eye[flat] if wraps else eye.index_select(0, flat)

        chosen = self._values.source(Feed(feed.node, prepare=matrix), (index.numel(), size))
        return self._along(x, dim, chosen.T)

    def index(self, x: Tensor, indices: Any) -> Tensor:
        if any(each is not None for each in indices[:-1]):
            raise Refusal("indexes by several tensors", "Use torch.gather")
        return self.index_select(x, len(indices) - 1, indices[-1], True)

    def _along(self, x: Tensor, dim: int, matrix: Tensor) -> Tensor:
        x = x.movedim(dim, -1)
        rows = x.reshape(-1, x.shape[-1])
        rows = self._values.sparing_infinities(self._map, lambda v: self.mm(v, matrix), rows)
        return rows.view(*x.shape[:-1], -1).movedim(-1, dim)

    def cumsum(self, x: Tensor, dim: int) -> Tensor:
        return self._along(
            x, dim, self._values.fixed(torch.ones(x.shape[dim], x.shape[dim]).triu())
        )

    def cumprod(self, x: Tensor, dim: int) -> Tensor:
        """Each round doubles the number of factors."""
        x = x.movedim(dim, -1)
        for level in range((x.shape[-1] - 1).bit_length()):
            earlier = self.constant_pad_nd(x, (2**level, -(2**level)), 1)
            x = self._map(operator.mul, x, earlier)
        return x.movedim(-1, dim)

    def prod(self, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        return self._over(lambda v: self.cumprod(v, -1)[..., -1], x, dim, keepdim)

    def logsumexp(self, x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
        def term(v: Expr, p: Expr) -> Expr:
            return exp(where(abs(p) < math.inf, v - p, where(v <= v, 0, v)))

        total = self.sum(self._map(term, x, peak := self._peak(x, dim)), dim, keepdim)
        return self._map(lambda t, p: log(t) + p, total, peak.reshape(total.shape))

    def log_softmax(self, x: Tensor, dim: int, widens: bool) -> Tensor:
        x = self._map(operator.sub, x, self._peak(x, dim))
        return self._map(lambda v, t: v - log(t), x, self.sum(self._map(exp, x), dim, True))

    def softmax(self, x: Tensor, dim: int, widens: bool) -> Tensor:
        x = self._map(lambda v, p: exp(v - p), x, self._peak(x, dim))
        return self._map(operator.truediv, x, self.sum(x, dim, True))

    def safe_softmax(self, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
        """Attention's, which is 0 where all is masked."""
        x = self._map(lambda v, p: exp(v - where(p > -math.inf, p, 0)), x, self._peak(x, dim))
        return self._map(lambda v, t: v / where(t <= 0, 1, t), x, self.sum(x, dim, True))

    def scaled_dot_product_flash_attention_for_cpu(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: Any = 0, is_causal: bool = False, *,
        attn_mask: Any = None, scale: Any = None, diagonal: int = 0,
    ) -> Any:  # fmt: skip
        """Each is (N, heads, places, units), but k and v may have fewer heads. The mask adds."""
        if self._number(dropout):
            raise Refusal("drops out within a fused attention", "Use sdpa_kernel(SDPBackend.MATH)")
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1).flatten(0, 1) for t in (k, v))
        scores = self.bmm(q.flatten(0, 1), k.mT).unflatten(0, q.shape[:2])
        scores = self._affine(scores, q.shape[3] ** -0.5 if scale is None else scale, attn_mask)
        if is_causal:
            scores = self._filled(torch.tril, scores, diagonal, value=-math.inf)
        return [self.bmm(self.safe_softmax(scores, -1).flatten(0, 1), v).unflatten(0, q.shape[:2])]

    def scaled_dot_product_flash_attention(self, *args: Any, scale: Any = None) -> Any:
        """A GPU's, whose causal mask ends in the lower right corner."""
        flash, last = self.scaled_dot_product_flash_attention_for_cpu, args[1].shape[2]
        return flash(*args[:5], scale=scale, diagonal=last - args[0].shape[2])

    def scaled_dot_product_efficient_attention(self, *args: Any, scale: Any = None) -> Any:
        flash = self.scaled_dot_product_flash_attention_for_cpu
        return flash(*args[:3], *args[5:], attn_mask=args[3], scale=scale)

    scaled_dot_product_cudnn_attention = scaled_dot_product_efficient_attention

    def _affine(self, x: Tensor, gain: Any, shift: Any) -> Tensor:
        x = x if gain is None else self._map(operator.mul, x, gain)
        return x if shift is None else self._map(operator.add, x, shift)

    def fused_rms_norm(self, x: Tensor, shape: Any, gain: Any, eps: Any) -> Any:
        squares = self.mean(self._map(lambda v: v * v, x), range(-len(shape), 0), True)
        eps = torch.finfo(self._values.dtype).eps if eps is None else eps
        factor = self._map(lambda v, e: 1 / sqrt(v + e), squares, eps)
        return self._affine(self._map(operator.mul, x, factor), gain, None), factor

    def native_layer_norm(self, x: Tensor, shape: Any, gain: Any, shift: Any, eps: Any) -> Any:
        mean = self.mean(x, range(-len(shape), 0), True)
        y, factor = self.fused_rms_norm(self._map(operator.sub, x, mean), shape, gain, eps)
        return self._affine(y, None, shift), mean, factor

    def native_group_norm(self, x: Tensor, gain: Any, shift: Any, *sizes: Any) -> Any:
        rows, _, _, groups, eps = sizes
        y = self.native_layer_norm(x.reshape(rows, groups, -1), [1], None, None, eps)[0]
        return [self._affine(y.view(x.shape), *_by_channel(x, gain, shift))]

    def native_batch_norm(self, x: Tensor, *args: Any) -> Any:
        gain, shift, mean, variance = _by_channel(x, *args[:4])
        if args[4]:  # from the batch's own statistics
            variance, mean = self.var_mean(x, [0, *range(2, x.dim())], 0, True)
        y = self._map(lambda v, m, s, e: (v - m) / sqrt(s + e), x, mean, variance, args[6])
        return [self._affine(y, gain, shift)]

    cudnn_batch_norm = native_batch_norm

    def bmm(self, a: Tensor, b: Tensor) -> Tensor:
        return self._values.product(a, b)

    def mm(self, a: Tensor, b: Tensor) -> Tensor:
        """Either may be a vector."""
        left, right = a if a.dim() > 1 else a[None], b if b.dim() > 1 else b[:, None]
        return self.bmm(left[None], right[None]).reshape((*a.shape[:-1], *b.shape[1:]))

    mv = dot = mm

    def addmm(self, x: Tensor, a: Tensor, b: Tensor, beta: Any = None, alpha: Any = None) -> Tensor:
        product = self.bmm(a, b) if a.dim() == 3 else self.mm(a, b)
        x = x.expand(product.shape)
        if beta is not None:  # with 0, it does not read x
            x = self._map(lambda v, b: where(abs(b) <= 0, 0, v * b), x, beta)
        return self._affine(product, alpha, x)

    addmv = baddbmm = addmm

    def trilinear(self, *args: Any) -> Tensor:
        """As nn.Bilinear calls it."""
        (a, weight, b), axes = args[:3], args[3:7]
        if tuple(map(tuple, axes)) != BILINEAR:
            raise TypeError
        pairs = self._map(operator.mul, a[:, :, None], b[:, None])
        return self.mm(pairs.flatten(1), weight.flatten(1).T)

    def convolution(self, x: Tensor, weight: Tensor, bias: Any, *args: Any) -> Tensor:
        """A product for each place."""
        strides, padding, dilations, is_transposed, _, groups = args
        if is_transposed:
            raise TypeError
        rank = x.dim() - 2
        strides, padding, dilations = ((each * rank)[:rank] for each in args[:3])
        x = self.constant_pad_nd(x, [size for size in padding[::-1] for _ in "lr"])
        for axis, (size, stride, gap) in enumerate(
            zip(weight.shape[2:], strides, dilations, strict=True)
        ):
            x = x.unfold(2 + axis, (size - 1) * gap + 1, stride)[..., ::gap]
        x = x.movedim(1, 1 + rank)  # (N, places, channels, window)
        matrices = weight.reshape(groups, len(weight) // groups, -1).mT
        y = self.bmm(x.reshape(-1, groups, matrices.shape[1]).transpose(0, 1), matrices)
        y = y.transpose(0, 1).reshape(*x.shape[: 1 + rank], -1)
        return self._affine(y, None, bias).movedim(-1, 1)

    def linalg_solve_ex(
        self, a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False
    ) -> Any:
        """Gauss-Jordan elimination, with partial pivoting. The last result is PyTorch's `info`."""
        size, is_vector = a.shape[-1], b.dim() == 1 or b.shape == a.shape[:-1]
        if size > _MOST_UNKNOWNS or check_errors or not left:
            raise TypeError
        b = b[..., None] if is_vector else b
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        rest, info = torch.cat([t.expand(*batch, -1, -1) for t in (a, b)], -1), self._values.of(0)
        for k in range(size):  # which drops the first column
            pivot, others = rest[..., k : k + 1, :], []
            for row in range(k + 1, size):
                pair = pivot, rest[..., row : row + 1, :]
                swaps = self._map(lambda p, r: flag(abs(r) > abs(p)), *(t[..., :1] for t in pair))
                pivot = self._map(choose, swaps, *pair[::-1])
                others.append(self._map(choose, swaps, *pair))
            info = self._map(
                lambda i, p, k=k: choose(i, i, equal(p, 0) * (k + 1)), info, pivot[..., 0, 0]
            )
            pivot = self._map(operator.truediv, pivot[..., 1:], pivot[..., :1])
            rows = [
                self._map(lambda r, f, p: r - f * p, row[..., 1:], row[..., :1], pivot)
                for row in (*rest.split(1, -2)[:k], *others)
            ]
            rest = torch.cat([*rows[:k], pivot, *rows[k:]], -2)
        return rest[..., 0] if is_vector else rest, None, None, info

    def linalg_inv_ex(self, a: Tensor, check_errors: bool = False) -> Any:
        identity = self._values.fixed(torch.eye(a.shape[-1])).expand(a.shape)
        return self.linalg_solve_ex(a, identity, True, check_errors)[::3]

    def mse_loss(self, x: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
        """The reductions are "none", "mean" and "sum"."""
        losses = self._map(lambda v, t: (v - t) ** 2, x, target)
        return (self.mean, self.sum)[reduction - 1](losses) if reduction else losses

    def nll_loss_forward(
        self, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int
    ) -> Any:
        if weight is not None or reduction:
            raise TypeError
        counts = self._map(lambda t: 1 - equal(t, ignored), target)
        self._check(self._map(choose, counts, target, 0), x.shape[-1], IndexError)
        picked = self._pick(x, -1, target[..., None])[..., 0]
        return [self._map(lambda c, v: choose(c, -v, 0), counts, picked)]

    def glu(self, x: Tensor, dim: int = -1) -> Tensor:
        return self._map(lambda a, b: a * sigmoid(b), *x.chunk(2, dim))

    def log_sigmoid_forward(self, x: Tensor) -> Any:
        return [self._map(lambda v: 0 - softplus(-v), x)]

    def _filled(self, move: Any, x: Tensor, *args: Any, value: Any = 0) -> Tensor:
        """`move` puts zeros among the elements, and `value` takes their place."""
        moved = move(x + 1, *args) - 1
        return torch.where(moved < 0, self._values.of(value), moved)

    def constant_pad_nd(self, x: Tensor, pad: Any, value: Any = 0) -> Tensor:
        return self._filled(torch.constant_pad_nd, x, pad, value=value)

    tril = functools.partialmethod(_filled, torch.tril)
    triu = functools.partialmethod(_filled, torch.triu)
    diag_embed = functools.partialmethod(_filled, torch.diag_embed)

    def thnn_fused_lstm_cell(self, of_x: Tensor, of_h: Tensor, c: Tensor, *biases: Any) -> Any:
        for term in of_h, *biases:
            of_x = self._affine(of_x, None, term)
        i, f, g, o = of_x.chunk(4, 1)
        c = self._map(lambda i, f, g, c: sigmoid(f) * c + sigmoid(i) * tanh(g), i, f, g, c)
        return self._map(lambda o, c: sigmoid(o) * tanh(c), o, c), c

    def thnn_fused_gru_cell(self, of_x: Tensor, of_h: Tensor, h: Tensor, *biases: Any) -> Any:
        sums = (
            self._affine(s, None, b)
            for s, b in zip((of_x, of_h), (*biases, None, None), strict=False)
        )

        def new(h: Expr, r: Expr, z: Expr, n: Expr, r_h: Expr, z_h: Expr, n_h: Expr) -> Expr:
            candidate = tanh(n + sigmoid(r + r_h) * n_h)
            return candidate + sigmoid(z + z_h) * (h - candidate)

        return [self._map(new, h, *(gate for each in sums for gate in each.chunk(3, 1)))]

    def mkldnn_rnn_layer(self, x: Tensor, *args: Any) -> Any:
        """nn.LSTM on a sequence within the step, which is as a rule one step long."""
        (w, u, *biases, h, c, reverse), has_biases = args[:7], args[11]
        shape, outputs = h.shape, []
        h, c = h.reshape(shape[-2:]), c.reshape(shape[-2:])
        for row in x.flip(0) if reverse else x:
            h, c = self.thnn_fused_lstm_cell(
                self.mm(row, w.T), self.mm(h, u.T), c, *biases * has_biases
            )
            outputs.append(h)
        return torch.stack(outputs[::-1] if reverse else outputs), h.view(shape), c.view(shape)


def _by_channel(x: Tensor, *vectors: Any) -> list[Any]:
    return [v if v is None else v.reshape(-1, *[1] * (x.dim() - 2)) for v in vectors]
