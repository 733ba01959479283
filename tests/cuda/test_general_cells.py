"""Cells with widths and dense layers agree with PyTorch's loop, and with the CPU engine."""
# ruff: noqa: RUF012

import numpy as np
import pytest
import torch

import rnnprims as rp
import rnnprims.torch as ours
from rnnprims.conf import blocking
from rnnprims.cuda import conf, row_table
from tests.cuda.emulator.assembly import AssemblyDevice
from tests.cuda.emulator.device import H100, DryDevice, EmulatedDevice
from tests.cuda.emulator.launch import Launch
from tests.cuda.parity import check_inference, check_training, narrowed, on_cuda, small_problem
from tests.cuda.test_torch_modules import move, train  # noqa: F401
from tests.support.general_cells import (
    NAMED,
    DenseLstm,
    Forecaster,
    RandomGraph,
    WorldModel,
    Written,
    assert_agrees_with_the_loop,
)
from tests.support.problems import assert_close


def network(cell, dtype="float64", **options):
    sizes = cell.input_size, cell.hidden_size
    return rp.Network(cell, *sizes, dtype=dtype, engine="cuda", seed=0, **options)


@pytest.mark.parametrize("kind", NAMED)
def test_named_cells(kind, gpu):
    assert_agrees_with_the_loop(network(kind(), "float32"), kind(), 2, 2, tolerance=1e-5)


@pytest.mark.parametrize("seed", [0, 2, 3, 4, 5])
def test_random_graphs_on_ragged_rows(seed, gpu):
    net = network(cell := RandomGraph(seed), direction=["l2r", "r2l"][seed % 2])
    assert_agrees_with_the_loop(net, cell, 2, 3, ragged=True)


def test_short_rows_in_a_group_of_their_own(gpu, monkeypatch):
    monkeypatch.setattr(row_table, "_WORTH_A_GROUP", 0)
    assert_agrees_with_the_loop(network(WorldModel()), WorldModel(), 2, 6, ragged=True)


class Weightless(Written):
    """Its stages have three widths, and no product."""

    states = {"a": 40, "b": 2}

    def body(self, step, f):
        a, b = step.states
        first, rest = f.split(step.x, (2, 3))
        b = f.tanh(b * first + f.mean(a))
        step.output(rest * f.total(b), a)
        return f.tanh(a + f.total(b * b)), b


def test_stages_with_no_product_share_one_launch(emulator):
    assert_agrees_with_the_loop(network(Weightless()), Weightless(), 3, 2, ragged=True)
    assert {name for name, _ in emulator.log} & {"scan", "postgemm_by_rows"} == {"scan"}


class Counter(rp.cells.Cell):
    states = {"share": 41}

    def equations(self, step):
        count = rp.cells.total(step.x)
        step.output(count)
        return (step.h + count * 41) / (step.h + 41)


def test_counts_and_whole_quotients_are_exact(gpu, monkeypatch):
    """The hardware divides in float32 by a product with the reciprocal."""
    monkeypatch.setattr(Launch, "divide", staticmethod(lambda a, b: a * (1 / b)))
    x = np.tri(41, dtype=np.float32)[None, ::5]
    counts, shares = rp.Network(Counter(), 41, 41, engine="cuda")(x)
    assert (counts == x.sum(2, keepdims=True)).all()
    assert (shares == counts).all()


class StraightThrough(rp.cells.Cell):
    gates = ("z",)

    def equations(self, step):
        z = step.sums(step.h)[0] * 0.3
        hard = rp.cells.where(step.x * 0.1 + 0.5 < 0, 1, 0)  # at -5, only if it is fused
        return z + rp.cells.stop_gradient(hard - z)


@pytest.mark.parametrize("engine", ["cpu", "cuda"])
def test_a_cell_that_compares_rounds_its_products(engine, use_device):
    """In the compiled code, where the compiler could fuse them with additions."""
    use_device(AssemblyDevice())
    net = rp.Network(StraightThrough(), 5, 5, engine=engine, seed=0)
    assert not net(np.full((2, 2, 5), -5, np.float32))[0].any()


class Ordered(Written):
    def __init__(self, *names):
        self.names = names

    def body(self, step, f):
        for name in "ab":  # so that the weights are listed alike
            step.dense(step.h, 7, name, bias=False)
        h = step.h
        for name in self.names:
            h = f.tanh(step.dense(h, 7, name, bias=False))
        return h


def test_cells_that_differ_only_in_which_weights_they_take(gpu):
    for cell in Ordered("a", "b"), Ordered("b", "a"), Ordered("b", "b"):
        assert_agrees_with_the_loop(network(cell), cell, 2, 1)


class Stackable(Written):
    """It has x and a state in pieces, masks, a shared layer, and a y that is no state."""

    states = {"h": 5, "c": 3}

    def __init__(self, y_size):
        self.y_size = y_size

    def body(self, step, f):
        h, c = step.states
        first, rest = f.split(step.x, (3, 1))
        e = step.dropout(f.tanh(step.dense(f.cat(step.x, h), 3, "read")), 0.3)
        c = f.tanh(step.dense(f.tanh(step.dense(c * first, 3, "twice")), 3, "twice") + e * rest)
        kept, _ = f.split(h, (2, 3))
        step.output(f.cat(step.dense(c, self.y_size - 1, "write"), f.mean(h)))
        return f.cat(kept * (f.mean(c) if step.reverse else f.total(c)), e), c


@pytest.mark.parametrize(
    ("y_size", "options"),
    [
        (2, {"direction": "bi_concat", "dropout": 0.3}),
        (4, {"direction": "bi_sum", "merge": "last_layer", "batch_first": True}),
    ],
)
def test_two_layers_and_directions_with_resets_and_a_mask(y_size, options, gpu, monkeypatch):
    problem = small_problem(Stackable(y_size), 5, 2, width=4, batch=2, ragged=False, **options)
    resets = np.eye(3, 2, -1, dtype=bool)
    check_training(problem, resets=resets, mask=~resets[::-1, ::-1] | resets)
    monkeypatch.setattr(blocking, "chunk_rows", lambda desc, *_: 2 * desc.batch)
    check_inference(problem, resets=resets)


class Steered(Written):
    states = {"h": 5}

    def body(self, step, f):
        first, rest = f.split(step.x, (2, 3))
        operand = f.cat(first * step.side_input("side", 2), step.h)
        return f.tanh(step.dense(operand, 5, "w") * f.mean(rest))


def test_a_side_input_that_two_layers_read(gpu):
    x, side = (np.random.default_rng(0).standard_normal((2, 2, n), np.float32) for n in (5, 2))

    def results(net):
        outputs, pullback = net.vjp(x, None, [2, 1], side=side)
        grads = pullback(*outputs)
        return net(x, side=side), outputs, grads.x, grads.state, grads.weights, grads.side_inputs

    net = rp.Network(Steered(), 5, 5, 2, seed=0)
    assert_close(results(net.to("cuda")), results(net), 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_a_stream(dtype, gpu):
    problem = narrowed(small_problem(Stackable(2), 5, width=4, batch=1, ragged=False), dtype)
    stream = on_cuda(problem).net.stream(1)
    y = np.stack([stream.step(frame) for frame in problem.x])
    assert_close((y, stream.state), problem.net(problem.x), 1e-5)


@pytest.mark.filterwarnings("error")
def test_one_stage_runs_with_every_kernel_and_passes_the_self_check(family, use_device):
    use_device(EmulatedDevice(), check=True)
    assert_agrees_with_the_loop(network(DenseLstm()), DenseLstm(), 3, 2, ragged=True)


def test_several_stages_take_the_plain_per_step_kernel():
    desc = rp.RnnDesc(Forecaster(), 5, 7, steps=5, batch=64, fpmath="tf32")
    kernels = conf.configure(desc, H100, "backward").kernels
    assert (kernels.family, kernels.products) == ("step", "")
    with pytest.raises(ValueError, match=r"^RNNPRIMS_CUDA_KERNEL: expected step for a cell with"):
        conf.configure(desc, H100, "backward", "grid")


def test_a_cell_whose_launches_would_have_too_many_parameters_is_refused(use_device, monkeypatch):
    use_device(DryDevice())
    monkeypatch.setattr("rnnprims.cuda.runtime.recording._MOST_WORDS", 100)
    with pytest.raises(ValueError, match=r"^cell: expected fewer pieces and stages"):
        network(Forecaster())(np.zeros((1, 1, 5)), pace=np.zeros((1, 1)))


def test_a_module_with_side_inputs_and_outputs(move):  # noqa: F811
    def call(module, x, action, noise):
        return module(x, lengths=[2, 1], action=action, noise=noise)

    module = ours.Recurrent(WorldModel(), 5, 7)
    tensors = [torch.randn(2, 2, width) for width in (5, 3, 6)]
    expected = train(module, call, tensors, slice(1, 4, 2))
    module, *tensors = move(module, *tensors)
    assert_close(train(module, call, tensors, slice(1, 4, 2)), expected, 1e-5)


class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.norm = torch.nn.GRUCell(4, 5), torch.nn.LayerNorm(5)
        self.head = torch.nn.Linear(5, 1)

    def forward(self, carry, x):
        h = self.cell(torch.cat([x, carry[1]], -1), carry[0])
        forecast = self.head(self.norm(h))
        return (h, forecast), (forecast, h)


def test_scan_agrees_with_the_loop(move):  # noqa: F811
    def loop(step, xs, *carry):
        ys = []
        for x in xs.flip(0):
            carry, y = step(carry, x)
            ys.insert(0, y)
        return carry, [*map(torch.stack, zip(*ys, strict=True))]

    def scan(step, xs, *carry):
        return ours.scan(step, carry, xs, reverse=True)

    step = Step().double()
    tensors = [torch.randn(shape).double() for shape in ((3, 2, 3), (2, 5), (2, 1))]
    expected = train(step, loop, tensors)
    step, *tensors = move(step, *tensors)
    assert_close(train(step, scan, tensors), expected, 1e-9)
