"""Packs a call's parameters, in whatever memory order they come, tile by tile."""

from rnnprims.conf.layout import RowGroup, head_window
from rnnprims.conf.plan import TO_ROWS, Piece
from rnnprims.conf.target import LINE
from rnnprims.cpu.arguments import start_of, stride_of
from rnnprims.cpu.gemm import ceil_div
from rnnprims.cpu.job import Job, kernel, run_task
from rnnprims.cpu.threading import pool
from rnnprims.jit import intrinsics
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import address_of, at, call, copy_bytes, local, word
from rnnprims.runtime.records import Record

_head_window = jit(head_window)


class _Tile(Record):
    alignment = LINE * LINE // 4
    first: int


@jit
def _pack_tile(job: Job, piece: Piece, k: int, unit: int) -> None:
    """The tile that starts at block `k` of K and block `unit` of the units."""
    target = job.weights + piece.offset + k * piece.k_block + unit * piece.unit_block
    if piece.head:
        is_transposed, side = piece.unit_step == LINE, LINE // job.plan.itemsize
        first, _ = _head_window(k if is_transposed else unit, side, piece.head, piece.units)
        target -= first * (piece.unit_block if is_transposed else piece.k_block)
    tile, side = address_of(local(_Tile)) if piece.rounds else target, LINE // 4
    _arrange_tile(job, piece, k, unit, tile)
    if piece.source.twin >= 0:  # a bias, which is one dense row
        item, first = job.plan.itemsize, unit * LINE // job.plan.itemsize
        twin = start_of(job.args.parameters[piece.source.twin], piece.source)
        count = min(LINE // item, piece.units - first)
        call(kernel(job, job.plan.add_row), tile, item, twin + unit * LINE, count)
    if piece.rounds:
        lines = side if piece.unit_step == LINE else min(side, piece.k - k * side)
        call(kernel(job, job.plan.pair_lines), target, tile, lines, LINE)


@jit
def _arrange_tile(job: Job, piece: Piece, k: int, unit: int, target: int) -> None:
    side, head = LINE // job.plan.itemsize, piece.head
    k, unit = k * side, unit * side
    n_k, n_units = min(side, piece.k - k), min(side, piece.units - unit)
    # GEMMs sum over the padding of a transpose, and over what lies between heads.
    if n_k < side or n_units < side or head % side:
        intrinsics.zero_bytes(target, LINE * (side if piece.unit_step == LINE else n_k))
    if not head:
        _copy_weights(job, piece, k, n_k, unit, n_units, target)
        return
    for index in range(max(k, unit) // head, ceil_div(min(k + n_k, unit + n_units), head)):
        start, end = index * head, (index + 1) * head
        top, left = max(k, start), max(unit, start)
        corner = target + (top - k) * piece.k_step + (left - unit) * piece.unit_step
        height, width = min(k + n_k, end) - top, min(unit + n_units, end) - left
        _copy_weights(job, piece, top - start, height, left, width, corner)


@jit
def _copy_weights(
    job: Job, piece: Piece, k: int, n_k: int, unit: int, n_units: int, target: int
) -> None:
    """A rectangle of the plain array, which fits in a tile."""
    packer = job.plan.packer
    tensor = job.args.parameters[piece.source.array]
    item = job.plan.itemsize
    side, k_stride = LINE // item, stride_of(tensor, piece.source.k_axis)
    unit_stride = stride_of(tensor, piece.source.unit_axis)
    source = start_of(tensor, piece.source) + k * k_stride + unit * unit_stride
    # Name the axes by the source's order: `inner` is the one to read along.
    outer, inner = (n_k, k_stride, piece.k_step), (n_units, unit_stride, piece.unit_step)
    if unit_stride != item:
        outer, inner = inner, outer
    (rows, row_stride, row_step), (columns, column_stride, column_step) = outer, inner
    if rows == side and columns == side and column_stride == item:
        copy = packer.copy_tile if column_step == item else packer.transpose_tile
        call(kernel(job, copy), target, source, row_stride)
        return
    for row in range(rows):
        ours, theirs = target + row * row_step, source + row * row_stride
        if column_stride == item:
            call(kernel(job, job.plan.store_row), ours, column_step, theirs, columns)
        else:
            for column in range(columns):
                copy_bytes(ours + column * column_step, theirs + column * column_stride, item)


@jit
def _point_to_columns(job: Job, piece: Piece) -> None:
    """The last column also stands for the padding, whose results nothing reads."""
    tensor, side = job.args.parameters[piece.source.array], LINE // 4
    first = start_of(tensor, piece.source)
    for block in range(ceil_div(piece.units, side)):
        panel = job.weights + piece.offset + block * piece.unit_block
        for lane in range(side):
            unit = min(block * side + lane, piece.units - 1)
            intrinsics.set_word(
                panel, lane, first + unit * stride_of(tensor, piece.source.unit_axis)
            )


@jit
def _point_to_rows(job: Job, piece: Piece) -> None:
    tensor, side = job.args.parameters[piece.source.array], LINE // 4
    first = start_of(tensor, piece.source)
    stride = stride_of(tensor, piece.source.unit_axis)
    for panel in range(ceil_div(piece.k, side)):
        groups = job.weights + piece.offset + panel * piece.k_block
        for block in range(ceil_div(piece.units, side)):
            group = at(RowGroup, groups + block * piece.unit_block)
            group.address, group.stride = first + block * side * stride + panel * LINE, stride
            group.rows = min(side, piece.units - block * side)
            group.width = min(LINE, 4 * piece.k - panel * LINE)


@jit
def _pack_pieces(job: Job, thread: pool.TaskThread) -> None:
    packer, side = job.plan.packer, LINE // job.plan.itemsize
    for index in range(packer.n_pieces):
        piece = packer.pieces[index]
        along_units = (
            stride_of(job.args.parameters[piece.source.array], piece.source.unit_axis)
            == job.plan.itemsize
        )
        k_blocks, unit_blocks = ceil_div(piece.k, side), ceil_div(piece.units, side)
        if piece.in_place:
            if not pool.claims_next(thread):
                continue
            if piece.in_place == TO_ROWS:
                _point_to_rows(job, piece)
            else:
                _point_to_columns(job, piece)
            continue
        # A work item is a strip of whole source rows, which the prefetchers can follow.
        for strip in range(k_blocks if along_units else unit_blocks):
            if pool.claims_next(thread):
                first, last = 0, unit_blocks if along_units else k_blocks
                if piece.head:  # two blocks are in each other's windows, or neither is
                    first, last = _head_window(strip, side, piece.head, piece.units)
                for tile in range(first, last):
                    k, unit = (strip, tile) if along_units else (tile, strip)
                    _pack_tile(job, piece, k, unit)


@jit
def pack(job: Job) -> None:
    packer = job.plan.packer
    for cell in range(packer.n_biases):
        intrinsics.zero_bytes(job.weights + word(packer.biases, cell), packer.bias_bytes)
    run_task(job, job.pack_threads, address_of(_pack_pieces))
