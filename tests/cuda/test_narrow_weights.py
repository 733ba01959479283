"""16-bit and int8 weights give the CPU engine's results, with each family of kernels."""

import dataclasses

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.cells import Gru, Lstm, Rnn
from rnnprims.conf import blocking
from rnnprims.conf.static import CONFIGS
from rnnprims.cuda import conf
from tests.cuda.emulator.assembly import AssemblyDevice
from tests.cuda.emulator.device import EmulatedDevice
from tests.cuda.parity import check_inference, narrowed, on_cuda, small_problem
from tests.support import gold
from tests.support.problems import assert_close, assert_same_bits, leaves
from tests.support.static import check_gold_case, run

CLASSIC_GRU = Gru(linear_before_reset=False)
DTYPES = pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8"])


@DTYPES
def test_several_stages_in_both_directions(dtype, family, gpu):
    cell = {"bfloat16": Gru(), "float16": Lstm(proj_size=3), "int8": CLASSIC_GRU}[dtype]
    check_inference(narrowed(small_problem(cell, direction="bi_concat"), dtype))


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_products_beyond_one_line_of_weights(dtype, family, gpu):
    problem = small_problem(Rnn(), 70, width=67, steps=2, batch=1, ragged=False)
    check_inference(narrowed(problem, dtype))


def test_a_dtype_for_each_layer_in_chunks_of_time(family, monkeypatch, gpu):
    monkeypatch.setattr("rnnprims.conf.blocking.chunk_rows", lambda desc, *_: 2 * desc.batch)
    problem = small_problem(Rnn(), 3, 3, skip_input=True, batch_first=True)
    check_inference(narrowed(problem, ["bfloat16", "int8", "float32"]))


@pytest.mark.parametrize(
    "dtypes", [("int8", "float32"), ("int8", "float16"), ("bfloat16", "float32")], ids="-".join
)
def test_a_wider_product_with_x(dtypes, gpu):
    problem = small_problem(Lstm(), 5, 2, width=19, direction="bi_concat", fpmath="tf32")
    check_inference(narrowed(problem, *dtypes))


def test_a_network_that_is_quantized_with_no_sample_moves_between_the_engines(family, gpu):
    """A GPU does not round x to int16, which moves it by up to 1e-4 of its size."""
    problem = small_problem(CLASSIC_GRU, 5, 2, width=19, direction="bi_sum")
    on_gpu, problem.net = problem.net.to("cuda").quantize(), problem.net.quantize()
    assert on_gpu.desc == problem.net.desc and on_gpu.desc.input_weights_dtype == "int16"
    assert_same_bits(on_gpu.to("cpu")(problem.x[:1, 2:]), problem.net(problem.x[:1, 2:]))
    y, state = on_cuda(problem).run()
    assert_close((y, state), problem.run(), 1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_large_tiles(dtype, monkeypatch, gpu):
    choose = conf._choose
    monkeypatch.setattr(conf, "_choose", lambda *a: choose(*a)._replace(input_tile=blocking.LARGE))
    check_inference(narrowed(small_problem(Rnn(), 9, width=18, steps=5, batch=4), dtype))


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_weights_in_shared_memory(dtype, use_family, monkeypatch, gpu):
    use_family("block")
    choose = conf.persistent_tiling
    monkeypatch.setattr(
        conf, "persistent_tiling", lambda *a: choose(*a)._replace(register_vectors=1)
    )
    check_inference(narrowed(small_problem(Lstm(proj_size=4), 17, steps=2), dtype))


@pytest.mark.smoke
def test_a_row_that_int8_cannot_scale_becomes_nan_and_no_other(family, gpu):
    problem = on_cuda(narrowed(small_problem(Rnn(), batch=4, ragged=False), "int8"))
    problem.x[0, 3] = problem.state[0, 3] = 0
    clean, _ = problem.run()
    problem.x[1, 0, 2], problem.x[1, 1, 0], problem.state[0, 2, 4] = np.nan, np.inf, -np.inf
    y, _ = problem.run()
    assert np.isnan(y[1:, :2]).all() and np.isnan(y[:, 2]).all() and np.isfinite(clean).all()
    assert_same_bits((y[0, :2], y[:, 3].copy()), (clean[0, :2], clean[:, 3].copy()))


@DTYPES
def test_streams(dtype, gpu):
    problem = narrowed(small_problem(Lstm(), steps=2, ragged=False), dtype)
    stream = problem.net.to("cuda").stream(3)
    y = np.stack([stream.step(frame) for frame in problem.x])
    assert_close((y, stream.state), problem.net(problem.x), 1e-5)


def check_static(cell, config, shift=101.0, has_state=True, wants_y=True, **options):
    problem = small_problem(cell, **options)
    scales = problem.rng.uniform(200, 300, (len(cell.gates), 5))
    scheme = rp.Quantization(config, 77.7, shift, scales)
    desc = dataclasses.replace(problem.net.desc, steps=4, batch=4, quantization=scheme)
    x, (h, *c) = problem.rng.integers(0, 256, problem.x.shape, np.uint8), leaves(problem.state)
    h = scheme.encode(h) if scheme.state_dtype == "uint8" else h
    state = ((h, *c) if c else h) if has_state else None
    arguments = desc, problem.net.weights, x, state, problem.lengths
    found, expected = (
        run(*arguments, engine=engine, return_sequence=wants_y) for engine in ("cuda", "cpu")
    )
    for ours, theirs in zip(leaves(found), leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours.astype(float), theirs, 0, 1e-5)


@pytest.mark.parametrize("config", CONFIGS)
def test_the_static_scheme(config, use_family, gpu):
    turn = CONFIGS.index(config)
    use_family(("block", "grid", "step", "block")[turn])
    direction = ("bi_sum", "bi_sum", "r2l", "bi_concat")[turn]
    check_static((Lstm(), CLASSIC_GRU)[turn % 2], config, direction=direction, layers=1 + turn // 2)


@pytest.mark.parametrize("config", ["u8u8u8u8", "f32u8f32f32"])
def test_a_missing_static_state_where_zero_has_no_exact_quantized_value(config, gpu):
    check_static(CLASSIC_GRU, config, 63.3, has_state=False)
    check_static(Lstm(), config, 63.3, wants_y=False)


@pytest.mark.parametrize("case", gold.int8_cases(), ids=str)
def test_onednns_static_figures(case, use_family, gpu):
    use_family(("block", "grid", "step", "block")[CONFIGS.index(case.quantization.config)])
    check_gold_case(case, "cuda")


@pytest.mark.parametrize(
    ("kernels", "dtype"), [("step", "int8"), ("block", "float16"), ("grid", "bfloat16")]
)
def test_the_compiled_ptx_agrees_with_the_cpu(kernels, dtype, use_device, use_family):
    use_device(AssemblyDevice())
    use_family(kernels)
    check_inference(narrowed(small_problem(Rnn(), 18, width=5, steps=2), dtype))


def test_the_compiled_ptx_of_the_static_scheme(use_device, use_family):
    use_device(AssemblyDevice())
    use_family("block")
    check_static(Lstm(), "u8u8u8u8", steps=2)


def test_the_self_check_covers_each_dtype(use_device, use_family):
    use_device(device := EmulatedDevice(), check=True)
    use_family("block")
    check_static(Lstm(), "u8u8u8u8", steps=2)
    check_inference(narrowed(small_problem(Rnn(), 3, 2, steps=2), ["int8", "float16"]))
    compared = [kernel.key for kernel in device.loaded if kernel.name == "recurrent_step"]
    assert len(compared) == 3
    assert device.log.count(("recurrence_on_one_block", 0)) == 6  # each is checked, and then runs


def test_int16_is_refused_by_name(gpu):
    net = rp.LSTM(3, 4, 2)
    mixed = dataclasses.replace(net.desc, weights_dtype=("float32", "int16"))
    for ask in (
        lambda: net.to("cuda").quantize(dtype="int16"),
        lambda: net.quantize(dtype="int16").to("cuda")(np.zeros((1, 1, 3))),
        lambda: rp.PrimitiveDesc(mixed, engine="cuda"),
    ):
        with pytest.raises(ValueError, match=r"^engine: expected cpu for int16"):
            ask()
