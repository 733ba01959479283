"""A little of everything that depends on the system or the CPU, through the public API alone.

`.ci/emulate` runs this where compiling is slow, so the seeded problems keep to a few cells.
"""

import contextlib
import dataclasses
import os
import platform
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numba
import numpy as np
import pytest
import threadpoolctl

import rnnprims as rp
from rnnprims import reference
from rnnprims.cells import Gru, Lstm
from tests.support import gold, problems
from tests.support.problems import assert_close, assert_same_bits, random_problem

CELLS = [Lstm(), Gru(), Gru(linear_before_reset=False)]
SEEDS = range(12)
PRECISIONS = ["float32", "float64", "int8", "int16", "float16", "bfloat16"]


def converted(net, precision):
    return net.quantize(dtype=precision) if "int" in precision else net.astype(precision)


def small_lstm(precision):
    """A network and its input."""
    net = converted(rp.LSTM(7, 33, num_layers=2, seed=0), precision)
    return net, np.random.default_rng(0).standard_normal((6, 3, 7)).astype(net.desc.dtype)


def assert_near_reference(found, net, x, precision):
    # The reference has the rounded weights, but does not round x and h as int8 does.
    tolerance = {"int8": 0.02, "int16": 5e-4}.get(precision, problems.TOLERANCE[net.desc.dtype])
    assert_close(found, reference.forward(net.desc, net.weights, x), tolerance)


def run_static(desc, weights, *arguments):
    pd = rp.PrimitiveDesc(desc)
    return rp.Primitive(pd)(rp.reorder(weights, pd.weights_layout), *arguments)


@pytest.mark.parametrize("case", gold.forward_cases(), ids=str)
def test_gold_outputs(case):
    net = rp.Network(**case.arguments, weights=case.weights)
    case.check_forward(*net(case.x, case.state, case.lengths, attention=case.attention), 2e-6)


@pytest.mark.parametrize("case", gold.backward_cases(), ids=str)
def test_gold_gradients(case):
    net, expected = rp.Network(**case.arguments, weights=case.weights), case.gradients
    _, pullback = net.vjp(case.x, case.state, case.lengths, attention=case.attention)
    found = pullback(expected.dy, expected.dstate)
    gold.assert_close(
        [found.x, found.state, found.weights],
        [expected.x, expected.state, expected.weights],
        case.tolerance + 2e-6,
    )


@pytest.mark.parametrize("case", gold.int8_cases(), ids=str)
def test_gold_codes(case):
    scheme = rp.Quantization(**dataclasses.asdict(case.quantization))
    h, c = case.state
    state = h.astype(scheme.state_dtype), np.float32(c)
    weights = problems.tree_map(np.float32, case.weights)
    found = run_static(case.desc(quantization=scheme), weights, case.x, state)
    for ours, theirs in ((found.y, case.y), (found.state[0], case.final_state[0])):
        code = 1 if theirs.dtype == np.uint8 else 1 / scheme.data_scale
        errors = np.abs(np.float64(ours) - theirs) / code
        assert errors.max() < 1.001  # a value between two codes may fall either way
        assert np.mean(errors < 1e-3) > 0.9
    gold.assert_close(found.state[1], case.final_state[1], 1 / scheme.data_scale)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_forward(dtype):
    for seed in SEEDS:
        problems.check_forward(random_problem(seed, dtype, CELLS))


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_backward(seed):
    exact, single = (random_problem(seed, dtype, CELLS) for dtype in ("float64", "float32"))
    problems.check_backward(exact)
    single.net.weights = exact.net.weights
    assert_close(problems.gradients(single), problems.gradients(exact), 1e-4, single)


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("int8", 0.03), ("int16", 5e-4), ("float16", 1e-5), ("bfloat16", 1e-5)],
)
def test_narrow_weights(precision, tolerance):
    for seed in SEEDS:
        problem = random_problem(seed, cells=CELLS[:2])
        problem.net = converted(problem.net, precision)
        assert_close(problem.run(), problem.expected(), tolerance, problem)


def test_bfloat16_products_if_the_cpu_has_them():
    for seed in SEEDS[:4]:
        strict = random_problem(seed, cells=CELLS[:1])
        narrow = random_problem(seed, cells=CELLS[:1], fpmath="bf16")
        assert_close(narrow.run(), strict.expected(), 0.02, narrow)
        assert_close(problems.gradients(narrow), problems.gradients(strict), 0.03, narrow)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_inputs_and_outputs(dtype):
    net, x = small_lstm("float32")
    x = x.astype(dtype)
    y, _ = expected = net(np.float32(x))
    assert_same_bits(net(x), expected)
    assert_same_bits(net(x, out=np.empty(y.shape, dtype))[0], y.astype(dtype))


@pytest.mark.parametrize("direction", ["l2r", "bi_concat"])
def test_static_int8(direction):
    net = rp.LSTM(35, 50, num_layers=2, direction=direction, seed=0)
    x = np.random.default_rng(0).standard_normal((6, 7, 35))
    scheme = rp.Quantization.from_samples([x], net.weights, "u8u8u8u8")
    desc = dataclasses.replace(net.desc, steps=6, batch=7, quantization=scheme)
    y = scheme.decode(run_static(desc, net.weights, scheme.encode(x)).y)
    assert_close(y, reference.forward(net.desc, net.weights, x)[0], 2 / scheme.data_scale)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_stream_has_the_bits_of_one_call(precision):
    net, x = small_lstm(precision)
    stream = net.stream(batch=3)
    found = np.stack([stream.step(x[0]), stream.step(x[1]), *stream.step(x[2:])]), stream.state
    assert_same_bits(found, net(x))
    assert_near_reference(found, net, x, precision)


def test_a_stream_steps_from_compiled_code():
    @numba.njit
    def feed(stream, x, y):
        for t in range(len(x)):
            stream.step(x[t], y[t])

    net, x = small_lstm("float32")
    stream, y = net.stream(batch=3), np.zeros((6, 3, 33), np.float32)
    feed(stream, x, y)
    assert_near_reference((y, stream.state), net, x, "float32")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_saved_network_replaces_a_file_and_loads(precision, tmp_path):
    net, x = small_lstm(precision)
    path = tmp_path / "net.npz"
    path.write_text("old")
    net.save(path)
    found = rp.load(path)(x)
    assert_same_bits(found, net(x))
    assert_near_reference(found, net, x, precision)
    assert list(tmp_path.iterdir()) == [path]


def assert_two_threads_give_the_bits_of_one(call):
    """Calls until other threads have had 0.1 s of CPU time, and returns the result."""
    rp.set_num_threads(1)
    expected = call()
    rp.set_num_threads(2)
    assert_same_bits(call(), expected)
    enough = time.process_time() - time.thread_time() + 0.1
    deadline = time.monotonic() + 30
    while time.process_time() - time.thread_time() < enough:
        assert time.monotonic() < deadline, "no other thread took part"
        assert_same_bits(call(), expected)
    return expected


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize(("hidden", "batch"), [(128, 24), (512, 1)], ids=["rows", "units"])
def test_threaded_forward(hidden, batch, precision):
    net = converted(rp.LSTM(32, hidden, seed=0), precision)
    # Long enough to be worth waking a worker for, even on AMX.
    x = np.random.default_rng(0).standard_normal((40, batch, 32), np.float32)
    found = assert_two_threads_give_the_bits_of_one(lambda: net(x))
    assert_near_reference(found, net, x, precision)


def test_threaded_backward():
    rng = np.random.default_rng(0)
    net = rp.LSTM(32, 96, direction="bi_concat", dtype="float64", seed=0)
    problem = problems.Problem(net, rng.standard_normal((12, 16, 32)), rng=rng)
    # Those of x and the state: the weights' may differ in their rounding.
    assert_two_threads_give_the_bits_of_one(lambda: problems.gradients(problem)[:2])
    problems.check_backward(problem)


# No other test has this cell, so the first process must compile it.
NEW_PROCESS = """
from rnnprims.cells import Gru
from tests.support import problems
cell = Gru(activations=["softsign", "softsign"], clip=2.71)
problems.check_forward(problems.random_problem(0, cells=[cell]))
"""


def test_a_second_process_loads_from_the_cache(tmp_path):
    # A folder that no other test writes to. Starting from a copy saves most of the compiling.
    if shared := os.environ.get("RNNPRIMS_CACHE_DIR"):
        with contextlib.suppress(OSError):
            shutil.copytree(shared, tmp_path, dirs_exist_ok=True)

    def files():
        return {p: (p.stat().st_mtime_ns, p.stat().st_size) for p in tmp_path.rglob("*")}

    def files_after_a_process():
        subprocess.run(
            [sys.executable, "-c", NEW_PROCESS],
            cwd=Path(__file__).parent.parent,
            env=os.environ | {"RNNPRIMS_CACHE_DIR": str(tmp_path)},
            check=True,
            timeout=300,
        )
        return files()

    before, first = files(), files_after_a_process()
    assert first.keys() > before.keys()
    assert files_after_a_process() == first


def test_arm_uses_the_dot_product_that_linux_lists():
    listed = Path("/proc/cpuinfo")
    if platform.machine() != "aarch64" or not listed.exists():
        pytest.skip("needs Linux on Arm")
    name = rp.PrimitiveDesc(rp.RnnDesc(Lstm(), 1, 1)).conf.target.name
    features = listed.read_text().split()
    assert (name != "neon", name == "neon_bf16") == ("asimddp" in features, "bf16" in features)


def test_what_cannot_fit_in_memory_is_refused():
    with pytest.raises(MemoryError, match=r"^weights: needs"):
        rp.LSTM(2**20, 2**20)


def test_threadpoolctl_sets_the_thread_count():
    rp.set_num_threads(2)
    with threadpoolctl.threadpool_limits(1):
        assert rp.get_num_threads() == 1
    assert rp.get_num_threads() == 2
