"""The per-step kernel: one phase of one step, for any size, with the weights read from L2.

The grid is (tiles of rows, groups of units, directions).
"""

import functools
from typing import Any

from rnnprims.conf.layout import head_window
from rnnprims.conf.target import LINE
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import CudaKernel, device, kernel, unrolled
from rnnprims.cuda.codegen.ptx import VECTOR
from rnnprims.cuda.kernels import int8
from rnnprims.cuda.kernels.cell import Postgemm, WorkItem
from rnnprims.cuda.kernels.lanes import Accumulators, Lanes
from rnnprims.cuda.kernels.params import (
    LayerParams,
    column_scales,
    matrix_address,
    param_lengths,
    weight_offset,
)
from rnnprims.cuda.kernels.rows import BatchRow, find_row
from rnnprims.cuda.phases import CellSpec
from rnnprims.cuda.tiling import StepTiling


@functools.cache
def step_kernel(cell: CellSpec, index: int, tiling: StepTiling) -> CudaKernel:
    form, phase = cell.format, cell.phases[index]
    lanes = Lanes(tiling.lanes, tiling.rows, 1, phase.slots)
    postgemm = Postgemm(cell, phase)
    read, finish = postgemm.for_one_step()
    rows, block_units, lag, item = tiling.rows, tiling.units, phase.lag, form.itemsize
    lane_count, span = lanes.size, form.ratio * VECTOR  # operand bytes per weight vector
    stride, is_int8 = lane_count * span, form.is_int8

    @unrolled
    def start(params: LayerParams, direction: int, step: int, first_rank: int, thread: int) -> Any:
        """The addresses of the operand's rows, zeroed accumulators and this thread's item. A rank
        beyond the batch reads the tile's first row instead."""
        ranks = [first_rank + row for row in range(rows)]
        ranks = [ptx.select(rank < params.batch.size, rank, first_rank) for rank in ranks]
        operands = tuple(postgemm.operand(params, direction, step, rank) for rank in ranks)
        return operands, lanes.zeros(form), lanes.item(thread)

    find_matrix = unrolled(lambda params, direction: matrix_address(cell, index, params, direction))

    @unrolled
    def find_window(params: LayerParams, unit: int, operands: Any) -> Any:
        """The operands from the first k that this unit multiplies, and the bytes from there on."""
        (addresses, largest), end = operands, params.k_sizes[index] * item
        if cell.programs[0].heads == 1:
            return operands, end
        line = LINE * (1 if phase.operand is None else cell.programs[0].parts[phase.operand].slots)
        window = head_window(unit // form.block, form.block, params.head, params.units[index])
        first, last = (blocks * line for blocks in window)
        moved = tuple(address + first for address in addresses)
        return (moved, largest), ptx.select(last < end, last, end) - first

    no_magnitudes = unrolled(lambda: (form.real(0),) * rows * is_int8)
    in_group = unrolled(lambda largest: int8.largest_in_group(largest, lane_count))

    @unrolled
    def include(largest: Any, addresses: Any, k: int) -> Any:
        values = ([ptx.load(form.real, address + k)] for address in addresses)
        return tuple(map(int8.largest_of, largest, values))

    @device
    def find_largest(params: LayerParams, addresses: Any) -> Any:
        """Each row's address, and for int8 its greatest magnitude."""
        largest, lane = no_magnitudes(), ptx.thread_index() % lane_count
        if not is_int8:
            return addresses, largest
        for k in range(lane * item, params.k_sizes[index] * item, lane_count * item):
            largest = include(largest, addresses, k)
        return addresses, in_group(largest)

    @unrolled
    def add(
        params: LayerParams, matrix: int, unit: int, k: int, end: int | None, operands: Any,
        acc: Accumulators,
    ) -> Accumulators:  # fmt: skip
        """Adds a vector of K. The last may be partial, and then has an `end`, which masks the row's
        padding. That may hold anything."""
        (addresses, largest), real = operands, form.real
        rows: list[Any]
        if end is None:
            offsets = [k + byte for byte in range(0, span, VECTOR)]
            rows = [[e for o in offsets for e in ptx.load_vector(real, a + o)] for a in addresses]
        else:
            offsets = [k + byte for byte in range(0, span, item)]
            rows = [[ptx.load(real, a + o, o < end) for o in offsets] for a in addresses]
        if is_int8:
            rows = [int8.quantize(form, params.scheme, *r) for r in zip(largest, rows, strict=True)]
        slots = range(phase.slots)
        places = (weight_offset(cell, index, params, unit, s, k // form.ratio) for s in slots)
        return lanes.multiply(form, acc, [form.load_weights(matrix + o) for o in places], rows)

    @unrolled
    def reduce(
        params: LayerParams, row: BatchRow, unit: int, active: Any, operands: Any, acc: Accumulators
    ) -> Any:
        totals = lanes.reduce(acc, ptx.thread_index())
        if not is_int8:
            return totals
        scales = column_scales(cell, index, params, row, unit, active)
        return int8.dequantize_item(form, lanes, params.scheme, operands[1], scales, totals)

    @kernel((cell, index, tiling), tiling.threads, **param_lengths(cell))
    def recurrent_step(step: int, params: LayerParams) -> None:
        thread, (tile, group, direction) = ptx.thread_index(), ptx.block_index()
        longest = find_row(params.batch, direction, tile * rows).length
        if step >= longest:
            return
        addresses, acc, (tile_row, unit, is_first) = start(
            params, direction, step, tile * rows, thread
        )
        row = find_row(params.batch, direction, tile * rows + tile_row)
        unit += group * block_units
        active = is_first and unit < params.units[index]
        own = WorkItem(row, unit, max(row.length, 0) if active else 0)
        inputs = read(params, own, step)
        operands = find_largest(params, addresses)
        if unit < params.units[index] and step + lag < longest:
            matrix = find_matrix(params, direction)
            k, (window, end) = thread % lane_count * span, find_window(params, unit, operands)
            while k + span <= end:
                acc = add(params, matrix, unit, k, None, window, acc)
                k += stride
            if k < end:
                acc = add(params, matrix, unit, k, end, window, acc)
        totals = reduce(params, row, unit, active, operands, acc)
        finish(params, own, step, inputs, totals)

    return recurrent_step
