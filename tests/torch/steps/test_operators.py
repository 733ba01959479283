"""Each operator within a recurrence gives the loop's values and gradients."""

import functools

import pytest
import torch
from torch import distributions, nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize

from rnnprims.torch.steps import capture, plan
from tests.support import scans
from tests.support.scans import check, leaf

T, H = 3, 6


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, potential, threshold):
        ctx.save_for_backward(potential, threshold)
        return (potential > threshold).to(potential.dtype)

    @staticmethod
    def backward(ctx, gradient):
        potential, threshold = ctx.saved_tensors
        gradient = gradient.clone()
        gradient[(potential - threshold).abs() > 1] = 0
        return gradient, -gradient.sum(0)


class Clipped(torch.autograd.Function):
    """Its forward runs no operator, and its backward is not linear."""

    @staticmethod
    def forward(value, limit):
        return value

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.limit = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-ctx.limit, ctx.limit), None


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(result := value.exp())
        return result, value.sign()

    @staticmethod
    def backward(ctx, first, second):
        return first * ctx.saved_tensors[0] + 0.5 * second


def filled(h):
    result = torch.zeros(h.shape)
    result[:, :2] = h[:, 4:]
    result[:, 1:] += h[:, :5].tanh()
    result[:, 3] = 2.5
    return result


def changed_through_views(h):
    h = h * 1.5
    first, second = h[:, :4], h[:, 2:]
    first.mul_(0.5)
    second.add_(h[:, :4].clone().sin())
    return h + first.sum(1, keepdim=True)


def without_gradient(h):
    with torch.no_grad():
        gate = h.sigmoid()
    return h * gate + h.data.sin()


def heads(h):
    return h.view(len(h), 2, 3)


def swapped(h):
    return h.flip(1)


# Of h, which is (N, H), and of w, which has closed-over tensors and modules.
OPERATORS = {
    "arithmetic": lambda h, w: (
        (1 - h) * 3 / (2 + h * h) - torch.add(h, w.v, alpha=0.3) + torch.rsub(h, 2)
    ),
    "fused arithmetic": lambda h, w: (
        torch.addcmul(h, h, w.v, value=2).addcdiv(h, w.v.exp()).lerp(h.cos(), 0.3)
    ),
    "powers": lambda h, w: (
        h**2
        + h**3
        + (h.abs() + 1) ** -1.5
        + (h.abs() + 1) ** 0.3
        + 2**h
        + (h * h + 1) ** h.sin()
        + h**0
    ),
    "roots and logs": lambda h, w: (
        (a := h.abs() + 1).sqrt()
        + a.rsqrt()
        + a.log()
        + a.log1p()
        + a.log2()
        + a.log10()
        + a.reciprocal()
    ),
    "exponentials": lambda h, w: (
        h.exp()
        + h.expm1()
        + h.exp2()
        + h.sinh()
        + h.cosh()
        + h.logaddexp(w.v)
        + h.sigmoid().logit()
    ),
    "angles": lambda h, w: (
        h.sin() + h.cos() + (0.2 * h).tan() + (5 * h).atan() + h.erf() + h.erfc() + h.hypot(w.v)
    ),
    "inverses": lambda h, w: (
        h.atan2(w.v) + h.asinh() + (t := 0.9 * h.tanh()).asin() + 2 * t.acos() + t.atanh()
    ),
    "scaled attention": lambda h, w: F.scaled_dot_product_attention(h[:, None], w.memory, w.memory)[
        :, 0
    ],
    "rounding": lambda h, w: (
        h * (h.round() + h.floor() + h.ceil() + h.trunc() + h.sign())
        + h.frac()
        + h % 0.7
        + h.fmod(0.7)
    ),
    "bounds": lambda h, w: (
        h.clamp(-0.5, 0.5)
        + h.clamp(min=w.v)
        + h.clamp_max(0.1)
        + torch.max(h, w.v)
        + torch.min(h, h)
    ),
    "ramps": lambda h, w: (
        F.relu(h)
        + F.leaky_relu(h, 0.2)
        + F.elu(h, 0.7)
        + F.selu(h)
        + F.celu(h, 2)
        + F.prelu(h, w.v)
        + F.relu6(4 * h)
    ),
    "smooth ramps": lambda h, w: (
        F.gelu(h)
        + F.gelu(h, approximate="tanh")
        + F.silu(h)
        + F.mish(h)
        + F.softplus(h, 2, 1)
        + F.logsigmoid(h)
    ),
    "hard": lambda h, w: (
        F.hardtanh(h)
        + F.hardsigmoid(3 * h)
        + F.hardswish(3 * h)
        + F.hardshrink(h)
        + F.softshrink(h)
        + F.threshold(h, 0.1, 2)
    ),
    "soft": lambda h, w: F.softsign(h) + F.tanhshrink(h) + F.glu(h).repeat(1, 2),
    "corners": lambda h, w: (
        (z := h - h.detach()).abs()
        + z.relu()
        + z.clamp(0, 1)
        + F.hardtanh(z, 0, 1)
        + F.leaky_relu(z)
        + z.norm(dim=1, keepdim=True)
    ),
    "booleans": lambda h, w: (
        h * ((h > 0) & (h <= 1) | ~(h >= -1) ^ (h < w.v))
        + (h.round() == 0) * 0.5
        + (h.floor() != 1).to(h.dtype)
    ),
    "masks": lambda h, w: (
        h.masked_fill(h > 0.5, -2)
        + torch.where(w.v > 0, h, 0.3)
        + h * (h > 1).any(1, keepdim=True) * (h > -2).all(1)[:, None]
    ),
    "not finite": lambda h, w: (
        h.detach().log().nan_to_num(0.5) * h
        + h.detach().sqrt().isnan()
        + (1 / h.round().detach()).isinf()
    ),
    "integers": lambda h, w: h * ((3 * h).long() % 2 + (h > 0).sum(1, keepdim=True)),
    "sums": lambda h, w: (
        h * h.sum(1, keepdim=True)
        + h.mean(-1)[:, None]
        + h.var(1, keepdim=True)
        + h.std(1, unbiased=False)[:, None]
    ),
    "norms": lambda h, w: (
        F.normalize(h)
        + h.norm(1, 1, True)
        + torch.linalg.vector_norm(h, torch.inf, 1, True)
        + F.cosine_similarity(h, w.v[None])[:, None]
    ),
    "maxima": lambda h, w: (
        h * h.amax(1, True)
        + h.amin(1, True)
        + h.max(1).values[:, None]
        + h.min(1, True)[0]
        + h.relu().amin(1, True)
    ),
    "softmax": lambda h, w: (
        (300 * h).softmax(1)
        + h.log_softmax(-1)
        + h.logsumexp(1, True)
        + h.masked_fill(w.v > 0, -torch.inf).softmax(1)
    ),
    "softmax of many": lambda h, w: w.down(w.up(h).softmax(1)) + heads(h).softmax(2).flatten(1),
    "cumulative": lambda h, w: h.softmax(1).cumsum(1),
    "one hot": lambda h, w: (
        F.one_hot(h.argmax(1), H)
        + h
        + w.embedding(h.argmin(1))
        + torch.zeros_like(h).scatter_(1, h.argmax(1, True), 2.0)
    ),
    "layer norm": lambda h, w: (
        w.norm(h) + F.layer_norm(heads(h), (3,)).flatten(1) + F.rms_norm(h, (H,), w.v)
    ),
    "batch and group norm": lambda h, w: w.batch_norm(h) + F.group_norm(h, 2, w.v, w.v),
    "slices": lambda h, w: (
        torch.cat([h[:, 4:], h[:, 0, None], h[:, 1:4]], 1) * torch.stack(h.unbind(1)[::-1], 1)
    ),
    "shuffles": lambda h, w: (
        h.roll(1, 1) * swapped(h)
        + heads(h).transpose(1, 2).reshape(-1, H)
        + F.pad(h[:, ::2], (1, 2), value=0.5)
    ),
    "a long shuffle": lambda h, w: w.down(swapped(w.up(h))),
    "shuffled infinities": lambda h, w: (
        w.down(swapped((u := w.up(h)).masked_fill(u > 0, -torch.inf)).exp())
        + (h / h.round().abs()).detach()[:, w.order].cumsum(1).nan_to_num(1, 2, 3)
    ),
    "indices": lambda h, w: h[:, [1, 0, 5, 5, 2, 3]] * h.index_select(1, w.order),
    "rows last": lambda h, w: (w.m @ h.T + w.v[:, None]).tanh().T,
    "products": lambda h, w: (
        h @ w.m
        + torch.einsum("ni,ji->nj", h, w.m)
        + (h @ w.v)[:, None]
        + torch.addmm(w.v, h, w.m, beta=2, alpha=0.5)
    ),
    "a part of the weights": lambda h, w: (
        F.linear(h[:, :2], w.m[:, 4:], w.m[0]) + h @ (w.m * (w.m > 0))
    ),
    "heads": lambda h, w: (
        heads(h) @ w.m[:3, :3] + torch.einsum("nak,aku->nau", heads(h), w.m[:, :3].reshape(2, 3, 3))
    ).flatten(1),
    "an outer product": lambda h, w: ((h[:, :, None] * h.cos()[:, None]).tanh() @ h[:, :, None])[
        ..., 0
    ],
    "attention": lambda h, w: torch.einsum(
        "ns,nsh->nh", (w.memory @ h[..., None])[..., 0].softmax(1), w.memory
    ),
    "a constant for each row": lambda h, w: (
        h * w.memory[:, 0] + w.memory[:, 1, :1] + w.v.expand(len(h), H) + h.new_ones(h.shape)
    ),
    "a filled tensor": lambda h, w: filled(h),
    "in place": lambda h, w: (
        changed_through_views(h) + F.relu(h * 2, inplace=True) + (h + 1).pow_(2).sigmoid_()
    ),
    "no gradient": lambda h, w: without_gradient(h),
    "cells": lambda h, w: w.gru(h, h) + w.rnn(h, h) + sum(w.lstm(h, (h, h))),
    "a parametrisation": lambda h, w: w.normed(h) + h * torch.tensor(0.5) * float(w.v[0].detach()),
    "dropout and noise": lambda h, w: (
        F.dropout(h, 0.3)
        + torch.randn_like(h) * h
        + torch.rand(H)
        + torch.native_dropout(h, 0.5, True)[0]
    ),
    "draws from the state": lambda h, w: (
        torch.normal(h, h.exp()) + torch.normal(h, 0.3) + h * torch.bernoulli(h.sigmoid())
    ),
    "distributions": lambda h, w: (
        (d := distributions.Normal(h, h.exp())).rsample()
        + d.log_prob(d.sample()).tanh()
        + w.embedding(distributions.Categorical(logits=h).sample())
    ),
    "impossible paths": lambda h, w: (
        h + torch.logaddexp(*[h.detach().masked_fill(h > 0, -torch.inf)] * 2).exp()
    ),
    "tables": lambda h, w: h * w.m[h.topk(1).indices[:, 0]] + w.v[h.argmin(1) - H][:, None],
    "sorts": lambda h, w: (
        h.sort().values * h.argsort(1, True)
        + heads(h).sort(1, descending=True).values.flatten(1)
        + h.kthvalue(2).values[:, None] * h.kthvalue(H, 1, True).indices
    ),
    "a sort with ties": lambda h, w: (
        sum(h.relu().masked_fill(h > 1, torch.inf).sort(stable=True)).clamp(max=9)
        + h.masked_fill(h > 0, torch.nan).argsort(dim=1, descending=True, stable=True)
    ),
    "experts": lambda h, w: torch.zeros_like(h).scatter(
        1, (top := h.topk(2)).indices, top.values.softmax(1)
    ),
    "winners": lambda h, w: (
        h * (h >= h.topk(3).values[:, -1:]) + h.scatter(1, h.topk(2, largest=False).indices, 0.5)
    ),
    "equal indices": lambda h, w: (
        h.scatter_add(1, index := (h[:, :4] > 0).long(), h[:, 2:] ** 2)
        * h.scatter(1, index, h[:, 1:5])
    ),
    "losses": lambda h, w: (
        F.mse_loss(h, h.detach().flip(1), reduction="none")
        + F.cross_entropy(h, h.argmin(1), reduction="none", ignore_index=2)[:, None]
    ),
    "triangles": lambda h, w: ((h[..., None] * w.v).tril(-1) + h.diag_embed() @ w.m).sum(1),
    "edges": lambda h, w: F.pad(h[:, None, 2:], (1, 1), "reflect")[:, 0],
    "a best path": lambda h, w: (h[..., None] + w.m).max(1)[0] + (h[..., None] + w.m).logsumexp(1),
    "functions": lambda h, w: (
        Spike.apply(h, w.v)
        + 9 * Clipped.apply(h, 0.4)
        + torch.mul(*Pair.apply(h))
        + h @ Pair.apply(w.m / 4)[0]
    ),
    "whole periods": lambda h, w: (
        h + (n := h.detach().round()) % 0.1 + n // 0.1 + n.fmod(0.1) + (h % w.v) * h.fmod(w.v)
    ),
    "a table with infinities": lambda h, w: (
        h * w.m.masked_fill(w.m > 0.5, -torch.inf)[h.argmax(1)].exp()
        + w.m.index_select(0, h.argmin(1))
    ),
    "a product that ignores its start": lambda h, w: torch.addmm(h.detach().log(), h, w.m, beta=0),
    "running products": lambda h, w: h.relu().cumprod(1) + heads(h).prod(1).repeat(1, 2),
    "convolutions": lambda h, w: (
        F.conv1d(heads(h), w.m.view(6, 2, 3)[:2], w.v[:2], padding=2, dilation=2).flatten(1)
        + F.conv1d(heads(h), w.m.view(-1, 1, 2)[:6], stride=2, groups=2).flatten(1)
        + F.conv2d(heads(h)[:, None], w.m.view(4, 1, 3, 3)[:1], padding="same").flatten(1)
    ),
    "systems": lambda h, w: torch.cat(
        [
            torch.linalg.solve(
                h[:, :3, None] * w.m[:3, :3].triu(1)
                + w.m[3:, 3:].tril(-1)
                + w.m[0, :3].diag().flip(0),
                h[:, 3:],
            ),
            h[:, :4].view(-1, 2, 2).inverse().flatten(1)[:, :3],
        ],
        1,
    ).tanh(),
    "bilinear": lambda h, w: F.bilinear(h[:, :2], h[:, 3:], w.m.view(H, 2, 3), w.v),
    "float32": lambda h, w: h.float() + h,
}


def weights(batch):
    w = nn.Module()
    w.v, w.m, w.memory = (nn.Parameter(leaf(*shape)) for shape in ([H], [H, H], [batch, 4, H]))
    w.order, w.embedding = torch.randperm(H), nn.Embedding(H, H, padding_idx=1)
    w.up, w.down, w.norm = nn.Linear(H, 21), nn.Linear(21, H), nn.LayerNorm(H)
    w.gru, w.rnn, w.lstm = nn.GRUCell(H, H), nn.RNNCell(H, H), nn.LSTMCell(H, H)
    w.batch_norm, w.normed = nn.BatchNorm1d(H).eval(), parametrizations.weight_norm(nn.Linear(H, H))
    w.batch_norm.running_mean.normal_()
    return w


def check_operator(name, batch):
    w = weights(batch)

    def step(h, x):
        y = OPERATORS[name](h + x, w)
        return y.sin(), y

    check(step, leaf(batch, H), leaf(T, batch, H), w)


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("name", OPERATORS)
def test_the_program_of_an_operator(name):
    check_operator(name, H if len(name) % 2 else 4)


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("name", ["attention", "rows last", "heads", "a filled tensor", "indices"])
def test_a_single_row(name):
    check_operator(name, 1)


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("name", ["slices", "shuffles", "shuffled infinities", "cells", "heads"])
def test_moves_by_products_alone(name, monkeypatch):
    monkeypatch.setattr(capture, "plan_of", functools.partial(plan.StepPlan, cuts_freely=False))
    monkeypatch.setattr(capture, "_plans", {})
    monkeypatch.setattr(capture, "_rehearsals", {})
    check_operator(name, 3)


def test_a_stencil_that_would_be_cut_into_single_units():
    """The forward pass of connectionist temporal classification."""
    labels, skips = torch.randint(4, (3, 41)), torch.rand(3, 41) < 0.5

    def step(alpha, scores):
        padded = F.pad(alpha, (2, 0), value=-30)
        paths = torch.stack([alpha, padded[:, 1:-1], padded[:, :-2].masked_fill(skips, -30)])
        alpha = scores.gather(1, labels) + paths.logsumexp(0)
        return alpha, alpha.exp()

    check(step, leaf(3, 41), leaf(T, 3, 4))


@pytest.mark.usefixtures("without_kernels")
def test_a_memory_with_as_many_slots_as_rows():
    layer = nn.Linear(H, H)

    def step(memory, x):
        new = layer(memory.mean(1) + x[1]).tanh()
        return torch.where((torch.arange(T) == x[0])[:, None], new[:, None], memory), new

    check(step, leaf(T, T, H), (torch.arange(T), leaf(T, T, H)), layer)


@pytest.mark.parametrize("name", ["softmax of many", "functions", "rounding", "experts"])
def test_an_operator_on_the_kernels(name):
    check_operator(name, 4)


@pytest.mark.usefixtures("without_kernels")
def test_a_gpus_fused_cells_have_the_rules_of_the_plain_ones():
    """Their operators exist only on CUDA, so this library gives them kernels for the test."""
    lstm, gru = nn.LSTMCell(H, H), nn.GRUCell(H, H)

    def fused_lstm(of_x, of_h, c, *biases):
        i, f, g, o = (of_x + of_h + sum(biases)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c, of_x.clone()

    def fused_gru(of_x, of_h, h, *biases):
        return h.clone(), of_x.clone()  # a recording's values are not used

    def fused(h, x):
        sums = [
            (x @ m.weight_ih.T, h @ m.weight_hh.T, h, m.bias_ih, m.bias_hh) for m in (lstm, gru)
        ]
        first, second, _ = torch.ops.aten._thnn_fused_lstm_cell(*sums[0])
        return first + second + torch.ops.aten._thnn_fused_gru_cell(*sums[1])[0], None

    init, xs = leaf(4, H), leaf(T, 4, H)
    expected = scans.loop(lambda h, x: (sum(lstm(x, (h, h))) + gru(x, h), None), init, xs)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_thnn_fused_lstm_cell", fused_lstm, "CPU")
        library.impl("_thnn_fused_gru_cell", fused_gru, "CPU")
        torch.testing.assert_close(scans.scan(fused, init, xs)[0], expected[0])


@pytest.mark.usefixtures("without_kernels")
def test_a_cached_parametrisation_is_computed_once_and_stays_usable():
    layer, init, xs = weights(1).normed, leaf(4, H), leaf(T, 4, H)

    def step(h, x):
        return (layer(h) + x).tanh(), None

    def cached(*arguments):
        with parametrize.cached():
            return scans.scan(*arguments)[0] + layer.weight.sum()

    expected = scans.results(
        lambda *a: scans.loop(*a)[0] + layer.weight.sum(), step, init, xs, [*layer.parameters()]
    )
    for _ in range(3):
        scans.assert_close(
            scans.results(cached, step, init, xs, [*layer.parameters()]), expected, 1e-9
        )
        scans.scan(step, init, xs)


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("batch", [2, 3, H])
def test_noise_may_have_a_width_that_is_equal_to_the_batch(batch):
    def step(h, x):
        latents = distributions.OneHotCategoricalStraightThrough(logits=heads(h + x))
        return latents.rsample().flatten(1) + h * torch.rand(1, H).log(), latents.entropy()

    check(step, leaf(batch, H), leaf(T, batch, H))
