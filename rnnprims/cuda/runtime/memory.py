"""Device memory that the engine owns."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import MutableMapping
from typing import Any, NoReturn

import numpy as np

from rnnprims.cuda.runtime.driver import Device

DEFAULT_STREAM = 0

_unfreed: MutableMapping[Device, list[tuple[int, int | None]]] = weakref.WeakKeyDictionary()


def require(device: Device, name: str, nbytes: int) -> None:
    if nbytes > (target := device.target).memory_bytes:
        raise MemoryError(
            f"{name}: needs {nbytes:,} bytes, but {target.device_name} has {target.memory_bytes:,}"
        )


def _free(device: Device, address: int, stream: int | None) -> None:
    """A finaliser, so it may run in the middle of a capture."""
    with device:
        if stream:  # a call's own temporary, which a graph must free as it has allocated it
            device.free(address, stream)
        else:
            _unfreed.setdefault(device, []).append((address, stream))
            free_deferred(device)


def free_deferred(device: Device) -> None:
    """Frees what has waited for a capture to end, if that has ended."""
    if (waiting := _unfreed.get(device)) and not device.is_capturing(DEFAULT_STREAM):
        with contextlib.suppress(IndexError):  # other threads and finalisers take some too
            while True:
                device.free(*waiting.pop())


class Buffer:
    """Bytes on a device, which last as long as this object. `owner` is another library's array."""

    def __init__(self, device: Device, address: int, nbytes: int, owner: object = None) -> None:
        self.device, self.address, self.nbytes, self._owner = device, address, nbytes, owner

    @staticmethod
    def allocate(device: Device, nbytes: int, stream: int | None) -> Buffer:
        """Allocates memory for use on `stream`, or on any stream if that is None."""
        with device:
            free_deferred(device)
            buffer = Buffer(device, device.allocate(nbytes, stream), nbytes)
        # At exit the driver may be gone already, and takes the memory with it.
        weakref.finalize(buffer, _free, device, buffer.address, stream).atexit = False
        return buffer

    @staticmethod
    def holding(device: Device, array: np.ndarray) -> Buffer:
        """Uploads a copy of `array` and waits, so that any stream may read it at once."""
        buffer = Buffer.allocate(device, array.nbytes, None)
        with device:
            device.upload(buffer.address, array, DEFAULT_STREAM)
            device.synchronize(DEFAULT_STREAM)
        return buffer

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.address, False)
        return {"shape": (self.nbytes,), "typestr": "|u1", "data": data, "version": 3}

    def __reduce__(self) -> NoReturn:
        raise TypeError("device memory cannot be copied or pickled: keep the plain weights instead")
