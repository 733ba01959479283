"""Threads that share a stream take turns: no step is lost, and nobody sees half of one."""

import copy
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import njit

import rnnprims as rp
from tests.support.isolation import isolated

WIDTH, BATCH, STEPS = 96, 8, 1000
X = np.zeros((BATCH, 1), np.float32)


def counter():
    """A stream whose whole state is the number of steps that it has taken."""
    net = rp.Network(rp.cells.Rnn(activations="relu"), 1, WIDTH, 2)
    layers = [{name: np.zeros_like(w) for name, w in layer.items()} for layer in net.weights]
    for layer in layers:
        layer["iter"][:, 0], layer["bias"][:] = np.eye(WIDTH), 1
    net.weights = layers
    return net.stream(BATCH)


def count_of(stream):
    (count,) = np.unique(stream.state)
    return count


def in_python(stream, x, steps):
    for _ in range(steps):
        stream.step(x)


with_gil, without_gil = njit(in_python), njit(nogil=True)(in_python)


@pytest.mark.parametrize(
    "callers",
    [(in_python,) * 4, (without_gil,) * 4, (in_python, with_gil, without_gil, in_python)],
    ids=["python", "njit", "mixed"],
)
def test_every_step_counts(callers):
    stream = counter()
    for caller in callers:
        caller(counter(), X, 1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda caller: caller(stream, X, STEPS), callers))
    assert count_of(stream) == 4 * STEPS


def while_stepping(stream, caller, action, times):
    done = threading.Event()

    def step():
        while not done.is_set():
            caller(stream, X, 20)

    caller(stream, X, 1)
    with ThreadPoolExecutor(1) as pool:
        stepping = pool.submit(step)
        try:
            for _ in range(times):
                time.sleep(1e-4)
                action()
        finally:
            done.set()
        stepping.result()


@pytest.mark.parametrize("caller", [in_python, without_gil], ids=["python", "njit"])
def test_the_state_is_read_and_written_between_steps(caller):
    stream = counter()

    def use():
        stream.reset()
        count_of(copy.copy(stream))
        stream.state = np.full((2, BATCH, WIDTH), 1e6)
        stream.select(np.arange(BATCH)[::-1])
        assert count_of(pickle.loads(pickle.dumps(stream))) >= 1e6

    while_stepping(stream, caller, use, 40)


@pytest.mark.posix
@isolated
def test_a_forked_child_has_whole_steps_and_can_go_on():
    stream = counter()

    def fork():
        if not (child := os.fork()):
            signal.alarm(20)
            stream.step(X)
            os._exit(len(np.unique(stream.state)) - 1)
        assert os.waitpid(child, 0)[1] == 0

    for caller in (in_python, without_gil):
        while_stepping(stream, caller, fork, 10)


@pytest.mark.posix
@isolated
def test_an_interrupt_or_an_error_gives_the_turn_back():
    stream = counter()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for caller in (in_python, without_gil):
        with pytest.raises(ValueError, match=r"^x"):
            caller(stream, X[1:], 1)
        for _ in range(50):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 3e-4)
                in_python(stream, X, 10**9)
            other = threading.Thread(target=caller, args=(stream, X, 1), daemon=True)
            other.start()
            other.join(20)
            assert not other.is_alive()
