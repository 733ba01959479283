"""The whole-sequence GEMMs of the backward pass: the gradients of a layer's input and weights.

Both work on the packed gradient rows, in tiles that threads take one at a time. A tile's place in
the result does not depend on the thread that computes it.
"""

from rnnprims.conf.rnn import TILE_BYTES, TILE_ROWS
from rnnprims.conf.target import LINE
from rnnprims.cpu.codegen.intrinsics import Record, at, call, copy_bytes, local, word, zero_bytes
from rnnprims.cpu.gemm import Rows, ceil_div, matmul
from rnnprims.cpu.jit import helper, task
from rnnprims.cpu.partition import (
    Lane,
    active_rows,
    batch_row,
    cell_of,
    open_lane,
    row_of,
    slot,
    time_of,
)
from rnnprims.cpu.records import (
    FROM_H,
    FROM_INPUT,
    FROM_ONES,
    Cell,
    Gradient,
    Job,
    Matrix,
    Plan,
    Product,
    Stage,
)
from rnnprims.cpu.threading import pool as threads
from rnnprims.cpu.threading.team import portion

__all__: list[str] = []

_TILE_PANELS = TILE_BYTES // LINE
_LEFT_LINES = 4  # copied at once: enough for memory to stream, few enough to leave L2 to the source
_PANEL_BYTES = (TILE_ROWS - 1) * LINE  # an odd number of lines spreads a row over the cache sets
_INPUT_ROWS = 96  # of one tile of the input's gradient
# A thread's scratch: TILE_ROWS rows of the right operand, and of the left, the result.
_LEFT, _RESULT = TILE_ROWS * TILE_BYTES, TILE_ROWS * (TILE_BYTES + _LEFT_LINES * LINE)


class _Origin(Record):
    """Where a packed row came from."""

    time: int
    row: int  # of the batch
    h: int  # the offset of the state that entered its step


@helper
def index_rows(job: Job) -> None:
    plan, lane = at(Plan, job.plan, 0), local(Lane)
    for direction in range(plan.n_directions):
        table = job.scratch + cell_of(plan, 0, direction).row_index
        job.rows = 0
        for group in range(job.groups):
            open_lane(lane, job, direction, group)
            for step in range(lane.steps):
                for row in range(active_rows(lane, step)):
                    origin = at(_Origin, table, job.rows)
                    origin.time, origin.row = time_of(lane, step), batch_row(lane, row)
                    origin.h = slot(plan.h, step, lane.first + row)
                    job.rows += 1


@helper
def _gradient_row(job: Job, cell: Cell, packed: int) -> int:
    return job.diff_gates + cell.diff_gates + packed * at(Plan, job.plan, 0).diff_gates_stride


@helper
def sum_attention(job: Job) -> None:
    """Adds this layer's part to the gradient of the attention."""
    plan = at(Plan, job.plan, 0)
    for direction in range(plan.n_directions):
        cell = cell_of(plan, job.first_layer, direction)
        for packed in range(job.rows):
            origin = at(_Origin, job.scratch + cell.row_index, packed)
            total = job.attention + (origin.time * job.batch + origin.row) * plan.itemsize
            shares = _gradient_row(job, cell, packed) + plan.attention
            call(plan.add_row, total, 0, shares, plan.hidden_size)


@helper
def _sum_gates(job: Job, cell: Cell, packed: int, first: int, last: int, result: int) -> None:
    """The gradient of a skipped input, which was added to every gate."""
    plan = at(Plan, job.plan, 0)
    zero_bytes(result, (last - first) * LINE)
    for index in range(plan.n_stages):
        stage = at(Stage, cell.stages, index)
        part = _gradient_row(job, cell, packed) + stage.input_panel * LINE
        for line in range(first * stage.slots, last * stage.slots if stage.input_panel >= 0 else 0):
            total = result + (line // stage.slots - first) * LINE
            call(plan.add_row, total, plan.itemsize, part + line * LINE, LINE // plan.itemsize)


@task
def input_gradient(job_address: int, thread: int, counters: int) -> None:
    """job.target (+)= gradient rows @ W.T, for one direction."""
    job = at(Job, job_address, 0)
    plan = at(Plan, job.plan, 0)
    cell = cell_of(plan, job.first_layer, job.first_direction)
    matrix, tile = cell.layer_transposed, job.scratch + plan.tiles + thread * plan.tiles_stride
    shares_rows = job.first_direction == 1 and cell.input_column == 0
    write = plan.add_row if shares_rows else plan.store_row
    input_bytes = cell.input_size * plan.itemsize
    panels = ceil_div(input_bytes, LINE)
    row_tiles = ceil_div(job.rows, _INPUT_ROWS)
    column_tiles = ceil_div(panels, _TILE_PANELS)
    if row_tiles * column_tiles < job.threads:
        column_tiles = min(panels, job.threads)
    item = threads.next_item(counters, -1)
    while item < row_tiles * column_tiles:
        begin, end = portion(job.rows, item % row_tiles, row_tiles)
        first, last = portion(panels, item // row_tiles, column_tiles)
        if matrix.depth:
            sums = Rows(_gradient_row(job, cell, begin), plan.diff_gates_stride)
            zeros, result = Rows(plan.zeros, 0), Rows(tile - first * LINE, TILE_BYTES + LINE)
            rows, depth = end - begin, matrix.depth
            matmul(matrix, job.weights, sums, rows, depth, first, last, zeros, result, False)
        count = (min(last * LINE, input_bytes) - first * LINE) // plan.itemsize
        for packed in range(begin, end):
            row = tile + (packed - begin) * (TILE_BYTES + LINE)
            if not matrix.depth:
                _sum_gates(job, cell, packed, first, last, row)
            origin = at(_Origin, job.scratch + cell.row_index, packed)
            target = row_of(job.target, origin.time, origin.row) + cell.input_column
            call(write, target + first * LINE, plan.itemsize, row, count)
        item = threads.next_item(counters, item)


@helper
def _source_row(job: Job, cell: Cell, product: Product, packed: int) -> int:
    origin = at(_Origin, job.scratch + cell.row_index, packed)
    if product.source == FROM_H:
        return job.workspace + cell.h + origin.h
    if product.source == FROM_INPUT:
        return row_of(job.source, origin.time, origin.row) + cell.input_column
    gates = job.workspace + cell.gates + packed * at(Plan, job.plan, 0).gates_stride
    return gates + product.source


@helper
def _destination(job: Job, product: Product, line: int) -> tuple[int, int, int, int]:
    """The gradient of one line of the gradient row: the address of its first unit and input, the
    strides of those two axes, and how many units there are, which is 0 if it has no weights."""
    side = LINE // at(Plan, job.plan, 0).itemsize
    block, gate = divmod(line, product.slots)
    if word(product.targets, 2 * gate) < 0:
        return 0, 0, 0, 0
    gradient = at(Gradient, job.gradients, word(product.targets, 2 * gate))
    address = gradient.address + word(product.targets, 2 * gate + 1) * gradient.gate_stride
    address += block * side * gradient.unit_stride
    units = min(side, product.units - block * side)
    return address, gradient.unit_stride, gradient.input_stride, units


@helper
def _sum_rows(job: Job, cell: Cell, product: Product, first: int, last: int, tile: int) -> None:
    """A bias's or a vector's gradient. Partial sums keep the rounding error of long ones small."""
    plan = at(Plan, job.plan, 0)
    size = (last - first) * LINE
    for begin in range(0, max(job.rows, 1), TILE_ROWS):
        zero_bytes(tile, size)
        for packed in range(begin, min(begin + TILE_ROWS, job.rows)):
            lines = _gradient_row(job, cell, packed) + product.part + first * LINE
            call(plan.add_row, tile, plan.itemsize, lines, size // plan.itemsize)
        for line in range(first, last):
            address, unit_stride, _, units = _destination(job, product, line)
            write = plan.add_row if job.accumulate or begin else plan.store_row
            call(write, address, unit_stride, tile + (line - first) * LINE, units)


@helper
def _pack_row(target: int, source: int, size: int) -> None:
    """Deals `size` bytes out to the panels of a tile."""
    for line in range(size // LINE):
        copy_bytes(target + line * _PANEL_BYTES, source + line * LINE, LINE)
    if size % LINE:
        copy_bytes(target + size // LINE * _PANEL_BYTES, source + size // LINE * LINE, size % LINE)


@helper
def _multiply_line(
    job: Job, product: Product, line: int, column: int, size: int,
    sums: int, source: Matrix, tile: int, adds: bool,
) -> None:  # fmt: skip
    """gradient[units of `line`, inputs from `column` on] (+)= sums^T @ `size` bytes of source."""
    plan = at(Plan, job.plan, 0)
    address, unit_stride, input_stride, units = _destination(job, product, line)
    a, zeros = Rows(sums, plan.itemsize), Rows(plan.zeros, 0)
    # Whole panels of a gradient that has its inputs side by side are computed in place.
    direct = size // LINE if input_stride == plan.itemsize else 0
    gradient = Rows(address + column * input_stride, unit_stride)
    start = gradient if adds else zeros
    matmul(source, tile, a, units, source.depth, 0, direct, start, gradient, False)
    if direct * LINE < size:
        result, last = Rows(tile + _RESULT, TILE_BYTES), ceil_div(size, LINE)
        matmul(source, tile, a, units, source.depth, direct, last, zeros, result, False)
        done, write = direct * LINE // plan.itemsize, plan.add_row if adds else plan.store_row
        for unit in range(units):
            target = gradient.address + unit * unit_stride + done * input_stride
            row = result.address + unit * result.stride + direct * LINE
            call(write, target, input_stride, row, size // plan.itemsize - done)


@helper
def _multiply(
    job: Job, cell: Cell, product: Product, first: int, last: int, left: int, right: int, tile: int
) -> None:
    """(lines `first` to `last` of the gradient rows)^T @ (source panels `left` to `right`)."""
    plan, source = at(Plan, job.plan, 0), local(Matrix)
    size = min(right * LINE, product.width * plan.itemsize) - left * LINE
    column = left * LINE // plan.itemsize
    source.offset, source.panel_bytes, source.row_block = 0, _PANEL_BYTES, LINE
    source.kernels.by_rows = plan.panel_kernels.by_rows
    source.kernels.tile_panels = plan.panel_kernels.tile_panels
    source.kernels.max_rows = plan.panel_kernels.max_rows
    row_tiles = max(1, ceil_div(job.rows, _PANEL_BYTES // LINE))
    for row_tile in range(row_tiles):
        begin, end = portion(job.rows, row_tile, row_tiles)
        source.depth = depth = end - begin
        source.sweep = plan.tile_bytes // max(depth * LINE, LINE)
        for k in range(depth):
            _pack_row(
                tile + k * LINE, _source_row(job, cell, product, begin + k) + left * LINE, size
            )
        for batch in range(first, last, _LEFT_LINES):
            lines = min(_LEFT_LINES, last - batch)
            for k in range(depth):
                row = _gradient_row(job, cell, begin + k) + product.part + batch * LINE
                _pack_row(tile + _LEFT + k * LINE, row, lines * LINE)
            for line in range(lines):
                sums, adds = tile + _LEFT + line * _PANEL_BYTES, job.accumulate + row_tile > 0
                _multiply_line(job, product, batch + line, column, size, sums, source, tile, adds)


@task
def weight_gradients(job_address: int, thread: int, counters: int) -> None:
    job = at(Job, job_address, 0)
    plan = at(Plan, job.plan, 0)
    tile = job.scratch + plan.tiles + thread * plan.tiles_stride
    item, mine = 0, threads.next_item(counters, -1)
    for direction in range(plan.n_directions):
        cell = cell_of(plan, job.first_layer, direction)
        for index in range(cell.n_products):
            product = at(Product, cell.products, index)
            lines = ceil_div(product.units * plan.itemsize, LINE) * product.slots
            panels = ceil_div(product.width * plan.itemsize, LINE)
            column_tiles = ceil_div(panels, _TILE_PANELS)
            line_tiles = max(min(job.threads, lines), ceil_div(lines, TILE_ROWS))
            for part in range(column_tiles * line_tiles):
                if item == mine:
                    first, last = portion(lines, part % line_tiles, line_tiles)
                    if product.source == FROM_ONES:
                        _sum_rows(job, cell, product, first, last, tile)
                    else:
                        begin, end = portion(panels, part // line_tiles, column_tiles)
                        _multiply(job, cell, product, first, last, begin, end, tile)
                    mine = threads.next_item(counters, mine)
                item += 1
