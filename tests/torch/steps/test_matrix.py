"""Steps whose carry has a matrix run on the kernels for an inner axis, and equal their loops."""

import pytest
import torch
import torch.nn.functional as F

from rnnprims.cells import TraceError
from rnnprims.torch import dispatch, matrix, scan
from tests.support.scans import assert_close, check, leaf, loop, tensors

T, N, H = 7, 3, 2


def delta_rule(K, V):
    def step(S, x):
        q, k, v, g, beta = x
        k = F.normalize(k, dim=-1)
        S = S * torch.exp(-F.softplus(g))[..., None, None]
        v = beta.sigmoid()[..., None] * (v - torch.einsum("nhk,nhkv->nhv", k, S))
        S = S + torch.einsum("nhk,nhv->nhkv", k, v)
        return S, F.rms_norm(0.3 * (q[:, :, None] @ S).squeeze(2), (V,))

    xs = leaf(T, N, H, K), leaf(T, N, H, K), leaf(T, N, H, V), leaf(T, N, H), leaf(T, N, H)
    return step, leaf(N, H, K, V), xs, []


def mamba(K, V):
    A_log, D, into = leaf(V, K), leaf(V), torch.nn.Linear(V, 2 * K)

    def step(h, x):
        (B, C), dt = into(x).chunk(2, 1), F.softplus(x).unsqueeze(-1)
        h = torch.exp(dt * -A_log.exp()) * h + dt * B.unsqueeze(1) * x.unsqueeze(-1)
        return h, torch.bmm(h, C.unsqueeze(-1))[..., 0] + D * x

    return step, leaf(N, V, K), leaf(T, N, V), [A_log, D, *into.parameters()]


def mlstm(K, V):
    def step(carry, x):
        (C, n, m), (q, k, v, i, f) = carry, x
        top = torch.maximum(F.logsigmoid(f) + m, i)
        i, f = (i - top).exp(), (F.logsigmoid(f) + m - top).exp()
        C = f[..., None] * C + i[..., None] * (v.unsqueeze(-1) @ k.unsqueeze(-2))
        n = f * n + i * k
        size = torch.maximum((n * q).sum(-1, keepdim=True).abs(), (-top).exp())
        return (C, n, top), (C @ q.unsqueeze(-1)).squeeze(-1) / size

    xs = leaf(T, N, H, K), leaf(T, N, H, K), leaf(T, N, H, V), leaf(T, N, H, 1), leaf(T, N, H, 1)
    return step, (leaf(N, H, V, K), leaf(N, H, K), leaf(N, H, 1)), xs, []


def rwkv7(K, V):
    bonus = leaf(H, 1, K)

    def step(S, x):
        (r, w, k, a), v = x["keys"].unbind(2), x["v"]
        a, new = F.normalize(a, dim=-1), v[..., None] @ k[:, :, None]
        S = S * w.sigmoid()[:, :, None] - (S @ a[..., None]) @ (0.5 * a[:, :, None]) + new
        return S, ((S + bonus * new) * r[:, :, None]).mean(-1).flatten(1)

    return step, leaf(N, H, V, K), {"keys": leaf(T, N, H, 4, K), "v": leaf(T, N, H, V)}, [bonus]


def several_queries(K, V):
    def step(S, x):
        q, k, v = x
        S = 0.9 * S + k[..., None] * (v - (k[..., None] * S).sum(2)).tanh()[..., None, :]
        return S, (S.repeat_interleave(2, 1) * q[..., None]).sum(2).softmax(1)

    return step, leaf(N, H, K, V), (leaf(T, N, 2 * H, K), leaf(T, N, H, K), leaf(T, N, H, V)), []


def shared_by_heads(K, V):
    """A running key and a clock, which all heads share."""

    def step(carry, x):
        (S, key, clock), (q, k, v) = carry, x
        key, clock = 0.5 * key.tanh() + k, clock + 1
        S = S * clock.sigmoid()[:, None, None, None] + key[:, None, :, None] * v[:, :, None]
        return (S, key, clock), (torch.einsum("nhkv,nqhk->nqhv", S, q), key)

    xs = leaf(T, N, 2, H, K), leaf(T, N, K), leaf(T, N, H, V)
    return step, (leaf(N, H, K, V), leaf(N, K), leaf(N)), xs, []


def odd_one(K, V):
    """A reset, a number for each step, a function of the state, and outputs of each shape."""

    def step(S, x):
        k, v, reset, rate = x
        S = torch.where(reset[:, None, None], 0.0, S)
        S = torch.baddbmm(torch.atan(S), k[:, :, None], v[:, None], beta=0.9, alpha=0.5)
        S = S * rate.sigmoid() + (S.detach() ** 2).sum(1, keepdim=True).clamp(max=1)
        return S, (S.transpose(1, 2), S.sum(1).sum(1), S.sum(2), S.amax(1))

    return step, leaf(N, K, V), (leaf(T, N, K), leaf(T, N, V), torch.rand(T, N) < 0.3, leaf(T)), []


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, limit):
        ctx.save_for_backward(x)
        ctx.limit = limit
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, g):
        g = g if ctx.limit is None else g.clamp(-ctx.limit, ctx.limit)
        return g / (1 + ctx.saved_tensors[0] ** 2), None


def spiking(K, V):
    """Functions of the matrix, of a sum, and of a key, whose gradient comes in parts."""

    def step(S, x):
        k = Spike.apply(x[0], None)[..., None]
        S = 0.9 * S + k * x[1][:, :, None] - Spike.apply(S - 1, 0.1)
        return S, Spike.apply((S * k).sum(2), 0.3)

    return step, leaf(N, H, K, V), (leaf(T, N, H, K), leaf(T, N, H, V)), []


def rotating(K, V):
    """A flat carry, and periodic functions of a matrix of inputs and of the state."""
    speeds = leaf(K, V)

    def step(flat, x):
        S = flat.view(N, K, V).sin() * torch.cos(x[1][:, None] * speeds) + x[0][..., None]
        return S.flatten(1), (S * x[0][..., None]).sum(1).cos()

    return step, leaf(N, K * V), (leaf(T, N, K), leaf(T, N, V)), [speeds]


@pytest.fixture
def returned(monkeypatch):
    """The shapes that the kernels return. No ordinary cell may run."""
    shapes, forward = set(), matrix._forward

    def noting(*arguments):
        results = forward(*arguments)
        shapes.update(result.shape for result in results)
        return results

    monkeypatch.setattr(matrix, "_forward", noting)
    monkeypatch.setattr(dispatch, "run", None)
    return shapes


@pytest.mark.parametrize(
    ("rule", "K", "V"),
    [
        (delta_rule, 5, 19), (mamba, 5, 19), (mamba, 3, 3), (mlstm, 3, 3), (rwkv7, 19, 19),
        (several_queries, 5, 19), (shared_by_heads, 5, 37), (spiking, 5, 19), (rotating, 8, 37),
    ],
)  # fmt: skip
def test_todays_rules_keep_no_state_for_each_step(rule, K, V, returned):
    step, init, xs, weights = rule(K, V)
    check(step, init, xs, weights)
    state = max(each.numel() for each in tensors(init))
    assert returned and all(2 * shape.numel() <= T * state for shape in returned)


def test_a_16_bit_reading_of_a_float32_state_keeps_no_state_for_each_step(returned):
    def step(S, x):
        S = 0.9 * S + x[0].float()[:, :, None] * x[1].float()[:, None]
        return S, (x[0][:, None] @ S.bfloat16())[:, 0]

    xs = leaf(T, N, 5).bfloat16(), leaf(T, N, 8).bfloat16()
    check(step, leaf(N, 5, 8).float(), xs, tolerance=2**-7)
    assert returned and all(shape.numel() <= T * N * 8 for shape in returned)


def test_large_integers_are_told_apart(returned):
    def step(S, x):
        return (S := S + (x[:, :, None] == x[:, None, :2])), S.sum(1)

    check(step, torch.zeros(N, 3, 2), 2**60 + torch.arange(T * N * 3).view(T, N, 3))


@pytest.mark.parametrize("rule", [mlstm, shared_by_heads, odd_one])
def test_in_reverse_and_with_lengths(rule, returned):
    check(*rule(5, 19), reverse=True, lengths=[4, 0, T])


def test_padding_is_not_read(returned):
    step, init, xs, _ = delta_rule(5, 19)
    padded = [x.detach().clone() for x in xs]
    for x in padded:
        x[2:, 0] = torch.nan

    def results(xs):
        xs = [x.requires_grad_() for x in xs]
        last, ys = scan(step, init, xs, lengths=[2, T, T])
        return last, ys, torch.autograd.grad(last.sum() + ys.square().sum(), [init, *xs])

    assert_close(results(padded), results(xs), 0)


def test_one_row_and_two_axes_of_heads_in_float32(returned):
    def step(S, x):
        S = 0.9 * S + x[0][:, :, None, :, None] * x[1][..., None, :]
        return S, (S * x[0][:, :, None, :, None]).sum(-2)

    init, *xs = (leaf(*s).float() for s in [(1, 2, 3, 4, 40), (T, 1, 2, 4), (T, 1, 2, 3, 40)])
    check(step, init, xs, tolerance=1e-5)


def test_a_second_derivative(returned):
    step, init, xs, _ = odd_one(2, 3)

    def twice(run):
        (slope,) = torch.autograd.grad(run(step, init, xs)[1][1].sum(), xs[0], create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), xs[1])

    assert_close(twice(scan), twice(loop), 1e-9)


def test_sums_along_both_axes_are_left_to_an_ordinary_cell(without_kernels, monkeypatch):
    def step(S, x):
        S = S + x[:, :, None] * x[:, None]
        return (S := S.tanh() - 0.1 * S.sum(1, keepdim=True) * S.sum(2, keepdim=True)), S.sum(1)

    monkeypatch.setattr(matrix, "_forward", None)
    check(step, leaf(N, 3, 3), leaf(T, N, 3))


def test_a_backward_that_is_not_linear_gets_the_whole_of_its_gradient():
    def step(S, x):
        return (S := S + Spike.apply(x, 0.1)[:, :, None] * x[:, None]), (S * x[:, :, None]).sum(1)

    check(step, leaf(N, 3, 3), leaf(T, N, 3))


def test_a_lost_phase_is_refused(returned):
    step, init, xs, _ = rotating(8, 37)
    with pytest.raises(TraceError, match="takes the sin of a number so large"):
        scan(step, init * 1e20, xs)


def test_y_may_read_an_empty_leaf(returned):
    def step(carry, x):
        S = carry[0] + x[:, :, None] * x[:, None, :2]
        return (S, carry[1]), (torch.cat([carry[1], S.sum(1)], 1), carry[1])

    check(step, (leaf(N, 3, 2), torch.zeros(N, 0)), leaf(T, N, 3))


def test_an_input_that_mixes_rows_is_refused_with_lengths(returned):
    def step(S, x):
        return (S := S + x.T[:, :, None] * x[:, None]), S.sum(1)

    check(step, leaf(3, 3, 3), leaf(T, 3, 3))
    with pytest.raises(TraceError, match="may mix the rows"):
        scan(step, leaf(3, 3, 3), leaf(T, 3, 3), lengths=[1, 2, 3])
