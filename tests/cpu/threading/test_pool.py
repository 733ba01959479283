import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

import rnnprims as rp
from rnnprims import reference
from rnnprims.runtime import cache
from tests.support import isolation
from tests.support.isolation import isolated
from tests.support.problems import assert_close, assert_same_bits, gradients, random_problem
from tests.support.schedules import (
    forced_split,
    others_cpu_seconds,
    renewed,
    repeat_until_workers_help,
)

X = np.random.default_rng(0).standard_normal((40, 16, 64), np.float32)


def network():
    return rp.LSTM(64, 256, direction="bi_concat", seed=0)


def thread_count():
    return len(os.listdir("/proc/self/task"))


def check_in_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(100)
        try:
            check()
            os._exit(0)
        finally:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def check_against_reference(net):
    assert_close(net(X[:3]), reference.forward(net.desc, net.weights, X[:3]), 1e-5)


@pytest.mark.linux
@isolated
def test_a_call_starts_no_more_workers_than_it_may():
    net, before = network(), thread_count()
    for limit in (1, 2, 4):
        rp.set_num_threads(limit)
        outputs, pullback = net.vjp(X)
        net(X), pullback(*outputs)
        assert thread_count() - before == limit - 1


@isolated
def test_idle_workers_use_no_cpu_and_wake_again():
    rp.set_num_threads(4)
    net = network()
    for _ in range(2):
        repeat_until_workers_help(lambda: net(X))
        time.sleep(0.3)
        before = others_cpu_seconds()
        time.sleep(0.3)
        assert others_cpu_seconds() - before < 0.001


@pytest.mark.linux
@isolated
def test_more_workers_than_cores_give_the_same_bits_even_on_one_core():
    rp.set_num_threads(1)
    expected, cores = network()(X), os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    for allowed, split in (([min(cores)], (2, 2, 4)), (cores, (2, 8, 16))):
        os.sched_setaffinity(0, allowed)
        with forced_split(*split):
            assert_same_bits(network()(X), expected)
        assert os.sched_getaffinity(0) == set(allowed)
        for thread in os.listdir("/proc/self/task"):
            assert os.sched_getaffinity(int(thread)) <= cores


@isolated
def test_eight_threads_share_networks_from_their_first_call_on():
    sys.setswitchinterval(1e-5)
    problems = [random_problem(seed, "float64") for seed in range(6)]
    quantized = [renewed(problem) for problem in problems]
    for problem in quantized:
        problem.net = problem.net.quantize()
    streamed, barrier = rp.GRU(64, 96, seed=0), threading.Barrier(8)

    def results():
        stream = streamed.stream(16)
        frames = [stream.step(frame) for frame in X[:8]]
        return frames, [p.run() for p in problems + quantized], [gradients(p) for p in problems]

    def caller(_):
        barrier.wait()
        return [results() for _ in range(3)]

    with forced_split(2, 2, 2), ThreadPoolExecutor(8) as executor:
        found = list(executor.map(caller, range(8)))
        assert_same_bits(found, [[results()] * 3] * 8)


@pytest.mark.posix
@isolated
def test_a_forked_child_starts_workers_of_its_own():
    rp.set_num_threads(2)
    net = network()
    expected = net(X)

    def check():
        repeat_until_workers_help(lambda: assert_same_bits(net(X), expected))

    check_in_child(lambda: (check(), check_in_child(check)))
    check()


@pytest.mark.posix
@isolated
def test_a_fork_while_other_threads_are_inside_calls():
    rp.set_num_threads(2)
    net, stop = network(), threading.Event()
    expected = net(X)

    def check():
        assert_same_bits(net(X), expected)

    def keep_calling():
        while not stop.is_set():
            check()

    with ThreadPoolExecutor(2) as executor:
        callers = [executor.submit(keep_calling) for _ in range(2)]
        try:
            for _ in range(5):
                check_in_child(lambda: repeat_until_workers_help(check))
        finally:
            stop.set()
    assert [caller.result() for caller in callers] == [None, None]


def fork_during_compilation(whose):
    started, load = threading.Event(), cache.fetch

    def linger():
        if not started.is_set():
            started.set()
            time.sleep(0.3)  # with the compiler's locks held

    def slow_load(*key):
        linger()
        return load(*key)

    def marker():
        pass

    @numba.extending.overload(marker)
    def _():
        linger()
        return lambda: None

    work = {"ours": lambda: network()(X), "the user's": numba.njit(lambda: marker())}[whose]
    cache.fetch = slow_load
    with ThreadPoolExecutor(1) as executor:
        compiling = executor.submit(work)
        started.wait()
        check_in_child(lambda: check_against_reference(network()))
        compiling.result()
    check_against_reference(network())


@pytest.mark.posix
@pytest.mark.parametrize("whose", ["ours", "the user's"])
def test_a_fork_while_another_thread_compiles(whose):
    isolation.run(fork_during_compilation, whose=whose)


@pytest.mark.posix
@isolation.isolated
def test_a_fork_while_another_thread_starts_a_stream():
    net, started, step = rp.GRU(2, 3), threading.Event(), numba.njit(lambda s, x: s.step(x))

    def first_step():
        return step(net.stream(), np.ones((1, 2), np.float32))

    def linger(event, arguments):
        if event == "import" and arguments[0] == "rnnprims.hosts.njit" and not started.is_set():
            started.set()
            time.sleep(0.3)

    sys.addaudithook(linger)
    with ThreadPoolExecutor(1) as executor:
        starting = executor.submit(first_step)
        assert started.wait(60)
        check_in_child(first_step)
        starting.result()


@pytest.mark.posix
def test_a_fork_while_another_thread_imports_the_engine():
    code = """if True:
        import os, signal, sys, threading, time, rnnprims as rp
        def call():
            rp.GRU(1, 1)([[0]])
        threading.Thread(target=call).start()
        while "llvmlite.binding" not in sys.modules:
            time.sleep(0.001)
        if (child := os.fork()) == 0:
            signal.alarm(100)
            call()
            os._exit(0)
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    isolation.finish(isolation.start("-c", code))


@isolated
def test_the_interpreter_exits_cleanly_while_kernels_run():
    rp.set_num_threads(2)
    net, called = network(), threading.Event()

    def keep_calling():
        while True:
            net(X)
            called.set()

    threading.Thread(target=keep_calling, daemon=True).start()
    called.wait()


@pytest.mark.posix
@pytest.mark.slow
def test_a_short_soak():
    soak = isolation.start("-m", "perf.soak", "--seconds", 1, "--starts", 1)
    assert "right results" in isolation.finish(soak)
