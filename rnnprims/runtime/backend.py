"""Array backends: what the front end does to a call's arrays, whichever library owns them.

An engine picks the backend from x. All arrays of the call must belong to it, and so do the results.
"""

from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np

from rnnprims.runtime import arrays, memory

Array: TypeAlias = Any  # of a backend's own kind
Shape: TypeAlias = tuple[int, ...]


class ArrayBackend(Protocol):
    """Each check raises an error that starts with `name`."""

    def convert(self, name: str, value: Any, dtype: np.dtype) -> Array:
        """Any real numbers as an array of `dtype`, copied only if they are not one already."""

    def check(self, name: str, value: Any, dtype: np.dtype, shape: Shape) -> Array:
        """`value`, which must be exactly such an array, in any memory order."""

    def readable(self, name: str, value: Any, dtype: np.dtype, shape: Shape) -> Array:
        """Checks an input, and returns it in C order."""

    def check_writable(self, name: str, array: Array, contiguous: bool = True) -> Array: ...

    def check_out(self, out: Any, dtype: np.dtype, shape: Shape) -> bool:
        """Checks a network's `out`, and tells whether kernels can write to it themselves."""

    def check_bytes(self, name: str, value: Any, nbytes: int, writable: bool) -> Array:
        """A workspace or scratchpad of at least this size."""

    def check_apart(self, outputs: Mapping[str, Array], inputs: Mapping[str, Array]) -> None:
        """No output may overlap an input or another output. None is passed over."""

    def is_same(self, first: Array, second: Array) -> bool:
        """Whether two arrays in C order, of one size, are the same memory."""

    def is_finite(self, array: Array) -> bool: ...

    def require(self, name: str, nbytes: int) -> Any:
        """Raises a MemoryError if its memory cannot hold this much."""

    def empty(self, shape: Shape, dtype: np.dtype) -> Array: ...

    def empty_matrix(self, shape: Shape, dtype: np.dtype) -> Array:
        """An array whose first axis is the last in memory."""

    def empty_bytes(self, nbytes: int) -> Array:
        """A buffer that only kernels read and write."""

    def from_numpy(self, array: np.ndarray) -> Array: ...

    def to_numpy(self, array: Array) -> np.ndarray: ...

    def copy(self, array: Array) -> Array:
        """A copy in C order."""

    def assign(self, out: Array, array: Array) -> None:
        """Copies into an array that passed `check_out`."""

    def permute_rows(self, array: Array, order: np.ndarray) -> Array:
        """A copy whose row i is row `order[i]`. Rows are counted over all axes but the last."""


class NumpyBackend:
    """Arrays in the host's memory."""

    convert = staticmethod(arrays.convert)
    check = staticmethod(arrays.check)
    check_writable = staticmethod(arrays.check_writable)
    check_apart: Any = staticmethod(arrays.check_apart)
    require = staticmethod(memory.require)
    empty: Any = staticmethod(np.empty)

    def readable(self, name: str, value: Any, dtype: np.dtype, shape: Shape) -> Array:
        array = arrays.check(name, value, dtype, shape)
        if array.flags.c_contiguous:
            return array
        memory.require(name, array.nbytes)
        return array.copy()

    def check_out(self, out: Any, dtype: np.dtype, shape: Shape) -> bool:
        narrow = isinstance(out, np.ndarray) and out.dtype.name in ("float16", "bfloat16")
        arrays.check("out", out, out.dtype if narrow else dtype, shape)
        arrays.check_writable("out", out, contiguous=False)
        return not narrow and out.flags.c_contiguous

    def check_bytes(self, name: str, value: Any, nbytes: int, writable: bool) -> Array:
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            found = arrays.describe(value)
            raise TypeError(f"{name}: expected a NumPy array of bytes, found {found}")
        if value.nbytes < nbytes:
            raise ValueError(f"{name}: expected at least {nbytes} bytes, found {value.nbytes}")
        check = arrays.check_writable if writable else arrays.check_contiguous
        return np.asarray(check(name, value)).reshape(-1).view(np.uint8)

    def is_same(self, first: Array, second: Array) -> bool:
        return first.ctypes.data == second.ctypes.data

    def is_finite(self, array: Array) -> bool:
        return bool(np.isfinite(array).all())

    def empty_matrix(self, shape: Shape, dtype: np.dtype) -> Array:
        stored = np.empty((*shape[1:], shape[0]), dtype)
        return stored.transpose(len(shape) - 1, *range(len(shape) - 1))

    def empty_bytes(self, nbytes: int) -> Array:
        return np.empty(nbytes, np.uint8)

    def from_numpy(self, array: np.ndarray) -> Array:
        return array

    to_numpy = from_numpy

    def copy(self, array: Array) -> Array:
        memory.require("copy", array.nbytes)
        return array.copy()

    def assign(self, out: Array, array: Array) -> None:
        with np.errstate(over="ignore"):
            out[...] = array

    def permute_rows(self, array: Array, order: np.ndarray) -> Array:
        return array.reshape(-1, array.shape[-1])[order].reshape(array.shape)


NUMPY: ArrayBackend = NumpyBackend()
