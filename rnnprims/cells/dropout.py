"""Dropout masks as a hash of position, so that every engine and thread count draws the same one.

The functions use integer operators alone, modulo 2**32. They run as they are on Python and NumPy
integers and on the values that the engines' emitters pass in.
"""

from typing import Any

_WORD = 0xFFFFFFFF
_GOLDEN = 0x9E3779B9
_FIRST_FACTOR, _SECOND_FACTOR = 0x21F0AAAD, 0x735A2D97
_DRAW_BITS = 24
_FIRST_CELL = 1 << 16  # beyond any layer's number
ANY_TIME = _WORD
MOST_SITES = 1 << 12  # a piece of a value adds so many to its site for each column before it


def mix(word: Any) -> Any:
    """A bijection in which each input bit flips about half of the output bits."""
    word = word & _WORD
    word = ((word ^ (word >> 16)) * _FIRST_FACTOR) & _WORD
    word = ((word ^ (word >> 15)) * _SECOND_FACTOR) & _WORD
    return word ^ (word >> 15)


def _unmix(word: int) -> int:
    word &= _WORD
    for factor in _SECOND_FACTOR, _FIRST_FACTOR:
        word = ((word ^ (word >> 15) ^ (word >> 30)) * pow(factor, -1, _WORD + 1)) & _WORD
    return word ^ (word >> 16)


def later_seed(seed: int, start: int) -> int:
    """With it, the first cell draws at each time t what `seed` gives at `start + t`."""
    high = seed >> 32
    key = mix(mix(mix(seed + _GOLDEN) ^ high) + _FIRST_CELL) + start  # as in `row_key`
    low = _unmix(_unmix(_unmix(key) - _FIRST_CELL) ^ high) - _GOLDEN
    return high << 32 | (low & _WORD)


def row_key(seed_low: Any, seed_high: Any, layer: Any, step: Any, row: Any) -> Any:
    """The key of one row of a layer's output, at time `step` of the input."""
    return mix(mix(mix(mix(mix(seed_low + _GOLDEN) ^ seed_high) + layer) + step) + row)


def cell_key(seed_low: Any, seed_high: Any, cell: Any, time: Any, row: Any) -> Any:
    """The key of the masks within a cell: a layer and direction. A mask that is the same at every
    step has `ANY_TIME`."""
    return row_key(seed_low, seed_high, _FIRST_CELL + cell, time, row)


def site_key(key: Any, site: int) -> Any:
    """From a `cell_key`, the key of one call of `step.dropout`."""
    return mix(key + site)


def draw(key: Any, unit: Any) -> Any:
    """A uniform 24-bit number. The unit is kept if it is at least `threshold(rate)`."""
    return mix(key ^ mix(unit + _GOLDEN)) >> (32 - _DRAW_BITS)


def threshold(rate: float) -> int:
    return round(rate * (1 << _DRAW_BITS))


def scale(rate: float) -> float:
    """What the units that are kept are multiplied by."""
    return 1 / (1 - rate) if rate < 1 else 0.0
