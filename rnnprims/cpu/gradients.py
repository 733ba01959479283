"""The whole-sequence GEMMs of the backward pass: the gradients of a layer's input and weights.

Both work on the packed rows of gate gradients, in tiles that threads claim one at a time. A tile's
place in the result does not depend on the thread that computes it.
"""

from rnnprims.conf import blocking
from rnnprims.conf.blocking import GRADIENT_KC, GRADIENT_NC, GRADIENT_PANEL_BYTES
from rnnprims.conf.plan import (
    FROM_H,
    FROM_INPUT,
    FROM_ONES,
    IN_VECTOR_SUMS,
    CellPlan,
    Gemm,
    WeightGemm,
)
from rnnprims.conf.target import LINE
from rnnprims.cpu.arguments import stride_of
from rnnprims.cpu.codegen.intrinsics import call, copy_bytes, local, prefetch, table_at, zero_bytes
from rnnprims.cpu.gemm import Extent, Rows, ceil_div, run_gemm
from rnnprims.cpu.jit import jit
from rnnprims.cpu.job import Job, cell_of, row_of
from rnnprims.cpu.partition import (
    Partition,
    active_rows,
    batch_row,
    is_reset,
    open_partition,
    slot,
    time_of,
)
from rnnprims.cpu.threading.pool import TaskThread, claims_next
from rnnprims.cpu.threading.team import balance
from rnnprims.runtime.records import Pointer, Record

_ROWS_AHEAD = 8


class _RowOrigin(Record):
    """Where a packed row came from."""

    time: int
    row: int  # of the batch
    h: int  # the offset of the state that entered its step, or -1 after a reset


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
    k_blocks: int  # of rows. Each is summed on its own,
    group: int  # then so many of those sums are, and then the groups


@jit
def _origin(job: Job, cell: CellPlan, packed: int) -> _RowOrigin:
    return table_at(_RowOrigin, job.scratchpad + cell.row_index)[packed]


@jit
def _scratch_of(job: Job, thread: TaskThread) -> int:
    return job.scratchpad + job.plan.tiles + thread.index * job.plan.tiles_stride


@jit
def diff_gate_row(job: Job, cell: CellPlan, packed: int) -> int:
    return job.diff_gates + cell.diff_gates + packed * job.plan.diff_gates_stride


@jit
def index_rows(job: Job) -> None:
    partition = local(Partition)
    for direction in range(job.plan.n_directions):
        job.packed_rows = 0
        for group in range(job.groups):
            open_partition(partition, job, direction, group)
            for step in range(partition.steps):
                for row in range(active_rows(partition, step)):
                    origin = _origin(job, cell_of(job.plan, 0, direction), job.packed_rows)
                    origin.time = time_of(partition, step, row)
                    origin.row = batch_row(partition, row)
                    h = slot(job.plan.h, step, partition.first + row)
                    origin.h = -1 if is_reset(partition, step, row) else h
                    job.packed_rows += 1


@jit
def sum_attention(job: Job) -> None:
    """Adds this layer's part to the gradient of the attention."""
    plan = job.plan
    for direction in range(plan.n_directions):
        cell = cell_of(plan, job.first_layer, direction)
        for packed in range(job.packed_rows):
            origin = _origin(job, cell, packed)
            total = job.args.attention.data + (origin.time * job.batch + origin.row) * plan.itemsize
            by_unit = diff_gate_row(job, cell, packed) + plan.attention
            call(plan.add_row, total, 0, by_unit, plan.hidden_size)


@jit
def _sum_gates(job: Job, cell: CellPlan, packed: int, first: int, last: int, result: int) -> None:
    """The gradient of a skipped input, which was added to every gate."""
    plan = job.plan
    zero_bytes(result, (last - first) * LINE)
    for index in range(cell.n_inputs):
        part = cell.inputs[index]
        lines = diff_gate_row(job, cell, packed) + part.panel * LINE
        for line in range(first * part.slots, last * part.slots):
            total = result + (line // part.slots - first) * LINE
            call(plan.add_row, total, plan.itemsize, lines + line * LINE, LINE // plan.itemsize)


@jit
def _gate_gradients(job: Job, cell: CellPlan, begin: int, end: int, room: int) -> Rows:
    """These rows as the A of the layer's GEMM."""
    gemm = cell.layer_gemm
    if not gemm.convert:
        return Rows(diff_gate_row(job, cell, begin), job.plan.diff_gates_stride)
    stride = 2 * gemm.k + LINE
    for row in range(end - begin):
        call(gemm.convert, room + row * stride, diff_gate_row(job, cell, begin + row), gemm.k, 0)
    return Rows(room, stride)


@jit
def of_input(job: Job, thread: TaskThread) -> None:
    """job.target (+)= gate gradients @ W.T, for one direction."""
    plan, cell = job.plan, cell_of(job.plan, job.first_layer, job.first_direction)
    gemm, scratch = cell.layer_gemm, _scratch_of(job, thread)
    write = plan.add_row if job.first_direction and not cell.input_column else plan.store_row
    input_bytes, stride = cell.input_size * plan.itemsize, (GRADIENT_NC + 1) * LINE
    panels = ceil_div(input_bytes, LINE)
    row_tiles = ceil_div(job.packed_rows, blocking.INPUT_GRADIENT_MC)
    column_tiles = ceil_div(panels, GRADIENT_NC)
    if row_tiles * column_tiles < job.gradient_threads:
        column_tiles = min(panels, job.gradient_threads)
    for item in range(row_tiles * column_tiles):
        if not claims_next(thread):
            continue
        begin, end = balance(job.packed_rows, item % row_tiles, row_tiles)
        first, last = balance(panels, item // row_tiles, column_tiles)
        if gemm.k:
            a = _gate_gradients(job, cell, begin, end, scratch + blocking.GRADIENT_C)
            c = Rows(scratch - first * LINE, stride)
            extent = Extent(end - begin, gemm.k, first, last, 0)
            run_gemm(gemm, job.weights, a, Rows(plan.zeros, 0), c, extent)
        count = (min(last * LINE, input_bytes) - first * LINE) // plan.itemsize
        for packed in range(begin, end):
            row, origin = scratch + (packed - begin) * stride, _origin(job, cell, packed)
            if not gemm.k:
                _sum_gates(job, cell, packed, first, last, row)
            if plan.x >= 0:
                direct = diff_gate_row(job, cell, packed) + plan.x + first * LINE
                call(plan.add_row, row, plan.itemsize, direct, count)
            target = row_of(job.target, origin.time, origin.row) + cell.input_column * plan.itemsize
            call(write, target + first * LINE, plan.itemsize, row, count)


@jit
def _source_row(tile: _WeightTile, packed: int) -> int:
    job, cell, origin = tile.job, tile.cell, _origin(tile.job, tile.cell, packed)
    if tile.gemm.source == FROM_H:
        return job.workspace + cell.h + origin.h if origin.h >= 0 else job.plan.zeros
    if tile.gemm.source == FROM_INPUT:
        return row_of(job.source, origin.time, origin.row) + cell.input_column * job.plan.itemsize
    return job.workspace + cell.gates + packed * job.plan.gates_stride + tile.gemm.source


@jit
def _first_unit(tile: _WeightTile, line: int) -> int:
    """Of a line of gate gradients, within the tile's head."""
    return max(line // tile.gemm.slots * (LINE // tile.job.plan.itemsize), tile.first_unit)


@jit
def _destination(tile: _WeightTile, line: int) -> tuple[int, int, int, int]:
    """Where one line of gate gradients goes: the address of its first unit at k = 0, the strides
    of the units and of k, and how many units there are, which is 0 if it has no weights."""
    side, (block, gate) = LINE // tile.job.plan.itemsize, divmod(line, tile.gemm.slots)
    place = tile.gemm.destinations[gate]
    if place.array < 0:
        return 0, 0, 0, 0
    tensor = tile.job.args.diff_weights[place.array]
    unit_stride, k_stride = stride_of(tensor, place.unit_axis), stride_of(tensor, place.k_axis)
    address = tensor.data + place.gate * stride_of(tensor, place.gate_axis)
    first, last = _first_unit(tile, line), min((block + 1) * side, tile.last_unit)
    return address + first * unit_stride, unit_stride, k_stride, last - first


@jit
def _ends_group(tile: _WeightTile, k_block: int) -> bool:
    return (k_block + 1) % tile.group == 0 or k_block + 1 == tile.k_blocks


@jit
def _sum_rows(tile: _WeightTile) -> None:
    """A bias's or a vector's gradient."""
    job, plan, size = tile.job, tile.job.plan, (tile.last - tile.first) * LINE
    item, block_sum, group_sum = plan.itemsize, tile.scratch, tile.scratch + size
    rows = Rows(diff_gate_row(job, tile.cell, 0) + tile.gemm.part, plan.diff_gates_stride)
    if tile.gemm.part == IN_VECTOR_SUMS:
        rows = Rows(job.diff_vectors + tile.cell.vector_sums, plan.diff_vectors_stride)
    for k_block in range(tile.k_blocks):
        zero_bytes(block_sum, size if k_block % tile.group else 2 * size)
        begin, end = balance(tile.rows, k_block, tile.k_blocks)
        for row in range(begin, end):
            lines = rows.address + row * rows.stride + tile.first * LINE
            call(plan.add_row, block_sum, item, lines, size // item)
        call(plan.add_row, group_sum, item, block_sum, size // item)
        write = plan.add_row if job.accumulates or k_block >= tile.group else plan.store_row
        for line in range(tile.first, tile.last if _ends_group(tile, k_block) else 0):
            address, unit_stride, _, units = _destination(tile, line)
            call(write, address, unit_stride, group_sum + (line - tile.first) * LINE, units)


@jit
def _pack_row(target: int, source: int, size: int, later: int) -> None:
    """Deals `size` bytes out to the panels of a tile, a line to each, and prefetches `later`."""
    lines, rest = divmod(size, LINE)
    prefetch(later + size - 1)
    for line in range(lines):
        prefetch(later + line * LINE)
        copy_bytes(target + line * GRADIENT_PANEL_BYTES, source + line * LINE, LINE)
    if rest:
        copy_bytes(target + lines * GRADIENT_PANEL_BYTES, source + lines * LINE, rest)


@jit
def _pack_source(tile: _WeightTile, begin: int, end: int) -> None:
    """These rows, as the B of the tile's GEMM."""
    plan = tile.job.plan
    start, wide = tile.first_unit * plan.itemsize + tile.offset, tile.scratch + blocking.GRADIENT_A
    widens = plan.caller.read_x and tile.gemm.source == FROM_INPUT and tile.job.first_layer == 0
    start = start // 2 if widens else start
    for packed in range(begin, end):
        later = _source_row(tile, min(packed + _ROWS_AHEAD, tile.job.packed_rows - 1)) + start
        row = _source_row(tile, packed) + start
        if widens:
            call(plan.caller.read_x, wide, row, tile.size // plan.itemsize, 0)
            row = wide
        _pack_row(tile.scratch + (packed - begin) * LINE, row, tile.size, later)
    for index in range(ceil_div(tile.size, LINE) if plan.pair_lines else 0):
        panel = tile.scratch + index * GRADIENT_PANEL_BYTES
        call(plan.pair_lines, panel, panel, end - begin, LINE)


@jit
def _multiply_line(tile: _WeightTile, gemm: Gemm, line: int, first: int, k_block: int) -> None:
    """The gradient for the units of one line (+)= A.T @ the packed source. A starts at `first`."""
    plan, item = tile.job.plan, tile.job.plan.itemsize
    address, unit_stride, k_stride, units = _destination(tile, line)
    a, zeros = Rows(first + _first_unit(tile, line) * item % LINE, item), Rows(plan.zeros, 0)
    adds = tile.job.accumulates or k_block >= tile.group
    # Whole panels of a gradient that has its k side by side are computed in place.
    direct = tile.size // LINE if k_stride == item and tile.group == 1 else 0
    c = Rows(address + tile.offset // item * k_stride, unit_stride)
    run_gemm(gemm, tile.scratch, a, c if adds else zeros, c, Extent(units, gemm.k, 0, direct, 0))
    if direct * LINE < tile.size:
        held = (line - tile.first) * blocking.GRADIENT_C_LINE if tile.group > 1 else 0
        rest = Rows(tile.scratch + blocking.GRADIENT_C + held, GRADIENT_NC * LINE)
        extent = Extent(units, gemm.k, direct, ceil_div(tile.size, LINE), 0)
        run_gemm(gemm, tile.scratch, a, rest if k_block % tile.group else zeros, rest, extent)
        done, write = direct * LINE // item, plan.add_row if adds else plan.store_row
        for unit in range(units if _ends_group(tile, k_block) else 0):
            target = c.address + unit * unit_stride + done * k_stride
            row = rest.address + unit * rest.stride + direct * LINE
            call(write, target, k_stride, row, tile.size // item - done)


@jit
def _multiply(tile: _WeightTile) -> None:
    """The gate gradients are read where they lie, unless they must be rounded."""
    job, plan, gemm = tile.job, tile.job.plan, local(Gemm, tile.job.plan.tile_gemm)
    stride, rounded = plan.diff_gates_stride, tile.scratch + blocking.GRADIENT_A
    gemm.a_step, gemm.a_ahead = LINE if plan.pair_lines else stride, 0
    for k_block in range(tile.k_blocks):
        begin, end = balance(tile.rows, k_block, tile.k_blocks)
        gemm.k = gemm.kc = end - begin
        gemm.nc = plan.l1_budget // (max(gemm.k, 1) * LINE)
        _pack_source(tile, begin, end)
        for line in range(tile.first, tile.last):
            a = diff_gate_row(job, tile.cell, begin) + tile.gemm.part + line * LINE
            if plan.pair_lines:
                call(plan.pair_lines, rounded, a, gemm.k, stride)
                a = rounded
            elif line + 1 < tile.last:
                gemm.a_ahead = LINE
            else:  # the first line of the next block
                gemm.a_ahead = gemm.k * stride - (line - tile.first) * LINE
            _multiply_line(tile, gemm, line, a, k_block)


@jit
def of_weights(job: Job, thread: TaskThread) -> None:
    plan, tile = job.plan, local(_WeightTile)
    tile.job, tile.scratch = job, _scratch_of(job, thread)
    for direction in range(plan.n_directions):
        tile.cell = cell_of(plan, job.first_layer, direction)
        for index in range(tile.cell.n_weight_gemms):
            tile.gemm = gemm = tile.cell.weight_gemms[index]
            _cut_rows(tile, job.batch if gemm.part == IN_VECTOR_SUMS else job.packed_rows)
            for head in range(gemm.heads):
                tile.first_unit, tile.last_unit = balance(gemm.units, head, gemm.heads)
                _claim_tiles(tile, thread)


@jit
def _cut_rows(tile: _WeightTile, rows: int) -> None:
    tile.rows, tile.k_blocks, tile.group = rows, max(ceil_div(rows, GRADIENT_KC), 1), 1
    while tile.k_blocks > blocking.GRADIENT_GROUP and tile.group * tile.group < tile.k_blocks:
        tile.group += 1


@jit
def _claim_tiles(tile: _WeightTile, thread: TaskThread) -> None:
    """Of one head."""
    gemm, itemsize = tile.gemm, tile.job.plan.itemsize
    start = tile.first_unit * itemsize // LINE * gemm.slots
    lines = ceil_div(tile.last_unit * itemsize, LINE) * gemm.slots - start
    panels = ceil_div(gemm.width * itemsize, LINE)
    column_tiles, threads = ceil_div(panels, GRADIENT_NC), tile.job.gradient_threads
    line_tiles = max(min(ceil_div(threads, gemm.heads), lines), ceil_div(lines, GRADIENT_KC + 1))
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
