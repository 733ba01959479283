"""Means, heads, input-only gates and dropout give the CPU engine's results, masks included."""

import numpy as np
import pytest

import rnnprims as rp
from rnnprims import cells
from rnnprims.cells import LayerNormGru, LayerNormLstm, MinGru, SLstm, Sru
from rnnprims.conf import blocking
from rnnprims.cuda import conf, recurrence
from tests.cuda.emulator.device import H100, DryDevice, EmulatedDevice
from tests.cuda.parity import (
    Timed,
    check_inference,
    check_training,
    narrowed,
    on_cuda,
    small_problem,
)
from tests.support.problems import assert_close
from tests.support.research_cells import RandomCell, ResidualProjection

STEP_ONLY = pytest.mark.parametrize("family", ["step"], indirect=True)
READY = [
    LayerNormLstm(zoneout=0.2, recurrent_dropout=0.3, eps=1e-3),
    LayerNormGru(zoneout=0.1),
    SLstm(heads=3),
    MinGru(positive=True),
    Sru(highway_scale=1.5),
]


def problem_for(cell, hidden=21, layers=1, **options):
    """The sLSTM's n must not be negative."""
    problem = small_problem(cell, hidden, layers, **{"width": hidden} | options)
    if isinstance(cell, SLstm):
        np.abs(problem.state[2], out=problem.state[2])
    return problem


@pytest.mark.parametrize("cell", READY, ids=repr)
def test_ready_cells(cell, gpu):
    problem = problem_for(cell, steps=2)
    check_inference(problem)
    check_training(problem)


@pytest.mark.parametrize(
    ("seed", "options"),
    [
        (0, {"direction": "bi_sum"}),
        (1, {"layers": 2, "direction": "bi_concat", "merge": "last_layer"}),
        (2, {"direction": "r2l", "skip_input": True}),
        (3, {"layers": 2, "dropout": 0.3}),
        (4, {"bias": False}),
        (5, {"batch_first": True}),
    ],
)
def test_random_cells(seed, options, gpu):
    cell = RandomCell(seed)
    problem = problem_for(cell, 3 * cell.heads, steps=2, dtype="float64", **options)
    check_inference(problem)
    check_training(problem)


@pytest.mark.smoke
@STEP_ONLY
def test_means_in_stages_of_different_widths(family, gpu):
    check_training(small_problem(ResidualProjection(), 5, width=21, steps=2, dtype="float64"))


@pytest.mark.smoke
@STEP_ONLY
def test_a_mean_over_several_warps_and_turns(family, gpu, monkeypatch):
    monkeypatch.setattr(recurrence, "row_threads", lambda units: 64)
    check_training(small_problem(Centred(), 70, steps=2, batch=1, ragged=False))


class Centred(cells.Cell):
    """A scan with a mean, attention, and directions whose equations differ."""

    gates = ("a",)

    def equations(self, step):
        total = step.inputs()[0] + step.h
        mean = cells.mean(total * total) if step.reverse else cells.mean(total)
        return cells.tanh(total - mean * (step.attention if self.attention else 1))

    def __init__(self, attention=False):
        self.attention = attention


def test_a_scan_with_attention_in_both_directions_and_no_matrix(gpu):
    check_training(small_problem(Centred(True), 3, direction="bi_sum", skip_input=True))


def test_several_side_inputs_forward_and_backward(family, gpu):
    problem = small_problem(Timed(), 3, 2, direction="bi_concat", batch_first=True, batch=2)
    names = "weight", "both", "elapsed"
    sides = {name: problem.rng.standard_normal((3, 2), np.float32) for name in names}

    def results(net):
        given = problem.x, problem.state, problem.lengths
        outputs, pullback = net.vjp(*given, **sides)
        grads = pullback(*outputs), pullback(None, outputs[1])
        by_name = [[g.side_inputs[name] for name in names] for g in grads]
        return net(*given, **sides), outputs, by_name, [(g.x, g.state, g.weights) for g in grads]

    expected = results(problem.net)
    assert all(gradient.any() for gradient in expected[2][0])
    assert_close(results(on_cuda(problem).net), expected, 1e-5)


def test_a_scan_over_several_blocks_of_units_and_chunks_of_time(gpu, monkeypatch):
    monkeypatch.setattr(recurrence, "row_threads", lambda units: 32)
    monkeypatch.setattr(blocking, "chunk_rows", lambda desc, *_: 2 * desc.batch)
    check_inference(problem_for(Sru(), 35, 2, batch=1, ragged=False))


class Headed(cells.Cell):
    gates = ("a", "b")

    def __init__(self, heads):
        self.heads = heads

    def equations(self, step):
        a, b = step.sums(step.h, heads=self.heads)
        return cells.tanh(a) * cells.sigmoid(b)


@pytest.mark.smoke
@STEP_ONLY
@pytest.mark.parametrize(("heads", "size"), [(10, 1), (5, 7), (2, 16)])
def test_heads_whose_windows_start_at_different_lines(heads, size, family, gpu):
    options = {"steps": 2, "batch": 1, "ragged": False, "dtype": "float64"}
    check_training(small_problem(Headed(heads), heads * size, **options))


@pytest.mark.parametrize(
    ("cell", "hidden", "dtype"),
    [
        (Headed(5), 35, "int8"),
        (Headed(5), 35, "bfloat16"),
        (LayerNormGru(), 5, "float16"),
        (Sru(), 5, "int8"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, cells.Cell) else value,
)
def test_streams_with_narrow_weights(cell, hidden, dtype, gpu):
    problem = narrowed(problem_for(cell, hidden, steps=3, batch=1, ragged=False), dtype)
    stream = on_cuda(problem).net.stream(1)
    y = np.stack([stream.step(frame) for frame in problem.x])
    assert_close((y, stream.state), problem.net(problem.x), 1e-5)


class Residual(cells.Cell):
    """It has one product, of h itself, so the persistent kernels can run it."""

    gates = ("a", "b")

    def equations(self, step):
        (a,), (b,) = step.inputs("a"), step.sums(step.h, "b")
        mixed = cells.sin(a) * cells.erf(b) + cells.log(2 + cells.cos(b))
        return step.dropout(mixed, 0.4) + step.dropout(step.x, 0.3, per_step=False)


def test_x_dropout_and_the_newer_functions_with_every_kernel(family, gpu):
    problem = problem_for(Residual(), 3, 2, direction="bi_sum")
    check_inference(problem)
    check_training(problem)


@pytest.mark.filterwarnings("error")
def test_the_self_check_takes_a_cell_whose_training_differs(use_device):
    use_device(EmulatedDevice(), check=True)
    problem = problem_for(Residual(), 5, steps=2)
    check_inference(problem)
    check_training(problem)


def test_a_cell_with_no_product_takes_one_gemm_and_one_scan(use_device):
    device = use_device(DryDevice(H100))
    net = rp.Network(MinGru(), 16, 300, engine="cuda")
    net(x := np.zeros((50, 4, 16), np.float32))
    device.log.clear()
    net(x)
    staging = ("allocate", "upload", "download", "synchronize", "free")
    assert [name for name, _ in device.log if name not in staging] == ["layer_gemm", "scan"]


@pytest.mark.parametrize("cell", READY, ids=repr)
def test_a_persistent_kernel_is_refused_by_name(cell):
    desc = rp.RnnDesc(cell, 6, 6, steps=5)
    assert conf.configure(desc, H100, "forward_training").kernels.persistent is None
    with pytest.raises(ValueError, match=r"^RNNPRIMS_CUDA_KERNEL: expected step for a cell with"):
        conf.configure(desc, H100, "forward_training", "block")
