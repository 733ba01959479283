"""Under `fpmath`, products run on the tensor cores: they round their factors, and nothing else."""

from dataclasses import replace

import numpy as np
import pytest

import rnnprims as rp
from rnnprims import cells
from rnnprims.cells import Gru, LayerNormGru, Lstm, Rnn, SLstm
from rnnprims.conf import blocking
from rnnprims.cuda import conf
from tests.cuda.emulator import tensor_cores
from tests.cuda.emulator.assembly import AssemblyDevice
from tests.cuda.emulator.device import H100, DryDevice, EmulatedDevice
from tests.cuda.parity import gradients_of, narrowed, on_cuda, small_problem
from tests.support.problems import assert_close, assert_same_bits, tree_map

FPMATHS = pytest.mark.parametrize("fpmath", ["tf32", "bf16"])
# Four times the rounding of one factor, which keeps 11 or 8 bits.
TOLERANCE = {"tf32": 4 * 2**-11, "bf16": 4 * 2**-8}


def results_of(problem, **flags):
    outputs, pullback = problem.vjp(**flags)
    rng = np.random.default_rng(0)
    return outputs, gradients_of(
        pullback(*tree_map(lambda a: rng.integers(-1, 2, a.shape), outputs))
    )


def exact(problem):
    """On the CPU, in float32 whatever its instructions."""
    desc, names = problem.net.desc, ("direction", "merge", "bias", "skip_input", "dropout")
    options = {name: getattr(desc, name) for name in names} | {"weights": problem.net.weights}
    sizes = desc.input_size, desc.hidden_size, desc.num_layers
    return replace(problem, net=rp.Network(desc.cell, *sizes, **options))


def check_rounded(problem, **flags):
    found, expected = results_of(on_cuda(problem), **flags), results_of(exact(problem), **flags)
    assert_close(found, expected, TOLERANCE[problem.net.desc.fpmath], problem)


class Linear(cells.Cell):
    gates = ("a", "b", "c")

    def equations(self, step):
        a, b, c = step.sums(step.h)
        return a - b + 2 * c


def in_integers(fpmath, hidden=18, width=21, batch=10, **options):
    """Every factor is an integer below 256, so rounding keeps it and a misplaced one shows."""
    problem = small_problem(
        Linear(), hidden, width=width, steps=2, batch=batch, fpmath=fpmath, **options
    )
    rng = problem.rng

    def draw(array):
        return (rng.integers(-1, 2, array.shape) * (rng.random(array.shape) < 0.6)).astype("f4")

    problem.net.weights, problem.state = tree_map(draw, (problem.net.weights, problem.state))
    problem.x = np.where(np.isnan(problem.x), problem.x, draw(problem.x))
    return problem


def check_exactly(problem):
    found, expected = results_of(on_cuda(problem)), results_of(exact(problem))
    assert 8 < np.abs(expected[0][0][0]).max() < 256
    assert_close(found, expected, 0)


@pytest.mark.smoke
@FPMATHS
@pytest.mark.slow(one_in=2)
def test_every_factor_meets_its_partner(fpmath, family, use_tensor_cores, gpu):
    check_exactly(in_integers(fpmath))


@FPMATHS
@pytest.mark.slow(one_in=2)
def test_large_tiles_and_split_k(fpmath, use_family, monkeypatch, gpu):
    use_family("step")
    for name in ("layer_tile", "step_gemm_tile"):
        monkeypatch.setattr(conf, name, lambda *_: blocking.LARGE)
    for module in (conf, blocking):  # the second sizes the scratchpad
        monkeypatch.setattr(module, "weight_gradient_tile", lambda *_: (blocking.LARGE, 2))
    check_exactly(in_integers(fpmath, 13, 37, batch=70))


@FPMATHS
def test_weights_in_shared_memory(fpmath, use_family, use_tensor_cores, monkeypatch, gpu):
    use_family("block")
    choose = conf.persistent_tiling
    monkeypatch.setattr(
        conf, "persistent_tiling", lambda *a: choose(*a)._replace(register_vectors=1)
    )
    check_exactly(in_integers(fpmath, 9, batch=5))


class Apart(cells.Cell):
    gates = ("a",)
    states = ("h", "of_x")

    def equations(self, step):
        (of_x,), (of_h,) = step.split_sums(step.h)
        return of_h, of_x


@pytest.mark.in_turns
@pytest.mark.parametrize(
    ("fpmath", "dtype", "bits"),
    [
        ("tf32", "float32", 11),
        ("bf16", "float32", 8),
        ("tf32", "float16", 11),
        ("bf16", "bfloat16", 8),
    ],
)
def test_both_factors_are_rounded_to_the_nearest(
    fpmath, dtype, bits, family, use_tensor_cores, gpu
):
    def rounded(array):
        fraction, exponent = np.frexp(array.astype(float))
        return np.ldexp(np.rint(fraction * 2**bits), exponent - bits)

    problem = small_problem(
        Apart(), 35, width=19, steps=1, batch=5, ragged=False, bias=False, fpmath=fpmath
    )
    (weights,), (h, _) = problem.net.weights, problem.state
    _, found = on_cuda(narrowed(problem, dtype)).run()
    pairs = (h, weights["iter"][:, 0]), (problem.x, weights["layer"][:, 0])
    assert_close(found, [rounded(left) @ rounded(right) for left, right in pairs], 1e-5)


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (Lstm(proj_size=3, peephole=True), {"fpmath": "tf32"}),
        (Gru(linear_before_reset=False), {"fpmath": "bf16", "direction": "bi_sum"}),
    ],
    ids=repr,
)
@pytest.mark.slow(one_in=2)
def test_cells_of_two_stages_with_resets(cell, options, family, use_tensor_cores, gpu):
    check_rounded(small_problem(cell, steps=2, batch=5, **options), resets=np.eye(2, 5, 1, bool))


def test_a_step_gemm_before_a_postgemm_by_rows(use_tensor_cores, gpu):
    check_rounded(small_problem(LayerNormGru(eps=0.5), 7, steps=2, fpmath="tf32"))


def test_the_gradient_of_heads(gpu):
    problem = small_problem(SLstm(heads=5), 35, steps=2, batch=1, ragged=False, fpmath="tf32")
    check_rounded(replace(problem, state=None))


def test_a_nan_stays_in_its_row(family, use_tensor_cores, gpu):
    problem = on_cuda(small_problem(Rnn(), batch=5, ragged=False, fpmath="bf16"))
    clean, _ = problem.run()
    problem.x[1, 4, 0] = np.nan
    y, _ = problem.run()
    assert np.isnan(y[1:, 4]).all()
    assert_same_bits((y[0], y[:, :4].copy()), (clean[0], clean[:, :4].copy()))


@pytest.mark.parametrize(("kernels", "fpmath"), [("step", "bf16"), ("grid", "tf32")])
@pytest.mark.slow(one_in=2)
def test_the_compiled_ptx_agrees_with_the_cpu(
    kernels, fpmath, use_device, use_family, use_tensor_cores
):
    use_device(AssemblyDevice())
    use_family(kernels)
    check_exactly(in_integers(fpmath, 9, 17, batch=5))


@pytest.mark.parametrize(
    ("options", "said", "in_recurrence"),
    [
        ({}, None, False),
        ({"fpmath": "tf32"}, "tf32, tf32 products", True),
        ({"fpmath": "tf32", "batch": 1}, "tf32, tf32 products", False),
        ({"fpmath": "bf16"}, "bf16, bfloat16 products", True),
        ({"fpmath": "bf16", "steps": 1, "batch": 256}, "bf16, bfloat16 products", True),
        ({"fpmath": "tf32", "weights_dtype": "float16"}, "tf32, float16 products", True),
        ({"weights_dtype": "float16"}, None, False),
        ({"fpmath": "tf32", "weights_dtype": "bfloat16"}, "tf32, but no product", False),
        ({"fpmath": "bf16", "weights_dtype": "int8"}, "bf16, but no product", False),
        ({"fpmath": "tf32", "dtype": "float64"}, "tf32, but no product", False),
    ],
    ids=str,
)
def test_the_descriptor_says_what_runs(options, said, in_recurrence, use_device):
    use_device(DryDevice(H100))
    desc = rp.RnnDesc(Lstm(), 768, 768, **{"steps": 100, "batch": 16} | options)
    lines = dict(
        line.split(maxsplit=1) for line in str(rp.PrimitiveDesc(desc, engine="cuda")).splitlines()
    )
    assert lines["fpmath"].startswith(said) if said else "fpmath" not in lines
    assert ("tensor cores" in lines["tiles"]) == (said or "").endswith("products")
    assert ("tensor cores" in lines["kernel"]) == in_recurrence


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("prop_kind", ["forward_inference", "backward"])
def test_the_self_check_runs_each_kernel_once(prop_kind, use_device, use_tensor_cores):
    device = use_device(EmulatedDevice(), check=True)
    desc = rp.RnnDesc(Rnn(), 3, 4, steps=5, batch=8, fpmath="bf16")
    rp.Primitive(rp.PrimitiveDesc(desc, prop_kind, "cuda"))
    rounding = {kernel.name for kernel in device.loaded if "bfloat16" in kernel.key}
    assert len(rounding) == (4 if prop_kind == "backward" else 3)
    assert rounding <= {name for name, _ in device.log}
    device.log.clear()
    rp.Primitive(rp.PrimitiveDesc(replace(desc, input_size=7), prop_kind, "cuda"))
    assert not rounding & {name for name, _ in device.log}


@pytest.mark.filterwarnings("error")
def test_a_cell_that_divides_by_a_state_passes_the_self_check(use_device):
    use_device(EmulatedDevice(), check=True)
    desc = rp.RnnDesc(SLstm(), 3, 4, steps=5, batch=16, fpmath="bf16")
    rp.Primitive(rp.PrimitiveDesc(desc, engine="cuda"))


def test_on_hardware_with_other_fragments_float32_products_run_instead(
    use_device, use_tensor_cores, monkeypatch
):
    a, b, c = tensor_cores._places("tf32")
    monkeypatch.setattr(tensor_cores, "_places", lambda dtype: (a[:, [0, 2, 1, 3]], b, c))
    use_device(EmulatedDevice(), check=True)
    problem = small_problem(Rnn(), 4, steps=2, batch=5, fpmath="tf32")
    with pytest.warns(RuntimeWarning) as warned:
        found = results_of(on_cuda(problem))
    assert_close(found, results_of(problem), 1e-5)
    starts = ["the tensor-core GEMMs gave wrong", "the persistent block kernel gave wrong"] * 2
    assert [str(w.message)[: len(s)] for w, s in zip(warned, starts, strict=True)] == starts
