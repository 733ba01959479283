"""The gradients of a layer's weights: (packed gate gradients).T @ source, over the whole sequence.

The *source* is what the weights multiplied: x, h or a stage's operand, and ones for a bias. Threads
claim tiles of the result one at a time. No tile's sums depend on the thread that computes it.
"""

from rnnprims.conf import blocking
from rnnprims.conf.blocking import GRADIENT_KC, GRADIENT_LINES, GRADIENT_NC, GRADIENT_PANEL_BYTES
from rnnprims.conf.plan import (
    FROM_H,
    FROM_INPUT,
    FROM_ONES,
    CellPlan,
    Gemm,
    WeightGemm,
)
from rnnprims.conf.target import LINE
from rnnprims.cpu.arguments import start_of, stride_of
from rnnprims.cpu.gemm import Extent, Rows, ceil_div, run_gemm, run_narrow_gemm
from rnnprims.cpu.job import Job, address, cell_of, kernel, row_of, scratch_of
from rnnprims.cpu.packed_rows import diff_gate_row, origins_of
from rnnprims.cpu.threading.pool import TaskThread, claims_next
from rnnprims.cpu.threading.team import balance
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import call, copy_bytes, local, prefetch, set_word, word, zero_bytes
from rnnprims.runtime.records import Pointer, Record

_ROWS_AHEAD = 8  # how far the packing of the source prefetches


class _WeightTile(Record):
    """A work item: (some lines of the gate gradients).T @ (some columns of the source)."""

    job: Pointer[Job]
    cell: Pointer[CellPlan]
    gemm: Pointer[WeightGemm]
    scratch: int
    first_unit: int  # of its head
    last_unit: int
    first: int  # lines
    last: int
    offset: int  # bytes of the source, from the start of the head
    size: int
    rows: int
    # To keep the rounding error small, the rows are summed in blocks, the blocks in groups, and
    # the groups into the gradient.
    k_blocks: int
    group: int  # blocks


class _Addresses(Record):
    alignment = 8 * (GRADIENT_KC + _ROWS_AHEAD)
    first: int


@jit
def _source_row(tile: _WeightTile, packed: int) -> int:
    job, cell, origin = tile.job, tile.cell, origins_of(tile.job, tile.cell)[packed]
    if tile.gemm.source == FROM_H:
        return address(job, cell.h) + origin.h if origin.h >= 0 else job.plan.zeros
    if tile.gemm.source == FROM_INPUT:
        return row_of(job.source, origin.time, origin.row) + cell.input_column * job.plan.itemsize
    return address(job, cell.gates) + packed * cell.gates.stride + tile.gemm.source


@jit
def _first_unit(tile: _WeightTile, line: int) -> int:
    """Of a line of gate gradients, within the tile's head."""
    return max(line // tile.gemm.slots * (LINE // tile.job.plan.itemsize), tile.first_unit)


@jit
def _destination(tile: _WeightTile, line: int, is_twin: bool) -> tuple[int, int, int, int]:
    """Where one line of gate gradients goes: the address of its first unit at k = 0, the strides
    of the units and of k, and how many units there are, which is 0 if it has no weights."""
    side, (block, gate) = LINE // tile.job.plan.itemsize, divmod(line, tile.gemm.slots)
    place = tile.gemm.destinations[gate]
    array = place.twin if is_twin else place.array
    if array < 0:
        return 0, 0, 0, 0
    tensor = tile.job.args.dparameters[array]
    unit_stride, k_stride = stride_of(tensor, place.unit_axis), stride_of(tensor, place.k_axis)
    start = start_of(tensor, place)
    first, last = _first_unit(tile, line), min((block + 1) * side, tile.last_unit)
    return start + first * unit_stride, unit_stride, k_stride, last - first


@jit
def _adds(tile: _WeightTile, line: int, k_block: int) -> bool:
    accumulates = tile.job.accumulates | tile.gemm.destinations[line % tile.gemm.slots].accumulates
    return accumulates != 0 or k_block >= tile.group


@jit
def _ends_group(tile: _WeightTile, k_block: int) -> bool:
    return (k_block + 1) % tile.group == 0 or k_block + 1 == tile.k_blocks


@jit
def _sum_rows(tile: _WeightTile) -> None:
    """A bias's or a vector's gradient."""
    job, plan, size = tile.job, tile.job.plan, (tile.last - tile.first) * LINE
    group_sum, sum_rows = tile.scratch, kernel(job, plan.sum_rows)
    rows = Rows(diff_gate_row(job, tile.cell, 0) + tile.gemm.part, plan.diff_gates.stride)
    if tile.gemm.in_vector_sums:
        rows = Rows(
            job.diff_vectors + tile.gemm.part + tile.cell.vector_sums * job.extents.batch,
            plan.diff_vectors.stride,
        )
    add, store = kernel(job, plan.add_row), kernel(job, plan.store_row)
    for k_block in range(tile.k_blocks):
        zero_bytes(group_sum, 0 if k_block % tile.group else size)
        begin, end = balance(tile.rows, k_block, tile.k_blocks)
        corner = rows.address + begin * rows.stride + tile.first * LINE
        call(sum_rows, group_sum, corner, rows.stride, end - begin, tile.last - tile.first)
        if _ends_group(tile, k_block):
            for line in range(tile.first, tile.last):
                write = add if _adds(tile, line, k_block) else store
                for twin in range(2):
                    target, unit_stride, _, units = _destination(tile, line, twin == 1)
                    call(write, target, unit_stride, group_sum + (line - tile.first) * LINE, units)


@jit
def _pack_row(target: int, source: int, size: int, later: int) -> None:
    """Deals `size` bytes out to the panels of a tile, a line to each, and prefetches `later`."""
    prefetch(later + size - 1)
    while size >= LINE:
        prefetch(later)
        copy_bytes(target, source, LINE)
        target, size = target + GRADIENT_PANEL_BYTES, size - LINE
        source, later = source + LINE, later + LINE
    if size:
        copy_bytes(target, source, size)


@jit
def _pack_source(tile: _WeightTile, begin: int, end: int) -> None:
    """Packs these rows of the source into panels: the B of the tile's GEMM."""
    plan = tile.job.plan
    start, wide = tile.first_unit * plan.itemsize + tile.offset, tile.scratch + blocking.GRADIENT_A
    widens = plan.caller.read_x and tile.gemm.source == FROM_INPUT and tile.job.first_layer == 0
    start = start // 2 if widens else start  # the caller's x is bfloat16
    rows = local(_Addresses)
    if begin >= end:
        return
    for index in range(end - begin + _ROWS_AHEAD):
        set_word(rows, index, _source_row(tile, min(begin + index, tile.rows - 1)) + start)
    for index in range(end - begin):
        row, later = word(rows, index), word(rows, index + _ROWS_AHEAD)
        if widens:
            call(kernel(tile.job, plan.caller.read_x), wide, row, tile.size // plan.itemsize, 0)
            row = wide
        _pack_row(tile.scratch + index * LINE, row, tile.size, later)
    if plan.pair_lines:
        for index in range(ceil_div(tile.size, LINE)):
            panel = tile.scratch + index * GRADIENT_PANEL_BYTES
            call(kernel(tile.job, plan.pair_lines), panel, panel, end - begin, LINE)


@jit
def _multiply_line(tile: _WeightTile, gemm: Gemm, line: int, a_start: int, k_block: int) -> None:
    """The gradient for the units of one line (+)= A.T @ the packed source."""
    plan, item, kernels = tile.job.plan, tile.job.plan.itemsize, tile.job.kernels
    start, unit_stride, k_stride, units = _destination(tile, line, False)
    if not units:
        return
    skipped, zeros = _first_unit(tile, line) % (LINE // item), Rows(plan.zeros, 0)
    a = Rows(a_start + skipped * plan.tile_a_stride, plan.tile_a_stride)
    adds = _adds(tile, line, k_block)
    # Whole panels of a gradient that has its k side by side are computed in place.
    direct = tile.size // LINE if k_stride == item and tile.group == 1 else 0
    c = Rows(start + tile.offset // item * k_stride, unit_stride)
    extent = Extent(units, gemm.k, 0, direct, 0)
    run_gemm(gemm, kernels, tile.scratch, a, c if adds else zeros, c, extent)
    if direct * LINE < tile.size:
        held = (line - tile.first) * blocking.GRADIENT_C_LINE if tile.group > 1 else 0
        rest = Rows(tile.scratch + blocking.GRADIENT_C + held, GRADIENT_NC * LINE)
        extent = Extent(units, gemm.k, direct, ceil_div(tile.size, LINE), 0)
        c_in = rest if k_block % tile.group else zeros
        run_narrow_gemm(gemm, kernels, tile.scratch, a, c_in, rest, extent, tile.size)
        if not _ends_group(tile, k_block):
            return
        done = direct * LINE // item
        write = kernel(tile.job, plan.add_row if adds else plan.store_row)
        for unit in range(units):
            target = c.address + unit * unit_stride + done * k_stride
            row = rest.address + unit * rest.stride + direct * LINE
            call(write, target, k_stride, row, tile.size // item - done)


@jit
def _multiply(tile: _WeightTile) -> None:
    """The gate gradients are read where they lie, unless they must be rounded."""
    job, plan, gemm = tile.job, tile.job.plan, local(Gemm, tile.job.plan.tile_gemm)
    stride, rounded = plan.diff_gates.stride, tile.scratch + blocking.GRADIENT_A
    gemm.kernels, gemm.half_kernels = plan.tile_gemm.kernels, plan.tile_gemm.half_kernels
    gemm.a_step, gemm.a_ahead = LINE if plan.pair_lines else stride, 0
    for k_block in range(tile.k_blocks):
        begin, end = balance(tile.rows, k_block, tile.k_blocks)
        gemm.k = gemm.kc = end - begin
        gemm.nc = plan.l1_budget // (max(gemm.k, 1) * LINE)
        _pack_source(tile, begin, end)
        for line in range(tile.first, tile.last):
            a = diff_gate_row(job, tile.cell, begin) + tile.gemm.part + line * LINE
            if plan.pair_lines:
                call(kernel(job, plan.round_gates), rounded, a, gemm.k, stride)
                a = rounded
            elif line + 1 < tile.last:
                gemm.a_ahead = LINE
            else:  # the first line of the next block
                gemm.a_ahead = gemm.k * stride - (line - tile.first) * LINE
            _multiply_line(tile, gemm, line, a, k_block)


@jit
def zero_gradients(job: Job) -> None:
    """Those of the job's layer that start from zeros. They have 2 or 3 axes, of any strides."""
    store = kernel(job, job.plan.store_row)
    for direction in range(job.plan.n_directions):
        cell = cell_of(job.plan, job.first_layer, direction)
        for index in range(cell.n_zeroed):
            tensor = job.args.dparameters[word(cell.zeroed, index)]
            outer, middle, inner = tensor.axes[0], tensor.axes[1], tensor.axes[tensor.rank - 1]
            for i in range(outer.size):
                for j in range(middle.size if tensor.rank == 3 else 1):
                    row = tensor.data + i * outer.stride + j * middle.stride
                    call(store, row, inner.stride, job.plan.zeros, inner.size)


@jit
def weight_gradients(job: Job, thread: TaskThread) -> None:
    """Of all weights of the job's layer, in both directions."""
    plan, tile = job.plan, local(_WeightTile)
    tile.job, tile.scratch = job, scratch_of(job, thread)
    for direction in range(plan.n_directions):
        tile.cell = cell_of(plan, job.first_layer, direction)
        for index in range(tile.cell.n_weight_gemms):
            tile.gemm = gemm = tile.cell.weight_gemms[index]
            if gemm.turn != job.turn:
                continue
            _cut_rows(tile, job.live if gemm.in_vector_sums else job.packed_rows)
            for head in range(gemm.heads):
                tile.first_unit, tile.last_unit = balance(gemm.units, head, gemm.heads)
                _claim_tiles(tile, thread)


@jit
def _cut_rows(tile: _WeightTile, rows: int) -> None:
    """Into blocks of KC. If there are many, a group has about the square root of their number."""
    tile.rows, tile.k_blocks, tile.group = rows, max(ceil_div(rows, GRADIENT_KC), 1), 1
    while tile.k_blocks > blocking.GRADIENT_GROUP and tile.group * tile.group < tile.k_blocks:
        tile.group += 1


@jit
def _claim_tiles(tile: _WeightTile, thread: TaskThread) -> None:
    """Cuts one head's gradient into tiles, and computes those that this thread gets."""
    gemm, itemsize = tile.gemm, tile.job.plan.itemsize
    start = tile.first_unit * itemsize // LINE * gemm.slots
    lines = ceil_div(tile.last_unit * itemsize, LINE) * gemm.slots - start
    panels = ceil_div(gemm.width * itemsize, LINE)
    column_tiles, threads = ceil_div(panels, GRADIENT_NC), tile.job.gradient_threads
    line_tiles = max(min(ceil_div(threads, gemm.heads), lines), ceil_div(lines, GRADIENT_LINES))
    for item in range(column_tiles * line_tiles):
        if claims_next(thread):
            first, last = balance(lines, item % line_tiles, line_tiles)
            left, right = balance(panels, item // line_tiles, column_tiles)
            tile.first, tile.last, tile.offset = start + first, start + last, left * LINE
            tile.size = min(right * LINE, gemm.width * itemsize) - tile.offset
            if gemm.source == FROM_ONES:
                _sum_rows(tile)
            else:
                _multiply(tile)
