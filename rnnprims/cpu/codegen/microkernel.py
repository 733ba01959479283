"""The GEMM micro-kernels: one for each MR up to the target's. Each takes a `MicroTile`, and sets

    c[i, j] = c_in[i, j] + a[i, 0] b[0, j] + a[i, 1] b[1, j] + ...     (K products)

for MR rows i, and the columns j of some adjacent panels, NR panels at a time. The terms are added
one at a time in the order shown, whatever the tile, so a row's bits do not depend on the other
rows. What the operands hold, and how they are multiplied, is up to a `Dot`.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from llvmlite import ir

from rnnprims.conf.target import LINE
from rnnprims.cpu.codegen.dot import Dot
from rnnprims.cpu.codegen.vector import I64, POINTER, Kernel, Value, bytes_of
from rnnprims.runtime.records import Record, layout_of

_ADDRESSES = ("a", "b", "c_in", "c")


class MicroTile(Record):
    """Addresses need no alignment, and strides are in bytes."""

    a: int
    a_stride: int
    b: int  # the first panel
    panel_bytes: int
    k: int  # may be 0
    panels: int
    c_in: int  # may be c, or one row with a stride of 0
    c_in_stride: int
    c: int
    c_stride: int
    # A tile of three rows or more prefetches from so many bytes past the start of each panel,
    # and moves on by `prefetch_step` bytes for each line that it reads.
    prefetch: int
    prefetch_step: int
    a_offset: int = 0  # from the start of a's first row, where an integer row has its scale
    # A transposed a has its rows side by side, and this many bytes from one k to the next. Its
    # kernels prefetch no weights, but from `a_ahead` bytes past each k of a.
    a_step: int = 0
    a_ahead: int = 0


def load_tile(kernel: Kernel) -> Any:
    """The fields of the `MicroTile`, by name."""
    kinds = dict.fromkeys(layout_of(MicroTile)[0], I64) | dict.fromkeys(_ADDRESSES, POINTER)
    return SimpleNamespace(**{name: kernel.field(MicroTile, name, kinds[name]) for name in kinds})


def emit_gemm(module: ir.Module, dot: Dot, is_half: bool = False) -> None:
    """Defines `gemm_1` to `gemm_<MR>`, which may take only the first half of each panel."""
    tiles, vectors = dot.target.tiles, dot.vectors
    if is_half:
        tiles, vectors = (1,) * dot.target.half_mr, vectors // 2
    for mr, nr in enumerate(tiles, start=1):
        with Kernel(module, f"gemm_{mr}", "*tile") as kernel:
            tile = load_tile(kernel)
            emit = functools.partial(_emit_tile, kernel, dot, tile, mr, vectors)
            over_panels(kernel, tile.panels, nr, emit)


def over_panels(kernel: Kernel, panels: Value, nr: int, emit: Callable[[Value, int], None]) -> None:
    """Covers the panels with `emit(first, width)`: `nr` at a time, and then those that are left."""
    with kernel.loop(0, panels - (nr - 1), nr) as whole:
        emit(whole.index, nr)
    for width in range(1, nr):
        with kernel.when((panels - whole.index).compare("==", width)):
            emit(whole.index, width)


def _emit_tile(
    kernel: Kernel, dot: Dot, tile: Any, rows: int, vectors: int, first: Value, width: int
) -> None:
    """`rows` x `width` panels of C, from panel `first`, held in registers from `c_in` to `c`."""
    a_rows = [dot.row(tile, i) for i in range(rows)]
    panels = [tile.b + (first + panel) * tile.panel_bytes for panel in range(width)]
    # One accumulator for each (row, panel, vector of the panel's line).
    places = [(i, p, v) for i in range(rows) for p in range(width) for v in range(vectors)]
    if rows < width * vectors:
        # The smaller operand of a step stays in registers, and the larger passes through one.
        places.sort(key=lambda place: place[1:])

    def addresses(matrix: Value, stride: Value) -> list[Value]:
        origins = [matrix + first * LINE + stride * i for i in range(rows)]
        return [origins[i] + (p * LINE + v * dot.target.vector_bytes) for i, p, v in places]

    def accumulate(accumulators: list[Value], k: Value, more: int | None) -> list[Value]:
        """Adds the outer product of step `k + more`; k is even unless `more` is None."""
        lefts = functools.cache(lambda i: dot.left(tile, a_rows[i], k, more or 0))
        weights = functools.cache(lambda p, v: dot.weights(panels[p], v, k, more))
        updated = [
            dot.multiply_add(lefts(i), weights(p, v), total)
            for (i, p, v), total in zip(places, accumulators, strict=True)
        ]
        kernel.fence(updated, dot.registers)
        return updated

    accumulators = [dot.begin(address) for address in addresses(tile.c_in, tile.c_in_stride)]
    for address in addresses(tile.c, tile.c_stride)[::vectors] if dot.is_transposed else ():
        address.prefetch()
    # A tile that is flat or narrow does little in a step, so it is unrolled further.
    is_half = vectors < dot.vectors
    steps, unroll = dot.steps(tile.k), 4 if (width == 1 or rows <= 2) and not is_half else 2
    with kernel.loop(0, steps - (unroll - 1), unroll, accumulators) as body:
        for more in range(unroll):
            body.carried = accumulate(body.carried, body.index, more)
        if dot.is_transposed:
            for more in range(unroll):
                (tile.a + (body.index + more) * tile.a_step + tile.a_ahead).prefetch()
        elif is_half:  # it reads more of a than of b, so it fetches the next rows
            size = rows * bytes_of(dot.scalar)
            for offset in range(0, unroll * size, LINE):
                (tile.a + tile.a_stride * rows + body.index * size + offset).prefetch()
        elif rows > 2:  # flatter tiles are bound by their loads, so a prefetch gains them nothing
            pace = (tile.prefetch_step * dot.step_bytes) >> (LINE.bit_length() - 1)  # per step
            ahead = (panels[0] + tile.prefetch + body.index * pace).opaque("r")
            for panel in range(width):
                for line in range(max(unroll * dot.step_bytes // LINE, 1)):
                    (ahead + tile.panel_bytes * panel + line * LINE).prefetch()
    with kernel.loop(body.index, steps, 1, body.carried) as tail:
        tail.carried = accumulate(tail.carried, tail.index, None)
    matrices = addresses(tile.c_in, tile.c_in_stride), addresses(tile.c, tile.c_stride)
    for (i, p, v), total, source, result in zip(places, tail.carried, *matrices, strict=True):
        row = a_rows[i] + -kernel.field(MicroTile, "a_offset", I64)
        result.store(dot.finish(total, source, row, panels[p], v, tile.k))
