"""The kernel that moves weights between plain arrays of any strides and the packed layout."""

import functools
from collections import namedtuple
from typing import Any, cast

from rnnprims.conf.layout import Placement, head_window
from rnnprims.conf.parameters import Source
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import CudaKernel, kernel, unrolled
from rnnprims.cuda.kernels.formats import NumberFormat, data_access
from rnnprims.cuda.kernels.weight_gradient import Splits
from rnnprims.runtime.records import layout_of

WORDS_PER_ARRAY = 4  # its address, and room for three strides
ARRAYS = 16  # in one launch
_THREADS = 64


# A row of the table: where a gate is among the parameters, and where it is packed.
MovedGate = cast(Any, namedtuple)("MovedGate", layout_of(Source)[0] | layout_of(Placement)[0])


@functools.cache
def reorder_kernel(form: NumberFormat, unpack: bool) -> CudaKernel:
    """`table` has a row for each `MovedGate`. The grid is (blocks of units, pieces, shares of K).
    Unpacking sums the `splits`. The plain arrays have the dtype of the `form`'s data, and the
    packed ones its reals."""
    real, size, block = form.real, form.itemsize, form.block
    load_plain, store_plain = data_access(form)

    @unrolled
    def look_up(table: int) -> Any:
        row = table + ptx.block_index()[1] * (8 * len(MovedGate._fields))
        return MovedGate(
            *(ptx.load_word(row + 8 * field) for field in range(len(MovedGate._fields)))
        )

    @unrolled
    def on_diagonal(piece: Any, k: int, unit: int) -> Any:
        """For an element of a matrix with heads: its k in the plain array, or `piece.k` if it joins
        two heads; and by how many bytes its window moves it."""
        is_transposed, head_start = piece.k_step != size, unit // piece.head * piece.head
        panel = ptx.select(is_transposed, k, unit) // block
        first, _ = head_window(panel, block, piece.head, piece.units)
        is_inside = (k >= head_start) & (k < head_start + piece.head)
        moved = first * ptx.select(is_transposed, piece.unit_block, piece.k_block)
        return ptx.select(is_inside, k - head_start, piece.k), moved

    @unrolled
    def sum_four(address: int, splits: Splits, first: int) -> Any:
        """Their loads are under way together."""
        a, b, c, d = (
            ptx.load(real, address + split * splits.stride, split < splits.number)
            for split in (first, first + 1, first + 2, first + 3)
        )
        return (a + b) + (c + d)

    @kernel((form, unpack), _THREADS, arrays=ARRAYS * WORDS_PER_ARRAY)
    def move_weights(
        table: int, packed: int, splits: Splits, accumulate: int, arrays: tuple[int, ...]
    ) -> None:
        piece, (units, _, share) = look_up(table), ptx.block_index()
        # The arrays of a pair have the same strides. Along an axis that they lack, the index is 0.
        strides, has_twin = piece.array * WORDS_PER_ARRAY + 1, piece.twin > piece.array
        start = piece.start * arrays[strides + piece.gate_axis]
        address, twin = arrays[strides - 1] + start, arrays[piece.twin * WORDS_PER_ARRAY] + start
        k_stride, unit_stride = arrays[strides + piece.k_axis], arrays[strides + piece.unit_axis]
        shares = ptx.grid_size()[2]
        tiles = ptx.quotient((piece.k + block - 1) // block + shares - 1 - share, shares)
        for index in range(ptx.thread_index(), tiles * block * block, _THREADS):
            # Neighbouring threads take neighbours in the packed tile.
            unit, k = divmod(index % (block * block), block)
            if piece.k_step != size:
                unit, k = k, unit
            tile = share + index // (block * block) * shares
            ours = packed + piece.offset + tile * piece.k_block + units * piece.unit_block
            ours += k * piece.k_step + unit * piece.unit_step
            k, unit = tile * block + k, units * block + unit
            if piece.head:
                k, moved = on_diagonal(piece, k, unit)
                ours -= moved
            if k < piece.k and unit < piece.units:
                offset = (piece.first_k + k) * k_stride + (piece.first_unit + unit) * unit_stride
                if unpack:
                    total = real(0)
                    for split in range(0, splits.number, 4):
                        total += sum_four(ours, splits, split)
                    for source in range(1 + has_twin):
                        theirs = (twin if source else address) + offset
                        store_plain(theirs, load_plain(theirs, accumulate != 0) + total, True)
                else:
                    value = load_plain(address + offset, True)
                    ptx.store(ours, value + load_plain(twin + offset, True) if has_twin else value)

    return move_weights
