"""A block's tile of a GEMM, which it computes in registers.

It walks along K one cache line at a time, while asynchronous copies fill the next few lines into
shared memory. Given the dtype of its `products`, it rounds the factors as it reads them from there,
and multiplies them on the tensor cores.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rnnprims.conf.blocking import ACROSS, GemmTile
from rnnprims.conf.target import LINE
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import device, unrolled
from rnnprims.cuda.codegen.ptx import VECTOR, WARP
from rnnprims.cuda.kernels.formats import NumberFormat
from rnnprims.cuda.kernels.warps import QUAD, QUADS, interleave, multiply_factors, quad_and_lane

STAGES = 4
_QUARTERS = LINE // VECTOR  # the threads that copy one line


class MatrixRef(NamedTuple):
    """A packed matrix of each direction. Its sizes are in elements."""

    address: int
    direction_stride: int
    panel_bytes: int
    k: int
    columns: int


def copy_vectors(
    form: NumberFormat,
    half: str,
    copies: list[tuple[Any, Any, Any]],
    row_bytes: Any,
    when: Any = True,
) -> None:
    """Starts each (target, row, offset) of `copies`: a vector of one of the caller's rows, padded
    with zeros. The address 0 stands for a row of zeros. A row need only be aligned to its elements,
    which are reals or of the 16-bit dtype `half`."""
    size, bits = (
        form.itemsize,
        functools.reduce(operator.or_, (row for _, row, _ in copies), row_bytes),
    )

    def exists(row: Any, offset: Any) -> Any:
        return (row != 0) & ptx.below(offset, row_bytes)

    def whole() -> tuple[()]:
        for target, row, offset in copies:
            ptx.start_copy(VECTOR, target, row + offset, ptx.select(exists(row, offset), VECTOR, 0))
        return ()

    def by_elements() -> tuple[()]:
        for target, row, offset in copies:
            if half:  # an asynchronous copy needs four bytes, so these go through registers
                offsets = (offset + byte for byte in range(0, VECTOR, 2))
                reals = [ptx.load_half(half, row + at, exists(row, at)) for at in offsets]
                ptx.store_shared_vector(target, ptx.round_factors(half, reals))
            for byte in range(0, 0 if half else VECTOR, size):
                valid = ptx.select(exists(row, offset + byte), size, 0)
                ptx.start_copy(size, target + byte, row + offset + byte, valid)
        return ()

    ptx.branch(when & (bits % VECTOR == 0), whole, ())
    ptx.branch(when & (bits % VECTOR != 0), by_elements, ())


def pipeline(
    fetch: Callable[..., None], multiply: Callable[..., Any], stage_bytes: int
) -> Callable[..., Any]:
    """A device function that adds `lines` lines of K to `acc`, while it fetches the next ones."""
    wait = unrolled(lambda: ptx.wait_for_copies(STAGES - 2))

    @device
    def run(acc: Any, operands: Any, lines: int) -> Any:
        ahead = 0
        while ptx.below(ahead, lines + STAGES - 1):
            is_filling = ptx.below(ahead, STAGES - 1)
            if not is_filling:
                wait()
                ptx.sync_threads()  # the next line has arrived, and the last one's stage is free
            if ptx.below(ahead, lines):
                fetch(operands, ahead, (ahead & (STAGES - 1)) * stage_bytes)
            ptx.commit_copies()
            ahead += 1
            if not is_filling:
                acc = multiply(acc, (ahead & (STAGES - 1)) * stage_bytes)
        return acc

    return run


def zeros_of(form: NumberFormat, tile: GemmTile) -> Callable[[], Any]:
    return unrolled(lambda: ((form.zero,) * tile.each,) * tile.each)


def warp_corner(tile: GemmTile) -> tuple[Any, Any]:
    """On the tensor cores, warps lie two across. This is the first row and column of this one."""
    warp = ptx.thread_index() // WARP
    return warp // 2 * (QUADS * tile.each), warp % 2 * (QUAD * tile.each)


class RowsByMatrix:
    """Rows times a matrix. Both have K innermost, so a thread takes dot products.

    `run(acc, (rows, columns, k), lines)` takes the addresses of this thread's `copied_rows` and
    `copied_columns`, where 0 stands for zeros. The matrix is packed, unless it is read `in_place`.
    For int8, the rows are quantized already. `half_rows` is their dtype if they have 16 bits. Such
    rows or weights take half the room, and any `products` must be of their type.
    """

    def __init__(
        self, form: NumberFormat, tile: GemmTile, products: str = "", in_place: bool = False,
        half_rows: str = "",
    ) -> None:  # fmt: skip
        k_itemsize = 1 if form.is_int8 else form.itemsize
        row_ratio, ratio = (2 if half else 1 for half in (half_rows, form.half_weights))
        # Shared memory serves eight lanes' vectors at once. They lie in eight lines, which padding
        # puts in different banks. On the tensor cores they are contiguous, so need no padding.
        row_pitch, pitch = (LINE // r + VECTOR * (not products) for r in (row_ratio, ratio))
        self.tile, self.products, self.k_itemsize = tile, products, k_itemsize
        row_itemsize, weight_bytes = k_itemsize // row_ratio, form.weight_bytes
        first_column = tile.rows * row_pitch
        stage_bytes = first_column + tile.columns * pitch
        self.shared_bytes, copiers = STAGES * stage_bytes, tile.threads // _QUARTERS

        @unrolled
        def fetch(operands: Any, line: int, stage: int) -> None:
            (rows, columns, k), thread = operands, ptx.thread_index()
            byte, first = thread % _QUARTERS * VECTOR, thread // _QUARTERS

            def copies(addresses: Any, start: int, pitch: int, ratio: int) -> Any:
                """With whether this thread has any: a narrow line takes fewer threads."""
                at, offset = stage + first * pitch + byte + start, line * (LINE // ratio) + byte
                found = [(at + i * copiers * pitch, a, offset) for i, a in enumerate(addresses)]
                return found, ratio == 1 or byte < LINE // ratio

            found, when = copies(rows, 0, row_pitch, row_ratio)
            # A row of int8 is padded to whole vectors.
            row_bytes = (k + (VECTOR - 1)) // VECTOR * VECTOR if form.is_int8 else k * row_itemsize
            copy_vectors(form, half_rows, found, row_bytes, when)
            found, when = copies(columns, first_column, pitch, ratio)
            if in_place:
                copy_vectors(form, form.half_weights, found, k * weight_bytes, when)
            for at, column, offset in found * (not in_place):
                source = column + (form.weights_at(0, 0, offset) - form.weights_at(0, 0, 0))
                ptx.start_copy(VECTOR, at, source, ptx.select(column != 0, VECTOR, 0), when)

        @unrolled
        def multiply(acc: Any, stage: int) -> Any:
            rows, columns = self.own(0, 0)

            def load_row(row: Any, k: int) -> Any:
                at = stage + row * row_pitch + k * ratio * VECTOR // row_ratio
                if form.is_int8:
                    return ptx.load_shared_vector(form.stored, at)
                return form.load_shared_reals(half_rows, at, ratio * form.per_vector)

            def load_column(column: Any, k: int) -> Any:
                at = stage + first_column + column * pitch + k * VECTOR
                return form.widen(ptx.load_shared_vector(form.stored, at))

            for k in range(_QUARTERS // ratio):
                left = [load_row(row, k) for row in rows]
                weights = [load_column(column, k) for column in columns]
                acc = tuple(
                    tuple(map(form.dot, weights, [operand] * tile.each, totals))
                    for operand, totals in zip(left, acc, strict=True)
                )
            return acc

        @unrolled
        def multiply_on_tensor_cores(acc: Any, stage: int) -> Any:
            (quad, lane), (_, first) = quad_and_lane(ptx.thread_index()), warp_corner(tile)

            def factors(line: Any, half: str) -> Any:
                if half:
                    at = stage + line + lane * (VECTOR // 2)
                    return [ptx.load_shared(np.int32, at + byte) for byte in (0, 4)]
                vector = ptx.load_shared_vector(form.real, stage + line + lane * VECTOR)
                return ptx.round_factors(products, vector)

            left = [factors(row * row_pitch, half_rows) for row in self.own(0, 0)[0]]
            columns = (first + quad + c for c in range(0, QUAD * tile.each, QUADS))
            right = [factors(first_column + c * pitch, form.half_weights) for c in columns]
            return multiply_factors(products, acc, interleave(left), right)

        self.run = pipeline(fetch, multiply_on_tensor_cores if products else multiply, stage_bytes)

    def copied_rows(self, first: Any) -> list[Any]:
        """The rows whose addresses `run` needs from this thread."""
        return self._copied(first, self.tile.rows)

    def copied_columns(self, first: Any) -> list[Any]:
        return self._copied(first, self.tile.columns)

    def _copied(self, first: Any, count: int) -> list[Any]:
        offsets = range(0, count, self.tile.threads // _QUARTERS)
        return [first + ptx.thread_index() // _QUARTERS + offset for offset in offsets]

    def own(self, first_row: Any, first_column: Any) -> tuple[list[Any], list[Any]]:
        """The rows and the columns of this thread's accumulators."""
        thread, tile = ptx.thread_index(), self.tile
        if self.products:
            (quad, lane), (row, column) = quad_and_lane(thread), warp_corner(tile)
            row, column = first_row + row + quad, first_column + column + 2 * lane
            return (
                [row + QUADS * i for i in range(tile.each)],
                [column + (i // 2 * QUADS + i % 2) for i in range(tile.each)],
            )
        return (
            [first_row + thread // ACROSS + r for r in range(0, tile.rows, tile.threads // ACROSS)],
            [first_column + thread % ACROSS + c for c in range(0, tile.columns, ACROSS)],
        )
