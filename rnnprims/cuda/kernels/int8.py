"""The int8 schemes: how a row is quantized, and how int32 accumulators are dequantized.

A row's scale comes from its `largest` magnitude, or from the static `Scheme`. Either way that
magnitude tells whether the row can be quantized at all. If not, its scale is NaN, and so are its
pre-activations.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from rnnprims.conf.static import U8_MIDPOINT
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.kernels.formats import NumberFormat, clamp

_real = np.float32
_ROUNDER = _real(1.5 * 2**23)  # adding it rounds to an integer, ties to even, held in the low bits


class Scheme(NamedTuple):
    """The bits of the static scheme's data scale and shift."""

    scale: int
    shift: int


def _reals(scheme: Scheme) -> list[Any]:
    return [ptx.from_bits(_real, bits) for bits in scheme]


def quantize_static(scheme: Scheme, value: Any) -> Any:
    """Returns the quantized value as a float32, so that a NaN stays a NaN."""
    scale, shift = _reals(scheme)
    scaled = ptx.fma(value, scale, _real(0)) + shift  # rounded twice, as on the host
    return clamp(scaled, _real(0), _real(255)) + _ROUNDER - _ROUNDER


def dequantize_static(scheme: Scheme, quantized: Any) -> Any:
    scale, shift = _reals(scheme)
    return ptx.divide(quantized - shift, scale)


def largest_of(largest: Any, values: Any) -> Any:
    magnitudes = (ptx.function("abs", value) for value in values)
    return functools.reduce(ptx.maximum, magnitudes, largest)


def largest_in_group(largest: Any, lanes: int) -> tuple[Any, ...]:
    """Each row's largest magnitude over a group of this many neighbouring lanes."""
    for level in range(lanes.bit_length() - 1):
        largest = tuple(map(ptx.maximum, largest, ptx.exchange(largest, 1 << level)))
    return largest


def row_scale(form: NumberFormat, scheme: Scheme, largest: Any) -> Any:
    infinity, nan = _real(math.inf), _real(math.nan)
    if form.is_static:
        return ptx.select(largest <= infinity, ptx.divide(_real(1), _reals(scheme)[0]), nan)
    return ptx.select(largest < infinity, largest * _real(1 / 127), nan)


def quantize(form: NumberFormat, scheme: Scheme, largest: Any, values: Any) -> tuple[Any, ...]:
    """Quantizes some of a row's values to int8, packed four to an int32."""
    if form.is_static:
        rounded = [quantize_static(scheme, value) + (_ROUNDER - U8_MIDPOINT) for value in values]
    else:
        factor = ptx.divide(_real(127), ptx.maximum(largest, _real(1e-35)))
        rounded = [ptx.fma(value, factor, _ROUNDER) for value in values]
    return tuple(ptx.low_bytes(rounded[first : first + 4]) for first in range(0, len(values), 4))


def dequantize(total: Any, of_row: Any, of_column: Any) -> Any:
    return ptx.convert(_real, total) * (of_row * of_column)


def dequantize_item(
    form: NumberFormat, lanes: Any, scheme: Scheme, largest: Any, scales: Any, totals: Any
) -> tuple[Any, ...]:
    """Dequantizes the accumulators of this thread's row and unit, given each row's `largest`
    magnitude and the columns' `scales`."""
    ours, own = lanes.item(ptx.thread_index())[0], largest[0]
    for row in range(1, lanes.rows):
        own = ptx.select(ours == row, largest[row], own)
    return tuple(map(dequantize, totals, [row_scale(form, scheme, own)] * len(totals), scales))
