"""A port that only a cell's own equations name, through every API."""

import numpy as np
import pytest

import rnnprims as rp
from rnnprims import cells
from tests.support.problems import assert_close, assert_same_bits

T, N, C, H = 6, 3, 4, 19


class Leaky(cells.Cell):
    """It decays over the time that has passed, and takes in as much as a gain says."""

    gates = ("candidate",)

    def equations(self, step):
        keep = cells.exp(-step.side_input("elapsed"))
        return keep * step.h + step.side_input("gain") * cells.tanh(*step.sums(step.h))


def loop(x, layer, recurrent, bias, elapsed, gain, library=np):
    h, ys = 0 * (x[0] @ layer), []
    for t in range(len(x)):
        candidate = library.tanh(x[t] @ layer + h @ recurrent + bias)
        ys.append(h := library.exp(-elapsed[t])[:, None] * h + gain[t][:, None] * candidate)
    return library.stack(ys)


@pytest.fixture
def problem():
    rng = np.random.default_rng(0)
    sides = {"gain": rng.random((T, N)), "elapsed": rng.random((T, N))}
    return rp.Network(Leaky(), C, H, dtype="float64", seed=0), rng.normal(size=(T, N, C)), sides


def test_a_network_a_stream_and_a_primitive_take_them_by_name(problem):
    net, x, sides = problem
    weights = (array.squeeze() for array in net.weights[0].values())
    y, _ = net(x, **sides)
    assert_close(y, loop(x, *weights, **sides), 1e-12)
    stream = net.stream(N)
    frames = [
        stream.step(x[t], **{name: side[t] for name, side in sides.items()}) for t in range(T)
    ]
    assert_same_bits(np.stack(frames), y)
    pd = rp.PrimitiveDesc(rp.RnnDesc(Leaky(), C, H, steps=T, batch=N, dtype="float64"))
    assert_same_bits(rp.Primitive(pd)(rp.reorder(net.weights, pd.weights_layout), x, **sides).y, y)


@pytest.mark.parametrize("route", ["eager", "compiled", "transformed"])
def test_autograd_and_vjp_give_their_gradients(problem, route):
    torch = pytest.importorskip("torch")
    from rnnprims.torch import Recurrent

    _, x, sides = problem
    module = Recurrent(Leaky(), C, H).double()
    leaves = {name: torch.tensor(side, requires_grad=True) for name, side in sides.items()}
    layer, recurrent, bias = module.parameters()
    y = loop(torch.tensor(x), layer.T, recurrent.T, bias, **leaves, library=torch)
    expected = [g.numpy() for g in torch.autograd.grad(y.square().sum(), [*leaves.values()])]

    def loss(gain, elapsed):
        return module(torch.tensor(x), gain=gain, elapsed=elapsed)[0].square().sum()

    if route == "transformed":
        found = torch.func.grad(loss, (0, 1))(*leaves.values())
    else:
        run = torch.compile(loss, backend="aot_eager") if route == "compiled" else loss
        found = torch.autograd.grad(run(**leaves), [*leaves.values()])
    assert_close([g.detach().numpy() for g in found], expected, 1e-12)
    (y, _), pullback = rp.from_torch(module).vjp(x, **sides)
    assert_close([pullback(2 * y).side_inputs[name] for name in sides], expected, 1e-12)


def test_one_that_is_missing_unknown_or_misshapen_is_named(problem):
    net, x, sides = problem
    with pytest.raises(ValueError, match=r"^gain: expected an array of shape \(6, 3\), found None"):
        net(x, elapsed=sides["elapsed"])
    with pytest.raises(TypeError, match=r"^gian: expected None"):
        net(x, gian=1, **sides)
    with pytest.raises(TypeError, match=r"^workspace: expected None"):  # a primitive takes it
        net.vjp(x, workspace=np.zeros(10**6, np.uint8), **sides)
    with pytest.raises(ValueError, match=r"^elapsed: expected shape \(6, 3\), found \(3, 6\)"):
        net.vjp(x, gain=sides["gain"], elapsed=sides["elapsed"].T)


def test_a_name_that_calls_use_already_is_refused():
    class Masked(Leaky):
        def equations(self, step):
            return step.side_input("mask") * super().equations(step)

    with pytest.raises(cells.TraceError, match="no call uses yet, found 'mask'"):
        rp.Network(Masked(), C, H)
