"""Packs plain weights on the device, many arrays in one launch.

Gradients come out of their GEMMs in the packed layout, so unpacking them follows the same table.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from rnnprims.conf.layout import Placement, Shapes, WeightsLayout, axes_of, ceil_div
from rnnprims.cuda.backends import backend_of
from rnnprims.cuda.kernels.formats import format_of
from rnnprims.cuda.kernels.plain import BiasPair
from rnnprims.cuda.kernels.reorder import ARRAYS, FIELDS, TILE_K, WORDS_PER_ARRAY, reorder_kernel
from rnnprims.cuda.kernels.weight_gradient import Splits
from rnnprims.cuda.runtime.access import DeviceAccess
from rnnprims.cuda.runtime.driver import Device
from rnnprims.cuda.runtime.memory import Buffer
from rnnprims.cuda.runtime.recording import Recording, variables
from rnnprims.runtime.backend import Array


class WeightReorder:
    """The launches that pack some cells' weights or, given `starts`, unpack their gradients.
    `starts` has the offset of each cell's packed gradients, which have no transposes. This object
    owns a table on the device, so it must outlive the recordings that use it."""

    def __init__(
        self,
        device: Device,
        layout: WeightsLayout,
        plain_dtype: str,
        cells: range,
        starts: list[int] | None = None,
    ) -> None:
        self._kernel = reorder_kernel(format_of(layout.dtype, plain_dtype), starts is not None)
        arrays: list[list[Placement]] = []
        for index, cell in enumerate(cells):
            pieces, span = list(layout.placements(cell)), layout.forward_span(cell)
            if starts is not None:
                shift = starts[index] - span.start
                pieces = [p._replace(offset=p.offset + shift) for p in pieces if p.offset in span]
            arrays += [[p for p in pieces if p.name == name] for name, _ in layout.shapes[cell]]
        self.n_words = WORDS_PER_ARRAY * len(arrays)
        self.nbytes = layout.itemsize * sum((p.head or p.k) * p.units for a in arrays for p in a)
        rows: list[tuple[int, ...]] = []
        self._launches = []
        for first in range(0, len(arrays), ARRAYS):
            batch = [
                (n, p) for n, array in enumerate(arrays[first : first + ARRAYS]) for p in array
            ]
            if not batch:  # a backward pass reads no bias
                continue
            units, k = max(p.units for _, p in batch), max(p.k for _, p in batch)
            grid = ceil_div(units, layout.block), len(batch), ceil_div(k, TILE_K)
            self._launches.append((grid, 8 * FIELDS * len(rows), first * WORDS_PER_ARRAY))
            rows += [(number, *piece[1:]) for number, piece in batch]
        self._table = Buffer.holding(device, np.array(rows or [(0,)], np.int64))

    def record(
        self,
        recording: Recording,
        packed: int,
        pair: BiasPair,
        words: list[int],
        splits: Splits,
        accumulate: int,
    ) -> None:
        count = ARRAYS * WORDS_PER_ARRAY
        for grid, offset, first in self._launches:
            arrays = (*words[first : first + count], *[0] * count)[:count]
            table = self._table.address + offset
            recording.launch(self._kernel, grid, table, packed, splits, accumulate, pair, arrays)


# These two never drop a table, since a CUDA graph may hold its address.
@functools.cache
def packing(
    device: Device, layout: WeightsLayout, plain_dtype: str = ""
) -> tuple[Recording, WeightReorder]:
    """The recording that packs all weights, and the object that owns its table. Its variables are
    the packed buffer's address, a `BiasPair`, and the words of each plain array."""
    recording = Recording(device)
    reorder = WeightReorder(device, layout, plain_dtype, range(len(layout.cells)))
    packed, gates, summed, *words = variables(3 + reorder.n_words)
    if reorder.nbytes < layout.size - layout.start:  # the rest is padding
        recording.zero(packed, layout.size - layout.start)
    reorder.record(
        recording, packed - layout.start, BiasPair(gates, summed), words, Splits(0, 0, 0), 0
    )
    return recording, reorder


@functools.cache
def unpacker(
    device: Device, layout: WeightsLayout, plain_dtype: str, cells: range, stride: int
) -> WeightReorder:
    """Unpacks the gradients of one layer, whose directions lie `stride` bytes apart."""
    return WeightReorder(
        device, layout, plain_dtype, cells, [index * stride for index in range(len(cells))]
    )


def array_words(name: str, address: int, strides: Sequence[int], twin: int = 0) -> tuple[int, ...]:
    """A plain array as the kernels that pack and unpack take it."""
    return address, *((*strides, 0)[axis] for axis in axes_of(name, len(strides))), twin


def plain_words(
    access: DeviceAccess, shapes: Shapes, arrays: Sequence[Array], reads: bool, writes: bool
) -> list[int]:
    """An empty `BiasPair`, and the words of each plain array."""
    words = [*BiasPair()]
    for (name, _), array in zip((pair for cell in shapes for pair in cell), arrays, strict=True):
        words += array_words(name, *access.strided(array, reads, writes))
    return words


def pack(
    layout: WeightsLayout, weights: Sequence[Mapping[str, Array]], device: Device | None
) -> Buffer:
    """Packs device arrays on their own device and stream. NumPy arrays are packed on `device`, or
    on the current one."""
    arrays = [
        cell[name] for cell, named in zip(weights, layout.shapes, strict=True) for name, _ in named
    ]
    backend = backend_of(arrays[0])
    with backend.access(device or backend.device) as access:
        packed = access.lasting(layout.size)
        recording, _ = packing(access.device, layout)
        words = plain_words(access, layout.shapes, arrays, True, False)
        recording.replay((packed.address, *words), access.stream)
    return packed
