"""PyTorch's, CuPy's and Numba's device arrays: the real ones on a GPU, and likenesses of them on
the emulator, whose addresses are the host's."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from rnnprims.cuda.runtime import driver
from rnnprims.hosts import device_arrays as backends
from rnnprims.torch import dispatch, frozen, library
from rnnprims.torch.on_cuda import CudaOperation
from tests.cuda.emulator.device import EmulatedDevice

STREAM = 0x5700


class Library(NamedTuple):
    to_device: Callable
    to_host: Callable


def real(name):
    if name == "torch":
        return Library(lambda a: torch.tensor(a, device="cuda"), lambda t: t.cpu().numpy())
    if name == "cupy":
        cupy = pytest.importorskip("cupy")
        return Library(cupy.asarray, cupy.asnumpy)
    return Library(lambda a: backends.cuda.to_device(a.copy()), lambda d: d.copy_to_host())


class Stream(int):
    """Like Numba's, an object that can be referred to."""


class DeviceArray:
    """Offers the array interface and little else."""

    def __init__(self, host, stream=STREAM):
        self.host, self.shape, self.dtype, self.stream = host, host.shape, host.dtype, stream

    def __getitem__(self, rows):
        return type(self)(self.host[rows], self.stream)

    def reshape(self, shape):
        return type(self)(self.host.reshape(shape), self.stream)

    @property
    def __cuda_array_interface__(self):
        return self.host.__array_interface__ | {"stream": int(self.stream)}


class CupyArray(DeviceArray):
    T = property(lambda self: CupyArray(self.host.T, self.stream))

    def astype(self, dtype, copy):
        return self if dtype == self.dtype else sys.modules["cupy"].asarray(self.host.astype(dtype))


def on(device, name, monkeypatch):
    return emulated(name, device, monkeypatch) if isinstance(device, EmulatedDevice) else real(name)


def emulated(name, device, monkeypatch):
    def new(shape, dtype, strides=None):
        nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        memory = device.memory.bytes(device.memory.allocate(nbytes + 1), nbytes + 1)
        return np.ndarray(shape, dtype, memory, 0, strides)

    def filled(array):
        (host := new(array.shape, array.dtype))[...] = array
        return host

    if name == "numba":

        def device_array(*layout, stream):
            device._outside_capture("cuMemAlloc")
            return DeviceArray(new(*layout), stream)

        numba = SimpleNamespace(
            external_stream=Stream,
            cudadrv=SimpleNamespace(driver=SimpleNamespace(Stream=Stream)),
            device_array=device_array,
        )
        monkeypatch.setattr(backends, "cuda", numba)
        return Library(lambda a: DeviceArray(filled(a)), lambda d: d.host)
    if name == "cupy":

        def ascontiguousarray(array):
            if not isinstance(array, CupyArray):  # as CuPy's does
                raise TypeError("Argument 'a' has incorrect type")
            return array if array.host.flags.contiguous else CupyArray(filled(array.host))

        cupy = SimpleNamespace(
            ndarray=CupyArray,
            asarray=lambda a: CupyArray(filled(a)),
            empty=lambda *layout: CupyArray(new(*layout)),
            ascontiguousarray=ascontiguousarray,
        )
        monkeypatch.setitem(sys.modules, "cupy", cupy)
        return Library(cupy.asarray, lambda d: d.host)

    def address(backend, tensor):
        storage = tensor.untyped_storage()
        if storage.nbytes():
            device.memory.map(storage.data_ptr(), storage.nbytes())
        return tensor.data_ptr()

    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: STREAM, raising=False)
    monkeypatch.setattr(driver, "device_at", lambda ordinal: device)
    monkeypatch.setattr(backends, "_torch_backend", backends._torch_backend.__wrapped__)
    monkeypatch.setattr(backends.TorchBackend, "address", address)
    return Library(torch.tensor, lambda t: t.numpy())


@contextlib.contextmanager
def torch_graph(device, monkeypatch):
    """Captures the work within, and gives the function that replays it."""
    if not isinstance(device, EmulatedDevice):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph.replay
        return
    pool, address = [], backends.TorchBackend.address  # a graph keeps its tensors' memory
    monkeypatch.setattr(
        backends.TorchBackend, "address", lambda b, t: pool.append(t) or address(b, t)
    )
    with device.capture() as replay:
        yield replay


def emulated_torch_modules(device, monkeypatch):
    """Sends `rnnprims.torch` down its CUDA path, with tensors that are really on the CPU."""

    def on_cuda(settings, dtype, own_device, autocast=None, model=None):
        model = model and model.on_engine("cuda")
        return CudaOperation(settings, dtype, own_device, autocast, model)

    emulated("torch", device, monkeypatch)
    monkeypatch.setattr(dispatch, "operation_for", functools.cache(on_cuda))
    monkeypatch.setattr(library, "operation_for", dispatch.operation_for)
    monkeypatch.setattr(frozen, "new_operation", on_cuda)
