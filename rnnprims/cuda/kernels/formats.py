"""All that kernels know of a dtype: its sizes, the packed weights' tiles, and the dot product.

A packed matrix is a list of panels, one for each cache line of the result. A panel is a list of
tiles along K, and a tile holds one line of K for each of its units. So lanes that split K read
whole lines, in 16-byte vectors. Narrow weights stay narrow until they are multiplied.

*Data* are the sequences below, between and above the layers, the caller's states, and the gradients
of all those. They may have 16 bits, while the gate rows and the rings of states hold reals.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnprims.conf.layout import INTEGER_HEADER, dtype_of, gate_offset, packed_offset
from rnnprims.conf.target import LINE
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import unrolled
from rnnprims.cuda.codegen.ptx import VECTOR
from rnnprims.runtime.lazy import lazy


@dataclass(frozen=True)
class NumberFormat:
    real: Any  # the NumPy type of pre-activations, states and equations
    itemsize: int
    weights_dtype: str
    is_static: bool  # whether int8 quantizes rows by the static scheme
    data_dtype: str = ""  # that of the data if they have 16 bits, or else empty

    @lazy
    def is_int8(self) -> bool:
        return self.weights_dtype == "int8"

    @lazy
    def ratio(self) -> int:
        """How many vectors of reals one vector of weights multiplies."""
        return self.itemsize // dtype_of(self.weights_dtype).itemsize

    @property
    def weight_bytes(self) -> int:
        return self.itemsize // self.ratio

    @property
    def half_weights(self) -> str:
        """The weights' dtype, if it has 16 bits."""
        return self.weights_dtype if self.ratio == 2 else ""

    @property
    def data_bytes(self) -> int:
        return 2 if self.data_dtype else self.itemsize

    @property
    def stored(self) -> Any:
        """The element type with which a vector of weights is loaded."""
        return self.real if self.ratio == 1 else np.int32

    @property
    def zero(self) -> Any:
        """The initial value of an accumulator."""
        return np.int32(0) if self.is_int8 else self.real(0)

    @property
    def block(self) -> int:
        """Elements in a line."""
        return LINE // self.itemsize

    @property
    def per_vector(self) -> int:
        return VECTOR // self.itemsize

    def bits(self, number: float) -> int:
        """A real as a kernel's parameter, for `ptx.from_bits`."""
        with np.errstate(over="ignore"):
            return int(np.array(number, self.real).view(f"i{self.itemsize}"))

    def column(self, unit: Any, slots: Any, slot: Any = 0) -> Any:
        """The byte offset of a unit's slot within its part of the gate row."""
        return gate_offset(unit, slots, slot, self.itemsize)

    def weights_at(self, panel_bytes: Any, column: Any, k_bytes: Any) -> Any:
        """The byte offset, in a packed matrix, of byte `k_bytes` of the weights that add to byte
        `column` of the result."""
        inside = packed_offset(column, k_bytes, panel_bytes, LINE, self.itemsize)
        return inside + INTEGER_HEADER * self.is_int8

    def load_weights(self, address: Any, when: Any = True) -> Any:
        return ptx.load_vector(self.stored, address, when)

    def load_plain(self, address: Any, when: Any = True) -> Any:
        """One plain weight as a real. All those of a network have the same dtype."""
        return self._load(self.half_weights, address, when)

    def load_data(self, address: Any, when: Any = True) -> Any:
        return self._load(self.data_dtype, address, when)

    def store_data(self, address: Any, value: Any, when: Any = True) -> None:
        ptx.store(address, ptx.to_half(self.data_dtype, value) if self.data_dtype else value, when)

    def _load(self, half: str, address: Any, when: Any) -> Any:
        return ptx.load_half(half, address, when) if half else ptx.load(self.real, address, when)

    def load_shared_reals(self, half: str, address: Any, count: int) -> list[Any]:
        """Loads `count` neighbouring values as reals. `half` is their 16-bit dtype, or empty. The
        address is aligned to their total size."""
        if half:
            pairs = (ptx.load_shared(np.int32, address + byte) for byte in range(0, 2 * count, 4))
            return [real for pair in pairs for real in ptx.widen(half, pair)]
        if count < self.per_vector:
            return [ptx.load_shared(self.real, address + i * self.itemsize) for i in range(count)]
        vectors = range(0, count * self.itemsize, VECTOR)
        return [e for byte in vectors for e in ptx.load_shared_vector(self.real, address + byte)]

    def load_scale(self, matrix: Any, panel_bytes: Any, column: Any, when: Any) -> Any:
        """Loads the scale of a column of int8 weights."""
        return ptx.load(self.real, matrix + column // LINE * panel_bytes + column % LINE, when)

    def widen(self, weights: Any) -> Any:
        """A vector of weights as `dot` takes it."""
        if not (half := self.half_weights):
            return weights
        return [real for pair in weights for real in ptx.widen(half, pair)]

    def dot(self, weights: Any, operand: Any, total: Any) -> Any:
        """`total` plus the dot product of widened weights and as many reals or quantized values."""
        return (ptx.dot_bytes if self.is_int8 else ptx.dot)(weights, operand, total)


@functools.cache
def format_of(
    dtype: str, weights_dtype: str = "", is_static: bool = False, data_dtype: str = ""
) -> NumberFormat:
    real = np.dtype(dtype)
    return NumberFormat(real.type, real.itemsize, weights_dtype or dtype, is_static, data_dtype)


@functools.cache
def data_access(form: NumberFormat) -> tuple[Callable[..., Any], Callable[..., None]]:
    """`load_data` and `store_data`, as kernels and device functions can call them."""
    return unrolled(lambda *a: form.load_data(*a)), unrolled(lambda *a: form.store_data(*a))


def clamp(value: Any, low: Any, high: Any) -> Any:
    return ptx.select(value < low, low, ptx.select(value > high, high, value))
