"""GEMM on packed weights: the loops around the micro-kernel, as in BLIS."""

from typing import NamedTuple

from rnnprims.conf import layout
from rnnprims.conf.plan import Gemm
from rnnprims.conf.target import LINE
from rnnprims.cpu.codegen.microkernel import MicroTile
from rnnprims.cpu.threading.team import balance, cut_off
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import call, local, word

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


class _Heights(NamedTuple):
    """Of the tiles in a block of rows. The first `n_tall` have `tall` rows, the others one less."""

    tiles: int
    tall: int
    n_tall: int
    prefetch_step: int


@jit
def run_gemm(
    gemm: Gemm, kernels: int, weights: int, a: Rows, c_in: Rows, c: Rows, extent: Extent
) -> None:
    """C = C_in + A B. C_in may be C, or one row with a stride of 0. B may be block-diagonal.
    `kernels` is a job's."""
    if not gemm.n_windows:
        _run_panels(gemm, kernels, weights, a, c_in, c, extent, 0)
        return
    first, last = extent.first, extent.last
    while first < last:
        window = gemm.windows[last - 1 if extent.descends else first]
        begin, end = max(window.first_panel, first), min(window.last_panel, last)
        part = Extent(extent.m, window.k if extent.k else 0, begin, end, extent.descends)
        _run_panels(gemm, kernels, weights, a, c_in, c, part, window.a_offset)
        first, last = (first, begin) if extent.descends else (end, last)


@jit
def run_narrow_gemm(
    gemm: Gemm, kernels: int, weights: int, a: Rows, c_in: Rows, c: Rows, extent: Extent, width: int
) -> None:
    """The same for a dense B, if only the first `width` bytes of a row of C are wanted."""
    m, k, first, last, _ = extent
    whole = last - (gemm.half_mr > 0 and first < last and width <= last * LINE - LINE // 2)
    _run_panels(gemm, kernels, weights, a, c_in, c, Extent(m, k, first, whole, 0), 0)
    if whole < last:
        half = local(Gemm, gemm)
        half.kernels, half.mr = gemm.half_kernels, gemm.half_mr
        _run_panels(half, kernels, weights, a, c_in, c, Extent(m, k, whole, last, 0), 0)


@jit
def _run_panels(
    gemm: Gemm,
    kernels: int,
    weights: int,
    a: Rows,
    c_in: Rows,
    c: Rows,
    extent: Extent,
    a_offset: int,
) -> None:
    """Blocks of MC rows, then of NC panels, then of KC. A sum goes through C unchanged from one
    block of K to the next, so it has the same bits however K is cut."""
    tile, panel_bytes = local(MicroTile), gemm.panel_bytes
    tile.a_stride, tile.a_step, tile.a_ahead = a.stride, gemm.a_step, gemm.a_ahead
    tile.c_stride, tile.panel_bytes, tile.a_offset = c.stride, panel_bytes, a_offset
    m_blocks = 1 if extent.m <= gemm.mc else ceil_div(extent.m, gemm.mc)
    for m_block in range(m_blocks):
        row, end = balance(extent.m, m_block, m_blocks)
        heights = _heights(gemm, end - row)
        nr, first, last = gemm.kernels[heights.tall - 1].nr, extent.first, extent.last
        nc = nr if gemm.nc < 2 * nr else gemm.nc // nr * nr
        kc = gemm.kc if heights.tiles > 1 else extent.k  # one tile reads each weight once
        tile.prefetch_step = heights.prefetch_step
        while first < last:
            panel, stop, first, last = cut_off(first, last, nc, extent.descends)
            tile.panels = stop - panel
            to_next = (-tile.panels if extent.descends else tile.panels) * panel_bytes
            if heights.tiles == 1 and panel_bytes > _LOOKAHEAD:
                to_next = _LOOKAHEAD
            source, block, k_left = c_in, 0, extent.k
            while block == 0 or k_left > 0:
                tile.k, k_left = min(kc, k_left), k_left - kc
                tile.a = a.address + a_offset + row * a.stride + block * gemm.kc_a_bytes
                tile.b = weights + gemm.b + panel * panel_bytes + block * gemm.kc_b_bytes
                tile.c_in = source.address + row * source.stride + panel * LINE
                tile.c, tile.c_in_stride = c.address + row * c.stride + panel * LINE, source.stride
                tile.prefetch = gemm.kc_b_bytes if k_left > 0 else to_next - block * gemm.kc_b_bytes
                _run_tiles(gemm, kernels, tile, heights)
                source, block = c, block + 1


@jit
def _heights(gemm: Gemm, rows: int) -> _Heights:
    """Nearly equal ones: with an MR of 6, 8 rows are better done as 4 + 4 than as 6 + 2."""
    if rows <= gemm.mr:
        return _Heights(1, rows, 1, LINE)
    tiles = ceil_div(rows, gemm.mr)
    tall = ceil_div(rows, tiles)
    return _Heights(tiles, tall, rows - tiles * (tall - 1), ceil_div(LINE, tiles))


@jit
def _run_tiles(gemm: Gemm, kernels: int, tile: MicroTile, heights: _Heights) -> None:
    """Runs the micro-kernel down one block of C. The top tile would wait for its weights to come
    from memory, so every tile prefetches a share of the next block's."""
    share = min(gemm.panel_bytes, gemm.kc_b_bytes) * heights.prefetch_step // LINE
    for index in range(heights.tiles):
        rows = heights.tall - (index >= heights.n_tall)
        call(word(kernels, gemm.kernels[rows - 1].function), tile)
        tile.a, tile.prefetch = tile.a + rows * tile.a_stride, tile.prefetch + share
        tile.a_ahead = 0  # all tiles share the lines of a transposed A
        tile.c_in, tile.c = tile.c_in + rows * tile.c_in_stride, tile.c + rows * tile.c_stride
