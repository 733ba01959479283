"""A stream's methods, called from the user's own @njit functions."""

import gc
import weakref

import numpy as np
import pytest
from numba import njit
from numba.core.errors import TypingError

import rnnprims as rp
from rnnprims.cells import Gru, Lstm
from tests.support.problems import assert_same_bits
from tests.support.user_cells import FourStates

X = np.random.default_rng(0).standard_normal((6, 3, 7)).astype(np.float32)


@njit
def step(stream, x):
    return stream.step(x)


@njit
def step_into(stream, x, out):
    return stream.step(x, out=out)


@njit(nogil=True)
def run(stream, x, y):
    for t in range(len(x)):
        stream.step(x[t], y[t])


@pytest.fixture
def net():
    return rp.LSTM(7, 20, seed=0)


@pytest.mark.parametrize("precision", ["float32", "float64", "int8"])
@pytest.mark.parametrize("cell", [Gru(), Lstm(), Lstm(proj_size=5), FourStates()], ids=repr)
def test_compiled_and_python_steps_share_one_state(cell, precision):
    net = rp.Network(cell, 7, 20, 2, seed=0)
    net = net.quantize() if precision == "int8" else net.astype(precision)
    x, stream = X.astype(net.desc.dtype), net.stream(3)
    y = np.empty((6, 3, net.desc.output_size), x.dtype)
    run(stream, x[:2], y[:2])
    stream.step(x[2], y[2])
    run(stream, x[3:], y[3:])
    assert_same_bits((y, stream.state), net(x))


def test_a_strided_frame_without_a_batch_axis(net):
    stream = net.stream()
    y = [step(stream, frame) for frame in np.asfortranarray(X[:, 0])]
    assert_same_bits(np.stack(y), net(X[:, 0])[0])


@njit
def outputs(stream, x):
    for frame in x:
        yield stream.step(frame)


def test_compiled_code_that_holds_a_stream_follows_its_resizing(net):
    stream = net.stream(2)
    stream.step(X[:2, :2])
    generator = outputs(stream, X[2:])
    stream.resize(3)
    y, (kept, state), (new, _) = np.stack(list(generator)), net(X), net(X[2:])
    assert_same_bits((y[:, :2], y[:, 2]), (kept[2:, :2], new[:, 2]))
    assert_same_bits(stream.get_state([0, 1]), tuple(part[:, :2] for part in state))


def test_a_generator_keeps_its_stream_alive_and_then_lets_go(net):
    stream = net.stream(3)
    generator, native = outputs(stream, X), weakref.ref(stream._native)
    del stream
    gc.collect()
    assert native() is not None
    assert_same_bits(np.stack(list(generator)), net(X)[0])
    del generator
    assert native() is None


OUT = np.zeros((3, 20), np.float32)


@pytest.mark.parametrize(
    ("x", "out", "error", "message"),
    [
        (X[0, :2], OUT, ValueError, "x: expected one frame"),
        (X[0].reshape(7, 3), OUT, ValueError, "x: expected one frame"),
        (X[0], OUT[:2], ValueError, "out: expected one frame"),
        (X[0], np.asfortranarray(OUT), ValueError, "out: expected a C-contiguous"),
        (OUT.ravel()[:21].reshape(3, 7), OUT, ValueError, "out: expected memory of its own"),
        (X[0].astype(float), OUT, TypingError, "x: expected an array of float32"),
        (X, OUT, TypingError, "x: expected one frame"),
        (X[0], np.broadcast_to(OUT, OUT.shape), TypingError, "out: expected a writable"),
    ],
)
def test_a_bad_frame_is_refused_before_the_step(net, x, out, error, message):
    stream = net.stream(3)
    with pytest.raises(error, match=message):
        step_into(stream, x, out)
    assert not np.any(stream.state)


@njit
def select(stream, rows):
    stream.select(rows)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_selected_rows_go_on_from_their_sources(dtype):
    net = rp.LSTM(7, 20, 2, proj_size=5, dtype=dtype, seed=0)
    stream, rows = net.stream(3), np.array([2, 9, 0, 9, 0], np.uint8)[::2]
    stream.step(X[:4])
    select(stream, rows)
    y, state = net(np.concatenate([X[:4, rows], X[4:]]))
    assert_same_bits((stream.step(X[4:]), stream.state), (y[4:], state))


@pytest.mark.parametrize(
    ("rows", "error"),
    [
        *((rows, ValueError) for rows in ([1, 0], [1, 0, 2, 0], [1, 0, 3], [1, 0, -1])),
        *((rows, TypingError) for rows in ([1.0, 0, 2], [True, False, True], [[1, 0, 2]])),
    ],
)
def test_bad_rows_are_refused_before_any_moves(net, rows, error):
    stream = net.stream(3)
    stream.step(X)
    with pytest.raises(error, match="rows: expected"):
        select(stream, np.array(rows))
    assert_same_bits(stream.state, net(X)[1])


def test_attention_is_refused():
    with pytest.raises(TypeError, match="stream: expected one on the CPU, and without attention"):
        step(rp.GRU(7, 4, attention=True).stream(3), X[0])


def test_a_stream_must_be_an_argument(net):
    stream = net.stream(3)
    with pytest.raises(TypingError, match="stream: expected an argument"):
        njit(lambda x: stream.step(x))(X[0])
