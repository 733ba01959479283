"""Moves weights between plain arrays of any strides and the packed layout, many in one launch.

Gradients come out of their GEMMs in the packed layout, so unpacking them follows the same table.
"""

import functools
from typing import Any

import numpy as np

from rnnprims.conf.layout import Placement, WeightsLayout, ceil_div, head_window
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import CudaKernel, kernel, unrolled
from rnnprims.cuda.kernels.formats import NumberFormat, format_of
from rnnprims.cuda.kernels.plain import BiasPair, bias_rows
from rnnprims.cuda.kernels.weight_gradient import Splits
from rnnprims.cuda.runtime.driver import Device
from rnnprims.cuda.runtime.memory import Buffer
from rnnprims.cuda.runtime.recording import Recording, variables

WORDS_PER_ARRAY = 5  # its address, its strides as (k, gate, unit), and its twin's address or 0
_ARRAYS = 16  # in one launch
_THREADS, _TILE_K = 64, 64  # a block moves `_TILE_K` values of K, for one block of units
_FIELDS = len(Placement._fields)


@functools.cache
def reorder_kernel(form: NumberFormat, unpack: bool) -> CudaKernel:
    """`table` has a row for each `Placement`, with the array's number in place of its name. The
    grid is (blocks of units, placements, runs of K). Unpacking sums the `splits`, and can
    accumulate only into arrays that have no twin. The plain arrays have the `form`'s dtype of
    weights, and the packed ones its reals."""
    real, size, block = form.real, form.itemsize, form.block
    load_plain = unrolled(lambda address, when: form.load_plain(address, when))
    store_plain = unrolled(lambda address, value, when: form.store_plain(address, value, when))

    @unrolled
    def look_up(table: int) -> Any:
        row = table + ptx.block_index()[1] * (8 * _FIELDS)
        return Placement(*(ptx.load_word(row + 8 * field) for field in range(_FIELDS)))

    @unrolled
    def on_diagonal(piece: Placement, k: int, unit: int) -> Any:
        """For an element of a matrix with heads: its k in the plain array, or `piece.k` if it joins
        two heads; and by how many bytes its window moves it."""
        is_transposed, head_start = piece.k_step != size, unit // piece.head * piece.head
        panel = ptx.select(is_transposed, k, unit) // block
        first, _ = head_window(panel, block, piece.head, piece.units)
        is_inside = (k >= head_start) & (k < head_start + piece.head)
        moved = first * ptx.select(is_transposed, piece.unit_block, piece.k_block)
        return ptx.select(is_inside, k - head_start, piece.k), moved

    @kernel((form, unpack), _THREADS, arrays=_ARRAYS * WORDS_PER_ARRAY)
    def move_weights(
        table: int,
        packed: int,
        splits: Splits,
        accumulate: int,
        pair: BiasPair,
        arrays: tuple[int, ...],
    ) -> None:
        piece, (units, _, run) = look_up(table), ptx.block_index()
        first = piece.name * WORDS_PER_ARRAY
        gate_stride, twin = arrays[first + 2], arrays[first + 4]
        in_array, in_twin, twin_gate = bias_rows(pair, twin, piece.gate)
        address, twin = arrays[first] + piece.gate * gate_stride, twin + twin_gate * gate_stride
        k_stride, unit_stride = arrays[first + 1], arrays[first + 3]
        tiles = (min(piece.k - run * _TILE_K, _TILE_K) + block - 1) // block
        for index in range(ptx.thread_index(), tiles * block * block, _THREADS):
            # Neighbouring threads take neighbours in the packed tile.
            unit, k = divmod(index % (block * block), block)
            if piece.k_step != size:
                unit, k = k, unit
            tile = run * (_TILE_K // block) + index // (block * block)
            ours = packed + piece.offset + tile * piece.k_block + units * piece.unit_block
            ours += k * piece.k_step + unit * piece.unit_step
            k, unit = tile * block + k, units * block + unit
            if piece.head:
                k, moved = on_diagonal(piece, k, unit)
                ours -= moved
            if k < piece.k and unit < piece.units:
                offset = k * k_stride + unit * unit_stride
                if unpack:
                    total = load_plain(address + offset, accumulate != 0)
                    for split in range(splits.number):
                        total += ptx.load(real, ours + split * splits.stride)
                    store_plain(address + offset, total, in_array)
                    store_plain(twin + offset, total, in_twin)
                else:
                    value = load_plain(address + offset, in_array)
                    ptx.store(
                        ours, value + load_plain(twin + offset, in_twin) if in_twin else value
                    )

    return move_weights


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
        for first in range(0, len(arrays), _ARRAYS):
            batch = [
                (n, p) for n, array in enumerate(arrays[first : first + _ARRAYS]) for p in array
            ]
            if not batch:  # a backward pass reads no bias
                continue
            units, k = max(p.units for _, p in batch), max(p.k for _, p in batch)
            grid = ceil_div(units, layout.block), len(batch), ceil_div(k, _TILE_K)
            self._launches.append((grid, 8 * _FIELDS * len(rows), first * WORDS_PER_ARRAY))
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
        count = _ARRAYS * WORDS_PER_ARRAY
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
    recording, reorder = (
        Recording(device),
        WeightReorder(device, layout, plain_dtype, range(len(layout.cells))),
    )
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
