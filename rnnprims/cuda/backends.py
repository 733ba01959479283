"""The array backends of the CUDA engine. Results are of the same kind as x, on the same stream.

No array library is imported here: if one of its arrays arrives, the caller has imported it already.
"""

import functools
import math
import operator
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from rnnprims.conf.layout import ceil_div
from rnnprims.cuda.kernels.formats import format_of
from rnnprims.cuda.kernels.rowwise import ROWS_PER_BLOCK, permute_kernel
from rnnprims.cuda.runtime import capture, driver
from rnnprims.cuda.runtime.access import DeviceAccess, StagedAccess
from rnnprims.cuda.runtime.driver import Device
from rnnprims.cuda.runtime.memory import DEFAULT_STREAM, Buffer, require
from rnnprims.cuda.runtime.recording import Recording
from rnnprims.runtime import arrays
from rnnprims.runtime.backend import Array, NumpyBackend, Shape

_BYTE = np.dtype(np.uint8)
_LEGACY_STREAM = 1  # the array interface's name for the default stream


def c_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def matrix_strides(shape: Shape, itemsize: int) -> Shape:
    """Those of a plain matrix whose input axis is the last in memory, as in PyTorch."""
    stored = c_strides((*shape[1:], shape[0]), itemsize)
    return stored[-1], *stored[:-1]


class View(NamedTuple):
    """Where an array's elements are. Strides are in bytes."""

    address: int
    shape: Shape
    strides: Shape
    itemsize: int
    writable: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, c_strides(self.shape, self.itemsize), strict=True)
        return not self.nbytes or all(size == 1 or ours == c for size, ours, c in axes)

    def overlaps(self, other: "View") -> bool:
        """NumPy works this out from addresses and strides, without touching the memory."""
        interfaces = (
            {"data": (v.address, True), "shape": v.shape, "strides": v.strides, "version": 3}
            | {"typestr": f"|V{v.itemsize}"}
            for v in (self, other)
        )
        stand_ins = (np.asarray(SimpleNamespace(__array_interface__=i)) for i in interfaces)
        return bool(self.nbytes and other.nbytes) and arrays.share_memory(*stand_ins)


class DeviceBackend:
    """Arrays that have the CUDA array interface. New ones are Numba's."""

    _narrow_outputs: tuple[str, ...] = ()  # the 16-bit dtypes to which `assign` can convert

    _other_streams: frozenset[int] = frozenset()  # those of the arrays that it has admitted

    def __init__(self, device: Device, stream: int, x: Array = None) -> None:
        """The array interface promises that `stream` exists for as long as `x` does."""
        self.device, self._stream, self._x = device, stream, x

    @property
    def stream(self) -> int:
        return self._stream

    def view(self, array: Array) -> View:
        interface = array.__cuda_array_interface__
        shape, itemsize = tuple(interface["shape"]), np.dtype(interface["typestr"]).itemsize
        address, read_only = interface["data"]
        strides = tuple(interface.get("strides") or c_strides(shape, itemsize))
        return View(address, shape, strides, itemsize, not read_only)

    def admit(self, name: str, value: Any) -> Any:
        """Checks that `value` is an array of this backend on this device, and returns its dtype."""
        interface = getattr(value, "__cuda_array_interface__", None)
        if interface is None or interface.get("mask") is not None:
            raise TypeError(f"{name}: expected an array on the GPU, found {arrays.describe(value)}")
        view, stream = self.view(value), interface.get("stream")
        with self.device:
            if view.nbytes and not self.device.owns(view.address):
                raise ValueError(
                    f"{name}: expected an array on cuda:{self.device.ordinal}, found one elsewhere"
                )
            if any(offset % view.itemsize for offset in (view.address, *view.strides)):
                raise ValueError(f"{name}: expected aligned elements, found {view}")
            if stream is not None and stream != (self.stream or _LEGACY_STREAM):
                if self.device.is_capturing(self.stream):
                    raise ValueError(
                        f"{name}: expected an array on the stream of x during a graph capture, "
                        "found one on another"
                    )
                self.device.order(stream, self.stream)
                self._other_streams |= {stream}
        return np.dtype(interface["typestr"])

    def hand_back(self) -> None:
        """Makes the stream of each admitted array wait for the work so far, so that its owner may
        read or overwrite it."""
        for stream in self._other_streams:
            self.device.order(self.stream, stream)

    def require(self, name: str, nbytes: int) -> None:
        require(self.device, name, nbytes)

    def empty(self, shape: Shape, dtype: np.dtype) -> Array:
        return self._new(shape, c_strides(shape, dtype.itemsize), dtype)

    def empty_matrix(self, shape: Shape, dtype: np.dtype) -> Array:
        return self._new(shape, matrix_strides(shape, dtype.itemsize), dtype)

    def _new(self, shape: Shape, strides: Shape, dtype: np.dtype) -> Array:
        with self.device:
            if self.device.is_capturing(self.stream):  # Numba's cuMemAlloc would end the capture
                raise RuntimeError(
                    "x: Numba cannot allocate during a graph capture. Give a primitive or a stream "
                    "an array for each result, as out= is, or use PyTorch's or CuPy's arrays"
                )
            return cuda.device_array(shape, dtype, strides, stream=self._numba_stream())

    def _numba_stream(self) -> Any:
        """A result advertises its stream, so it must hold what keeps that stream alive."""
        if not self.stream:
            return 0
        if isinstance(stream := getattr(self._x, "stream", None), cuda.cudadrv.driver.Stream):
            return stream
        stream = cuda.external_stream(self.stream)
        stream.owner = self._x
        return stream

    def _in_c_order(self, name: str, array: Array) -> Array:
        """Returns a contiguous copy of a strided array, or raises if this backend cannot copy
        it."""
        strides = self.view(array).strides
        raise ValueError(f"{name}: expected a C-contiguous array, found strides {strides}")

    def temporary(self, nbytes: int) -> Buffer:
        return Buffer.allocate(self.device, nbytes, self.stream)

    # The rest is the same for all libraries.

    def access(self, device: Device) -> DeviceAccess:
        if device is not self.device:
            raise ValueError(
                f"x: expected an array on cuda:{device.ordinal}, which was current when the "
                f"primitive was created, found one on cuda:{self.device.ordinal}"
            )
        return DeviceAccess(device, self, self.stream)

    def address(self, array: Array) -> int:
        return self.view(array).address

    def strides(self, array: Array) -> Shape:
        return self.view(array).strides

    def convert(self, name: str, value: Any, dtype: np.dtype) -> Array:
        if (found := self.admit(name, value)) != dtype:
            raise TypeError(f"{name}: expected dtype {dtype}, found {found}")
        return value

    def check(self, name: str, value: Any, dtype: np.dtype, shape: Shape) -> Array:
        DeviceBackend.convert(self, name, value, dtype)
        if value.shape != shape:
            raise ValueError(f"{name}: expected shape {shape}, found {tuple(value.shape)}")
        return value

    def readable(self, name: str, value: Any, dtype: np.dtype, shape: Shape) -> Array:
        return self._contiguous(name, self.check(name, value, dtype, shape))

    def _contiguous(self, name: str, array: Array) -> Array:
        return array if self.view(array).is_contiguous else self._in_c_order(name, array)

    def check_writable(self, name: str, array: Array, contiguous: bool = True) -> Array:
        view = self.view(array)
        if not view.writable or any(n > 1 and not s for n, s in zip(*view[1:3], strict=True)):
            raise ValueError(
                f"{name}: expected a writable array, found a read-only or broadcast one"
            )
        if contiguous and not view.is_contiguous:
            DeviceBackend._in_c_order(self, name, array)
        return array

    def check_out(self, out: Any, dtype: np.dtype, shape: Shape) -> bool:
        found = self.admit("out", out)
        is_narrow = str(found).removeprefix("torch.") in self._narrow_outputs
        self.check_writable("out", self.check("out", out, found if is_narrow else dtype, shape))
        return not is_narrow

    def check_bytes(self, name: str, value: Any, nbytes: int, writable: bool) -> Array:
        self.admit(name, value)
        if (view := self.view(value)).nbytes < nbytes:
            raise ValueError(f"{name}: expected at least {nbytes} bytes, found {view.nbytes}")
        if not view.is_contiguous:
            DeviceBackend._in_c_order(self, name, value)
        return self.check_writable(name, value) if writable else value

    def check_apart(self, outputs: Mapping[str, Array], inputs: Mapping[str, Array]) -> None:
        arrays.check_apart(outputs, inputs, lambda a, b: self.view(a).overlaps(self.view(b)))

    def is_same(self, first: Array, second: Array) -> bool:
        return self.address(first) == self.address(second)

    def is_finite(self, array: Array) -> bool:
        """Waits for the stream. In a capture there are no values yet."""
        with self.device:
            if self.view(array).itemsize == 1 or self.device.is_capturing(self.stream):
                return True
        return bool(np.isfinite(self.to_numpy(array)).all())

    def empty_bytes(self, nbytes: int) -> Array:
        return self.empty((nbytes,), _BYTE)

    def lasting(self, nbytes: int) -> Buffer:
        owner = self.empty_bytes(nbytes)
        return Buffer(self.device, self.address(owner), nbytes, owner)

    def zeros(self, shape: Shape, dtype: np.dtype) -> Array:
        array = self.empty(shape, dtype)
        if (view := self.view(array)).nbytes:
            with self.device:
                self.device.zero(self.address(array), view.nbytes, self.stream)
        return array

    def from_numpy(self, array: np.ndarray) -> Array:
        moved = self.empty(array.shape, array.dtype)
        if array.size:
            with self.device:
                capture.send(self.device, self.address(moved), array, self.stream)
        return moved

    def to_numpy(self, array: Array) -> np.ndarray:
        copied = np.empty(tuple(array.shape), self.admit("array", array))
        source = self._contiguous("array", array)
        if copied.size:
            with self.device:
                self.device.download(copied, self.address(source), self.stream)
                self.device.synchronize(self.stream)
        return copied

    def copy(self, array: Array) -> Array:
        copied = self.empty(tuple(array.shape), self.admit("x", array))
        self.assign(copied, self._contiguous("x", array))
        return copied

    def assign(self, out: Array, array: Array) -> None:
        if (view := self.view(array)).nbytes:
            with self.device:
                self.device.copy(self.address(out), self.address(array), view.nbytes, self.stream)
                self.hand_back()

    def permute_rows(self, array: Array, order: np.ndarray) -> Array:
        dtype, source = self.admit("dy", array), self._contiguous("dy", array)
        result, table = self.empty(tuple(array.shape), dtype), self.from_numpy(order.astype("i8"))
        with self.device:
            recording = Recording(self.device)
            recording.launch(
                permute_kernel(format_of(dtype.name)),
                (ceil_div(len(order), ROWS_PER_BLOCK),),
                len(order), array.shape[-1], *map(self.address, (table, source, result)),
            )  # fmt: skip
            recording.replay((), self.stream)
            self.hand_back()
        return result


class CupyBackend(DeviceBackend):
    """The array interface gives CuPy's current stream, on which it also allocates."""

    _narrow_outputs = ("float16",)

    def assign(self, out: Array, array: Array) -> None:
        super().assign(out, array.astype(self.admit("out", out), copy=False))

    def empty(self, shape: Shape, dtype: np.dtype) -> Array:
        return sys.modules["cupy"].empty(shape, dtype)

    def empty_matrix(self, shape: Shape, dtype: np.dtype) -> Array:
        return sys.modules["cupy"].moveaxis(self.empty((*shape[1:], shape[0]), dtype), -1, 0)

    def _in_c_order(self, name: str, array: Array) -> Array:
        return sys.modules["cupy"].ascontiguousarray(array)

    def convert(self, name: str, value: Any, dtype: np.dtype) -> Array:
        if isinstance(value, sys.modules["cupy"].ndarray) and value.dtype.kind in "biuf":
            value = value.astype(dtype, copy=False)
        return super().convert(name, value, dtype)


class TorchBackend(DeviceBackend):
    """Tensors on one device, with PyTorch's current stream and its caching allocator."""

    _narrow_outputs = ("float16", "bfloat16")
    address: Any = operator.methodcaller("data_ptr")

    def __init__(self, device: Device, place: Any) -> None:
        self.device, self._place, self._torch = device, place, sys.modules["torch"]
        names = ("float32", "float64", "int64", "uint8")
        self._theirs = {np.dtype(name): getattr(self._torch, name) for name in names}
        self._ours = {theirs: ours for ours, theirs in self._theirs.items()}

    @property
    def stream(self) -> int:
        # The public `current_stream` builds an object in each call.
        return self._torch._C._cuda_getCurrentRawStream(self.device.ordinal)

    def view(self, array: Array) -> View:
        shape = tuple(array.shape)
        return View(array.data_ptr(), shape, self.strides(array), array.element_size(), True)

    def strides(self, array: Array) -> Shape:
        itemsize = array.element_size()
        return tuple([stride * itemsize for stride in array.stride()])

    def admit(self, name: str, value: Any) -> Any:
        if not isinstance(value, self._torch.Tensor):
            raise TypeError(f"{name}: expected a tensor, as x is, found {arrays.describe(value)}")
        if value.device != self._place:
            raise ValueError(f"{name}: expected a tensor on {self._place}, found {value.device}")
        return self._ours.get(value.dtype) or str(value.dtype)

    def convert(self, name: str, value: Any, dtype: np.dtype) -> Array:
        self.admit(name, value)
        if value.is_complex():
            raise TypeError(f"{name}: expected real numbers, found {value.dtype}")
        return value if value.dtype is self._theirs[dtype] else value.to(self._theirs[dtype])

    def empty(self, shape: Shape, dtype: np.dtype) -> Array:
        return self._torch.empty(*shape, dtype=self._theirs[dtype], device=self._place)

    def _new(self, shape: Shape, strides: Shape, dtype: np.dtype) -> Array:
        steps = [stride // dtype.itemsize for stride in strides]
        return self._torch.empty_strided(
            shape, steps, dtype=self._theirs[dtype], device=self._place
        )

    def _contiguous(self, name: str, array: Array) -> Array:
        return array.contiguous()

    def assign(self, out: Array, array: Array) -> None:
        super().assign(out, array.to(out.dtype))

    def temporary(self, nbytes: int) -> Buffer:
        owner = self._torch.empty(nbytes, dtype=self._torch.uint8, device=self._place)
        return Buffer(self.device, self.address(owner), nbytes, owner)


class StagedBackend(NumpyBackend):
    """NumPy arrays, which each call copies to the device and back. Buffers stay on the device."""

    def __init__(self, device: Device) -> None:
        self.device, self._buffers = device, DeviceBackend(device, DEFAULT_STREAM)
        self.address, self.temporary = self._buffers.address, self._buffers.temporary

    def access(self, device: Device) -> DeviceAccess:
        return StagedAccess(device, _staged_backend(device))

    def hand_back(self) -> None:
        """A call has waited for its work before it returns, so no stream needs to."""

    def check_bytes(self, name: str, value: Any, nbytes: int, writable: bool) -> Array:
        return DeviceBackend(self.device, DEFAULT_STREAM).check_bytes(name, value, nbytes, writable)

    def check_apart(self, outputs: Mapping[str, Array], inputs: Mapping[str, Array]) -> None:
        def overlap(first: Array, second: Array) -> bool:
            on_host = [isinstance(array, np.ndarray) for array in (first, second)]
            if any(on_host):
                return all(on_host) and arrays.share_memory(first, second)
            return self._buffers.view(first).overlaps(self._buffers.view(second))

        arrays.check_apart(outputs, inputs, overlap)

    def empty_bytes(self, nbytes: int) -> Array:
        return self.temporary(nbytes)

    def lasting(self, nbytes: int) -> Buffer:
        return Buffer.allocate(self.device, nbytes, None)


_staged_backend = functools.cache(StagedBackend)


@functools.cache
def _torch_backend(place: Any) -> TorchBackend:
    return TorchBackend(driver.device_at(place.index), place)


def backend_of(x: Any) -> DeviceBackend | StagedBackend:
    if getattr(x, "is_cuda", False) and isinstance(x, sys.modules["torch"].Tensor):
        return _torch_backend(x.device)
    interface = getattr(x, "__cuda_array_interface__", None)
    if interface is None:
        return _staged_backend(driver.current_device())
    is_cupy = isinstance(x, getattr(sys.modules.get("cupy"), "ndarray", ()))
    stream = interface.get("stream") or DEFAULT_STREAM
    return (CupyBackend if is_cupy else DeviceBackend)(driver.current_device(), stream, x)
