"""The whole-sequence GEMMs on either side of a layer's input: the layer GEMM, and its gradient."""

import functools
import operator
from typing import Any

from rnnprims.cells.program import Part
from rnnprims.conf.blocking import GemmTile
from rnnprims.conf.regions import SCALE_BYTES
from rnnprims.conf.target import LINE
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import CudaKernel, kernel, unrolled
from rnnprims.cuda.kernels import int8
from rnnprims.cuda.kernels.formats import NumberFormat
from rnnprims.cuda.kernels.plain import PlainRef, PlainRows, address_of, gate_of_column, load_plain
from rnnprims.cuda.kernels.rows import (
    Batch,
    RingRef,
    SequenceRef,
    at_step,
    gradient_row,
    live_row,
    split_index,
    step_of,
)
from rnnprims.cuda.kernels.states import Prologue, prologue_function, state_lengths
from rnnprims.cuda.kernels.tiles import MatrixRef, RowsByMatrix, zeros_of


def _packed_columns(form: NumberFormat, matrix: MatrixRef, direction: Any, columns: Any) -> Any:
    start = matrix.address + direction * matrix.direction_stride
    return tuple(
        ptx.select(
            c < matrix.columns, start + form.weights_at(matrix.panel_bytes, c * form.itemsize, 0), 0
        )
        for c in columns
    )


@functools.cache
def input_kernel(
    form: NumberFormat,
    tile: GemmTile,
    n_states: int,
    products: str = "",
    in_place: PlainRows = (),
    parts: tuple[Part, ...] = (),
) -> CudaKernel:
    """gates = bias + source @ matrix, for steps `start` to `stop`.

    The grid is (tiles of rows, tiles of columns, directions). For int8, the source is the ring that
    `quantize.quantize_input_kernel` has filled. Given `in_place` and the input `parts`, it reads
    `plain`, and only the sizes of `matrix`.
    """
    product = RowsByMatrix(form, tile, products, bool(in_place), form.data_dtype)
    zeros = zeros_of(form, tile)
    size, addresses = form.itemsize, 2 * len({row.array for row in in_place})
    run, tile_rows, tile_columns = product.run, tile.rows, tile.columns
    k_itemsize, run_prologue = product.k_itemsize, prologue_function(form, n_states, tile.threads)

    @unrolled
    def dequantize(
        batch: Batch, source: SequenceRef, matrix: MatrixRef, corner: Any, stop: int, acc: Any
    ) -> Any:
        if not form.is_int8:
            return acc
        (rows, columns), direction = product.own(*corner[:2]), corner[2]
        start = matrix.address + direction * matrix.direction_stride
        scales = [
            form.load_scale(start, matrix.panel_bytes, column * size, column < matrix.columns)
            for column in columns
        ]
        found = (split_index(batch, direction, index) for index in rows)
        addresses = (live_row(source, row, step, step < stop) for step, row in found)
        row_scales = (ptx.load(form.real, at - SCALE_BYTES, at != 0) for at in addresses)
        return tuple(
            tuple(map(int8.dequantize, totals, [row_scale] * tile.each, scales))
            for row_scale, totals in zip(row_scales, acc, strict=True)
        )

    @unrolled
    def find_rows(batch: Batch, source: SequenceRef, direction: int, first: int, stop: int) -> Any:
        found = (split_index(batch, direction, index) for index in product.copied_rows(first))
        return tuple(live_row(source, row, step, step < stop) for step, row in found)

    @unrolled
    def find_columns(plain: PlainRef, matrix: MatrixRef, direction: int, first: int) -> Any:
        if not in_place:
            return _packed_columns(form, matrix, direction, product.copied_columns(first))
        start = address_of(plain, in_place, "layer", direction)
        found = (
            gate_of_column(form, parts, plain, column) for column in product.copied_columns(first)
        )
        return tuple(
            ptx.select(
                gate >= 0,
                start + (gate * plain.hidden_size + unit) * matrix.k * form.weight_bytes,
                0,
            )
            for gate, _, unit in found
        )

    @unrolled
    def load_biases(plain: PlainRef, bias: int, corner: Any, width: int) -> Any:
        _, columns = product.own(*corner[:2])
        if not in_place:
            return tuple(ptx.load(form.real, bias + c * size, c < width) for c in columns)
        return tuple(
            load_plain(form, plain, in_place, "bias", corner[2], row, unit, True)
            for _, row, unit in (gate_of_column(form, parts, plain, column) for column in columns)
        )

    @unrolled
    def write(
        batch: Batch, gates: RingRef, corner: Any, stop: int, width: int, starts: Any, acc: Any
    ) -> None:
        first_row, first_column, direction = corner
        rows, columns = product.own(first_row, first_column)
        for index, totals in zip(rows, acc, strict=True):
            step = ptx.quotient(index, batch.size)
            address = at_step(gates, direction, step, index - step * batch.size)
            sums = list(map(operator.add, starts, totals))
            for i in range(0, len(sums), 2 if products else 1):  # tensor cores give neighbours
                when = (step < stop) & (columns[i] < width)
                if products:
                    ptx.store_pair(address + columns[i] * size, sums[i : i + 2], when)
                else:
                    ptx.store(address + columns[i] * size, sums[i], when)

    lengths = state_lengths(n_states) | {"addresses": addresses}

    @kernel(
        (form, tile, n_states, products, in_place, parts),
        tile.threads,
        product.shared_bytes,
        **lengths,
    )
    def layer_gemm(
        batch: Batch,
        start: int,
        stop: int,
        source: SequenceRef,
        matrix: MatrixRef,
        bias: int,
        gates: RingRef,
        prologue: Prologue,
        plain: PlainRef,
    ) -> None:
        (down, across, direction), (height, width, _) = ptx.block_index(), ptx.grid_size()
        run_prologue(batch, prologue, direction, direction, down * width + across, height * width)
        row, column = start * batch.size + down * tile_rows, across * tile_columns
        columns = find_columns(plain, matrix, direction, column)
        operands = find_rows(batch, source, direction, row, stop), columns, matrix.k
        acc = run(zeros(), operands, (matrix.k * k_itemsize + LINE - 1) // LINE)
        corner = row, column, direction
        reals = dequantize(batch, source, matrix, corner, stop, acc)
        bias += direction * matrix.direction_stride
        starts = load_biases(plain, bias, corner, matrix.columns)
        write(batch, gates, corner, stop, matrix.columns, starts, reals)

    return layer_gemm


@functools.cache
def input_gradient_kernel(form: NumberFormat, tile: GemmTile, products: str = "") -> CudaKernel:
    """target = diff_gates @ matrix, by time, and summed over `joined` directions. Padding gets 0.

    The grid is (tiles of rows, tiles of columns, directions / joined).
    """
    product, zeros, size = RowsByMatrix(form, tile, products), zeros_of(form, tile), form.itemsize
    run, tile_rows, tile_columns = product.run, tile.rows, tile.columns

    @unrolled
    def find_rows(batch: Batch, diff_gates: RingRef, direction: int, first: int) -> Any:
        found = (split_index(batch, direction, index) for index in product.copied_rows(first))
        return tuple(
            ptx.select(step < row.length, at_step(diff_gates, direction, step, row.rank), 0)
            for time, row in found
            for step in [step_of(batch, row, time)]
        )

    @unrolled
    def find_columns(matrix: MatrixRef, direction: int, first: int) -> Any:
        return _packed_columns(form, matrix, direction, product.copied_columns(first))

    @unrolled
    def write(batch: Batch, target: SequenceRef, corner: Any, width: int, acc: Any) -> None:
        first_row, first_column, direction = corner
        rows, columns = product.own(first_row, first_column)
        for index, totals in zip(rows, acc, strict=True):
            time, row = split_index(batch, direction, index)
            alive, address = gradient_row(batch, target, row, time)
            for column, total in zip(columns, totals, strict=True):
                value = ptx.select(alive, total, form.real(0))
                when = (address != 0) & (column < width)
                form.store_data(address + column * form.data_bytes, value, when)

    @kernel((form, tile, products), tile.threads, product.shared_bytes)
    def input_gradient(
        batch: Batch, diff_gates: RingRef, matrix: MatrixRef, joined: int, target: SequenceRef
    ) -> None:
        down, across, first = ptx.block_index()
        row, column, acc = down * tile_rows, across * tile_columns, zeros()
        for direction in range(first, first + joined):
            rows = find_rows(batch, diff_gates, direction, row)
            operands = rows, find_columns(matrix, direction, column), matrix.k
            acc = run(acc, operands, matrix.k * size // LINE)
            ptx.sync_threads()
        write(batch, target, (row, column, first), matrix.columns, acc)

    return input_gradient
