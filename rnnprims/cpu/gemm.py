"""GEMM on packed weights: the loops around the micro-kernel, as in BLIS."""

from typing import NamedTuple

from rnnprims.conf import layout
from rnnprims.conf.plan import Gemm
from rnnprims.conf.target import LINE
from rnnprims.cpu.codegen.intrinsics import address_of, call, local
from rnnprims.cpu.codegen.microkernel import MicroTile
from rnnprims.cpu.jit import jit
from rnnprims.cpu.threading.team import balance

ceil_div = jit(layout.ceil_div)

_LOOKAHEAD = 2048  # bytes: what a tile reads while a line comes from main memory


class Rows(NamedTuple):
    """A row-major matrix: its first byte, and the bytes between rows."""

    address: int
    stride: int


class Extent(NamedTuple):
    """The part of a GEMM to compute: all `m` rows, and the panels from `first` to `last`."""

    m: int
    k: int  # the GEMM's, or 0 where A is known to be zero
    first: int
    last: int
    descends: int  # last panel first: every other step does, to begin with those still in the cache


@jit
def run_gemm(gemm: Gemm, weights: int, a: Rows, c_in: Rows, c: Rows, extent: Extent) -> None:
    """C = C_in + A B. C_in may be C, or one row with a stride of 0."""
    _run_panels(gemm, weights, a, c_in, c, extent, 0)


@jit
def run_iter_gemm(gemm: Gemm, weights: int, a: Rows, c_in: Rows, c: Rows, extent: Extent) -> None:
    """The same for a B that may be block-diagonal."""
    if not address_of(gemm.windows):
        _run_panels(gemm, weights, a, c_in, c, extent, 0)
        return
    first, last = extent.first, extent.last
    while first < last:
        window = gemm.windows[last - 1 if extent.descends else first]
        begin, end = max(window.first_panel, first), min(window.last_panel, last)
        part = Extent(extent.m, window.k if extent.k else 0, begin, end, extent.descends)
        _run_panels(gemm, weights, a, c_in, c, part, window.a_offset)
        first, last = (first, begin) if extent.descends else (end, last)


@jit
def _run_panels(
    gemm: Gemm, weights: int, a: Rows, c_in: Rows, c: Rows, extent: Extent, a_offset: int
) -> None:
    tile, panel_bytes = local(MicroTile), gemm.panel_bytes
    tile.a_stride, tile.c_in_stride, tile.c_stride = a.stride, c_in.stride, c.stride
    tile.k, tile.panel_bytes, tile.a_offset = extent.k, panel_bytes, a_offset
    m_blocks = 1 if extent.m <= gemm.mc else ceil_div(extent.m, gemm.mc)
    for m_block in range(m_blocks):
        first_row, last_row = balance(extent.m, m_block, m_blocks)
        # Tiles of nearly equal height: 8 rows are better done as 4 + 4 than as 6 + 2.
        tiles, mr, taller = 1, last_row - first_row, 0
        if mr > gemm.mr:
            tiles = ceil_div(mr, gemm.mr)
            mr, taller = divmod(mr, tiles)
        nr, remaining = gemm.kernels[mr - 1].nr, extent.last - extent.first
        nc, tile.prefetch_step = max(gemm.nc & -nr, nr), ceil_div(LINE, tiles)
        while remaining > 0:
            tile.panels = panels = min(nc, remaining)
            panel, remaining = extent.last - remaining, remaining - panels
            if extent.descends:
                panel = extent.first + remaining
            tile.b, row = weights + gemm.b + panel * panel_bytes, first_row
            # The first tile of rows would stall on weights from far away, so all tiles share in
            # fetching the next NC panels.
            tile.prefetch = (-panels if extent.descends else panels) * panel_bytes
            if tiles == 1 and panel_bytes > _LOOKAHEAD:
                tile.prefetch = _LOOKAHEAD
            for index in range(tiles):
                tile.a = a.address + a_offset + row * a.stride
                tile.c_in = c_in.address + row * c_in.stride + panel * LINE
                tile.c = c.address + row * c.stride + panel * LINE
                rows = mr + (index < taller)
                call(gemm.kernels[rows - 1].function, tile)
                tile.prefetch += panel_bytes * tile.prefetch_step // LINE
                row += rows
