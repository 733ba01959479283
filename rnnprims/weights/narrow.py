"""Packs weights in 8 and 16 bits. That happens once, so NumPy does it, for every engine."""

from typing import Any

import numpy as np

from rnnprims.conf.layout import WeightsLayout, dtype_of
from rnnprims.conf.static import U8_MIDPOINT
from rnnprims.conf.target import LINE
from rnnprims.runtime import memory
from rnnprims.weights.plain import PlainWeights
from rnnprims.weights.rounding import COLUMNS


def pack_stored(layout: WeightsLayout, stored: PlainWeights) -> np.ndarray:
    packed = memory.aligned_zeros(layout.size)
    reals = packed.view(np.float32)
    for index, weights in enumerate(stored):
        for piece in layout.slices(index):
            matrix, columns = piece.matrix, layout.column(piece, np.arange(piece.part.units))
            (name, _, k, _), gate = piece.origin, piece.origin.columns(piece.part.units)
            values = weights[name][gate].reshape(-1, piece.part.units)
            values = values[k : k + len(layout.rows(piece))]
            scales: Any = weights[f"{name}_scale"][gate] if values.dtype.kind == "i" else 1
            # The engine multiplies it as reals, or it is stored wider for its rows that x meets.
            if values.dtype.name != matrix.dtype:
                values = values.astype(np.float32) * scales
                if matrix.header:
                    values, scales = COLUMNS[matrix.dtype](values)
                values = values.astype(dtype_of(matrix.dtype), copy=False)
            addresses = matrix.address(layout.rows(piece), columns)
            packed.view(values.dtype)[addresses // values.itemsize] = values
            if not matrix.header:
                continue
            sums = values.sum(axis=0, dtype=np.int32)
            panels = matrix.address(0, columns - columns % LINE) - matrix.header
            headers = (panels + columns % LINE) // 4
            reals[headers], packed.view(np.int32)[headers + LINE // 4] = scales, sums
            if scheme := layout.quantization:
                # real = ((value - midpoint) + (midpoint - shift)) / scale
                offset = (U8_MIDPOINT - scheme.data_shift) / scheme.data_scale
                bias = (layout.cells[index].bias + columns - piece.start) // 4 + piece.part.offset
                reals[bias] += sums.astype(np.float64) * scales * offset
    return packed
