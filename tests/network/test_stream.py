"""Streams give the bits of the whole-sequence call."""

import copy
import gc
import itertools
import pickle
import sys
import tracemalloc
from collections import deque

import ml_dtypes
import numpy as np
import pytest

import rnnprims as rp
from rnnprims.cells import Gru, Lstm, Rnn
from rnnprims.runtime import memory
from tests.support.clients import serve_clients
from tests.support.problems import assert_same_bits, tree_map
from tests.support.user_cells import USER_CELLS

CELLS = [Rnn(), Lstm(), Lstm(peephole=True, proj_size=19), Gru(), Gru(attention=True), *USER_CELLS]
RNG = np.random.default_rng(0)
X = RNG.standard_normal((12, 3, 7)).astype(np.float32)
SCORES = RNG.random((12, 3)).astype(np.float32)


@pytest.fixture
def net():
    return rp.LSTM(7, 20, 2, seed=0)


def frames(stream, x):
    return np.stack([stream.step(frame) for frame in x])


@pytest.mark.parametrize("precision", ["float32", "float64", "bfloat16", "int8"])
@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_frames_and_chunks_have_the_bits_of_one_call(cell, precision):
    net = rp.Network(cell, 7, 20, 3, seed=0)
    net = net.quantize() if precision == "int8" else net.astype(precision)
    x, attends = X.astype(net.desc.dtype), getattr(cell, "attention", False)
    stream, pieces = net.stream(3), []
    for part in (0, 1, 2, slice(3, 7), slice(7, 7), 7, slice(8, 9), slice(9, 11), 11):
        y = stream.step(x[part], attention=SCORES[part] if attends else None)
        pieces.append(y[None] if isinstance(part, int) else y)
    expected = net(x, attention=SCORES if attends else None)
    assert_same_bits((np.concatenate(pieces), stream.state), expected)


def test_a_large_batch_on_changing_threads_keeps_its_bits():
    net, x = rp.LSTM(64, 256, 2, seed=0), RNG.standard_normal((6, 33, 64)).astype(np.float32)
    stream, pieces = net.stream(33), []
    for frame, threads in zip(x, (1, 1, 2, 2, 3, 3), strict=True):
        rp.set_num_threads(threads)
        pieces.append(stream.step(frame))
    assert_same_bits((np.stack(pieces), stream.state), net(x))


def test_chunks_are_batch_first_if_the_network_is():
    net, x = rp.GRU(7, 20, batch_first=True, seed=0), X.swapaxes(0, 1)
    stream = net.stream(3)
    pieces = [stream.step(x[:, :5]), stream.step(x[:, 5])[:, None], stream.step(x[:, 6:])]
    assert_same_bits(np.concatenate(pieces, axis=1), net(x)[0])


def test_a_single_row_needs_no_batch_axis(net):
    assert_same_bits(frames(net.stream(), X[:, 0]), net(X[:, 0])[0])


@pytest.mark.parametrize(
    "odd", [np.asfortranarray, np.ndarray.tolist, np.float64, lambda a: a.astype(">f4")]
)
def test_any_real_frame_is_converted(net, odd):
    assert_same_bits(frames(net.stream(3), map(odd, X)), net(X)[0])


@pytest.mark.parametrize("frame", [(1, 64), (64,), (4, 64)])
@pytest.mark.parametrize("quantized", [False, True])
def test_a_frame_with_out_allocates_no_array(frame, quantized):
    net = rp.LSTM(64, 512, seed=0)
    stream = (net.quantize() if quantized else net).stream(frame[0] if frame[1:] else 1)
    x, out = np.ones(frame, np.float32), np.empty((*frame[:-1], 512), np.float32)

    def peak(*arguments):
        stream.step(*arguments)
        tracemalloc.start()
        for _ in itertools.repeat(None, 50):
            stream.step(*arguments)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    # Python itself makes a few small objects, such as the tuple of a shape.
    assert peak(x, out) < 512 < out.nbytes <= peak(x)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("order", "CF")
def test_out_is_filled_and_returned(net, dtype, order):
    stream, expected = net.stream(3), net(X)[0].astype(dtype)
    for part in (0, 1, slice(2, None)):
        out = np.full(expected[part].shape, np.nan, dtype, order)
        assert stream.step(X[part], out) is out
        assert_same_bits(out, expected[part])


@pytest.mark.parametrize("chunk", [1, 3])
@pytest.mark.parametrize("cell", [Lstm(), USER_CELLS[-1]], ids=repr)
def test_idle_rows_keep_their_state_and_give_zeros(cell, chunk):
    net = rp.Network(cell, 7, 20, 2, seed=0)
    masks = np.array([[1, 0, 1], [0, 0, 0], [1, 1, 1], [0, 1, 1]], bool)
    active = masks.repeat(chunk, axis=0)
    x = np.where(active[..., None], X[: len(active)], np.nan)
    stream = net.stream(3)
    y = np.concatenate(
        [stream.step(c, active=m) for c, m in zip(np.split(x, 4), masks, strict=True)]
    )
    assert not y[~active].any()
    for row, steps in enumerate(active.T):
        state = tree_map(lambda s, row=row: s[:, row], stream.state)
        assert_same_bits((y[steps, row], state), net(x[steps, row]))


@pytest.mark.parametrize(
    ("rows", "fresh"),
    [(None, [0, 1, 2]), ([2, 0], [0, 2]), (1, [1]), ([], []), ([False, True, True], [1, 2])],
)
@pytest.mark.parametrize("initial_batch", [None, 1, 3])
def test_reset_restarts_only_the_chosen_rows(rows, fresh, initial_batch):
    initial = initial_batch and tuple(RNG.random((2, 2, initial_batch, 20)))
    net = rp.LSTM(7, 20, 2, seed=0, initial_state=initial)
    stream, expected = net.stream(3), net(X)[0][5:]
    expected[:, fresh] = net(X[5:])[0][:, fresh]
    frames(stream, X[:5])
    stream.reset(rows)
    assert_same_bits(frames(stream, X[5:]), expected)


@pytest.mark.parametrize("cell", [Gru(), Lstm(proj_size=5), USER_CELLS[-1]], ids=repr)
class TestResuming:
    @pytest.fixture
    def halfway(self, cell):
        net = rp.Network(cell, 7, 20, 2, seed=0)
        stream = net.stream(3)
        frames(stream, X[:5])
        return net, stream, net(X)[0][5:]

    def test_from_a_saved_state(self, halfway):
        net, stream, expected = halfway
        saved, other = stream.state, net.stream(3)
        frames(stream, X)
        stream.state = other.state = saved
        for y in (frames(stream, X[5:]), frames(other, X[5:]), net(X[5:], saved)[0]):
            assert_same_bits(y, expected)

    @pytest.mark.parametrize(
        "clone", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
    )
    def test_from_a_copy(self, halfway, clone):
        _, stream, expected = halfway
        for each in (clone(stream), stream):
            assert_same_bits(frames(each, X[5:]), expected)


@pytest.mark.parametrize("rows", [[2, 0, 1], [1, 1, 0]])
@pytest.mark.parametrize("cell", [Gru(), Lstm(peephole=True, proj_size=19)], ids=repr)
def test_selected_rows_go_on_from_their_sources(cell, rows):
    net = rp.Network(cell, 7, 20, 2, seed=0)
    stream = net.stream(3)
    stream.step(X[:5])
    stream.select(rows)
    y, state = net(np.concatenate([X[:5, rows], X[5:]]))
    assert_same_bits((stream.step(X[5:]), stream.state), (y[5:], state))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("cell", [Lstm(), Gru(attention=True), USER_CELLS[-1]], ids=repr)
def test_clients_that_join_leave_and_move_get_the_bits_that_they_would_alone(cell, precision, seed):
    net = rp.Network(cell, 7, 20, 2, seed=0)
    if seed:
        start = net(X[:, :1], attention=SCORES[:, :1] if getattr(cell, "attention", 0) else None)[1]
        net = rp.Network(cell, 7, 20, 2, seed=0, initial_state=start, batch_first=seed == 2)
    net = net.quantize() if precision == "int8" else net
    serve_clients(net, net, np.random.default_rng(seed), 60, assert_same_bits)


def test_an_initial_state_for_each_row_fixes_the_batch():
    stream = rp.GRU(3, 4, initial_state=np.ones((1, 2, 4))).stream(2)
    with pytest.raises(ValueError, match="batch: expected that of"):
        stream.resize(3)
    assert stream.batch == 2


def test_a_stream_keeps_the_weights_that_it_started_with(net):
    stream, expected = net.stream(3), net(X)[0]
    net.weights = rp.LSTM(7, 20, 2, seed=1).weights
    assert_same_bits(frames(stream, X), expected)
    assert_same_bits(frames(net.stream(3), X), net(X)[0])


@pytest.mark.parametrize(
    ("keywords", "batch", "message"),
    [
        ({"direction": d}, 1, f"found {d}, whose reverse pass")
        for d in ("r2l", "bi_concat", "bi_sum")
    ]
    + [
        ({"flip_output": True}, 1, "flip_output: "),
        ({}, 0, "batch: expected 1"),
        ({"initial_state": np.ones((1, 2, 4))}, 3, "batch: expected that of"),
    ],
)
def test_what_cannot_stream_says_why(keywords, batch, message):
    with pytest.raises(ValueError, match=message):
        rp.GRU(3, 4, **keywords).stream(batch)


def overlapping(stream):
    out = np.zeros((3, 20), np.float32)
    stream.step(out.ravel()[:21].reshape(3, 7), out)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda s: s.step(X[0, :2]), r"x: expected a frame of shape \(3, 7\)"),
        (lambda s: s.step(X[0, 0]), "x: expected a frame"),
        (lambda s: s.step(X[None]), "x: expected a frame"),
        (lambda s: s.step(1.0), "x: expected a frame"),
        (lambda s: s.step(X[0] * 1j), "x: expected real"),
        (lambda s: s.step(X[0], np.empty((3, 19), np.float32)), "out: expected shape"),
        (lambda s: s.step(X[0], np.empty((3, 20))), "out: expected dtype"),
        (lambda s: s.step(X[0], np.frombuffer(bytes(240), "f").reshape(3, 20)), "out: .* writable"),
        (overlapping, "out: expected memory of its own"),
        (lambda s: s.step(X[0], active=[True]), "active: expected shape"),
        (lambda s: s.step(X[0], active=[0, 1, 2]), "active: expected dtype bool"),
        (lambda s: s.step(X[0], attention=SCORES[0]), "attention: expected None"),
        (lambda s: s.step(X, lengths=[1, 13, 0]), "lengths: expected integers from 0 to 12"),
        (lambda s: s.step(X[0], lengths=[1, 2, 0]), "lengths: expected integers from 0 to 1,"),
        (lambda s: s.step(X, lengths=[1, 2]), r"lengths: expected shape \(3,\)"),
        (lambda s: s.step(X, lengths=[True] * 3), "lengths: expected integers, found bool"),
        (lambda s: s.step(X, lengths=[1] * 3, active=[True] * 3), "active: expected None"),
        (lambda s: s.get_state([-1]), "rows: expected integers from 0 to 2"),
        (lambda s: s.set_state([1, 1], s.get_state([0, 2])), "rows: expected each row at most"),
        (lambda s: s.set_state([1], s.state), r"state\[0\]: expected shape \(2, 1, 20\)"),
        (lambda s: s.resize(0), "batch: expected 1"),
        (lambda s: s.resize(2.5), "batch: expected"),
        (lambda s: s.reset([3]), "rows: expected integers from 0 to 2"),
        (lambda s: s.reset([True]), "rows: expected shape"),
        (lambda s: s.select([0, 1]), r"rows: expected shape \(3,\), found \(2,\)"),
        (lambda s: s.select([2, 1, -1]), "rows: expected integers from 0 to 2"),
        (lambda s: s.select([True, False, True]), "rows: expected integers, found bool"),
        (lambda s: setattr(s, "state", s.state[0]), "state: expected a tuple of 2"),
        (lambda s: setattr(s, "state", (0 * s.state[0], X)), r"state\[1\]: expected shape"),
    ],
)
def test_a_refused_call_leaves_the_state_alone(net, misuse, message):
    stream = net.stream(3)
    frames(stream, X[:2])
    before = stream.state
    with pytest.raises((TypeError, ValueError), match=message):
        misuse(stream)
    assert_same_bits(stream.state, before)


@pytest.mark.parametrize("steps", [1, 3])
def test_idle_rows_take_no_scratch_and_change_no_bits(steps, monkeypatch):
    net, rng, asked = rp.LSTM(3, 20, 2, seed=0), np.random.default_rng(0), []
    monkeypatch.setattr(memory, "new_scratch", lambda n: asked.append(n) or np.empty(n, np.uint8))
    monkeypatch.setattr(memory, "spare_scratch", deque(maxlen=0))
    crowd, few, rows = net.stream(2003), net.stream(4), [0, 9, 1024, 2002]
    crowd.state = before = tuple(rng.standard_normal((2, 2, 2003, 20), np.float32))
    few.state = tuple(state[:, rows] for state in before)
    x, active = rng.standard_normal((steps, 2003, 3), np.float32), np.isin(range(2003), rows)
    y = crowd.step(x, np.full((steps, 2003, 20), np.nan, np.float32), active=active)
    assert np.array_equal(y[:, rows], few.step(x[:, rows])) and not y[:, ~active].any()
    for now, old, alone in zip(crowd.state, before, few.state, strict=True):
        assert np.array_equal(now[:, rows], alone)
        assert np.array_equal(now[:, ~active], old[:, ~active])
    assert asked[0] == asked[1]


@pytest.mark.parametrize("batch", [64, 2003])
def test_idle_rows_give_zeros_at_every_step(batch):
    net, rng = rp.LSTM(3, 70, seed=0), np.random.default_rng(batch)
    active = np.isin(range(batch), [*rng.integers(batch, size=3), batch - 1])
    crowd, few = net.stream(batch), net.stream(int(active.sum()))
    for x in rng.standard_normal((3, batch, 3), np.float32):
        y = crowd.step(x, np.full((batch, 70), np.nan, np.float32), active=active)
        assert np.array_equal(y[active], few.step(x[active])) and not y[~active].any()


def test_calls_ask_python_for_no_scratch_while_a_spare_one_is_large_enough(monkeypatch):
    asked = []
    monkeypatch.setattr(memory, "new_scratch", lambda n: asked.append(n) or np.empty(n, np.uint8))
    monkeypatch.setattr(memory, "spare_scratch", deque(maxlen=1))
    stream, x = rp.LSTM(3, 20, seed=0).stream(1), np.ones((1, 3), np.float32)
    stream.step(x)
    asked.clear()
    with pytest.raises(ValueError, match="out: "):
        stream.step(x, x)
    stream.step(x)
    assert not asked
    for frames in np.stack([x] * 40), x:
        stream.step(frames)
    assert asked == [len(memory.spare_scratch[0])]


def test_results_neither_keep_nor_lose_a_reference_to_their_dtype():
    net, x = rp.LSTM(3, 4), np.ones((1, 1, 3), np.float32)
    net(x)
    gc.collect()  # or a collection could drop other arrays meanwhile
    before = sys.getrefcount(x.dtype)
    assert all(net(x)[0].flags.owndata for _ in range(100))
    after = sys.getrefcount(x.dtype)
    assert after == before
