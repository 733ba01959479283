"""All that kernels know of a dtype: its sizes, the packed weights' tiles, and the dot product.

A packed matrix is a list of panels, one for each line of the result. A panel is a list of square
tiles along K, and a tile holds one line of K for each of its units. So lanes that split K read
whole lines, in 16-byte vectors.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnprims.cuda import ptx
from rnnprims.cuda.ptx import VECTOR
from rnnprims.target import LINE

__all__: list[str] = []


@dataclass(frozen=True)
class Format:
    real: Any  # of sums, states and equations
    itemsize: int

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
        return (unit // self.block * slots + slot) * LINE + unit % self.block * self.itemsize

    def weights_at(self, panel_bytes: Any, column: Any, k_bytes: Any) -> Any:
        """The byte offset, in a packed matrix, of the weight from byte `k_bytes` of the operand
        to byte `column` of the result."""
        tile = column // LINE * panel_bytes + k_bytes // LINE * (self.block * LINE)
        return tile + column % LINE * self.block + k_bytes % LINE

    def load_weights(self, address: Any, when: Any = True) -> Any:
        return ptx.load_vector(self.real, address, when)

    def dot(self, weights: Any, operand: Any, total: Any) -> Any:
        """`total` plus the dot product of two vectors."""
        return ptx.dot(weights, operand, total)


@functools.cache
def format_of(dtype: str) -> Format:
    return Format(np.dtype(dtype).type, np.dtype(dtype).itemsize)


def clamp(value: Any, low: Any, high: Any) -> Any:
    return ptx.select(value < low, low, ptx.select(value > high, high, value))
