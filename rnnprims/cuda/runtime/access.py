"""How one call's kernels reach its arrays: `with backend.access(device) as access`."""

from typing import Any, Self

import numpy as np

from rnnprims.cuda.runtime.driver import Device
from rnnprims.cuda.runtime.memory import DEFAULT_STREAM, Buffer, free_deferred
from rnnprims.runtime.backend import Array


class DeviceAccess:
    """Access to arrays that are on the device already. Nothing is copied, and nothing waited
    for."""

    def __init__(self, device: Device, backend: Any, stream: int) -> None:
        self.device, self.stream, self._backend = device, stream, backend
        self._temporaries: list[Any] = []

    def __enter__(self) -> Self:
        self.device.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._temporaries.clear()  # freed in the order of the stream
            self._backend.hand_back()
            free_deferred(self.device)
        finally:
            self.device.__exit__(*exception)

    def read(self, array: Array) -> int:
        """The address of a C-ordered input, or of a buffer; 0 for None."""
        return 0 if array is None else self._backend.address(array)

    def write(self, array: Array) -> int:
        """The address of a C-ordered output; 0 for None."""
        return self.read(array)

    def strided(self, array: Array, reads: bool, writes: bool) -> tuple[int, tuple[int, ...]]:
        """The address and the strides of an array in any order."""
        return self._backend.address(array), self._backend.strides(array)

    def temporary(self, nbytes: int) -> int:
        self._temporaries.append(buffer := self._backend.temporary(nbytes))
        return buffer.address

    def lasting(self, nbytes: int) -> Buffer:
        """Memory that outlives the call."""
        return self._backend.lasting(nbytes)


class StagedAccess(DeviceAccess):
    """Access to NumPy arrays through device copies. Results are copied back when `with` ends."""

    def __init__(self, device: Device, backend: Any) -> None:
        super().__init__(device, backend, DEFAULT_STREAM)
        self._results: list[tuple[np.ndarray, np.ndarray, int]] = []

    def __exit__(self, *exception: object) -> None:
        try:
            if exception[0] is None:
                for _, dense, address in self._results:
                    self.device.download(dense, address, self.stream)
                self.device.synchronize(self.stream)
                for array, dense, _ in self._results:
                    if dense is not array:
                        array[...] = dense
        finally:
            super().__exit__(*exception)

    def read(self, array: Array) -> int:
        if isinstance(array, np.ndarray):
            return self.strided(array, True, False)[0]
        return super().read(array)

    def write(self, array: Array) -> int:
        return 0 if array is None else self.strided(array, False, True)[0]

    def strided(self, array: Array, reads: bool, writes: bool) -> tuple[int, tuple[int, ...]]:
        # An array without gaps is copied as it is, whatever the order of its axes.
        by_stride = array.transpose(np.argsort(array.strides)[::-1])
        dense = array if array.flags.c_contiguous or by_stride.flags.c_contiguous else array.copy()
        address = self.temporary(dense.nbytes)
        if reads and dense.size:
            self.device.upload(address, dense, self.stream)
        if writes and dense.size:
            self._results.append((array, dense, address))
        return address, dense.strides
