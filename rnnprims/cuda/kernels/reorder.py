"""The kernel that moves weights between plain arrays of any strides and the packed layout."""

import functools
from typing import Any

from rnnprims.conf.layout import Placement, head_window
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import CudaKernel, kernel, unrolled
from rnnprims.cuda.kernels.formats import NumberFormat
from rnnprims.cuda.kernels.plain import BiasPair, bias_rows
from rnnprims.cuda.kernels.weight_gradient import Splits

WORDS_PER_ARRAY = 5  # its address, its strides as (k, gate, unit), and its twin's address or 0
ARRAYS = 16  # in one launch
_THREADS, TILE_K = 64, 64  # a block moves `TILE_K` values of K, for one block of units
FIELDS = len(Placement._fields)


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
        row = table + ptx.block_index()[1] * (8 * FIELDS)
        return Placement(*(ptx.load_word(row + 8 * field) for field in range(FIELDS)))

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

    @kernel((form, unpack), _THREADS, arrays=ARRAYS * WORDS_PER_ARRAY)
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
        tiles = (min(piece.k - run * TILE_K, TILE_K) + block - 1) // block
        for index in range(ptx.thread_index(), tiles * block * block, _THREADS):
            # Neighbouring threads take neighbours in the packed tile.
            unit, k = divmod(index % (block * block), block)
            if piece.k_step != size:
                unit, k = k, unit
            tile = run * (TILE_K // block) + index // (block * block)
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
