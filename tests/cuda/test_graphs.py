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
