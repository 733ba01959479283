"""Kinds of input that have broken other libraries, in each way of running a network.

Threads are in cpu/threading/test_pool.py, forks in runtime/test_forks.py, and the kernel cache in
runtime/test_cache.py.
"""

import ctypes
import ctypes.util
import dataclasses
import functools
import gc
import mmap
import platform
import re
import signal
import threading
from collections import deque

import numpy as np
import psutil
import pytest

import rnnprims as rp
from rnnprims import reference
from rnnprims.conf.target import INSTRUCTION_SETS
from rnnprims.runtime import cache, memory
from tests.support.isolation import isolated
from tests.support.problems import (
    CELLS,
    Problem,
    assert_close,
    assert_same_bits,
    check_backward,
    leaves,
    tree_map,
)
from tests.support.schedules import SPLITS, forced_split, repeat_until_workers_help

MODES = ["inference", "training", "streaming", "bfloat16", "int8", "int8 streaming"]
NETWORKS = [rp.RNN, rp.LSTM, rp.GRU]
every_mode = pytest.mark.parametrize("mode", MODES)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def state_for(net, batch):
    desc = net.desc
    cells = desc.num_layers * desc.num_directions
    states = [np.tanh(floats(cells, batch, n, seed=i)) for i, n in enumerate(desc.state_sizes)]
    return tuple(states) if len(states) > 1 else states[0]


def converted(net, mode):
    return net.quantize() if "int8" in mode else net.astype(mode) if mode == "bfloat16" else net


def run(mode, net, x, state=None, lengths=None, out=None):
    """(y, state) of a network that was `converted`. A stream goes frame by frame if it has rows
    to leave out, and otherwise in one chunk."""
    if mode == "training":
        return net.vjp(x, state, lengths)[0]
    if "streaming" not in mode:
        return net(x, state, lengths, out=out)
    stream = net.stream(np.shape(x)[1])
    if state is not None:
        stream.state = state
    if lengths is None:
        return stream.step(x, out), stream.state
    frames = [
        stream.step(frame, None if out is None else out[t], active=np.greater(lengths, t))
        for t, frame in enumerate(x)
    ]
    return np.stack(frames), stream.state


def tolerance(mode):
    """int8 also rounds x and h."""
    return 0.03 if "int8" in mode else 1e-5


@every_mode
@pytest.mark.parametrize("size", [50, 89, 1e4, np.inf])
def test_huge_sums_saturate_in_the_vector_body_and_its_tail(size, mode):
    signs = np.resize(np.float32([1, -1]), (1, 3, 17))  # so each unit meets both
    outputs, leak = {}, 10 * np.exp(-size)  # what a nearly shut gate lets through
    for network in NETWORKS:
        net = converted(network(17, 17, skip_input=True, seed=0), mode)
        state = state_for(net, 3)
        outputs[network], final = run(mode, net, signs * size, state)
        assert np.isfinite(leaves(final)).all()
        if network is rp.LSTM:  # all gates open, or all shut
            assert (abs(final[1] - np.where(signs > 0, state[1] + 1, 0)) <= leak).all()
        if network is rp.GRU:
            assert (final == np.where(signs > 0, state, -1)).all()
    assert (outputs[rp.RNN] == signs).all()


@pytest.mark.parametrize("size", [50, 89, 1e4, np.inf])
def test_saturated_gates_pass_no_gradient(size):
    for network in NETWORKS:
        x = np.resize(np.float32([size, -size]), (3, 3, 17))
        (y, _), pullback = network(17, 17, skip_input=True, seed=0).vjp(x)
        grads = pullback(np.ones_like(y))
        leak = 1e4 * np.exp(-size)  # the sum of the gates' true slopes is below this
        assert all((abs(each) <= leak).all() for each in leaves((grads.x, grads.weights)))
        assert np.isfinite(leaves(grads.state)).all()


@every_mode
def test_a_nan_takes_its_own_row_from_its_own_step(mode):
    cells = [
        rp.cells.Rnn(activations="relu"),
        *(c for c in CELLS if not getattr(c, "attention", 0)),
    ]
    x, others = floats(6, 5, 7), [0, 1, 3, 4]
    spoiled = x.copy()
    spoiled[3, 2, 4] = np.nan
    for cell in cells:
        net = converted(rp.Network(cell, 7, 17, 2, seed=0), mode)
        clean, found = run(mode, net, x), run(mode, net, spoiled)
        assert_same_bits(*(tree_map(lambda a: a[:, others], tree) for tree in (found, clean)), cell)
        assert_same_bits(found[0][:3], clean[0][:3], cell)
        assert np.isnan(found[0][3:, 2]).all(), cell
        assert all(np.isnan(state[:, 2]).all() for state in leaves(found[1])), cell


def test_a_nan_leaves_the_other_rows_gradients_alone():
    net, x, dy = rp.LSTM(7, 17, 2, direction="bi_sum", seed=0), floats(6, 5, 7), floats(6, 5, 17)
    clean = net.vjp(x)[1](dy)
    x[3, 0, 4] = np.nan
    found = net.vjp(x)[1](dy)
    assert_same_bits(*(tree_map(lambda a: a[:, 1:], (g.x, g.state)) for g in (found, clean)))
    assert np.isnan(found.x[:, 0]).all()


def has_denormals(tree):
    return any(((a != 0) & (abs(a) < np.finfo(a.dtype).tiny)).any() for a in leaves(tree))


@isolated
def test_no_thread_computes_a_denormal_and_the_caller_still_does():
    eye = np.eye(48)[:, None]
    decaying = rp.RNN(48, 48, bias=False, weights=[{"layer": eye, "iter": 0.9 * eye}])
    x, ones = np.zeros((1000, 6, 48), np.float32), np.ones((1, 6, 48), np.float32)
    for split in [(1, 1, 1), *SPLITS]:
        with forced_split(*split):
            for mode in MODES:
                y, _ = run(mode, converted(decaying.to("cpu"), mode), x, ones)
                assert 0 < y[y > 0].min() < 1e-30
                assert not has_denormals(y), (mode, split)
            dx = decaying.to("cpu").vjp(x)[1](None, ones).x
            assert 0 < dx[dx > 0].min() < 1e-30
            assert not has_denormals(dx), split
        assert has_denormals(np.float32([1e-38]) / 8)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the mode's number is x86's")
@isolated
def test_the_callers_rounding_mode_is_neither_used_nor_changed():
    libm, upward = ctypes.CDLL(ctypes.util.find_library("m")), 0x800
    x = floats(5, 3, 7)
    for mode in MODES:
        net = converted(rp.LSTM(7, 17, seed=0), mode)
        expected = run(mode, net, x)
        libm.fesetround(upward)
        found = run(mode, net, x)
        assert np.float32([1]) + np.float32([1e-20]) > 1
        libm.fesetround(0)
        assert_same_bits(found, expected, mode)


@every_mode
@pytest.mark.parametrize("lengths", [[1, 3], [2, 0], [0, 0], [2, 1]])
def test_short_and_empty_rows_write_every_output(lengths, mode):
    x, padding = floats(3, 2, 5), np.arange(3)[:, None] >= lengths
    x[padding] = np.nan
    for direction in ["l2r"] if "streaming" in mode else ["l2r", "r2l", "bi_concat", "bi_sum"]:
        net = converted(rp.LSTM(5, 17, 2, direction=direction, seed=0), mode)
        state, out = state_for(net, 2), np.full((3, 2, net.desc.output_size), np.nan, np.float32)
        y, final = run(mode, net, x, state, lengths, out)
        expected = reference.forward(net.desc, net.weights, x, state, lengths)
        assert_close((y, final), expected, tolerance(mode))
        assert mode == "training" or (out == y).all()
        assert not y[padding].any()
        empty = np.equal(lengths, 0)
        assert_same_bits(*(tree_map(lambda a, e=empty: a[:, e], s) for s in (final, state)))


@isolated
def test_empty_input_gives_empty_output_and_passes_states_through():
    for steps, batch in ((0, 2), (2, 0), (0, 0), (10**12, 0)):
        for threads in (1, 4):
            rp.set_num_threads(threads)
            x = np.empty((steps, batch, 3), np.float32)
            for mode in MODES if batch else [mode for mode in MODES if "stream" not in mode]:
                direction = "l2r" if "streaming" in mode else "bi_sum"
                net = converted(rp.LSTM(3, 5, 2, direction=direction, dropout=0.5, seed=0), mode)
                state = state_for(net, batch)
                for lengths in (None, None, None if "stream" in mode else [0] * batch):
                    y, final = run(mode, net, x, state, lengths)
                    assert y.shape == (steps, batch, 5)
                    assert_same_bits(final, state, mode)
            net = rp.GRU(3, 5, 2, direction="bi_concat", seed=0)
            (y, _), pullback = net.vjp(x)
            grads = pullback(y, dstate := state_for(net, batch))
            assert_same_bits((grads.x, grads.state), (x, dstate))
            assert_same_bits(grads.weights, tree_map(np.zeros_like, net.weights))


@every_mode
def test_wrong_sizes_and_overlaps_are_refused_before_any_kernel_runs(mode, monkeypatch):
    net, x = converted(rp.GRU(5, 5, 2, seed=0), mode), floats(3, 2, 5)
    wrong = [("state: expected shape (2, 2, 5), found (1, 2, 5)", {"state": state_for(net, 2)[1:]})]
    if mode != "training":
        wrong += [("out: expected memory of its own", {"out": out}) for out in (x, x[::-1])]
    if "streaming" not in mode:
        message = "lengths: expected integers from 0 to 3, found "
        wrong += [(f"{message}{length}", {"lengths": [1, length]}) for length in (4, -1, 1.5)]
    scratch = np.zeros(1 << 20, np.uint8)
    monkeypatch.setattr(memory, "new_scratch", lambda _: scratch)
    monkeypatch.setattr(memory, "spare_scratch", deque(maxlen=0))
    for message, arguments in wrong:
        with pytest.raises(ValueError, match=f"^{re.escape(message)}"):
            run(mode, net, x, **arguments)
    assert np.count_nonzero(scratch) <= 3  # the entry may have noted a row and its length
    run(mode, net, x)
    assert mode == "training" or np.count_nonzero(scratch) > 100


AWKWARD_ARRAYS = {
    "reversed": lambda a: np.flip(a),
    "transposed": np.asfortranarray,
    "broadcast": lambda a: np.broadcast_to(a[:1, :, :1], a.shape),
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
    "unaligned": lambda a: np.frombuffer(b" " + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
    "big-endian": lambda a: a.astype(">f4"),
    "float64": lambda a: a.astype(float) / 3,
    "float16": lambda a: a.astype(np.float16),
    "integers": lambda a: (3 * a).astype(np.int16),
    "list": np.ndarray.tolist,
    "subclass": lambda a: a.view(np.recarray),
}


@every_mode
def test_any_real_array_gives_the_result_of_a_clean_copy(mode):
    net = converted(rp.LSTM(7, 17, seed=0), mode)
    for name, change in AWKWARD_ARRAYS.items():
        given = tree_map(change, (floats(4, 3, 7), state_for(net, 3), floats(4, 3, 17)))
        x, (h, c), dy = given
        clean = [np.array(value, np.float32, order="C") for value in (x, h, c, dy)]
        expected = run(mode, net, clean[0], tuple(clean[1:3]))
        assert_same_bits(run(mode, net, x, (h, c)), expected, name)
        assert_same_bits(run(mode, net, clean[0], (h, c)), expected, name)
        if mode == "training":
            found = net.vjp(x)[1](dy, (h, c))
            grads = net.vjp(clean[0])[1](clean[3], tuple(clean[1:3]))
            assert_same_bits((found.x, found.weights), (grads.x, grads.weights), name)


@every_mode
@pytest.mark.parametrize("dtype", [complex, str, bytes, object, "M8[s]"])
def test_what_is_not_real_is_a_type_error(dtype, mode):
    net, ones = converted(rp.GRU(5, 5, seed=0), mode), np.ones((1, 2, 5), int)
    with pytest.raises(TypeError, match=r"^x: expected real numbers"):
        run(mode, net, ones.astype(dtype))
    with pytest.raises(TypeError, match=r"^state: expected real numbers"):
        run(mode, net, ones, ones.astype(dtype))


@pytest.mark.parametrize("merge", ["each_layer", "last_layer"])
@pytest.mark.parametrize("direction", ["bi_concat", "bi_sum"])
@pytest.mark.parametrize("network", NETWORKS)
def test_a_deep_bidirectional_stack_has_all_its_gradients(network, direction, merge):
    net = network(7, 18, 3, direction=direction, merge=merge, dtype="float64", seed=0)
    x, state = tree_map(np.float64, (floats(4, 3, 7), state_for(net, 3)))
    check_backward(Problem(net, x, state, rng=np.random.default_rng(0)))


def test_pullbacks_can_be_repeated_and_interleaved():
    net, dy = rp.LSTM(7, 17, 2, dropout=0.5, seed=0), floats(4, 3, 17)
    inputs = [floats(4, 3, 7, seed=seed) for seed in range(2)]
    expected = [net.vjp(x, seed=0)[1](dy) for x in inputs]
    pullbacks = [net.vjp(x, seed=0)[1] for x in inputs]
    net.weights = tree_map(np.zeros_like, net.weights)
    inputs[0].fill(np.nan)
    for index in (0, 1, 1, 0):
        found = pullbacks[index](dy)
        assert_same_bits((found.x, found.weights), (expected[index].x, expected[index].weights))


@every_mode
def test_weights_are_never_stale(mode):
    x, other = floats(4, 3, 7), rp.GRU(7, 17, seed=1)
    net = converted(rp.GRU(7, 17, seed=0), mode)
    for _ in range(2):
        run(mode, net, x)
    with pytest.raises(ValueError, match="read-only"):
        net.weights[0]["iter"][0] = 0
    net.weights = given = tree_map(np.copy, other.weights)
    given[0]["iter"].fill(np.nan)
    assert_same_bits(run(mode, net, x), run(mode, converted(other, mode), x))


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_extreme_int8_codes_are_summed_exactly(name, monkeypatch):
    monkeypatch.setenv("RNNPRIMS_ISA", name)
    # With the other gates held at 1, c is the candidate's sum.
    cell = rp.cells.Lstm(activations=["hard_sigmoid", "affine", "affine"])
    layer, bias = np.zeros((2, 4, 2), np.float32), np.full((4, 2), 9, np.float32)
    layer[:, 2], bias[2] = [127, -128], 0
    scheme = rp.Quantization("f32u8f32f32", 1, 0, 1)
    pd = rp.PrimitiveDesc(rp.RnnDesc(cell, 2, 2, quantization=scheme))
    packed = rp.reorder([{"layer": layer, "iter": 0 * layer, "bias": bias}], pd.weights_layout)
    _, c = rp.Primitive(pd)(packed, np.full((1, 1, 2), 255, np.uint8)).state
    assert c.ravel().tolist() == [64770, -65280]


def running_sum():
    """h += x, which is exact for small integers."""
    one = np.ones((1, 1, 1))
    return rp.RNN(1, 1, activations="affine", bias=False, weights=[{"layer": one, "iter": one}])


@isolated
def test_more_than_two_to_the_sixteen_steps_or_rows():
    for shape in ((65_537, 1, 1), (2, 65_537, 1)):
        x = np.random.default_rng(0).integers(-9, 10, shape).astype(np.float32)
        sums = x.cumsum(axis=0)
        for mode in MODES:
            y, _ = run(mode, converted(running_sum(), mode), x)
            assert_close(y, sums, 0.01 if "int8" in mode else 0, mode)
        lengths = np.random.default_rng(0).integers(0, shape[0] + 1, shape[1])
        real = np.arange(shape[0])[:, None, None] < lengths[:, None]
        assert (running_sum()(x, lengths=lengths)[0] == sums * real).all()
        grads = running_sum().vjp(x)[1](x)
        assert (grads.x == x[::-1].cumsum(axis=0)[::-1]).all()
        expected = np.vdot(grads.x.astype(float), x)
        assert_close(grads.weights[0]["layer"], np.full((1, 1, 1), expected), 1e-5)


def resident_bytes():
    return psutil.Process().memory_info().rss


def untouched(nbytes):
    """Address space, which takes memory only where it is written."""
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
    mapping = mmap.mmap(-1, max(nbytes, 1), flags)
    mapping.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


@pytest.mark.slow
@pytest.mark.linux
@isolated
def test_offsets_beyond_two_to_the_thirty_one_elements():
    x, lengths = floats(3, 3, 20), [3, 1, 2]
    nets = {
        mode: converted(rp.LSTM(20, 17, 2, direction=direction, seed=0), mode)
        for mode, direction in (("inference", "bi_sum"), ("streaming", "l2r"), ("int8", "bi_sum"))
    }

    def results():
        outputs, pullback = nets["inference"].to("cpu").vjp(x, lengths=lengths)
        grads = pullback(*outputs)
        found = [run(mode, net.to("cpu"), x, lengths=lengths) for mode, net in nets.items()]
        return found, outputs, grads.x, grads.state, grads.weights

    expected = results()
    with pytest.MonkeyPatch.context() as patch:  # every row of every region is 2**28 elements long
        patch.setattr(memory, "SURELY_FITS", 2**62)
        patch.setattr(memory, "new_scratch", untouched)
        patch.setattr(memory, "spare_scratch", deque(maxlen=0))
        patch.setattr("rnnprims.runtime.backend.NUMPY.empty_bytes", untouched)
        patch.setattr("rnnprims.conf.init.get_good_ld", lambda *_: 2**28 + 16)
        pd = rp.PrimitiveDesc(dataclasses.replace(nets["int8"].desc, steps=3, batch=3))
        assert min(pd.conf.ws_gates_size, pd.conf.ws_states_size) > 2 * 4 * 2**31
        assert_same_bits(results(), expected)

    net = rp.GRU(64, 5, batch_first=True, seed=0)
    huge = untouched(3 * 2**32 + 3 * 256).view(np.float32).reshape(3, -1, 64)
    huge[:, :3] = floats(3, 3, 64)
    for each in (net, net.quantize()):
        found = each(huge, lengths=lengths, return_sequence=False)[1]
        assert_same_bits(found, each(huge[:, :3], lengths=lengths)[1])


@isolated
def test_a_long_sequence_needs_no_memory_beyond_its_output():
    x = floats(100_000, 1, 8)
    for mode in ("inference", "int8"):
        net = converted(rp.LSTM(8, 64, 3, seed=0), mode)
        stream = net.stream()
        for chunk in np.split(x, 100):
            stream.step(chunk)
        before = resident_bytes()
        _, state = net(x, return_sequence=False)
        assert resident_bytes() - before < 2 << 20  # one layer's output is 25 MB
        assert_same_bits(state, stream.state)


@isolated
def test_a_problem_larger_than_memory_is_a_memory_error_with_its_size():
    net = rp.LSTM(1, 256, 2, seed=0)
    both_ways = rp.LSTM(1, 256, 2, direction="bi_sum", seed=0)
    huge = np.broadcast_to(np.float32(0), (10**8, 10**4, 1))
    pd = rp.PrimitiveDesc(dataclasses.replace(net.desc, steps=10**9, batch=99), "backward")
    for attempt in (
        lambda: net(huge),
        lambda: net(huge, return_sequence=False),
        lambda: net(np.broadcast_to(0.0, huge.shape)),
        lambda: net.quantize()(huge),
        lambda: net.vjp(huge),
        lambda: both_ways(np.zeros((10**6, 10**3, 1), np.float32), return_sequence=False),
        lambda: net(np.zeros((10**6, 10**3, 1), np.float32)),
        lambda: net.stream(10**4).step(huge),
        lambda: net.stream(2**31 - 1),
        lambda: rp.LSTM(10**6, 10**6),
        lambda: rp.Primitive(pd),
    ):
        with pytest.raises(MemoryError, match=r"needs [\d,]{15,} bytes"):
            attempt()
        assert resident_bytes() < 1 << 30


@isolated
def test_new_sizes_compile_nothing_and_memory_stays_flat():
    rng, x = np.random.default_rng(0), floats(150, 50, 3)
    nets = {mode: converted(rp.GRU(3, 4, seed=0), mode) for mode in MODES}

    def call(count):
        for index in range(count):
            mode, (steps, batch) = MODES[index % len(MODES)], rng.integers(1, x.shape[:2])
            run(mode, nets[mode], x[:steps, :batch])
        gc.collect()
        return resident_bytes()

    call(len(MODES))
    cache.fetch = None  # through which every kernel comes, compiled or stored
    full = call(2000)  # by now each network keeps as many plans as it will
    assert call(2000) - full < 4 << 20


@isolated
def test_ctrl_c_is_raised_when_the_call_returns_and_spoils_nothing():
    x = floats(1000, 8, 64)
    for mode in ("inference", "training", "streaming", "int8"):
        with forced_split(team=2):
            net = converted(rp.LSTM(64, 128, seed=0), mode)
            expected = run(mode, net, x)
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.02, signal.raise_signal, [signal.SIGINT]).start()
                while True:
                    run(mode, net, x)
            assert_same_bits(run(mode, net, x), expected)
            repeat_until_workers_help(functools.partial(run, mode, net, x))
