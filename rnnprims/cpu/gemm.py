"""GEMM on packed weights: cuts rows and panels into calls of the micro-kernels."""

from typing import NamedTuple

from rnnprims.conf import layout
from rnnprims.conf.target import LINE
from rnnprims.cpu.codegen.intrinsics import call, word
from rnnprims.cpu.jit import helper
from rnnprims.cpu.records import Matrix

__all__: list[str] = []

ceil_div = helper(layout.ceil_div)


_LOOKAHEAD = 2048  # bytes: what a tile reads while a line comes from main memory


class Rows(NamedTuple):
    """A row-major matrix: its first byte, and the bytes between rows."""

    address: int
    stride: int


@helper
def matmul(
    matrix: Matrix,
    weights: int,
    a: Rows,
    rows: int,
    depth: int,
    first: int,
    last: int,
    start: Rows,
    c: Rows,
    backwards: bool,
) -> None:
    """c = start + a @ matrix, for the columns of panels `first` to `last`.

    `depth` is the matrix's, or 0 when a is known to be zero. Walking `backwards` on every other
    call begins with the panels that the last call left in the cache.
    """
    kernels = matrix.kernels
    row_blocks = 1 if rows <= matrix.row_block else ceil_div(rows, matrix.row_block)
    block_end = 0
    for row_block in range(row_blocks):
        block_start = block_end
        block_end = rows if row_blocks == 1 else rows * (row_block + 1) // row_blocks
        # Tiles of nearly equal height: 8 rows are better done as 4 + 4 than as 6 + 2.
        tiles, height, taller = 1, block_end - block_start, 0
        if height > kernels.max_rows:
            tiles = ceil_div(height, kernels.max_rows)
            height, taller = divmod(height, tiles)
        tile_panels = word(kernels.tile_panels, height - 1)  # a power of two
        sweep = max(matrix.sweep & -tile_panels, tile_panels)
        remaining, pace = last - first, ceil_div(LINE, tiles)
        while remaining > 0:
            panels = min(sweep, remaining)
            panel = first + remaining - panels if backwards else last - remaining
            remaining -= panels
            b = weights + matrix.offset + panel * matrix.panel_bytes
            # The first tile of rows would stall on weights from far away, so all tiles share in
            # fetching the next ones.
            ahead = (-panels if backwards else panels) * matrix.panel_bytes
            if tiles == 1 and matrix.panel_bytes > _LOOKAHEAD:
                ahead = _LOOKAHEAD
            row = block_start
            for tile in range(tiles):
                tall = height + (tile < taller)
                call(
                    word(kernels.by_rows, tall - 1),
                    a.address + row * a.stride,
                    a.stride,
                    b,
                    matrix.panel_bytes,
                    depth,
                    panels,
                    start.address + row * start.stride + panel * LINE,
                    start.stride,
                    c.address + row * c.stride + panel * LINE,
                    c.stride,
                    ahead + tile * (matrix.panel_bytes * pace >> 6),
                    pace,
                )
                row += tall
