"""Tests that take `gpu` run on a real one if there is one, and otherwise on the emulator."""

import functools
import warnings

import pytest

from rnnprims.cuda import self_check
from rnnprims.cuda.runtime import driver
from tests.cuda.emulator.device import EmulatedDevice


@functools.cache
def real_gpu():
    try:
        return driver.current_device()
    except RuntimeError:
        return None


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
def gpu(use_device):
    with warnings.catch_warnings():  # a kernel that fails its self-check must fail the test
        warnings.filterwarnings("error", "the persistent")
        yield real_gpu() or use_device(EmulatedDevice())


@pytest.fixture
def use_family(monkeypatch):
    return functools.partial(monkeypatch.setenv, "RNNPRIMS_CUDA_KERNEL")


@pytest.fixture(params=["step", "block", "grid"])
def family(request, use_family):
    use_family(request.param)
    return request.param
