"""With lengths, rows stay apart or the step is refused, and no padding reaches a result."""

import pytest
import torch
from torch import distributions, nn
from torch.nn import functional as F

from rnnprims.cells import TraceError
from rnnprims.torch import scan
from tests.support import scans
from tests.support.scans import assert_close, check, leaf, results

T, N = 4, 4  # N is the width too, so shapes alone would not tell rows from units
LENGTHS = [2, 0, 3, 1]
EMITTED = pytest.mark.usefixtures("without_kernels")


def written(v):
    result = torch.zeros(N, N)
    result[:, 1:] = v[:, :3].lgamma()
    result[result > 1] = 0.5
    return result.cumsum_(1)


def spread(v):
    return v.exp().diag_embed() + 0.01


# Of v, which is (N, N), and of w, which has closed-over tensors.
MIXING = {
    "a product": lambda v, w: w.m @ v,
    "a similarity": lambda v, w: v @ v.T,
    "a transpose": lambda v, w: v.lgamma().T,
    "a transpose and a sum": lambda v, w: v.lgamma() + v.T,
    "a default axis": lambda v, w: torch.tensordot(w.m, v, ([0], [0])),
    "a flat sort": lambda v, w: v.flatten().sort().values.view(N, N),
    "a flat roll": lambda v, w: v.lgamma().roll(1),
    "a reshape": lambda v, w: v.T.reshape(N, 2, 2).cummax(2).values.flatten(1),
    "a sum behind a new axis": lambda v, w: v * v[None].cumprod(1)[0],
    "a vector of rows": lambda v, w: v * v.prod(1),
    "picked rows": lambda v, w: v.lgamma()[w.order],
    "gathered rows": lambda v, w: v.lgamma().gather(0, w.order.expand(N, N)),
    "an inverse": lambda v, w: (v + 9 * torch.eye(N)).inverse(),
    "a triangle": lambda v, w: v.tril(),
    "a layer norm": lambda v, w: F.layer_norm(v, (N, N)),
    "a batch norm": lambda v, w: F.batch_norm(v, None, None, training=True),
    "rows as channels": lambda v, w: F.conv1d(v, w.m[..., None]),
    "pooling": lambda v, w: F.avg_pool2d(v[None], 3, 1, 1)[0],
    "attention among rows": lambda v, w: F.scaled_dot_product_attention(*[v[None, None]] * 3)[0, 0],
    "distances": lambda v, w: torch.cdist(v, v),
    "a mean loss": lambda v, w: v * F.mse_loss(v, w.m),
    "an operator that is not known": lambda v, w: v.renorm(2, 1, 0.5),
}
APART = {
    "elementwise": lambda v, w: v.abs().lgamma() * w.m + F.dropout(v, 0.5).sin(),
    "rows last": lambda v, w: (w.m @ v.T).softmax(0).T,
    "folded rows": lambda v, w: F.linear(v.view(N, 2, 2), w.m[:2, :2]).sort(-1).values.flatten(1),
    "flat rows": lambda v, w: v.reshape(-1, 2).cumprod(1).view(N, N),
    "a memory": lambda v, w: F.scaled_dot_product_attention(v[:, None], w.memory, w.memory)[:, 0],
    "a convolution": lambda v, w: F.max_pool1d(
        F.conv1d(v[:, None], w.m[:, None, :3], padding=1), 4
    )[..., 0],
    "a solve": lambda v, w: torch.linalg.solve(spread(v), v) + spread(v).logdet()[:, None],
    "a factor": lambda v, w: torch.linalg.cholesky(spread(v)).sum(1),
    "norms": lambda v, w: F.layer_norm(v, (N,), w.m[0]) + F.group_norm(v, 2) + F.normalize(v),
    "tables": lambda v, w: w.m[v.argmax(1)] + F.embedding(v.argmin(1), w.m) + v[:, w.order],
    "a loss": lambda v, w: v * F.cross_entropy(v, w.order, reduction="none")[:, None],
    "written": lambda v, w: written(v.exp()),
    "joined": lambda v, w: torch.cat([v.lgamma(), w.m], 1).topk(N).values,
    "a distribution": lambda v, w: distributions.Normal(w.m, v.exp()).log_prob(v).tanh(),
}


def weights():
    w = nn.Module()
    w.m, w.memory, w.order = (
        nn.Parameter(leaf(N, N)),
        nn.Parameter(leaf(N, 3, N)),
        torch.randperm(N),
    )
    return w


def steps_around(function, w):
    """With it before the recurrence, and after."""
    return (
        lambda h, x: ((h + function(x, w)).tanh(), h),
        lambda h, x: ((h + x).tanh(), function(h, w)),
    )


@EMITTED
@pytest.mark.parametrize("name", MIXING)
def test_rows_that_may_mix_are_refused(name):
    for step in steps_around(MIXING[name], weights()):
        for steps in T, 1:
            with pytest.raises(TraceError, match=r"mix(es)? the rows"):
                scan(step, leaf(N, N), leaf(steps, N, N), lengths=[1, 0, 1, 1])


@EMITTED
@pytest.mark.parametrize("name", APART)
def test_rows_that_stay_apart_are_run(name):
    for step in steps_around(APART[name], w := weights()):
        check(step, leaf(N, N), leaf(T, N, N), w, lengths=LENGTHS, reverse=len(name) % 2 == 0)


def row_by_row(step, init, xs, lengths, reverse):
    """It computes no padding at all."""
    carries, ys = [], []
    for row, length in enumerate(lengths):
        carry, own = init[row : row + 1], (xs[0][:length, row : row + 1], xs[1][:length])
        y = torch.zeros(0, 1, init.shape[1])
        if length:
            carry, y = scans.loop(lambda h, x, row=row: step(h, x, [row]), carry, own, reverse)
        carries.append(carry)
        ys.append(F.pad(y, (0, 0, 0, 0, 0, T - length)))
    return torch.cat(carries), torch.cat(ys, 1)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("engine", ["kernels", "program"])
def test_no_number_in_the_place_of_padding_reaches_a_gradient(engine, reverse):
    """The step is defined only near each row's own floor, and near each time's own clock."""
    width, floor, clock = 5, 10.0 * torch.arange(1, N + 1)[:, None], 100.0 * torch.arange(T)
    floor, layer, gain = floor.requires_grad_(), nn.Linear(width, width), leaf(width)

    def near(a, b):
        return (9 - (a - b) ** 2).log()

    def step(h, x, rows=slice(None)):
        low, x = floor[rows], x[0] - x[1]
        before = layer(near(x, low).lgamma())
        new = low + (layer(gain * near(h, x)) + before / (h - 0.5) + (h - 0.5).log().sin()).tanh()
        return new, layer(near(new, low).lgamma() * gain)

    init = (floor.detach() + torch.rand(N, width)).requires_grad_()
    is_padding = torch.arange(T)[:, None] >= torch.tensor(LENGTHS)
    x = floor.detach() + clock[:, None, None] + torch.rand(T, N, width)
    x[is_padding], clock[max(LENGTHS) :] = torch.nan, torch.nan
    problem = step, init, (x.requires_grad_(), clock), [floor, gain, *layer.parameters()]
    expected = results(row_by_row, *problem, lengths=LENGTHS, reverse=reverse)
    assert all(each.isfinite().all() for each in expected[2])
    with scans.without_kernels() if engine == "program" else torch.enable_grad():
        assert_close(results(scan, *problem, lengths=LENGTHS, reverse=reverse), expected, 1e-9)


@EMITTED
def test_with_no_real_step_every_gradient_of_a_weight_is_zero():
    layer, init = nn.Linear(N, N), leaf(N, N)

    def step(h, x):
        return h + layer(x.lgamma()), distributions.Normal(h, x).log_prob(layer(h.lgamma()))

    carry, ys = scan(step, init, torch.full((T, N, N), torch.nan), lengths=[0] * N)
    (carry.sum() + ys.sum()).backward()
    assert carry.equal(init) and not ys.any() and not layer.weight.grad.any()
    assert init.grad.equal(torch.ones(N, N))


def test_the_python_loop_under_a_transform_computes_no_padding_either():
    init = 10.0 * torch.arange(N)[:, None] + torch.rand(N, N)
    xs = init + torch.rand(T, N, N)

    def loss(gain, run):
        def step(h, x):
            return h + 0.1 * (gain * (9 - (h - x) ** 2).log()).tanh(), None

        return run(step, init, xs, lengths=LENGTHS, reverse=True)[0].sum()

    assert_close(*(torch.func.grad(loss)(torch.ones(N), run) for run in (scan, scans.loop)), 1e-9)


def test_no_padding_reaches_the_gradients_of_a_step_with_an_inner_axis():
    gain, init = leaf(2, 3), leaf(N, 2, 3)

    def step(memory, x):
        outer = x[0][:, :2, None] * x[0][:, None, 2:]
        memory = 0.5 * memory + (gain * (outer - 1).log() / (outer - 0.5) ** 0.3).tanh()
        return memory, memory.sum(1)

    xs = 2 + torch.rand(T, N, 5)
    padded = xs.masked_fill((torch.arange(T)[:, None] >= torch.tensor(LENGTHS))[..., None], 0.5)
    expected = results(scans.loop, step, init, (xs,), [gain], lengths=LENGTHS)
    assert_close(results(scan, step, init, (padded,), [gain], lengths=LENGTHS), expected, 1e-9)


class Scanning(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.w = function, weights()

    def forward(self, init, xs, lengths, run=scan):
        def step(h, x):
            return self.function(h + x.view(init.shape[0], -1), self.w).tanh(), h

        return run(step, init, xs, lengths=lengths)


def by_func(net, *args):
    weights = dict(net.named_parameters())
    return torch.func.vjp(
        lambda w, h: torch.func.functional_call(net, w, (h, *args[1:])), weights, args[0]
    )[0]


def by_vmap(net, *args):
    return [each[0] for each in torch.vmap(net)(*(each[None] for each in args))]


def by_export(net, *args):
    batch = torch.export.Dim.AUTO
    shapes = {0: batch}, {1: batch}, {0: batch}
    return torch.export.export(net, args, dynamic_shapes=shapes).module()(*args)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
@pytest.mark.parametrize(
    "run", [by_func, by_vmap, by_export, lambda net, *args: torch.jit.trace(net, args)(*args)]
)
def test_the_python_loop_takes_lengths_only_if_rows_are_apart_and_alike(run):
    def alike(v, w):
        spread = distributions.Normal(w.m[0], w.m[1].exp(), validate_args=False)
        return torch.cat([spread.log_prob(v @ w.m), w.m[2].expand_as(v)], 1)[:, 1:-3]

    args = leaf(N, N), leaf(T, N, N), torch.tensor(LENGTHS)
    net = Scanning(alike)
    assert_close(run(net, *args), net(*args, run=scans.loop), 1e-9)
    for message, function in (
        ("may mix the rows", lambda v, w: v - v.mean(0)),
        ("may mix the rows", lambda v, w: v.T),
        ("constant for each row", lambda v, w: (v - w.m[:, :1].exp()).log()),
        ("constant for each row", lambda v, w: torch.cat([v, w.m], 1)[:, 2:-2]),
    ):
        with pytest.raises(TraceError, match=f"{message}(.|\n)*test_lengths"):
            run(Scanning(function), *args)


def test_one_compiled_graph_takes_no_lengths():
    net = torch.compile(Scanning(lambda v, w: v), backend="eager", fullgraph=True)
    with pytest.raises(Exception, match="cannot take them within one graph"):
        net(leaf(N, N), leaf(T, N, N), torch.tensor(LENGTHS))
