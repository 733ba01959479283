"""Packs plain weights, in whatever memory order they come, tile by tile."""

import numpy as np

from rnnprims.conf.layout import MATRICES, RowGroup, WeightsLayout, axes_of, head_window
from rnnprims.conf.target import LINE
from rnnprims.cpu import cpython
from rnnprims.cpu.arguments import Tensor, stride_of
from rnnprims.cpu.codegen import intrinsics
from rnnprims.cpu.codegen.intrinsics import address_of, at, call, copy_bytes, local, table_at, word
from rnnprims.cpu.gemm import ceil_div
from rnnprims.cpu.jit import jit
from rnnprims.cpu.threading import pool
from rnnprims.runtime.parallelism import Threads
from rnnprims.runtime.records import NULL, Function, Pointer, Record, Symbol, Table

_BYTES_PER_THREAD = 256 << 10
_BYTES_WORTH_WAKING = 2 << 20
_TO_COLUMNS, _TO_ROWS = 1, 2
_head_window = jit(head_window)


class _Piece(Record):
    """A `Placement`, with its array's number and axes in place of its name."""

    array: int
    k_axis: int
    gate_axis: int
    unit_axis: int
    gate: int
    k: int
    units: int
    offset: int
    k_block: int
    k_step: int
    unit_block: int
    unit_step: int
    head: int
    rounds: int  # to bfloat16, from a float32 tile, which `k_step` and `unit_step` describe
    in_place: int  # what its panels point to, or 0 if they hold the weights


class _Tile(Record):
    alignment = LINE * LINE // 4
    first: int


class Packer(Record):
    pieces: Table[_Piece]
    n_pieces: int
    itemsize: int
    copy_tile: Function
    transpose_tile: Function
    store_row: Function
    pair_lines: Function
    pool: Pointer[pool.Pool]
    threads: int
    worth_waking: int
    borrows: int


class _Packing(Record):
    packer: Pointer[Packer]
    tensors: Table[Tensor]  # the packed buffer, then the plain arrays


def packer_of(layout: WeightsLayout, threads: Threads) -> Packer:
    pieces, first, size = [], 1, layout.size - layout.start
    for cell, shapes in enumerate(map(dict, layout.shapes)):
        for name, gate, k, units, offset, *strides, head in layout.placements(cell):
            array = first + [*shapes].index(name), *axes_of(name, len(shapes[name]))
            in_place = 0
            if name in MATRICES and layout.is_in_place:
                in_place = _TO_ROWS if offset >= layout.forward_span(-1).stop else _TO_COLUMNS
            rounds = layout.rounds and name in MATRICES
            # The two k of a bfloat16 pair lie 2 bytes apart, but a line apart in the float32 tile.
            strides = [LINE if stride == 2 else stride for stride in strides]
            modes = head, rounds, in_place
            pieces.append((*array, gate, k, units, offset - layout.start, *strides, *modes))
        first += len(shapes)
    return Packer(
        pieces=np.array(pieces, np.int64),  # type: ignore[arg-type]
        n_pieces=len(pieces),
        itemsize=layout.itemsize,
        copy_tile=Symbol("rows", "copy_tile", layout.dtype),
        transpose_tile=Symbol("rows", "transpose_tile", layout.dtype),
        store_row=Symbol("rows", "store", layout.dtype),
        pair_lines=Symbol("quantize", "pair_lines") if layout.rounds else NULL,
        pool=pool.POOL,
        threads=min(threads.limit, 1 + size // _BYTES_PER_THREAD),
        worth_waking=size > _BYTES_WORTH_WAKING,
        borrows=threads.borrowed,
    )


def unwritten_spans(layout: WeightsLayout) -> list[tuple[int, int]]:
    """The bytes that must be zeroed before packing: a slot may have no bias."""
    return [] if layout.start else [(cell.bias, cell.vectors) for cell in layout.cells]


@jit
def _pack_tile(packing: _Packing, piece: _Piece, k: int, unit: int) -> None:
    """The tile that starts at block `k` of K and block `unit` of the units."""
    target = packing.tensors[0].data + piece.offset + k * piece.k_block + unit * piece.unit_block
    if piece.head:
        is_transposed, side = piece.unit_step == LINE, LINE // packing.packer.itemsize
        first, _ = _head_window(k if is_transposed else unit, side, piece.head, piece.units)
        target -= first * (piece.unit_block if is_transposed else piece.k_block)
    tile, side = address_of(local(_Tile)) if piece.rounds else target, LINE // 4
    _arrange_tile(packing, piece, k, unit, tile)
    if piece.rounds:
        lines = side if piece.unit_step == LINE else min(side, piece.k - k * side)
        call(packing.packer.pair_lines, target, tile, lines, LINE)


@jit
def _arrange_tile(packing: _Packing, piece: _Piece, k: int, unit: int, target: int) -> None:
    side, head = LINE // packing.packer.itemsize, piece.head
    k, unit = k * side, unit * side
    n_k, n_units = min(side, piece.k - k), min(side, piece.units - unit)
    # GEMMs sum over the padding of a transpose, and over what lies between heads.
    if n_k < side or n_units < side or head % side:
        intrinsics.zero_bytes(target, LINE * (side if piece.unit_step == LINE else n_k))
    if not head:
        _copy_weights(packing, piece, k, n_k, unit, n_units, target)
        return
    for index in range(max(k, unit) // head, ceil_div(min(k + n_k, unit + n_units), head)):
        start, end = index * head, (index + 1) * head
        top, left = max(k, start), max(unit, start)
        corner = target + (top - k) * piece.k_step + (left - unit) * piece.unit_step
        height, width = min(k + n_k, end) - top, min(unit + n_units, end) - left
        _copy_weights(packing, piece, top - start, height, left, width, corner)


@jit
def _copy_weights(
    packing: _Packing, piece: _Piece, k: int, n_k: int, unit: int, n_units: int, target: int
) -> None:
    """A rectangle of the plain array, which fits in a tile."""
    packer, tensor, item = packing.packer, packing.tensors[piece.array], packing.packer.itemsize
    side, k_stride = LINE // item, stride_of(tensor, piece.k_axis)
    unit_stride = stride_of(tensor, piece.unit_axis)
    gate_stride = stride_of(tensor, piece.gate_axis)
    source = tensor.data + piece.gate * gate_stride + k * k_stride + unit * unit_stride
    # Name the axes by the source's order: `inner` is the one to read along.
    outer, inner = (n_k, k_stride, piece.k_step), (n_units, unit_stride, piece.unit_step)
    if unit_stride != item:
        outer, inner = inner, outer
    (rows, row_stride, row_step), (columns, column_stride, column_step) = outer, inner
    if rows == side and columns == side and column_stride == item:
        kernel = packer.copy_tile if column_step == item else packer.transpose_tile
        call(kernel, target, source, row_stride)
        return
    for row in range(rows):
        ours, theirs = target + row * row_step, source + row * row_stride
        if column_stride == item:
            call(packer.store_row, ours, column_step, theirs, columns)
        else:
            for column in range(columns):
                copy_bytes(ours + column * column_step, theirs + column * column_stride, item)


@jit
def _point_to_columns(packing: _Packing, piece: _Piece, thread: pool.TaskThread) -> None:
    """The last column also stands for the padding, whose results nothing reads."""
    tensor, side = packing.tensors[piece.array], LINE // 4
    first = tensor.data + piece.gate * stride_of(tensor, piece.gate_axis)
    for block in range(ceil_div(piece.units, side) if pool.claims_next(thread) else 0):
        panel = packing.tensors[0].data + piece.offset + block * piece.unit_block
        for lane in range(side):
            unit = min(block * side + lane, piece.units - 1)
            intrinsics.set_word(panel, lane, first + unit * stride_of(tensor, piece.unit_axis))


@jit
def _point_to_rows(packing: _Packing, piece: _Piece, thread: pool.TaskThread) -> None:
    tensor, side = packing.tensors[piece.array], LINE // 4
    first = tensor.data + piece.gate * stride_of(tensor, piece.gate_axis)
    stride = stride_of(tensor, piece.unit_axis)
    for panel in range(ceil_div(piece.k, side) if pool.claims_next(thread) else 0):
        groups = packing.tensors[0].data + piece.offset + panel * piece.k_block
        for block in range(ceil_div(piece.units, side)):
            group = at(RowGroup, groups + block * piece.unit_block)
            group.address, group.stride = first + block * side * stride + panel * LINE, stride
            group.rows = min(side, piece.units - block * side)
            group.width = min(LINE, 4 * piece.k - panel * LINE)


@jit
def _pack_pieces(packing: _Packing, thread: pool.TaskThread) -> None:
    packer, side = packing.packer, LINE // packing.packer.itemsize
    for index in range(packer.n_pieces):
        piece = packer.pieces[index]
        along_units = stride_of(packing.tensors[piece.array], piece.unit_axis) == packer.itemsize
        k_blocks, unit_blocks = ceil_div(piece.k, side), ceil_div(piece.units, side)
        if piece.in_place == _TO_ROWS:
            _point_to_rows(packing, piece, thread)
            continue
        if piece.in_place:
            _point_to_columns(packing, piece, thread)
            continue
        # A work item is a strip of whole source rows, which the prefetchers can follow.
        for strip in range(k_blocks if along_units else unit_blocks):
            if pool.claims_next(thread):
                first, last = 0, unit_blocks if along_units else k_blocks
                if piece.head:  # two blocks are in each other's windows, or neither is
                    first, last = _head_window(strip, side, piece.head, piece.units)
                for tile in range(first, last):
                    k, unit = (strip, tile) if along_units else (tile, strip)
                    _pack_tile(packing, piece, k, unit)


@jit
def pack(packer: Packer, tensors: Table[Tensor]) -> None:
    """`tensors` are the buffer to fill and then all plain arrays, already checked."""
    packing = local(_Packing)
    packing.packer, packing.tensors = packer, tensors
    has_pool = pool.reserve(packer.pool, packer.threads, packer.worth_waking, packer.borrows)
    threads = packer.threads if has_pool else 1
    pool.run(packer.pool, threads, address_of(_pack_pieces), address_of(packing))
    if has_pool:
        pool.release(packer.pool)


@jit
def pack_from_python(closure: int, values: int, count: int) -> int:
    """`pack` as a builtin. Its closure starts with the addresses of the `Interpreter` and of the
    `Packer`."""
    python = at(cpython.Interpreter, cpython.integer_in(closure, 0))
    packer = at(Packer, cpython.integer_in(closure, 1))
    tensors = table_at(Tensor, cpython.allocate(count * intrinsics.size_of(Tensor)))
    if not address_of(tensors):
        return cpython.raise_no_memory()
    for index in range(count):
        cpython.describe(python, word(values, index), tensors[index])
    thread = cpython.release_gil()
    pack(packer, tensors)
    cpython.take_gil(thread)
    cpython.free(tensors)
    return cpython.new_reference(python.none)
