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
    """Each check raises an error that starts with `name`. The methods here are those for NumPy."""

    def require(self, name: str, nbytes: int) -> Any:
        memory.require(name, nbytes)

    def convert(self, name: str, value: Any, dtype: np.dtype) -> Array:
        return arrays.convert(name, value, dtype)

    def check(self, name: str, value: Any, dtype: np.dtype, shape: Shape) -> Array:
        return arrays.check(name, value, dtype, shape)

    def check_apart(self, outputs: Mapping[str, Array], inputs: Mapping[str, Array]) -> None:
        arrays.check_apart(outputs, inputs)

    def readable(self, name: str, value: Any, dtype: np.dtype, shape: Shape) -> Array:
        """Checks an input, and returns it in C order."""
        array = arrays.check(name, value, dtype, shape)
        if array.flags.c_contiguous:
            return array
        memory.require(name, array.nbytes)
        return array.copy()

    def check_writable(self, name: str, array: Array, contiguous: bool = True) -> Array:
        if not array.flags.writeable:
            raise ValueError(f"{name}: expected a writable array, found a read-only one")
        return _check_contiguous(name, array) if contiguous else array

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
        if value.nbytes < nbytes:
            raise ValueError(f"{name}: expected at least {nbytes} bytes, found {value.nbytes}")
        check = self.check_writable if writable else _check_contiguous
        return np.asarray(check(name, value)).reshape(-1).view(np.uint8)

    def is_same(self, first: Array, second: Array) -> bool:
        """Whether two arrays in C order, of one size, are the same memory."""
        return first.ctypes.data == second.ctypes.data

    def is_finite(self, array: Array) -> bool:
        return bool(np.isfinite(array).all())

    def empty(self, shape: Shape, dtype: np.dtype) -> Array:
        return np.empty(shape, dtype)

    def empty_matrix(self, shape: Shape, dtype: np.dtype) -> Array:
        """An array whose first axis is the last in memory."""
        stored = np.empty((*shape[1:], shape[0]), dtype)
        return stored.transpose(len(shape) - 1, *range(len(shape) - 1))

    def empty_bytes(self, nbytes: int) -> Array:
        """A buffer that only kernels read and write."""
        return np.empty(nbytes, np.uint8)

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


class NumpyBackend(ArrayBackend):
    empty: Any = staticmethod(np.empty)  # compiled code calls it for each result


def _check_contiguous(name: str, array: np.ndarray) -> np.ndarray:
    if not array.flags.c_contiguous:
        raise ValueError(f"{name}: expected a C-contiguous array, found strides {array.strides}")
    return array


NUMPY: ArrayBackend = NumpyBackend()
