"""The GEMM for the gradient of a matrix of weights, whose K is all the rows of a call."""

import functools
from typing import Any, NamedTuple

import numpy as np

from rnnprims.conf.blocking import ACROSS, GemmTile
from rnnprims.conf.layout import head_window
from rnnprims.conf.target import LINE
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import CudaKernel, device, kernel, unrolled
from rnnprims.cuda.codegen.ptx import VECTOR
from rnnprims.cuda.kernels.formats import NumberFormat, clamp
from rnnprims.cuda.kernels.rows import Batch, RingRef, SequenceRef, at_step, live_row, split_index
from rnnprims.cuda.kernels.tiles import (
    STAGES,
    MatrixRef,
    copy_vectors,
    pipeline,
    warp_corner,
    zeros_of,
)
from rnnprims.cuda.kernels.warps import QUAD, QUADS, interleave, multiply_factors, quad_and_lane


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
    form: NumberFormat, tile: GemmTile, products: str = "", has_heads: bool = False
) -> CudaKernel:
    """result = source.T @ diff_gates, packed like the weights, for each split of the rows.

    Here K is the outer axis of both operands, so a thread takes outer products of vectors. The
    grid is (tiles of the gates' columns, tiles of the source's, directions * splits). With
    heads, `result.k` is the source's width, and only each column's window is computed. The source
    has the dtype of the format's data.
    """
    half_source, size, tile_k = form.data_dtype, form.itemsize, form.block
    zeros, ratio = zeros_of(form, tile), size // form.data_bytes
    copiers = tile.threads // tile_k  # the threads that copy one row of K
    gate_bytes, source_bytes = tile.rows * size, tile.columns * size
    # On the tensor cores, eight lanes read two vectors from each of four rows at once.
    pitch = gate_bytes + source_bytes + (2 * VECTOR if products else LINE)

    def own() -> tuple[list[Any], list[Any]]:
        """The byte offsets of this thread's vectors, in the gates and in the source."""
        thread, down = ptx.thread_index(), tile.threads // ACROSS
        if products:
            (quad, lane), (row, column) = quad_and_lane(thread), warp_corner(tile)
            turns = range(0, tile.each * size, VECTOR)
            return (
                [row * size + quad * VECTOR + QUADS * byte for byte in turns],
                [(column + lane * tile.each) * size + byte for byte in turns],
            )
        return (
            [thread // ACROSS * VECTOR + byte for byte in range(0, gate_bytes, down * VECTOR)],
            [thread % ACROSS * VECTOR + byte for byte in range(0, source_bytes, ACROSS * VECTOR)],
        )

    def entry(line: Any, row: Any) -> Any:
        """Where the table has the addresses of a row of K. It holds two groups of lines."""
        return (line % (2 * copiers) * tile_k + row) * VECTOR + STAGES * tile_k * pitch

    @unrolled
    def find_rows(operands: Any, line: int) -> None:
        """Each thread enters one row in the table, for the group that starts with this line."""
        batch, source, diff_gates, _, direction, first, stop = operands
        index = first + line * tile_k + ptx.thread_index()
        step, row = split_index(batch, direction, index)
        address, at = live_row(source, row, step, index < stop), entry(line, ptx.thread_index())
        ptx.store_shared(at, address)
        ptx.store_shared(
            at + 8, ptx.select(address != 0, at_step(diff_gates, direction, step, row.rank), 0)
        )

    @unrolled
    def copy_rows(source: SequenceRef, columns: int, line: int, stage: int) -> None:
        thread, (down, across, _) = ptx.thread_index(), ptx.block_index()
        row, byte, stride = thread // copiers, thread % copiers * VECTOR, copiers * VECTOR
        address, gates = (ptx.load_shared(np.int64, entry(line, row) + word) for word in (0, 8))
        at, first = stage + row * pitch + byte, down * gate_bytes + byte
        for offset in range(0, gate_bytes, stride):
            exists = (gates != 0) & ptx.below(first + offset, columns * size)
            ptx.start_copy(
                VECTOR, at + offset, gates + first + offset, ptx.select(exists, VECTOR, 0)
            )
        first, offsets = (
            across * (source_bytes // ratio) + byte,
            range(0, source_bytes // ratio, stride),
        )
        copies = [(at + (gate_bytes + offset), address, first + offset) for offset in offsets]
        copy_vectors(form, half_source, copies, source.width * (size // ratio))

    @device
    def fetch(operands: Any, line: int, stage: int) -> None:
        copy_rows(operands[1], operands[3], line, stage)
        if line & (copiers - 1) == 0:
            find_rows(operands, line + copiers)

    def load(half: str, row: Any, offsets: list[Any]) -> list[Any]:
        return [e for o in offsets for e in form.load_shared_reals(half, row + o, form.per_vector)]

    @unrolled
    def multiply(acc: Any, stage: int) -> Any:
        gate_offsets, source_offsets = own()
        source_offsets = [offset // ratio for offset in source_offsets]
        for k in range(tile_k):
            gates = load("", stage + k * pitch, gate_offsets)
            inputs = load(half_source, stage + k * pitch + gate_bytes, source_offsets)
            acc = tuple(
                tuple(map(ptx.fma, [gate] * tile.each, inputs, totals))
                for gate, totals in zip(gates, acc, strict=True)
            )
        return acc

    @unrolled
    def multiply_on_tensor_cores(acc: Any, stage: int) -> Any:
        """A lane takes every fourth row of K. A quad loads `count` neighbouring columns of the
        source, and gives one to each `mma.sync`. So a lane's results are neighbouring columns too,
        and can be stored as vectors."""
        (quad, lane), count = quad_and_lane(ptx.thread_index()), tile.each // 2
        rows = [stage + (lane + k) * pitch for k in range(0, tile_k, QUAD)]
        offset = (warp_corner(tile)[1] + quad * count) * form.data_bytes + gate_bytes
        gates = [load("", row, own()[0]) for row in rows]
        inputs = [form.load_shared_reals(half_source, row + offset, count) for row in rows]
        left, right = (
            [ptx.round_factors(products, values) for values in zip(*by_k, strict=True)]
            for by_k in (gates, inputs)
        )
        by_tile = tuple(
            tuple(totals[i // 2 + i % 2 * count] for i in range(tile.each)) for totals in acc
        )
        by_tile = multiply_factors(products, by_tile, interleave(left), right)
        return tuple(totals[::2] + totals[1::2] for totals in by_tile)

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

    run = pipeline(fetch, multiply_on_tensor_cores if products else multiply, tile_k * pitch)

    @kernel((form, tile, products, has_heads), tile.threads, entry(2 * copiers - 1, tile_k))
    def weight_gradient(
        batch: Batch, source: SequenceRef, diff_gates: RingRef, splits: Splits, result: MatrixRef,
        heads: Heads,
    ) -> None:  # fmt: skip
        if is_off_diagonal(result, heads):
            return
        direction, first, stop, offset = find_split(batch, splits)
        operands = batch, source, diff_gates, result.columns, direction, first, stop
        if first < stop:
            find_rows(operands, 0)
        ptx.sync_threads()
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
