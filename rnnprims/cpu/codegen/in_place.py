"""The float32 micro-kernels for weights that are read in place, column by column.

They transpose blocks of 4 x 4 in registers. So each sum adds its terms in the order of the packed
kernels, and has their bits.
"""

from typing import Any

from llvmlite import ir

from rnnprims.conf.rnn import PAGE
from rnnprims.conf.target import LINE, Target
from rnnprims.cpu.codegen.microkernel import load_tile
from rnnprims.cpu.codegen.vector import FLOATS, POINTER, Kernel, Value

_F32, _COLUMNS = FLOATS["float32"], LINE // 4
_WAYS = 8


def emit_in_place(module: ir.Module, target: Target) -> None:
    """Defines `gemm_1` to `gemm_<MR>`."""
    lanes = min(target.vector_bytes // 4, 8)  # each needs an address, in a register
    for mr in range(1, len(target.tiles) + 1):
        with Kernel(module, f"gemm_{mr}", "*tile") as kernel:
            tile, width = load_tile(kernel), min(_COLUMNS, lanes * (2 if mr <= 2 else 1))
            done, stop = tile.k.like(0), tile.panels * _COLUMNS
            # Columns that lie whole pages apart share a set of L1, which cannot hold them all.
            if width > _WAYS:
                collides = (tile.k & (PAGE // 4 - 1)).compare("==", 0)
                with kernel.loop(0, collides.select(stop, 0), _WAYS) as columns:
                    _emit_columns(kernel, tile, mr, columns.index, lanes, _WAYS // lanes)
                done = columns.index
            with kernel.loop(done, stop, width) as columns:
                _emit_columns(kernel, tile, mr, columns.index, lanes, width // lanes)


def _emit_columns(
    kernel: Kernel, tile: Any, rows: int, first: Value, lanes: int, vectors: int
) -> None:
    """`rows` x `vectors` registers of C, from column `first`."""
    vector = ir.VectorType(_F32, lanes)
    places = [(v, i) for v in range(vectors) for i in range(rows)]
    columns = [
        [(tile.b + (first + v * lanes + lane) * 8).load(POINTER) for lane in range(lanes)]
        for v in range(vectors)
    ]

    # Short runs in so many places defeat the hardware's prefetcher. But the next panel's columns
    # lie end to end, so they are fetched in order, as fast as these are read.
    following = (tile.b + (first + _COLUMNS).at_most(tile.panels * _COLUMNS - 1) * 8).load(POINTER)
    bytes_per_k = 4 * lanes * vectors

    def in_c(matrix: Value, stride: Value) -> list[Value]:
        return [matrix + stride * i + (first + v * lanes) * 4 for v, i in places]

    def multiply_add(totals: list[Value], k: Value, count: int) -> None:
        blocks = [_transposed([column + k * 4 for column in each], count) for each in columns]
        for more in range(count):
            for i in range(rows):
                left = (tile.a + tile.a_stride * i + k * 4 + more * 4).load(_F32).splat(lanes)
                for v in range(vectors):
                    totals[v * rows + i] = left.fma(blocks[v][more], totals[v * rows + i])
        kernel.fence()

    done, totals = tile.k.like(0), [at.load(vector) for at in in_c(tile.c_in, tile.c_in_stride)]
    for step in (16, 4, 1):
        with kernel.loop(done, tile.k - (step - 1), step, totals) as loop:
            for more in range(0, step, 4):
                fetched = following + loop.index * bytes_per_k + more * bytes_per_k
                for offset in range(0, 4 * bytes_per_k if step == 16 else 0, LINE):
                    (fetched + offset).prefetch()
                multiply_add(loop.carried, loop.index + more, min(step, 4))
        done, totals = loop.index, loop.carried
    for address, total in zip(in_c(tile.c, tile.c_stride), totals, strict=True):
        address.store(total)


def _transposed(columns: list[Value], count: int) -> list[Value]:
    """For each of `count` values of k, which is 1 or 4, a vector with that of every column."""
    if count == 1:
        return [_joined([column.load(ir.VectorType(_F32, 1)) for column in columns])]
    quads = [column.load(ir.VectorType(_F32, 4)) for column in columns]
    a, b, c, d = (_joined(quads[lane::4]) for lane in range(4))

    def mixed(first: Value, second: Value, *picks: int) -> Value:
        """The same shuffle within each 128 bits. Picks from 4 on are of `second`."""
        lanes = len(columns)
        order = [start + p % 4 + p // 4 * lanes for start in range(0, lanes, 4) for p in picks]
        return first.shuffle(order, second)

    halves = [(mixed(a, b, *picks), mixed(c, d, *picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mixed(*half, *picks) for half in halves for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _joined(parts: list[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    low, high = _joined(parts[: len(parts) // 2]), _joined(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.type.count), high)
