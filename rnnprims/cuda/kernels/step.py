"""The per-step kernel: one phase of one step, for any size, with the weights read from L2.

The grid is (tiles of rows, groups of units, directions).
"""

import functools
from typing import Any

from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import Kernel, device, kernel, unrolled
from rnnprims.cuda.codegen.ptx import VECTOR
from rnnprims.cuda.kernels import int8 as codes
from rnnprims.cuda.kernels.cell import Job, column_scales, elementwise, job_lengths
from rnnprims.cuda.kernels.lanes import Lanes, Sums
from rnnprims.cuda.kernels.rows import Row, find_row
from rnnprims.cuda.phases import Cell
from rnnprims.cuda.tiling import StepTiling

__all__: list[str] = []


@functools.cache
def step_kernel(cell: Cell, index: int, tiling: StepTiling) -> Kernel:
    form, phase = cell.format, cell.phases[index]
    lanes = Lanes(tiling.lanes, tiling.rows, 1, phase.slots)
    operand, read, finish, _ = elementwise(cell, phase)
    rows, block_units, lag, item = tiling.rows, tiling.units, phase.lag, form.itemsize
    lane_count, span = lanes.size, form.ratio * VECTOR  # of the operand, for a vector of weights
    stride, is_int8 = lane_count * span, form.is_int8

    @unrolled
    def start(job: Job, direction: int, step: int, first_rank: int, thread: int) -> Any:
        """The operand's rows, and zeros. A rank beyond the batch stands in for the first."""
        ranks = [first_rank + row for row in range(rows)]
        ranks = [ptx.select(rank < job.batch.size, rank, first_rank) for rank in ranks]
        operands = tuple(operand(job, direction, step, rank) for rank in ranks)
        return operands, lanes.zeros(form), lanes.item(thread)

    no_magnitudes = unrolled(lambda: (form.real(0),) * rows * is_int8)
    in_group = unrolled(lambda largest: codes.largest_in_group(largest, lane_count))

    @unrolled
    def include(largest: Any, addresses: Any, k: int) -> Any:
        values = ([ptx.load(form.real, address + k)] for address in addresses)
        return tuple(map(codes.largest_of, largest, values))

    @device
    def measure(job: Job, addresses: Any) -> Any:
        """Each row's address, and for int8 its greatest magnitude."""
        largest, lane = no_magnitudes(), ptx.thread_index() % lane_count
        if not is_int8:
            return addresses, largest
        for k in range(lane * item, job.depths[index] * item, lane_count * item):
            largest = include(largest, addresses, k)
        return addresses, in_group(largest)

    def multiply(
        job: Job, matrix: int, unit: int, k: int, vectors: Any, largest: Any, sums: Sums
    ) -> Sums:
        if is_int8:
            vectors = [
                codes.encode(form, job.scheme, *r) for r in zip(largest, vectors, strict=True)
            ]
        columns = (form.column(unit, phase.slots, slot) for slot in range(phase.slots))
        offsets = (
            form.weights_at(job.panel_bytes[index], column, k // form.ratio) for column in columns
        )
        return lanes.multiply(form, sums, [form.load_weights(matrix + o) for o in offsets], vectors)

    @unrolled
    def add_vector(job: Job, matrix: int, unit: int, k: int, operands: Any, sums: Sums) -> Sums:
        (addresses, largest), offsets = operands, [k + byte for byte in range(0, span, VECTOR)]
        vectors = [
            [e for o in offsets for e in ptx.load_vector(form.real, a + o)] for a in addresses
        ]
        return multiply(job, matrix, unit, k, vectors, largest, sums)

    @unrolled
    def add_tail(job: Job, matrix: int, unit: int, k: int, operands: Any, sums: Sums) -> Sums:
        """The padding that follows a row may hold anything."""
        offsets, end = [k + byte for byte in range(0, span, item)], job.depths[index] * item
        addresses, largest = operands
        vectors = [[ptx.load(form.real, row + o, o < end) for o in offsets] for row in addresses]
        return multiply(job, matrix, unit, k, vectors, largest, sums)

    @unrolled
    def reduce(job: Job, row: Row, unit: int, mine: Any, operands: Any, sums: Sums) -> Any:
        totals = lanes.reduce(sums, ptx.thread_index())
        if not is_int8:
            return totals
        scales = column_scales(cell, index, job, row, unit, mine)
        return codes.item_sums(form, lanes, job.scheme, operands[1], scales, totals)

    @kernel((cell, index, tiling), tiling.threads, **job_lengths(cell))
    def recurrent_step(step: int, job: Job) -> None:
        thread, (tile, group, direction) = ptx.thread_index(), ptx.block_index()
        longest = find_row(job.batch, direction, tile * rows).length
        if step >= longest:
            return
        addresses, sums, (tile_row, unit, is_first) = start(
            job, direction, step, tile * rows, thread
        )
        row, unit = (
            find_row(job.batch, direction, tile * rows + tile_row),
            group * block_units + unit,
        )
        mine = is_first and unit < job.units[index]
        inputs, operands = read(job, row, step, unit, mine), measure(job, addresses)
        if unit < job.units[index] and step + lag < longest:
            matrix = job.weights + direction * job.matrices_stride + job.matrices[index]
            k, end = thread % lane_count * span, job.depths[index] * item
            while k + span <= end:
                sums = add_vector(job, matrix, unit, k, operands, sums)
                k += stride
            if k < end:
                sums = add_tail(job, matrix, unit, k, operands, sums)
        finish(job, row, step, unit, mine, inputs, reduce(job, row, unit, mine, operands, sums))

    return recurrent_step
