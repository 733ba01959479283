"""The per-step kernel: one phase of one step, for any size, with the weights read from L2.

The grid is (tiles of rows, groups of units, directions).
"""

import functools
from typing import Any

from rnnprims.cuda import ptx
from rnnprims.cuda.cell import Job, elementwise, job_lengths
from rnnprims.cuda.jit import Kernel, kernel, unrolled
from rnnprims.cuda.lanes import Lanes, Sums
from rnnprims.cuda.phases import Cell
from rnnprims.cuda.ptx import VECTOR
from rnnprims.cuda.rows import find_row
from rnnprims.cuda.tiling import StepTiling

__all__: list[str] = []


@functools.cache
def step_kernel(cell: Cell, index: int, tiling: StepTiling) -> Kernel:
    form, phase = cell.format, cell.phases[index]
    lanes = Lanes(tiling.lanes, tiling.rows, 1, phase.slots)
    operand, read, finish, _ = elementwise(cell, phase)
    rows, block_units, lag, item = tiling.rows, tiling.units, phase.lag, form.itemsize
    lane_count, stride = lanes.size, lanes.size * VECTOR

    @unrolled
    def start(job: Job, direction: int, step: int, first_rank: int, thread: int) -> Any:
        """The operand's rows, and zeros. A rank beyond the batch stands in for the first."""
        ranks = [first_rank + row for row in range(rows)]
        ranks = [ptx.select(rank < job.batch.size, rank, first_rank) for rank in ranks]
        operands = tuple(operand(job, direction, step, rank) for rank in ranks)
        return operands, lanes.zeros(form), lanes.item(thread)

    def multiply(job: Job, matrix: int, unit: int, k: int, vectors: Any, sums: Sums) -> Sums:
        columns = (form.column(unit, phase.slots, slot) for slot in range(phase.slots))
        offsets = (form.weights_at(job.panel_bytes[index], column, k) for column in columns)
        return lanes.multiply(form, sums, [form.load_weights(matrix + o) for o in offsets], vectors)

    @unrolled
    def add_vector(job: Job, matrix: int, unit: int, k: int, operands: Any, sums: Sums) -> Sums:
        vectors = [ptx.load_vector(form.real, address + k) for address in operands]
        return multiply(job, matrix, unit, k, vectors, sums)

    @unrolled
    def add_tail(job: Job, matrix: int, unit: int, k: int, operands: Any, sums: Sums) -> Sums:
        """The padding that follows a row may hold anything."""
        offsets, end = [k + byte for byte in range(0, VECTOR, item)], job.depths[index] * item
        vectors = [[ptx.load(form.real, row + o, o < end) for o in offsets] for row in operands]
        return multiply(job, matrix, unit, k, vectors, sums)

    @unrolled
    def reduce(sums: Sums, thread: int) -> Any:
        return lanes.reduce(sums, thread)

    @kernel((cell, index, tiling), tiling.threads, **job_lengths(cell))
    def recurrent_step(step: int, job: Job) -> None:
        thread, (tile, group, direction) = ptx.thread_index(), ptx.block_index()
        longest = find_row(job.batch, direction, tile * rows).length
        if step >= longest:
            return
        operands, sums, (tile_row, unit, is_first) = start(
            job, direction, step, tile * rows, thread
        )
        row, unit = (
            find_row(job.batch, direction, tile * rows + tile_row),
            group * block_units + unit,
        )
        mine = is_first and unit < job.units[index]
        inputs = read(job, row, step, unit, mine)
        if unit < job.units[index] and step + lag < longest:
            matrix = job.weights + direction * job.matrices_stride + job.matrices[index]
            k, end = thread % lane_count * VECTOR, job.depths[index] * item
            while k + VECTOR <= end:
                sums = add_vector(job, matrix, unit, k, operands, sums)
                k += stride
            if k < end:
                sums = add_tail(job, matrix, unit, k, operands, sums)
        finish(job, row, step, unit, mine, inputs, reduce(sums, thread))

    return recurrent_step
