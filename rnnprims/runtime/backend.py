"""Array backends: what the front end does to a call's arrays, whichever library owns them.

An engine picks the backend from x. All arrays of the call must belong to it, and so do the results.
"""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from rnnprims.runtime import arrays, memory

Array: TypeAlias = Any  # of a backend's own kind
Shape: TypeAlias = tuple[int, ...]
_BYTE = np.dtype(np.uint8)


class ArrayBackend:
    """NumPy's. Each check raises an error that starts with `name`. The checks of an array's memory
    see only its `view`, so they serve other libraries' backends too."""

    empty: Any = staticmethod(np.empty)  # (shape, dtype)

    def view(self, array: Array) -> np.ndarray:
        """With the array's address, shape, strides and flags. Its elements may not be readable."""
        return array

    def convert(self, name: str, value: Any, dtype: np.dtype) -> Array:
        return arrays.convert(name, value, dtype)

    def check(self, name: str, value: Any, dtype: np.dtype, shape: Shape) -> Array:
        return arrays.check(name, value, dtype, shape)

    def check_apart(self, outputs: Mapping[str, Array], inputs: Mapping[str, Array]) -> None:
        """No output may overlap an input or another output."""
        seen = {name: self.view(array) for name, array in inputs.items()}
        for name, view in zip(outputs, map(self.view, outputs.values()), strict=True):
            for other_name, other in seen.items():
                if np.may_share_memory(view, other) and np.shares_memory(view, other):
                    raise ValueError(
                        f"{name}: expected memory of its own, found an overlap with {other_name}"
                    )
            seen[name] = view

    def readable(self, name: str, value: Any, dtype: np.dtype, shape: Shape) -> Array:
        """Checks an input, and returns it in C order."""
        return self._contiguous(name, self.check(name, value, dtype, shape))

    def _contiguous(self, name: str, array: Array) -> Array:
        if array.flags.c_contiguous:
            return array
        memory.require(name, array.nbytes)
        return array.copy()

    def check_writable(self, name: str, array: Array, contiguous: bool = True) -> Array:
        view = self.view(array)
        repeats = (n > 1 and not stride for n, stride in zip(view.shape, view.strides, strict=True))
        if not view.flags.writeable or (not view.flags.c_contiguous and any(repeats)):
            found = "broadcast" if view.flags.writeable else "read-only"
            raise ValueError(f"{name}: expected a writable array, found a {found} one")
        return self._check_contiguous(name, array) if contiguous else array

    def _check_contiguous(self, name: str, array: Array) -> Array:
        if not (view := self.view(array)).flags.c_contiguous:
            raise ValueError(f"{name}: expected a C-contiguous array, found strides {view.strides}")
        return array

    def check_out(self, out: Any, dtype: np.dtype, shape: Shape) -> bool:
        """Checks a network's `out`, and tells whether kernels can write to it themselves."""
        narrow = isinstance(out, np.ndarray) and out.dtype.name in ("float16", "bfloat16")
        arrays.check("out", out, out.dtype if narrow else dtype, shape)
        self.check_writable("out", out, contiguous=False)
        return not narrow and out.flags.c_contiguous

    def check_bytes(self, name: str, value: Any, nbytes: int, writable: bool) -> Array:
        """A workspace or scratchpad of at least this size."""
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            found = arrays.describe(value)
            raise TypeError(f"{name}: expected a NumPy array of bytes, found {found}")
        array = np.asarray(self._check_room(name, value, nbytes, writable))
        return array.reshape(-1).view(np.uint8)

    def _check_room(self, name: str, array: Array, nbytes: int, writable: bool) -> Array:
        if (found := self.view(array).nbytes) < nbytes:
            raise ValueError(f"{name}: expected at least {nbytes} bytes, found {found}")
        return (self.check_writable if writable else self._check_contiguous)(name, array)

    def is_same(self, first: Array, second: Array) -> bool:
        """Whether two arrays in C order, of one size, are the same memory."""
        return self.view(first).ctypes.data == self.view(second).ctypes.data

    def is_finite(self, array: Array) -> bool:
        return bool(np.isfinite(self.to_numpy(array)).all())

    def empty_matrix(self, shape: Shape, dtype: np.dtype) -> Array:
        """An array whose first axis is the last in memory."""
        return self.empty((math.prod(shape[1:]), shape[0]), dtype).T.reshape(shape)

    def empty_bytes(self, nbytes: int) -> Array:
        """A buffer that only kernels read and write."""
        return self.empty((nbytes,), _BYTE)

    def from_numpy(self, array: np.ndarray) -> Array:
        return array

    def to_numpy(self, array: Array) -> np.ndarray:
        return array

    def copy(self, array: Array) -> Array:
        """A copy in C order."""
        memory.require("copy", array.nbytes)
        return array.copy()

    def assign(self, out: Array, array: Array) -> None:
        """Copies into an array that passed `check_out`."""
        with np.errstate(over="ignore"):
            out[...] = array

    def permute_rows(self, array: Array, order: np.ndarray) -> Array:
        """A copy whose row i is row `order[i]`. Rows are counted over all axes but the last."""
        return array.reshape(-1, array.shape[-1])[order].reshape(array.shape)


NUMPY = ArrayBackend()
