"""Calls can be captured into a CUDA graph, whose replays compute what the calls would."""

import gc
from dataclasses import replace

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.cells import Rnn
from tests.cuda import libraries
from tests.cuda.parity import on_cuda, small_problem
from tests.support.problems import assert_close, tree_map


@pytest.fixture
def cupy(emulator, monkeypatch):
    return libraries.emulated("cupy", emulator, monkeypatch)


def test_a_replay_has_the_lengths_and_the_default_state_of_its_capture(cupy, emulator, family):
    problem = small_problem(Rnn(), 3, flip_output=True, initial_state=np.full((1, 1, 3), 0.5))
    net, x, lengths = on_cuda(problem).net, cupy.to_device(0 * problem.x), problem.lengths.copy()
    net(x, lengths=lengths)
    with emulator.capture() as replay:
        results = net(x, lengths=lengths)
    lengths[:] = 3
    net(x, lengths=lengths)
    gc.collect()
    x.host[...] = problem.x
    replay()
    expected = problem.net(problem.x, lengths=problem.lengths)
    assert_close(tree_map(cupy.to_host, results), expected, 1e-5)


def test_pytorch_captures_a_ragged_call(family, gpu, monkeypatch):
    to_device, to_host = libraries.on(gpu, "torch", monkeypatch)
    problem = small_problem(Rnn(), 3)
    net, x = on_cuda(problem).net, to_device(0 * problem.x)
    net(x, lengths=problem.lengths)
    with libraries.torch_graph(gpu, monkeypatch) as replay:
        results = net(x, lengths=problem.lengths)
    x.copy_(to_device(problem.x))
    replay()
    expected = problem.net(problem.x, lengths=problem.lengths)
    assert_close(tree_map(to_host, results), expected, 1e-5)


@pytest.mark.parametrize("seed", [None, 5])
def test_each_replay_draws_new_masks_unless_the_seed_is_given(seed, cupy, emulator):
    net = rp.RNN(4, 4, 2, activations="relu", bias=False, dropout=0.5, seed=0)
    pd = rp.PrimitiveDesc(replace(net.desc, steps=2, batch=4), "forward_training", "cuda")
    forward, backward = rp.Primitive(pd), rp.Primitive(pd.backward())
    packed = rp.reorder(tree_map(np.abs, net.weights), pd.weights_layout)
    x, dy = (cupy.to_device(np.ones((2, 4, 4), np.float32)) for _ in range(2))
    with emulator.capture() as replay:
        result = forward(packed, x, seed=seed)
        dx = backward(packed, x, result, dy).x
    seen = set()
    for _ in range(3):
        replay()
        seen.add(result.y.host.tobytes())
        # y is linear in x, so these agree if both passes have the same masks.
        assert dx.host.sum() == pytest.approx(result.y.host.sum(), 1e-5)
    assert len(seen) == (3 if seed is None else 1)


def test_weights_that_die_during_a_capture_are_freed_after_it(cupy, emulator):
    x = np.ones((2, 1, 3), np.float32)
    net, other = (rp.RNN(3, 3, seed=0, engine="cuda") for _ in range(2))
    (expected, _), pullback = other.vjp(x)  # which holds a workspace
    net(on_device := cupy.to_device(x))
    gc.collect()
    emulator.log.clear()
    with emulator.capture() as replay:
        del other, pullback
        gc.collect()
        y, _ = net(on_device)
    assert {stream for _, stream in emulator.log} == {libraries.STREAM}
    replay()
    assert_close(y.host, expected, 1e-5)
    net(on_device)
    assert {("free", None), ("free", 0)} <= set(emulator.log)


def test_numbas_arrays_are_captured_if_the_call_allocates_none(emulator, monkeypatch):
    to_device, _ = libraries.emulated("numba", emulator, monkeypatch)
    net, x = rp.RNN(3, 3, seed=0), np.ones((2, 1, 3), np.float32)
    pd = rp.PrimitiveDesc(replace(net.desc, steps=2), engine="cuda")
    forward, packed = rp.Primitive(pd), rp.reorder(net.weights, pd.weights_layout)
    stream = net.to("cuda").stream()
    given, y, streamed, h = map(to_device, (x, 0 * x, 0 * x, 0 * x[:1]))
    stream.step(to_device(x[:0]))
    with emulator.capture() as replay:
        with pytest.raises(RuntimeError, match="x: Numba cannot allocate during a graph capture"):
            forward(packed, given)
        with pytest.raises(ValueError, match="out: expected an array on the stream of x"):
            forward(packed, given, out=libraries.DeviceArray(y.host, 0x99), state_out=h)
        forward(packed, given, out=y, state_out=h)
        stream.step(given, streamed)
    assert not y.host.any()
    replay()
    assert_close(((y.host, h.host), streamed.host), (net(x), net(x)[0]), 1e-5)
