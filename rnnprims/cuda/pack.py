"""Packs parameters on the device, many arrays in one launch.

Gradients come out of their GEMMs in the packed layout, so unpacking them follows the same table. A
general program may use a weight twice, or not at all. So its gradients are cleared in a first
*turn*, and added in later ones, none of which has two pieces that overlap.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rnnprims.cells.program import Origin
from rnnprims.conf.layout import Placement, WeightsLayout, axes_of, ceil_div
from rnnprims.conf.parameters import PLAIN, parameters_of
from rnnprims.conf.planner import turns_of
from rnnprims.cuda.kernels.formats import format_of
from rnnprims.cuda.kernels.reorder import ARRAYS, WORDS_PER_ARRAY, MovedGate, reorder_kernel
from rnnprims.cuda.kernels.weight_gradient import Splits
from rnnprims.cuda.runtime.driver import Device
from rnnprims.cuda.runtime.memory import Buffer
from rnnprims.cuda.runtime.recording import Recording, variables
from rnnprims.runtime.records import Linked, blank


def _whole_gates(layout: WeightsLayout, cell: int) -> Iterator[tuple[Origin, Placement]]:
    for name, shape in layout.shapes[cell]:
        k, gates, units = ((*shape, 1)[axis] for axis in axes_of(name, len(shape)))
        yield from ((Origin(name, g), blank(Placement, k=k, units=units)) for g in range(gates))


@functools.cache  # no table is ever dropped, since a CUDA graph may hold its address
class WeightReorder:
    """The launches that pack all parameters of this `order`, or that unpack the gradients of some
    `cells`. Those lie `stride` bytes apart, and have no transposes."""

    def __init__(
        self, device: Device, layout: WeightsLayout, order: str, plain_dtype: str = "",
        cells: range | None = None, stride: int = 0,
    ) -> None:  # fmt: skip
        form = format_of(layout.dtype, data_dtype=plain_dtype)
        self._kernel, self._itemsize = reorder_kernel(form, cells is not None), form.data_bytes
        self._layout, self._is_strided = layout, order == PLAIN
        parameters, pieces = parameters_of(layout, order), list[tuple[int, Any]]()
        self._clears = bool(cells and layout.program.interface)
        self._shapes = [array.shape for array in parameters.arrays]
        for index, cell in enumerate(cells or range(len(layout.cells))):
            span = layout.forward_span(cell)
            shift = index * stride - span.start if cells else -layout.start
            places = [
                pair for pair in layout.placements(cell) if not cells or pair[1].offset in span
            ]
            turns = [0] * len(places)
            if self._clears:
                places[:0] = _whole_gates(layout, cell)
                turns = turns_of([(origin, place.k, place.units) for origin, place in places])
            for turn, (origin, place) in zip(turns, places, strict=True):
                source = parameters.source(cell, origin)
                source.twin, place.offset = max(source.twin, source.array), place.offset + shift
                pieces.append((turn, MovedGate(*Linked((source, place)).words.tolist())))
        filled = layout.itemsize * sum((p.head or p.k) * p.units for _, p in pieces)
        self._has_padding = not cells and filled < layout.size - layout.start
        rows: list[tuple[int, ...]] = []
        self._launches = []
        while pieces:
            turn, first = min((t, p.array) for t, p in pieces)
            batch = [p for t, p in pieces if t == turn and p.twin < first + ARRAYS]
            pieces = [(t, p) for t, p in pieces if t > turn or p.twin >= first + ARRAYS]
            units, k = max(p.units for p in batch), max(p.k for p in batch)
            # A thread's moves wait for each other, so K is shared out until the GPU is full.
            columns, full = ceil_div(units, layout.block), 64 * device.target.cores
            shares = min(ceil_div(k, layout.block), ceil_div(full, max(columns * len(batch), 1)))
            grid = columns, len(batch), shares
            self._launches.append((grid, 8 * len(MovedGate._fields) * len(rows), first, turn))
            rows += [p._replace(array=p.array - first, twin=p.twin - first) for p in batch]
        self._table = Buffer.holding(device, np.array(rows or [(0,)], np.int64))

    def record(
        self, recording: Recording, packed: int, words: Sequence[int],
        splits: Splits = Splits(0, 0, 0), accumulate: int = 0,  # noqa: B008
    ) -> None:  # fmt: skip
        """`words` has each parameter's address and, if it is plain, its strides."""
        given, arrays, count = iter(words), list[int](), ARRAYS * WORDS_PER_ARRAY
        for shape in self._shapes:
            arrays.append(next(given))
            for axis in range(len(shape)):
                dense = self._itemsize * math.prod(shape[axis + 1 :])
                arrays.append(next(given) if self._is_strided else dense)
            arrays += [0] * (-len(arrays) % WORDS_PER_ARRAY)
        recording.zero(packed, self._has_padding * (self._layout.size - self._layout.start))
        for grid, offset, first, turn in self._launches:
            window = (*arrays[first * WORDS_PER_ARRAY :], *[0] * count)[:count]
            table = self._table.address + offset
            terms = Splits(0, 0, 0) if self._clears and not turn else splits
            recording.launch(self._kernel, grid, table, packed, terms, accumulate | turn, window)


@functools.cache
def packing(device: Device, layout: WeightsLayout) -> Recording:
    """Its variables are the packed buffer's address, and the words of the plain weights."""
    count = sum(1 + len(shape) for cell in layout.shapes for _, shape in cell)
    recording, (packed, *words) = Recording(device), variables(1 + count)
    WeightReorder(device, layout, PLAIN).record(recording, packed, words)
    return recording
