"""Tests that take `gpu` run on a real one if there is one, and otherwise on the emulator."""

import functools
import warnings
from collections import Counter

import pytest
import torch

from rnnprims.conf import blocking
from rnnprims.cuda import conf, cost, search, self_check
from rnnprims.cuda.runtime import driver
from tests.cuda.emulator.device import EmulatedDevice

FAMILIES = ("step", "block", "cluster", "grid")


def pytest_addoption(parser):
    about = "run only the tests that take `gpu`, and fail them if there is no GPU"
    parser.addoption("--gpu-only", action="store_true", help=about)
    about = "run tests that are marked `in_turns` with every family of kernels, as --gpu-only does"
    parser.addoption("--every-family", action="store_true", help=about)


def pytest_configure(config):
    config.addinivalue_line("markers", "smoke: a small case, which also runs under the sanitizer")
    config.addinivalue_line("markers", "in_turns: the families of kernels share out its cases")


def _out_of_turn(items):
    """Case i of a test is left to family i, modulo their number."""
    counts = Counter()
    for item in items:
        if item.get_closest_marker("in_turns"):
            family = item.callspec.params["family"]
            if family != FAMILIES[counts[item.function, family] % len(FAMILIES)]:
                yield item
            counts[item.function, family] += 1


def pytest_collection_modifyitems(config, items):
    if config.getoption("gpu_only", False):
        dropped = {item for item in items if "gpu" not in item.fixturenames}
    elif config.getoption("every_family", False) or any("::" in name for name in config.args):
        return
    else:
        dropped = set(_out_of_turn(items))
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@functools.cache
def real_gpu():
    try:
        return driver.current_device()
    except RuntimeError:
        return None


@pytest.fixture
def tf32_off():
    """By default PyTorch lets cuDNN round to TF32, and the modules follow it."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def use_device(monkeypatch):
    """Makes a stand-in the current device, without the self-check, which doubles the time."""

    def use(device, check=False):
        monkeypatch.setattr(driver, "current_device", lambda: device)
        if not check:
            monkeypatch.setattr(self_check, "checked", lambda conf, device: conf)
        return device

    return use


@pytest.fixture
def emulator(use_device):
    return use_device(EmulatedDevice())


@pytest.fixture
def gpu(use_device, pytestconfig):
    if pytestconfig.getoption("gpu_only", False):
        driver.current_device()  # raises if there is none
    with warnings.catch_warnings():  # a kernel that fails its self-check must fail the test
        warnings.filterwarnings("error", "the (persistent|tensor-core)")
        yield real_gpu() or use_device(EmulatedDevice())


@pytest.fixture
def use_tensor_cores(monkeypatch):
    """Has the recurrence take them wherever they are allowed, however small the problem."""
    clocks, choose = cost.step_clocks, search.persistent_tiling.__wrapped__
    monkeypatch.setattr(
        cost, "step_clocks", lambda f, t, *a: clocks(f, t, *a) + 1e9 * (not t.products)
    )
    monkeypatch.setattr(conf, "persistent_tiling", choose)
    monkeypatch.setattr(conf, "step_gemm_tile", lambda *_: blocking.SMALL)


@pytest.fixture
def use_family(monkeypatch):
    return functools.partial(monkeypatch.setenv, "RNNPRIMS_CUDA_KERNEL")


@pytest.fixture(params=FAMILIES)
def family(request, use_family):
    use_family(request.param)
    return request.param
