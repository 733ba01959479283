"""The arrays of a call on a GPU. Results are of the same kind as x, on the same stream.

No array library is imported here: if one of its arrays arrives, the caller has imported it already.
"""

import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numba import cuda

from rnnprims.conf.checks import Role
from rnnprims.conf.layout import ceil_div, dtype_of
from rnnprims.conf.ports import BUFFER, WRITTEN, Sizes
from rnnprims.cuda.kernels.formats import format_of
from rnnprims.cuda.kernels.rows import Batch, SequenceRef
from rnnprims.cuda.kernels.rowwise import ROWS_PER_BLOCK, Keys, copy_kernel
from rnnprims.cuda.runtime import capture, driver
from rnnprims.cuda.runtime.driver import Device
from rnnprims.cuda.runtime.memory import DEFAULT_STREAM, Buffer, free_deferred
from rnnprims.cuda.runtime.recording import Recording
from rnnprims.runtime import arrays
from rnnprims.runtime.backend import Array, ArrayBackend, Shape

_LEGACY_STREAM = 1  # the array interface's name for the default stream


def c_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class _DeviceView(np.ndarray):
    """Over a device's memory. NumPy can tell how its elements lie, but must not read them."""

    __repr__ = __str__ = object.__repr__


def _view_of(interface: dict[str, Any]) -> np.ndarray:
    """CUDA's array interface has the fields of NumPy's, but an empty array may have no address."""
    address, is_read_only = interface["data"]
    fields = interface | {"data": (address or 1, is_read_only)}
    return np.asarray(SimpleNamespace(__array_interface__=fields)).view(_DeviceView)


class DeviceBackend(ArrayBackend):
    """Arrays that have the CUDA array interface. New ones are Numba's."""

    _narrow_outputs: tuple[str, ...] = ()  # the 16-bit dtypes to which `assign` can convert

    _other_streams: frozenset[int] = frozenset()  # those of the arrays that it has admitted

    def __init__(self, device: Device, stream: int, x: Array = None) -> None:
        """The array interface promises that `stream` exists for as long as `x` does."""
        self.device, self.stream, self._x = device, stream, x

    def view(self, array: Array) -> np.ndarray:
        return _view_of(array.__cuda_array_interface__)

    def admit(self, name: str, value: Any) -> Any:
        """Checks that `value` is an array of this backend on this device, and returns its dtype."""
        interface = getattr(value, "__cuda_array_interface__", None)
        if interface is None or interface.get("mask") is not None:
            raise TypeError(f"{name}: expected an array on the GPU, found {arrays.describe(value)}")
        view, address, stream = _view_of(interface), interface["data"][0], interface.get("stream")
        with self.device:
            if view.nbytes and not self.device.owns(address):
                raise ValueError(
                    f"{name}: expected an array on cuda:{self.device.ordinal}, found one elsewhere"
                )
            if any(offset % view.itemsize for offset in (address, *view.strides)):
                raise ValueError(f"{name}: expected aligned elements, found {interface}")
            if stream is not None and stream != (self.stream or _LEGACY_STREAM):
                if self.device.is_capturing(self.stream):
                    raise ValueError(
                        f"{name}: expected an array on the stream of x during a graph capture, "
                        "found one on another"
                    )
                self.device.order(stream, self.stream)
                self._other_streams |= {stream}
        return view.dtype

    def finish(self) -> None:
        """Makes the stream of each admitted array wait for the work so far, so that its owner may
        read or overwrite it."""
        for stream in self._other_streams:
            self.device.order(self.stream, stream)
        free_deferred(self.device)

    def empty(self, shape: Shape, dtype: np.dtype) -> Array:
        return self._new(shape, c_strides(shape, dtype.itemsize), dtype)

    def empty_matrix(self, shape: Shape, dtype: np.dtype) -> Array:
        """Numba has no transposed views."""
        *others, first = c_strides((*shape[1:], shape[0]), dtype.itemsize)
        return self._new(shape, (first, *others), dtype)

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

    def _contiguous(self, name: str, array: Array) -> Array:
        """Only an array's own library can gather its elements."""
        return self._check_contiguous(name, array)

    def temporary(self, nbytes: int) -> Array:
        """Bytes that are freed in the order of the stream."""
        return Buffer.allocate(self.device, nbytes, self.stream)

    # The rest is the same for all libraries.

    def locate(self, arrays: Sequence[Array], reads: bool, writes: bool) -> list[int]:
        """Where kernels find them."""
        return [*map(self.address, arrays)]

    def address(self, array: Array) -> int:
        return array.address if type(array) is Buffer else array.__cuda_array_interface__["data"][0]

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

    def check_out(self, out: Any, dtype: np.dtype, shape: Shape) -> bool:
        found = self.admit("out", out)
        is_narrow = str(found) in self._narrow_outputs
        self.check_writable("out", self.check("out", out, found if is_narrow else dtype, shape))
        return not is_narrow

    def check_bytes(self, name: str, value: Any, nbytes: int, writable: bool) -> Array:
        if name == "packed" and type(value) is Buffer and value.nbytes >= nbytes:
            return value  # the engine's own, whatever library has the other arrays
        self.admit(name, value)
        return self._check_room(name, value, nbytes, writable)

    def is_finite(self, array: Array) -> bool:
        """Waits for the stream. In a capture there are no values yet."""
        with self.device:
            if self.view(array).itemsize == 1 or self.device.is_capturing(self.stream):
                return True
        return super().is_finite(array)

    def lasting(self, nbytes: int) -> Buffer:
        owner = self.empty_bytes(nbytes)
        return Buffer(self.device, self.address(owner), nbytes, owner)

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
                self.finish()

    def permute_rows(self, array: Array, order: np.ndarray) -> Array:
        dtype, source = self.admit("dy", array), self._contiguous("dy", array)
        result, table = self.empty(tuple(array.shape), dtype), self.from_numpy(order.astype("i8"))
        # To the kernel this is one sequence, packed in that order.
        count, width = len(order), array.shape[-1]
        target = SequenceRef(self.address(result), 0, width * dtype.itemsize, 0, width)
        packed = target._replace(address=self.address(source), first_rows=self.address(table))
        with self.device:
            (recording := Recording(self.device)).launch(
                copy_kernel(format_of(dtype.name)), (ceil_div(count, ROWS_PER_BLOCK),),
                Batch(count, 1, 0, 0, 0, 1), 0, count, packed, target, 0, Keys(),
            )  # fmt: skip
            recording.replay((), self.stream)
            self.finish()
        return result


class CupyBackend(DeviceBackend):
    """The array interface gives CuPy's current stream, on which it also allocates."""

    _narrow_outputs = ("float16",)
    empty_matrix = ArrayBackend.empty_matrix

    def assign(self, out: Array, array: Array) -> None:
        super().assign(out, array.astype(self.admit("out", out), copy=False))

    def empty(self, shape: Shape, dtype: np.dtype) -> Array:
        return sys.modules["cupy"].empty(shape, dtype)

    def _contiguous(self, name: str, array: Array) -> Array:
        if isinstance(array, (cupy := sys.modules["cupy"]).ndarray):
            return cupy.ascontiguousarray(array)
        return super()._contiguous(name, array)

    def convert(self, name: str, value: Any, dtype: np.dtype) -> Array:
        if isinstance(value, sys.modules["cupy"].ndarray) and value.dtype.kind in "biuf":
            value = value.astype(dtype, copy=False)
        return super().convert(name, value, dtype)


class TorchBackend(DeviceBackend):
    """Tensors on one device, with PyTorch's current stream and its caching allocator."""

    _narrow_outputs = ("float16", "bfloat16")
    empty_matrix = ArrayBackend.empty_matrix
    address: Any = operator.methodcaller("data_ptr")

    def __init__(
        self, device: Device, place: Any, check_copied: Callable[[str, Array], None] | None = None,
        zeroes_buffers: bool = False,
    ) -> None:  # fmt: skip
        """`check_copied` may refuse an input before it is converted or made dense."""
        self._check_copied, self._zeroes_buffers = check_copied, zeroes_buffers
        self.device, self._place, self._torch = device, place, sys.modules["torch"]
        names = ("float32", "float64", "int64", "uint8", *self._narrow_outputs)
        self._theirs = {dtype_of(name): getattr(self._torch, name) for name in names}
        self._ours = {theirs: ours for ours, theirs in self._theirs.items()}

    def for_framework(self, *options: Any) -> "TorchBackend":
        return TorchBackend(self.device, self._place, *options)

    @property
    def stream(self) -> int:  # type: ignore[override]
        # The public `current_stream` builds an object in each call.
        return self._torch._C._cuda_getCurrentRawStream(self.device.ordinal)

    def view(self, array: Array) -> np.ndarray:
        layout = {"shape": tuple(array.shape), "strides": self.strides(array)}
        return _view_of(layout | {"data": (array.data_ptr(), 0), "typestr": f"|V{array.itemsize}"})

    def strides(self, array: Array) -> Shape:
        itemsize = array.element_size()
        return tuple([stride * itemsize for stride in array.stride()])

    def admit(self, name: str, value: Any) -> Any:
        if not isinstance(value, self._torch.Tensor):
            raise TypeError(f"{name}: expected a tensor, as x is, found {arrays.describe(value)}")
        if value.device != self._place:
            raise ValueError(f"{name}: expected a tensor on {self._place}, found {value.device}")
        if value.layout is not self._torch.strided:
            raise TypeError(f"{name}: expected a strided tensor, found {value.layout}")
        # FSDP frees the storage of a parameter between its uses.
        if value.numel() and not value.untyped_storage().nbytes():
            raise RuntimeError(f"{name}: expected tensors with memory, but a storage is freed")
        return self._ours.get(value.dtype) or str(value.dtype)

    def expect(self, role: Role, sizes: Sizes, converts: bool) -> tuple[Any, ...]:
        """What `locate_usual` takes for one argument. A buffer may have any length."""
        _, position, usage, is_bare, ports = role
        shapes = [None if usage & BUFFER else sizes.of(port.axes) for port in ports]
        mends = converts and not usage & (WRITTEN | BUFFER)
        dtypes = [self._theirs[port.dtype] for port in ports]
        return position, is_bare, mends, list(zip(shapes, dtypes, ports, strict=True))

    def locate_usual(
        self, values: Sequence[Any], expected: Sequence[Any], copies: list[Array]
    ) -> list[int] | None:
        """The tensors' addresses, or those of converted `copies`. For any that is not as expected,
        it gives None or raises."""
        addresses, place, address_of = [], self._place, self.address
        for position, is_bare, mends, ports in expected:
            tensors = (values[position],) if is_bare else values[position]
            if len(tensors) != len(ports):
                return None
            for tensor, (shape, dtype, port) in zip(tensors, ports):  # noqa: B905  (slow)
                if tensor.shape != shape and shape is not None:
                    return None
                is_alike = tensor.dtype is dtype and tensor.device == place
                if not (is_alike and tensor.is_contiguous()) or tensor.is_neg():
                    if not mends:
                        return None
                    copies.append(tensor := self.convert(port.name, tensor, port.dtype))
                # If its storage is freed, the address is its offset.
                if (address := address_of(tensor)) <= 8 * tensor.storage_offset():
                    return None
                addresses.append(address)
        return addresses

    def convert(self, name: str, value: Any, dtype: np.dtype) -> Array:
        self.admit(name, value)
        if value.is_complex():
            raise TypeError(f"{name}: expected real numbers, found {value.dtype}")
        return self._contiguous(name, value, self._theirs[dtype])

    def empty(self, shape: Shape, dtype: np.dtype) -> Array:
        return self._torch.empty(*shape, dtype=self._theirs[dtype], device=self._place)

    def _contiguous(self, name: str, array: Array, dtype: Any = None) -> Array:
        if self._check_copied:
            self._check_copied(name, array)
        array = array.to(dtype=dtype).contiguous()
        return array.resolve_neg() if array.is_neg() else array

    def assign(self, out: Array, array: Array) -> None:
        super().assign(out, array.to(out.dtype))

    def temporary(self, nbytes: int) -> Array:
        return self._torch.empty(nbytes, dtype=self._torch.uint8, device=self._place)

    def empty_bytes(self, nbytes: int) -> Array:
        return self.temporary(nbytes).zero_() if self._zeroes_buffers else self.temporary(nbytes)


class StagedBackend(ArrayBackend):
    """One call's NumPy arrays, which it copies to the device and back. Buffers stay there."""

    stream = DEFAULT_STREAM

    def __init__(self, device: Device) -> None:
        self.device, self._buffers = device, DeviceBackend(device, DEFAULT_STREAM)
        self.temporary = self.empty_bytes = self._buffers.temporary  # type: ignore[method-assign]
        # The array if it is written, its form without gaps, and that on the device.
        self._copies: list[tuple[Any, np.ndarray, Buffer]] = []

    def locate(self, arrays: Sequence[Array], reads: bool, writes: bool) -> list[int]:
        found = [self._stage(a, reads, writes) if isinstance(a, np.ndarray) else a for a in arrays]
        return self._buffers.locate(found, reads, writes)

    def _stage(self, array: np.ndarray, reads: bool, writes: bool) -> Buffer:
        dense = array if _has_no_gaps(array) else array.copy()
        self._copies.append(
            (array if writes else None, dense, copy := self.temporary(dense.nbytes))
        )
        if reads and dense.size:
            self.device.upload(copy.address, dense, self.stream)
        return copy

    def strides(self, array: np.ndarray) -> Shape:
        """Those of its copy."""
        return array.strides if _has_no_gaps(array) else c_strides(array.shape, array.itemsize)

    def finish(self) -> None:
        """Copies the results back, and waits."""
        results = [copy for copy in self._copies if copy[0] is not None and copy[0].size]
        for _, dense, buffer in results:
            self.device.download(dense, buffer.address, self.stream)
        self.device.synchronize(self.stream)
        for array, dense, _ in results:
            if dense is not array:
                array[...] = dense
        self._copies.clear()

    def check_bytes(self, name: str, value: Any, nbytes: int, writable: bool) -> Array:
        return self._buffers.check_bytes(name, value, nbytes, writable)

    def view(self, array: Array) -> np.ndarray:
        """The host and its devices share one space of addresses."""
        return array if isinstance(array, np.ndarray) else self._buffers.view(array)

    def lasting(self, nbytes: int) -> Buffer:
        return Buffer.allocate(self.device, nbytes, None)


Backend: TypeAlias = DeviceBackend | StagedBackend


def _has_no_gaps(array: np.ndarray) -> bool:
    """Whatever the order of its axes."""
    return array.transpose(np.argsort(array.strides)[::-1]).flags.c_contiguous


@functools.cache
def _torch_backend(place: Any) -> TorchBackend:
    return TorchBackend(driver.device_at(place.index), place)


def backend_of(x: Any, device: Device | None = None) -> Backend:
    """For a call on this `device`, or else on x's own or the current one."""
    backend: Backend
    if getattr(x, "is_cuda", False) and isinstance(x, sys.modules["torch"].Tensor):
        backend = _torch_backend(x.device)
    elif (interface := getattr(x, "__cuda_array_interface__", None)) is None:
        return StagedBackend(device or driver.current_device())
    else:
        is_cupy = isinstance(x, getattr(sys.modules.get("cupy"), "ndarray", ()))
        stream = interface.get("stream") or DEFAULT_STREAM
        backend = (CupyBackend if is_cupy else DeviceBackend)(driver.current_device(), stream, x)
    if device and device is not backend.device:
        raise ValueError(
            f"x: expected an array on cuda:{device.ordinal}, which was current when the "
            f"primitive was created, found one on cuda:{backend.device.ordinal}"
        )
    return backend
