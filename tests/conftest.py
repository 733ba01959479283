import gc
import importlib.util
import os
import signal
import sys
from collections import Counter

import pytest

import rnnprims as rp
from tests.support import small_cells

# ONNX Runtime reads this when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Test processes share the cores, so a library's idle threads must not spin.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}
# Compiling makes many objects, and each full collection would visit all of PyTorch's.
gc.set_threshold(100_000, 50, 100)
# A shell's background job ignores Ctrl-C, and so would the processes that tests start.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

small_cells.thin_out()

# Markers, and whether the tests that have them can run here.
SYSTEMS = {"posix": os.name == "posix", "linux": sys.platform == "linux"}

# These cannot even be imported without what they need.
collect_ignore = []
if not importlib.util.find_spec("numba_cuda"):
    collect_ignore += ["cuda"]
if not importlib.util.find_spec("jax"):
    collect_ignore += ["jax"]
if not SYSTEMS["posix"]:  # for support/guards.py
    collect_ignore += ["conf/test_conf.py", "cpu/test_memory_safety.py"]
    collect_ignore += ["cpu/codegen/test_in_place.py"]


def pytest_configure(config):
    for name in SYSTEMS:
        config.addinivalue_line("markers", f"{name}: skipped on other systems")
    config.addinivalue_line("markers", "slow(one_in): needs RNNPRIMS_TEST_SLOW, but for so few")


def pytest_report_header():
    return [f"left out on this machine: tests/{path}" for path in collect_ignore]


def pytest_runtest_setup(item):
    for name, is_here in SYSTEMS.items():
        if not is_here and item.get_closest_marker(name):
            pytest.skip(f"needs {name}")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Of a slow test's cases that are left by now, `one_in` keeps the first and each nth after."""
    asks = any(config.getoption(name, False) for name in ("gpu_only", "every_family"))
    if asks or os.environ.get("RNNPRIMS_TEST_SLOW"):
        return
    counts = Counter()
    for item in items:
        if slow := item.get_closest_marker("slow"):
            if not (one_in := slow.kwargs.get("one_in")) or counts[item.function] % one_in:
                item.add_marker(pytest.mark.skip("set RNNPRIMS_TEST_SLOW=1"))
            counts[item.function] += 1


@pytest.fixture(autouse=True, scope="module")
def _freeze_survivors():
    """Some tests walk all objects, which takes seconds once the frameworks and caches are in."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _restore_thread_count():
    count = rp.get_num_threads()
    yield
    rp.set_num_threads(count)
