"""The gradients of a layer's inputs, x and the side inputs, from its packed gate gradients.

That of x is one GEMM over the whole sequence, in tiles that threads claim one at a time.
"""

from rnnprims.conf import blocking
from rnnprims.conf.blocking import GRADIENT_NC
from rnnprims.conf.plan import CellPlan
from rnnprims.conf.target import LINE
from rnnprims.cpu.gemm import Extent, Rows, ceil_div, run_narrow_gemm
from rnnprims.cpu.job import Job, cell_of, kernel, row_of, scratch_of, side_row
from rnnprims.cpu.packed_rows import diff_gate_row, origins_of
from rnnprims.cpu.threading.pool import TaskThread, claims_next
from rnnprims.cpu.threading.team import balance
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import call, zero_bytes


@jit
def sum_side_inputs(job: Job) -> None:
    """Adds this layer's part to the gradient of each."""
    plan, add = job.plan, kernel(job, job.plan.add_row)
    for index in range(plan.n_inputs):
        columns = plan.inputs[index]
        if not columns.array:
            continue
        step = plan.itemsize if columns.terms == columns.width else 0
        for direction in range(plan.n_directions):
            cell = cell_of(plan, job.first_layer, direction)
            for packed in range(job.packed_rows):
                origin, terms = origins_of(job, cell)[packed], diff_gate_row(job, cell, packed)
                total = side_row(job, job.args.dside_inputs, columns, origin.time, origin.row)
                call(add, total, step, terms + columns.offset, columns.terms)


@jit
def _sum_gates(job: Job, cell: CellPlan, packed: int, first: int, last: int, result: int) -> None:
    """The gradient of a skipped input, which was added to every gate."""
    plan, add = job.plan, kernel(job, job.plan.add_row)
    zero_bytes(result, (last - first) * LINE)
    for index in range(cell.n_inputs):
        part = cell.inputs[index]
        lines = diff_gate_row(job, cell, packed) + part.panel * LINE
        for line in range(first * part.slots, last * part.slots):
            total = result + (line // part.slots - first) * LINE
            call(add, total, plan.itemsize, lines + line * LINE, LINE // plan.itemsize)


@jit
def _add_direct_terms(job: Job, diff_gates: int, result: int, offset: int, count: int) -> None:
    """Of the columns of x that the equations read themselves, among so many from this byte on."""
    plan, item, start = job.plan, job.plan.itemsize, offset // job.plan.itemsize
    for index in range(plan.n_inputs):
        columns = plan.inputs[index]
        left, right = max(columns.column, start), min(columns.column + columns.width, start + count)
        if left < right and not columns.array:
            target = result + (left - start) * item
            terms = diff_gates + columns.offset + (left - columns.column) * item
            call(kernel(job, plan.add_row), target, item, terms, right - left)


@jit
def _gate_gradients(job: Job, cell: CellPlan, begin: int, end: int, room: int) -> Rows:
    """These rows as the GEMM's A: where they lie, or rounded to bfloat16 in `room`."""
    gemm = cell.layer_gemm
    if not gemm.convert:
        return Rows(diff_gate_row(job, cell, begin), job.plan.diff_gates.stride)
    stride, convert = 2 * gemm.k + LINE, kernel(job, gemm.convert)
    for row in range(end - begin):
        call(convert, room + row * stride, diff_gate_row(job, cell, begin + row), gemm.k, 0)
    return Rows(room, stride)


@jit
def input_gradient(job: Job, thread: TaskThread) -> None:
    """job.target (+)= gate gradients @ W.T, for one direction."""
    plan, cell = job.plan, cell_of(job.plan, job.first_layer, job.first_direction)
    gemm, scratch = cell.layer_gemm, scratch_of(job, thread)
    add = kernel(job, plan.add_row)
    write = add if job.first_direction and not cell.input_column else kernel(job, plan.store_row)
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
            zeros = Rows(plan.zeros, 0)
            run_narrow_gemm(gemm, job.kernels, job.weights, a, zeros, c, extent, input_bytes)
        count = (min(last * LINE, input_bytes) - first * LINE) // plan.itemsize
        origins, column = origins_of(job, cell), cell.input_column * plan.itemsize + first * LINE
        for packed in range(begin, end):
            row, origin = scratch + (packed - begin) * stride, origins[packed]
            if not gemm.k:
                _sum_gates(job, cell, packed, first, last, row)
            if plan.n_inputs:
                _add_direct_terms(job, diff_gate_row(job, cell, packed), row, first * LINE, count)
            target = row_of(job.target, origin.time, origin.row) + column
            call(write, target, plan.itemsize, row, count)
