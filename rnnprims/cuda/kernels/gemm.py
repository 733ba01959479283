"""The whole-sequence GEMMs: the layer GEMM, and the gradients of the input and the weights.

A block computes a tile of the result in registers. It walks along K one cache line at a time, while
asynchronous copies fill the next few lines into shared memory.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from rnnprims.cells.program import Part
from rnnprims.conf.blocking import ACROSS, GemmTile
from rnnprims.conf.layout import head_window
from rnnprims.conf.regions import SCALE_BYTES
from rnnprims.conf.target import LINE
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import CudaKernel, device, kernel, unrolled
from rnnprims.cuda.codegen.ptx import VECTOR
from rnnprims.cuda.kernels import int8
from rnnprims.cuda.kernels.formats import NumberFormat, clamp
from rnnprims.cuda.kernels.plain import LAYER_NAMES, PlainRef, address_of, load_bias, locate
from rnnprims.cuda.kernels.rows import (
    Batch,
    RingRef,
    SequenceRef,
    SourceRef,
    at_step,
    at_time,
    has_padding,
    source_row,
    split_index,
    step_of,
)
from rnnprims.cuda.kernels.states import Prologue, prologue_function

_STAGES = 4
_QUARTERS = LINE // VECTOR
_PITCH = LINE + VECTOR  # so that eight lanes read eight lines without bank conflicts


class MatrixRef(NamedTuple):
    """A packed matrix of each direction. Its sizes are in elements."""

    address: int
    direction_stride: int
    panel_bytes: int
    k: int
    columns: int


def _copier(form: NumberFormat) -> Callable[..., None]:
    """Copies a vector of the caller's data, which need only be aligned to its elements."""
    size = form.itemsize

    @unrolled
    def copy_whole(target: int, source: int, valid: int) -> None:
        ptx.start_copy(VECTOR, target, source, valid)

    @unrolled
    def copy_elements(target: int, source: int, valid: int) -> None:
        for byte in range(0, VECTOR, size):
            ptx.start_copy(size, target + byte, source + byte, ptx.select(byte < valid, size, 0))

    @device
    def copy(target: int, row: int, offset: int, row_bytes: int) -> None:
        """Copies from this offset of a row. The address 0 stands for a row of zeros."""
        valid = min(max(row_bytes - offset, 0), VECTOR) if row else 0
        if row % VECTOR == 0:
            copy_whole(target, row + offset, valid)
        else:
            copy_elements(target, row + offset, valid)

    return copy


def _pipeline(
    fetch: Callable[..., None], multiply: Callable[..., Any], stage_bytes: int
) -> Callable[..., Any]:
    wait = unrolled(lambda: ptx.wait_for_copies(_STAGES - 2))

    @device
    def run(acc: Any, operands: Any, lines: int) -> Any:
        for line in range(1 - _STAGES, lines):
            if line >= 0:
                wait()
                ptx.sync_threads()  # this line has arrived, and the previous stage is free again
            ahead = line + _STAGES - 1
            if ahead < lines:
                fetch(operands, ahead, (ahead & (_STAGES - 1)) * stage_bytes)
            ptx.commit_copies()
            if line >= 0:
                acc = multiply(acc, (line & (_STAGES - 1)) * stage_bytes)
        return acc

    return run


def _zeros(form: NumberFormat, tile: GemmTile) -> Callable[[], Any]:
    return unrolled(lambda: ((form.zero,) * tile.each,) * tile.each)


class _RowsByMatrix:
    """Rows times a packed matrix. Both have K innermost, so a thread takes dot products.

    Thread (down, across) has rows down, down + threads / 8, ... and columns across, across + 8, ...
    For int8, the rows are quantized already. With 16-bit weights, a line of a row needs only half a
    line of weights. `run` takes the tile's first column or, if the matrix is read `in_place`, the
    addresses of this thread's `copied_columns`.
    """

    def __init__(self, form: NumberFormat, tile: GemmTile, in_place: bool = False) -> None:
        self.tile, self.stage_bytes = tile, (tile.rows + tile.columns) * _PITCH
        copy, copiers, size = _copier(form), tile.threads // _QUARTERS, form.itemsize
        right, self.k_itemsize = tile.rows * _PITCH, 1 if form.is_int8 else size
        ratio, k_itemsize = (1 if form.is_int8 else form.ratio), self.k_itemsize
        element = form.stored if form.is_int8 else form.real

        @unrolled
        def copy_weights(matrix: MatrixRef, direction: int, first: int, k: int, at: int) -> None:
            start = matrix.address + direction * matrix.direction_stride
            is_used = True
            if ratio > 1:
                k, is_used = k // LINE * (LINE // ratio) + k % LINE, k % LINE < LINE // ratio
            for offset in range(0, tile.columns, copiers):
                column = first + offset + ptx.thread_index() // _QUARTERS
                source = start + form.weights_at(matrix.panel_bytes, column * size, k)
                valid = ptx.select((column < matrix.columns) & is_used, VECTOR, 0)
                ptx.start_copy(VECTOR, at + right + offset * _PITCH, source, valid)

        @device
        def copy_plain(matrix: MatrixRef, direction: int, columns: Any, k: int, at: int) -> None:
            for column in columns:
                copy(at + right, column, k, matrix.k * size)
                at += copiers * _PITCH

        copy_columns = copy_plain if in_place else copy_weights

        @device
        def fetch(operands: Any, line: int, stage: int) -> None:
            rows, matrix, direction, columns = operands
            thread = ptx.thread_index()
            byte = thread % _QUARTERS * VECTOR
            k, at = line * LINE + byte, stage + thread // _QUARTERS * _PITCH + byte
            copy_columns(matrix, direction, columns, k, at)
            for row in rows:
                copy(at, row, k, matrix.k * k_itemsize)
                at += copiers * _PITCH

        @unrolled
        def multiply(acc: Any, stage: int) -> Any:
            rows, columns = self.own(0, tile.rows)

            def load(kind: Any, line: Any, first: int, count: int) -> list[Any]:
                at = [stage + line * _PITCH + (first + i) * VECTOR for i in range(count)]
                return [e for address in at for e in ptx.load_shared_vector(kind, address)]

            for k in range(_QUARTERS // ratio):
                left = [load(element, row, k * ratio, ratio) for row in rows]
                weights = [form.widen(load(form.stored, column, k, 1)) for column in columns]
                acc = tuple(
                    tuple(map(form.dot, weights, [operand] * tile.each, totals))
                    for operand, totals in zip(left, acc, strict=True)
                )
            return acc

        self.run = _pipeline(fetch, multiply, self.stage_bytes)

    def copied_rows(self, first: Any) -> list[Any]:
        """The rows whose addresses `run` needs from this thread."""
        offsets = range(0, self.tile.rows, self.tile.threads // _QUARTERS)
        return [first + ptx.thread_index() // _QUARTERS + offset for offset in offsets]

    def copied_columns(self, first: Any) -> list[Any]:
        offsets = range(0, self.tile.columns, self.tile.threads // _QUARTERS)
        return [first + ptx.thread_index() // _QUARTERS + offset for offset in offsets]

    def own(self, first_row: Any, first_column: Any) -> tuple[list[Any], list[Any]]:
        """The rows and the columns of this thread's accumulators."""
        thread, tile = ptx.thread_index(), self.tile
        return (
            [first_row + thread // ACROSS + r for r in range(0, tile.rows, tile.threads // ACROSS)],
            [first_column + thread % ACROSS + c for c in range(0, tile.columns, ACROSS)],
        )


@functools.cache
def input_kernel(
    form: NumberFormat, tile: GemmTile, n_states: int, in_place: tuple[Part, ...] = ()
) -> CudaKernel:
    """gates = bias + source @ matrix, for steps `start` to `stop`.

    The grid is (tiles of rows, tiles of columns, directions). For int8, the source is the ring that
    `quantize.quantize_input_kernel` has filled. Given the input parts as `in_place`, it reads
    `plain`, and only the sizes of `matrix`.
    """
    product, zeros = _RowsByMatrix(form, tile, bool(in_place)), _zeros(form, tile)
    size, addresses = form.itemsize, 2 * len(LAYER_NAMES) * bool(in_place)
    run, tile_rows, tile_columns = product.run, tile.rows, tile.columns
    k_itemsize, run_prologue = product.k_itemsize, prologue_function(form, n_states, tile.threads)

    @unrolled
    def dequantize(
        batch: Batch, source: SourceRef, matrix: MatrixRef, corner: Any, stop: int, acc: Any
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
        addresses = (source_row(source, row, step, step < stop) for step, row in found)
        row_scales = (ptx.load(form.real, at - SCALE_BYTES, at != 0) for at in addresses)
        return tuple(
            tuple(map(int8.dequantize, totals, [row_scale] * tile.each, scales))
            for row_scale, totals in zip(row_scales, acc, strict=True)
        )

    @unrolled
    def find_rows(batch: Batch, source: SourceRef, direction: int, first: int, stop: int) -> Any:
        found = (split_index(batch, direction, index) for index in product.copied_rows(first))
        return tuple(source_row(source, row, step, step < stop) for step, row in found)

    @unrolled
    def find_columns(plain: PlainRef, matrix: MatrixRef, direction: int, first: int) -> Any:
        if not in_place:
            return first
        start = address_of(plain, LAYER_NAMES, "layer", direction)
        found = (locate(form, in_place, plain, column) for column in product.copied_columns(first))
        return tuple(
            ptx.select(gate >= 0, start + (gate * plain.hidden_size + unit) * matrix.k * size, 0)
            for gate, _, unit in found
        )

    @unrolled
    def load_biases(plain: PlainRef, bias: int, corner: Any, width: int) -> Any:
        _, columns = product.own(*corner[:2])
        if not in_place:
            return tuple(ptx.load(form.real, bias + c * size, c < width) for c in columns)
        return tuple(
            load_bias(form, plain, LAYER_NAMES, corner[2], row, unit, row >= 0)
            for _, row, unit in (locate(form, in_place, plain, column) for column in columns)
        )

    @unrolled
    def write(
        batch: Batch, gates: RingRef, corner: Any, stop: int, width: int, biases: Any, acc: Any
    ) -> None:
        first_row, first_column, direction = corner
        rows, columns = product.own(first_row, first_column)
        for index, totals in zip(rows, acc, strict=True):
            step = ptx.quotient(index, batch.size)
            address = at_step(gates, direction, step, index - step * batch.size)
            for column, start, total in zip(columns, biases, totals, strict=True):
                ptx.store(address + column * size, start + total, (step < stop) & (column < width))

    shared_bytes = _STAGES * product.stage_bytes

    lengths = {"initial": n_states, "final": n_states, "addresses": addresses}

    @kernel((form, tile, n_states, in_place), tile.threads, shared_bytes, **lengths)
    def layer_gemm(
        batch: Batch,
        start: int,
        stop: int,
        source: SourceRef,
        matrix: MatrixRef,
        bias: int,
        gates: RingRef,
        prologue: Prologue,
        plain: PlainRef,
    ) -> None:
        (down, across, direction), (height, width, _) = ptx.block_index(), ptx.grid_size()
        run_prologue(batch, prologue, direction, down * width + across, height * width)
        row, column = start * batch.size + down * tile_rows, across * tile_columns
        columns = find_columns(plain, matrix, direction, column)
        operands = find_rows(batch, source, direction, row, stop), matrix, direction, columns
        acc = run(zeros(), operands, (matrix.k * k_itemsize + LINE - 1) // LINE)
        corner = row, column, direction
        reals = dequantize(batch, source, matrix, corner, stop, acc)
        bias += direction * matrix.direction_stride
        biases = load_biases(plain, bias, corner, matrix.columns)
        write(batch, gates, corner, stop, matrix.columns, biases, reals)

    return layer_gemm


@functools.cache
def input_gradient_kernel(form: NumberFormat, tile: GemmTile) -> CudaKernel:
    """target = diff_gates @ matrix, by time, and summed over `joined` directions. Padding gets 0.

    The grid is (tiles of rows, tiles of columns, directions / joined).
    """
    product, zeros, size = _RowsByMatrix(form, tile), _zeros(form, tile), form.itemsize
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
    def write(batch: Batch, target: SequenceRef, corner: Any, width: int, acc: Any) -> None:
        first_row, first_column, direction = corner
        rows, columns = product.own(first_row, first_column)
        for index, totals in zip(rows, acc, strict=True):
            time, row = split_index(batch, direction, index)
            alive = step_of(batch, row, time) < row.length
            exists = alive | (has_padding(target) & (time < batch.steps))
            address = at_time(target, row, time, exists)
            for column, total in zip(columns, totals, strict=True):
                value = ptx.select(alive, total, form.real(0))
                ptx.store(address + column * size, value, exists & (column < width))

    @kernel((form, tile), tile.threads, _STAGES * product.stage_bytes)
    def input_gradient(
        batch: Batch, diff_gates: RingRef, matrix: MatrixRef, joined: int, target: SequenceRef
    ) -> None:
        down, across, first = ptx.block_index()
        row, column, acc = down * tile_rows, across * tile_columns, zeros()
        for direction in range(first, first + joined):
            operands = find_rows(batch, diff_gates, direction, row), matrix, direction, column
            acc = run(acc, operands, matrix.k * size // LINE)
            ptx.sync_threads()
        write(batch, target, (row, column, first), matrix.columns, acc)

    return input_gradient


class Splits(NamedTuple):
    """Split-K for the weight gradients: the batch's rows are cut into `number` ranges of `rows`.
    Each range has its own partial result, and these lie `stride` bytes apart."""

    number: int
    rows: int
    stride: int


class Heads(NamedTuple):
    """Of a block-diagonal matrix: the units of a head, and the slots of the result."""

    units: int
    slots: int


@functools.cache
def weight_gradient_kernel(
    form: NumberFormat, tile: GemmTile, has_heads: bool = False
) -> CudaKernel:
    """result = source.T @ diff_gates, packed like the weights, for each split of the rows.

    Here K is the outer axis of both operands, so a thread takes outer products of vectors. The
    grid is (tiles of the gates' columns, tiles of the source's, directions * splits). With
    heads, `result.k` is the source's width, and only each column's window is computed.
    """
    copy, zeros, size, tile_k = _copier(form), _zeros(form, tile), form.itemsize, form.block
    copiers, gate_bytes, source_bytes = (
        tile.threads // tile_k,
        tile.rows * size,
        tile.columns * size,
    )
    pitch = gate_bytes + source_bytes + LINE

    def own() -> tuple[list[Any], list[Any]]:
        """The byte offsets of this thread's vectors, in the gates and in the source."""
        thread, down = ptx.thread_index(), tile.threads // ACROSS
        return (
            [thread // ACROSS * VECTOR + byte for byte in range(0, gate_bytes, down * VECTOR)],
            [thread % ACROSS * VECTOR + byte for byte in range(0, source_bytes, ACROSS * VECTOR)],
        )

    @unrolled
    def copy_gates(target: int, row: int, first: int, end: int, alive: Any) -> None:
        for byte in range(0, gate_bytes, copiers * VECTOR):
            valid = ptx.select(alive, clamp(end - first - byte, 0, VECTOR), 0)
            ptx.start_copy(VECTOR, target + byte, row + first + byte, valid)

    @device
    def fetch(operands: Any, line: int, stage: int) -> None:
        batch, source, diff_gates, columns, direction, first, stop = operands
        thread, (down, across, _) = ptx.thread_index(), ptx.block_index()
        index, byte = first + line * tile_k + thread // copiers, thread % copiers * VECTOR
        step, row = split_index(batch, direction, index)
        address, at = source_row(source, row, step, index < stop), stage + thread // copiers * pitch
        gates = at_step(diff_gates, direction, step, row.rank)
        copy_gates(at + byte, gates, down * gate_bytes + byte, columns * size, address != 0)
        for turn in range(source_bytes // (copiers * VECTOR)):
            offset = byte + turn * copiers * VECTOR
            copy(
                at + gate_bytes + offset,
                address,
                across * source_bytes + offset,
                source.width * size,
            )

    @unrolled
    def multiply(acc: Any, stage: int) -> Any:
        gate_offsets, source_offsets = own()

        def load(row: Any, offsets: list[Any]) -> list[Any]:
            return [e for o in offsets for e in ptx.load_shared_vector(form.real, row + o)]

        for k in range(tile_k):
            gates = load(stage + k * pitch, gate_offsets)
            inputs = load(stage + k * pitch + gate_bytes, source_offsets)
            acc = tuple(
                tuple(map(ptx.fma, [gate] * tile.each, inputs, totals))
                for gate, totals in zip(gates, acc, strict=True)
            )
        return acc

    def window(result: MatrixRef, heads: Heads, column: Any) -> tuple[Any, Any]:
        """The first byte of K that this byte of the columns has, and the one after its last."""
        if not has_heads:
            return 0, result.k * size
        block = ptx.quotient(column // LINE, heads.slots)
        first, last = head_window(block, form.block, heads.units, result.k)
        return first * LINE, last * LINE

    @unrolled
    def is_off_diagonal(result: MatrixRef, heads: Heads) -> Any:
        if not has_heads:
            return False
        down, across, _ = ptx.block_index()
        first, _ = window(result, heads, down * gate_bytes)
        _, last = window(result, heads, down * gate_bytes + (gate_bytes - size))
        return (across * source_bytes >= last) | ((across + 1) * source_bytes <= first)

    @unrolled
    def write(result: MatrixRef, heads: Heads, start: int, acc: Any) -> None:
        (down, across, _), (gate_offsets, source_offsets) = ptx.block_index(), own()
        columns = [down * gate_bytes + o + e for o in gate_offsets for e in range(0, VECTOR, size)]
        for column, totals in zip(columns, acc, strict=True):
            first, last = window(result, heads, column)
            for turn, k in enumerate(across * source_bytes + offset for offset in source_offsets):
                exists = (column < result.columns * size) & (k >= first) & (k < last)
                vector = totals[turn * form.per_vector : (turn + 1) * form.per_vector]
                address = start + form.weights_at(result.panel_bytes, column, k - first)
                ptx.store_vector(address, vector, exists)

    run = _pipeline(fetch, multiply, tile_k * pitch)

    @kernel((form, tile, has_heads), tile.threads, _STAGES * tile_k * pitch)
    def weight_gradient(
        batch: Batch, source: SourceRef, diff_gates: RingRef, splits: Splits, result: MatrixRef,
        heads: Heads,
    ) -> None:  # fmt: skip
        if is_off_diagonal(result, heads):
            return
        direction, first, stop, offset = find_split(batch, splits)
        operands = batch, source, diff_gates, result.columns, direction, first, stop
        acc = run(zeros(), operands, (stop - first + tile_k - 1) // tile_k)
        write(result, heads, result.address + direction * result.direction_stride + offset, acc)

    return weight_gradient


@unrolled
def find_split(batch: Batch, splits: Splits) -> Any:
    """This block's direction, its run of rows, and the offset of that split's result."""
    direction = ptx.quotient(ptx.block_index()[2], splits.number)
    split, rows = ptx.block_index()[2] - direction * splits.number, batch.steps * batch.size
    first, stop = (clamp(index * splits.rows, 0, rows) for index in (split, split + 1))
    return direction, first, stop, split * splits.stride
