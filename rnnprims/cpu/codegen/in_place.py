"""The float32 micro-kernels for weights that are read in place: see `layout`.

Each sum adds its terms in the order of the packed kernels, and has their bits. For that, those that
read by columns transpose blocks of 4 x 4 in registers. Those that read by rows keep C in memory,
and add a few whole rows of B to it at a time.
"""

import itertools
from typing import Any

from llvmlite import ir

from rnnprims.conf.blocking import BY_COLUMNS_MR
from rnnprims.conf.extents import PAGE
from rnnprims.conf.layout import RowGroup
from rnnprims.conf.target import LINE, Target
from rnnprims.cpu.codegen.microkernel import load_tile
from rnnprims.cpu.codegen.vector import FLOATS, I64, POINTER, Kernel, Value, concatenated
from rnnprims.runtime.records import layout_of

_F32, _COLUMNS = FLOATS["float32"], LINE // 4
_WAYS = 8  # of L1
_LAG = 128  # values of k


def emit_by_columns(module: ir.Module, target: Target) -> None:
    """Defines `gemm_1` to `gemm_<BY_COLUMNS_MR>`."""
    lanes = target.vector_bytes // 4
    for mr in range(1, BY_COLUMNS_MR + 1):
        with Kernel(module, f"gemm_{mr}", "*tile") as kernel:
            tile, width = load_tile(kernel), min(_COLUMNS, lanes * (2 if mr <= 2 else 1))
            done, stop = tile.k.like(0), tile.panels * _COLUMNS
            # Columns that lie whole pages apart share a set of L1, which cannot hold them all.
            # So take `_WAYS` at a time. One row has too few sums to hide their latency, so
            # it takes as many again, which lag behind in other sets.
            if width > _WAYS:
                collides = (tile.k & (PAGE // 4 - 1)).compare("==", 0) & (tile.k > 0)
                narrow, count = min(lanes, _WAYS), _WAYS * (2 if mr == 1 else 1)
                with kernel.loop(0, collides.select(stop, 0), count) as columns:
                    _emit_columns(kernel, tile, mr, columns.index, narrow, count // narrow, mr == 1)
                done = columns.index
            with kernel.loop(done, stop, width) as columns:
                _emit_columns(kernel, tile, mr, columns.index, lanes, width // lanes)


def _emit_columns(
    kernel: Kernel, tile: Any, rows: int, first: Value, lanes: int, vectors: int, lags: bool = False
) -> None:
    """`rows` x `vectors` registers of C, from column `first`. If it `lags`, K is whole pages, and
    the second half of the vectors is `_LAG` behind the first."""
    vector = ir.VectorType(_F32, lanes)
    places = [(v, i) for v in range(vectors) for i in range(rows)]
    columns = [
        [(tile.b + (first + v * lanes + lane) * 8).load(POINTER) for lane in range(lanes)]
        for v in range(vectors)
    ]

    # Short runs in so many places defeat the hardware's prefetcher. But the next panel's columns
    # lie end to end, so they are fetched in order, as fast as these are read.
    following = (tile.b + (first + _COLUMNS).at_most(tile.panels * _COLUMNS - 1) * 8).load(POINTER)
    bytes_per_k, every = 4 * lanes * vectors, [(v, 0) for v in range(vectors)]
    # Each pass has its end, its step, and its vectors with their lags.
    passes = [(tile.k, 4, every), (tile.k, 1, every)]
    if lags:
        early, late = every[: vectors // 2], [(v, _LAG) for v, _ in every[vectors // 2 :]]
        lead = tile.k.like(_LAG)
        passes = [(lead, 4, early), (tile.k, 4, early + late), (tile.k + lead, 4, late)]

    def in_c(matrix: Value, stride: Value) -> list[Value]:
        return [matrix + stride * i + (first + v * lanes) * 4 for v, i in places]

    done, totals = tile.k.like(0), [at.load(vector) for at in in_c(tile.c_in, tile.c_in_stride)]
    for stop, step, active in passes:
        with kernel.loop(done, stop - (step - 1), step, totals) as loop:
            if step == 4:
                for offset in range(0, 4 * bytes_per_k, LINE):
                    (following + loop.index * bytes_per_k + offset).prefetch()
            k, sums = loop.index * 4, loop.carried
            blocks = {
                v: _transposed([column + k + -4 * lag for column in columns[v]], step)
                for v, lag in active
            }
            for more, i, (v, lag) in itertools.product(range(step), range(rows), active):
                left = (tile.a + tile.a_stride * i + k + (more - lag) * 4).load(_F32).splat(lanes)
                sums[v * rows + i] = left.fma(blocks[v][more], sums[v * rows + i])
            kernel.fence()
        done, totals = loop.index, loop.carried
    for address, total in zip(in_c(tile.c, tile.c_stride), totals, strict=True):
        address.store(total)


def _transposed(columns: list[Value], count: int) -> list[Value]:
    """For each of `count` values of k, which is 1 or 4, a vector with that of every column."""
    if count == 1:
        return [concatenated([column.load(ir.VectorType(_F32, 1)) for column in columns])]
    quads = [column.load(ir.VectorType(_F32, 4)) for column in columns]
    a, b, c, d = (concatenated(quads[lane::4]) for lane in range(4))

    def mixed(first: Value, second: Value, *picks: int) -> Value:
        """The same shuffle within each 128 bits. Picks from 4 on are of `second`."""
        lanes = len(columns)
        order = [start + p % 4 + p // 4 * lanes for start in range(0, lanes, 4) for p in picks]
        return first.shuffle(order, second)

    halves = [(mixed(a, b, *picks), mixed(c, d, *picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mixed(*half, *picks) for half in halves for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def emit_by_rows(module: ir.Module, target: Target) -> None:
    """Defines `gemm_1` to `gemm_<MR>`, for a K of whole lines."""
    vector, (fields, size) = ir.VectorType(_F32, target.vector_bytes // 4), layout_of(RowGroup)
    line_kind = ir.VectorType(_F32, _COLUMNS)
    for mr in range(1, len(target.tiles) + 1):
        with Kernel(module, f"gemm_{mr}", "*tile") as kernel:
            tile = load_tile(kernel)
            with kernel.loop(0, tile.panels * LINE, LINE) as lines:
                for i in range(mr):
                    line = (tile.c_in + tile.c_in_stride * i + lines.index).load(line_kind)
                    (tile.c + tile.c_stride * i + lines.index).store(line)
            with kernel.loop(0, tile.k, _COLUMNS) as groups:
                first = tile.b + (groups.index >> (_COLUMNS.bit_length() - 1)) * size
                last = first + (tile.panels - 1) * tile.panel_bytes
                b = (first + fields["address"].offset).load(POINTER)
                stride, count = ((first + fields[n].offset).load(I64) for n in ("stride", "rows"))
                width = (tile.panels - 1) * LINE + (last + fields["width"].offset).load(I64)
                depths = 8 if mr == 1 else 4 if mr <= 3 else 2, 1  # A stays in registers
                for row, depth in kernel.strips(count, depths):
                    a = tile.a + (groups.index + row) * 4
                    _add_rows(kernel, tile, mr, a, b + stride * row, stride, depth, width, vector)


def _add_rows(
    kernel: Kernel, tile: Any, mr: int, a: Value, b: Value, stride: Value, depth: int, width: Value,
    vector: ir.VectorType,
) -> None:  # fmt: skip
    """C += (mr x depth of A) @ (depth rows of B, each `width` bytes)."""
    rows, done = [b + stride * j for j in range(depth)], width.like(0)
    results = [tile.c + tile.c_stride * i for i in range(mr)]
    scalars = [
        [(a + tile.a_stride * i + 4 * j).load(_F32) for j in range(depth)] for i in range(mr)
    ]
    ahead = stride * _COLUMNS  # to the same gate's next group
    for kind, step in ((vector, LINE), (ir.VectorType(_F32, 1), 4)):
        lefts = [[scalar.splat(kind.count) for scalar in each] for each in scalars]
        with kernel.loop(done, width - (step - 1), step) as loop:
            for row in rows if step == LINE else ():
                (row + loop.index + ahead).prefetch()
            for offset in range(0, step, 4 * kind.count):
                weights = [(row + loop.index + offset).load(kind) for row in rows]
                for result, each in zip(results, lefts, strict=True):
                    total = (address := result + loop.index + offset).load(kind)
                    for left, weight in zip(each, weights, strict=True):
                        total = left.fma(weight, total)
                    address.store(total)
        done = loop.index
