"""The drop-ins run on PyTorch's threads, and leave them as they were.

A new process takes seconds to import PyTorch, so checks share one where their order allows it.
"""

import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import threadpoolctl
import torch

import rnnprims as rp
import rnnprims.torch
from tests.support import isolation
from tests.support.isolation import isolated
from tests.support.schedules import repeat_until_workers_help

needs_two_cores = pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")


def thread_ids():
    return set(map(int, os.listdir("/proc/self/task")))


def use_pytorchs_threads(count):
    torch.set_num_threads(count)
    rp.set_num_threads(count)
    assert torch.ones(10**6).mul(2).sum() == 2 * 10**6


def check_drop_in():
    lstm, x = rnnprims.torch.LSTM(64, 256), torch.ones(20, 16, 64)
    with torch.no_grad():
        assert torch.equal(lstm(x)[0][:, :1], lstm(x[:, :1])[0])


def check_that_ctrl_c_spoils_nothing_while_the_first_module_imports_the_compiler():
    pending = [signal.SIGINT]

    def interrupt(event, arguments):
        if event == "import" and arguments[0].startswith("torch._dynamo.polyfills") and pending:
            signal.raise_signal(pending.pop())

    sys.addaudithook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        rnnprims.torch.GRU(3, 4)
    assert rnnprims.torch.GRU(3, 4)(torch.ones(2, 3))[0].shape == (2, 4)


def check_that_workers_which_a_drop_in_starts_keep_their_denormals():
    lstm, x = rnnprims.torch.LSTM(256, 256), torch.ones(20, 16, 256)
    torch.set_num_threads(2)
    rp.set_num_threads(2)
    lstm(x)
    assert (torch.full((10**6,), 1e-40) * 1.0).view(torch.int32).all()


@isolated
def test_the_first_module_and_the_first_parallel_call_of_a_process():
    torch.set_num_threads(1)
    check_that_ctrl_c_spoils_nothing_while_the_first_module_imports_the_compiler()
    check_that_workers_which_a_drop_in_starts_keep_their_denormals()


def check_that_a_forked_child_does_not_wait_for_its_parents_team():
    lstm, x = rnnprims.torch.LSTM(64, 128), torch.ones(20, 16, 64)
    use_pytorchs_threads(2)
    if (child := os.fork()) == 0:
        signal.alarm(40)
        with torch.no_grad():
            y = lstm(x)[0].numpy()
        os._exit(int(not y.all() or (y[:, 0] != y[:, -1]).any()))
    assert os.waitpid(child, 0)[1] == 0


def check_that_training_starts_no_threads_after_its_first_step():
    lstm, x = rnnprims.torch.LSTM(64, 64), torch.ones(20, 8, 64)
    use_pytorchs_threads(4)
    seen = []
    for _ in range(10):
        lstm(x)[0].sum().backward()
        torch.ones(10**6).mul(2)
        seen.append(thread_ids())
    assert all(ids == seen[0] for ids in seen)


def check_that_the_lower_of_the_two_limits_holds():
    torch.set_num_threads(1)
    lstm, x = rnnprims.torch.LSTM(256, 256), torch.ones(20, 16, 256)
    for theirs, ours in ((1, 4), (4, 1)):
        torch.set_num_threads(theirs)
        rp.set_num_threads(ours)
        before = thread_ids()
        with torch.no_grad():
            lstm(x)
        assert thread_ids() == before


@pytest.mark.linux
@isolated
def test_a_team_that_pytorch_has_started_is_shared_but_not_with_a_child():
    check_that_the_lower_of_the_two_limits_holds()
    check_that_a_forked_child_does_not_wait_for_its_parents_team()
    check_that_training_starts_no_threads_after_its_first_step()


BOUND = """
import os
cpus = os.sched_getaffinity(0)
import {}, numpy as np, rnnprims as rp
from tests.support.schedules import repeat_until_workers_help
pinned, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
assert pinned < cpus and rp.get_num_threads() > 1
net, x = rp.LSTM(64, 256), np.ones((40, 16, 64))
repeat_until_workers_help(lambda: net(x))
workers = set(os.listdir("/proc/self/task")) - before
assert workers and all(os.sched_getaffinity(int(worker)) - pinned for worker in workers)
assert os.sched_getaffinity(0) == pinned
"""


@pytest.mark.linux
@needs_two_cores
@pytest.mark.parametrize("order", ["torch, rnnprims", "rnnprims, torch"])
def test_our_workers_have_all_cores_although_openmp_has_pinned_the_caller(order):
    settings = {"OMP_PROC_BIND": "CLOSE", "OMP_PLACES": "threads", "OMP_NUM_THREADS": None}
    isolation.finish(isolation.start("-c", BOUND.format(order), env=settings))


def borrow_from_the_preloaded_runtime():
    assert len(threadpoolctl.ThreadpoolController().select(user_api="openmp")) == 2
    use_pytorchs_threads(2)
    before = thread_ids()
    repeat_until_workers_help(check_drop_in)
    assert thread_ids() == before


@pytest.mark.linux
def test_no_second_pool_starts_beside_a_preloaded_runtime():
    """A copy of PyTorch's own runtime, under another name, stands in for LLVM's."""
    (runtime, *_) = threadpoolctl.ThreadpoolController().select(prefix="libgomp").lib_controllers
    code = Path(runtime.filepath).read_bytes().replace(b"libgomp.so.1\0", b"libomp.so.99\0")
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, "libomp.so.99")).write_bytes(code)
        isolation.run(borrow_from_the_preloaded_runtime, env={"LD_PRELOAD": copy})
