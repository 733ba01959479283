"""The per-step kernel for large batches: a GEMM on the tensor cores, with the cell as its epilogue.

A tile's columns are all slots of a few units. The accumulators pass through shared memory, so that
a thread gets the slots of one row and unit. The grid is (tiles of rows, groups of units,
directions).
"""

import functools
from typing import Any

from rnnprims.conf.blocking import GemmTile
from rnnprims.conf.target import LINE
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import CudaKernel, device, kernel, unrolled
from rnnprims.cuda.kernels.cell import Postgemm, WorkItem
from rnnprims.cuda.kernels.params import LayerParams, matrix_address, param_lengths, weight_offset
from rnnprims.cuda.kernels.rows import find_row
from rnnprims.cuda.kernels.tiles import RowsByMatrix, zeros_of
from rnnprims.cuda.phases import CellSpec


@functools.cache
def step_gemm_kernel(cell: CellSpec, index: int, tile: GemmTile, products: str) -> CudaKernel:
    form, phase = cell.format, cell.phases[index]
    product, zeros = RowsByMatrix(form, tile, products, bool(cell.in_place)), zeros_of(form, tile)
    postgemm = Postgemm(cell, phase)
    read, finish = postgemm.for_one_step()
    prefetch = unrolled(lambda *arguments: postgemm.prefetch(*arguments))
    run, size, threads, tile_rows = product.run, form.itemsize, tile.threads, tile.rows
    block_units, pitch = tile.columns // phase.slots, (tile.columns + 8) * size

    @unrolled
    def find_operands(params: LayerParams, step: int) -> Any:
        (down, group, direction), rows, columns = ptx.block_index(), [], []
        for rank in product.copied_rows(down * tile_rows):
            runs = step + phase.lag < find_row(params.batch, direction, rank).length
            rows.append(ptx.select(runs, postgemm.operand(params, direction, step, rank), 0))
        matrix = matrix_address(cell, index, params, direction)
        for column in product.copied_columns(0):
            unit, address = group * block_units + column % block_units, 0
            for slot in range(phase.slots):
                is_it = (column // block_units == slot) & (unit < params.units[index])
                start = matrix + weight_offset(cell, index, params, unit, slot, 0)
                address = ptx.select(is_it, start, address)
            columns.append(address)
        return tuple(rows), tuple(columns), params.k_sizes[index]

    @unrolled
    def share(acc: Any) -> None:
        rows, columns = product.own(0, 0)
        for row, totals in zip(rows, acc, strict=True):
            for column, total in zip(columns, totals, strict=True):
                ptx.store_shared(row * pitch + column * size, total)

    @unrolled
    def sums_of(item: int) -> Any:
        start = item // block_units * pitch + item % block_units * size
        slots = range(0, phase.slots * block_units * size, block_units * size)
        return tuple(ptx.load_shared(form.real, start + slot) for slot in slots)

    @device
    def find_item(params: LayerParams, item: int) -> WorkItem:
        down, group, direction = ptx.block_index()
        row = find_row(params.batch, direction, down * tile_rows + item // block_units)
        unit = group * block_units + item % block_units
        return WorkItem(row, unit, row.length if unit < params.units[index] else 0)

    shared_bytes = max(product.shared_bytes, tile_rows * pitch)

    @kernel((cell, index, tile, products), threads, shared_bytes, **param_lengths(cell))
    def recurrent_step_gemm(step: int, params: LayerParams) -> None:
        down, _, direction = ptx.block_index()
        if step >= find_row(params.batch, direction, down * tile_rows).length:
            return
        items = min(params.batch.size - down * tile_rows, tile_rows) * block_units
        for item in range(ptx.thread_index(), items, threads):
            prefetch(params, find_item(params, item), step)
        lines = (params.k_sizes[index] * size + LINE - 1) // LINE
        acc = run(zeros(), find_operands(params, step), lines)
        ptx.sync_threads()  # the last line is no longer in use
        share(acc)
        ptx.sync_threads()
        for item in range(ptx.thread_index(), items, threads):
            own = find_item(params, item)
            finish(params, own, step, read(params, own, step), sums_of(item))

    return recurrent_step_gemm
