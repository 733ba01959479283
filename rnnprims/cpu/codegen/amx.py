"""The GEMM micro-kernels on Intel's AMX, for bfloat16 pairs and for int8. They take a `MicroTile`.

AMX has eight tile registers of up to 16 lines. Sixteen lines of a panel are a tile of B as they
lie, so the packed weights are those of the vector kernels. A kernel holds four tiles of C: 2 x 2,
or 1 x 4 if it has at most 16 rows. Every row sums its terms in the same order, 16 lines at a time.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from rnnprims.conf.target import AMX_LINES, LINE
from rnnprims.cpu.codegen.dot import SCALE_BYTES, Dot, IntegerDot
from rnnprims.cpu.codegen.microkernel import load_tile, over_panels
from rnnprims.cpu.codegen.vector import I8, I16, I32, I64, Kernel, Operand, Value, intrinsic

_TILE_BYTES = AMX_LINES * LINE
_WORDS = ir.VectorType(I32, LINE // 4)
_N_TILES, _N_SUMS = 8, 4


def emit_amx_gemm(module: ir.Module, dot: Dot) -> None:
    """Defines `gemm_1` to `gemm_32`."""
    for height in (1, 2):
        with Kernel(module, f"tiles_{height}", "*tile rows") as kernel:
            _Emitter(kernel, dot, height).emit()
        for rows in range((height - 1) * AMX_LINES + 1, height * AMX_LINES + 1):
            with Kernel(module, f"gemm_{rows}", "*tile") as kernel:
                arguments = kernel.args[0], kernel.constant(I64, rows)
                intrinsic(f"tiles_{height}", ir.VoidType(), *arguments)


class _TileRegisters:
    """The tile registers. Register i has `rows[i]` lines."""

    def __init__(self, kernel: Kernel, dot: Dot, rows: list[Value]) -> None:
        self.kernel, self.dot, self.rows = kernel, dot, rows

    def _emit(self, name: str, *operands: Any) -> None:
        """Python's integers are the numbers of registers."""
        values = [self.kernel.constant(I8, x) if isinstance(x, int) else x for x in operands]
        intrinsic(f"llvm.x86.{name}", ir.VoidType(), *values)

    @contextlib.contextmanager
    def configured(self) -> Iterator[None]:
        """Other libraries expect to find their own configuration again, so it is put back."""
        kernel, ours, theirs = self.kernel, self.kernel.local(LINE), self.kernel.local(LINE)
        # The palette, each register's bytes in a line, and each register's lines.
        ours.store(kernel.constant(ir.VectorType(I16, 32), [1, *[0] * 7, *[LINE] * 8, *[0] * 16]))
        for index, rows in enumerate(self.rows):
            (ours + 48 + index).store(rows.convert("trunc", I8))
        self._emit("sttilecfg", theirs)
        self._emit("ldtilecfg", ours)
        yield
        self._emit("ldtilecfg", theirs)

    def load(self, tile: int, address: Value, stride: Operand, streams: bool = False) -> None:
        """`streams` marks data that is read once, so that it does not evict A from L1."""
        self._emit(
            "tileloaddt164" if streams else "tileloadd64", tile, address, address.like(stride)
        )

    def store(self, tile: int, address: Value, stride: Operand) -> None:
        self._emit("tilestored64", tile, address, address.like(stride))

    def zero(self, tile: int) -> None:
        self._emit("tilezero", tile)

    def multiply_add(self, c: int, a: int, b: int) -> None:
        self._emit("tdpbusd" if isinstance(self.dot, IntegerDot) else "tdpbf16ps", c, a, b)


class _EmulatedRegisters(_TileRegisters):
    """The same in memory, for a CPU without AMX."""

    @contextlib.contextmanager
    def configured(self) -> Iterator[None]:
        self.registers = [self.kernel.local(_TILE_BYTES) for _ in range(_N_TILES)]
        yield

    def load(self, tile: int, address: Value, stride: Operand, streams: bool = False) -> None:
        _copy_lines(self.kernel, self.registers[tile], LINE, address, stride, self.rows[tile])

    def store(self, tile: int, address: Value, stride: Operand) -> None:
        _copy_lines(self.kernel, address, stride, self.registers[tile], LINE, self.rows[tile])

    def zero(self, tile: int) -> None:
        _zero_lines(self.kernel, self.registers[tile], self.rows[tile])

    def multiply_add(self, c: int, a: int, b: int) -> None:
        dot, kernel = self.dot, self.kernel
        kind = dot.accumulator if isinstance(dot, IntegerDot) else dot.vector
        with kernel.loop(0, self.rows[c]) as row, kernel.loop(0, self.rows[b]) as k:
            total = self.registers[c] + row.index * LINE
            left = (self.registers[a] + row.index * LINE + k.index * 4).load(kind.element)
            weights = (self.registers[b] + k.index * LINE).load(getattr(dot, "operand", kind))
            total.store(dot.multiply_add(left.splat(kind.count), weights, total.load(kind)))


def _copy_lines(
    kernel: Kernel, target: Value, target_stride: Operand, source: Value, stride: Operand,
    count: Value,
) -> None:  # fmt: skip
    with kernel.loop(0, count) as line:
        (target + line.index * target_stride).store((source + line.index * stride).load(_WORDS))


def _zero_lines(kernel: Kernel, target: Value, count: Value) -> None:
    with kernel.loop(0, count) as line:
        (target + line.index * LINE).store(kernel.constant(_WORDS, 0))


class _Emitter:
    """A kernel whose rows take `height` tiles. The registers hold C, then A, then B."""

    def __init__(self, kernel: Kernel, dot: Dot, height: int) -> None:
        self.kernel, self.dot, self.height, self.width = kernel, dot, height, _N_SUMS // height
        self.tile, self.rows = load_tile(kernel), kernel.args[1]
        self.is_integer = isinstance(dot, IntegerDot)
        full = self.rows.like(AMX_LINES)
        of_a = [*[full] * (height - 1), self.rows - (height - 1) * AMX_LINES]
        of_c = [rows for rows in of_a for _ in range(self.width)]
        rows = [*of_c, *of_a, *[full] * (_N_TILES - _N_SUMS - height)]
        self.tiles = (_EmulatedRegisters if dot.emulate else _TileRegisters)(kernel, dot, rows)
        self.a = self.tile.a + SCALE_BYTES * self.is_integer
        lines = dot.steps(self.tile.k)
        self.whole, self.rest = lines & -AMX_LINES, lines & (AMX_LINES - 1)
        # The lines beyond the last whole tile are copied here, and padded with zeros.
        self.a_rest, self.b_rest = (kernel.local(n * _TILE_BYTES) for n in (height, self.width))
        self.sums = kernel.local(height * _TILE_BYTES * self.is_integer)

    def emit(self) -> None:
        kernel = self.kernel
        with self.tiles.configured():
            with kernel.when(self.rest > 0):
                _zero_lines(kernel, self.b_rest, self.rows.like(self.width * AMX_LINES))
                with kernel.loop(0, self.rows) as row:
                    words = self.a + row.index * self.tile.a_stride + self.whole * 4
                    (self.a_rest + row.index * LINE).store(words.load_first(_WORDS, self.rest))
            over_panels(kernel, self.tile.panels, self.width, self._emit_panels)

    def _emit_panels(self, first: Value, width: int) -> None:
        kernel, tile, tiles = self.kernel, self.tile, self.tiles
        panels = [tile.b + (first + p) * tile.panel_bytes for p in range(width)]
        lines = [panel + self.dot.header for panel in panels]
        rests = [self.b_rest + p * _TILE_BYTES for p in range(width)]
        for rest, start in zip(rests, lines, strict=True):
            _copy_lines(kernel, rest, LINE, start + self.whole * LINE, LINE, self.rest)
        for p in range(width):
            for i, total in self._sums_of(p):
                if self.is_integer:
                    tiles.zero(total)
                else:
                    c_in = tile.c_in + tile.c_in_stride * (i * AMX_LINES) + (first + p) * LINE
                    tiles.load(total, c_in, tile.c_in_stride)
        with kernel.loop(0, self.whole, AMX_LINES) as k:
            b = [start + k.index * LINE for start in lines]
            self._multiply(self.a + k.index * 4, tile.a_stride, b)
        with kernel.when(self.rest > 0):
            self._multiply(self.a_rest, self.rows.like(LINE), rests)
        for p, panel in enumerate(panels):
            c, stride = (
                (self.sums, LINE)
                if self.is_integer
                else (tile.c + (first + p) * LINE, tile.c_stride)
            )
            for i, total in self._sums_of(p):
                tiles.store(total, c + stride * (i * AMX_LINES), stride)
            if self.is_integer:
                self._scale(panel, (first + p) * LINE)

    def _sums_of(self, panel: int) -> list[tuple[int, int]]:
        """Each tile of rows, and its register of C."""
        return [(i, i * self.width + panel) for i in range(self.height)]

    def _multiply(self, a: Value, a_stride: Value, b: list[Value]) -> None:
        """The CPU does not rename tile registers, so B rotates through the spare ones."""
        first_b = _N_SUMS + self.height
        for p, address in enumerate(b):
            weights = first_b + p % (_N_TILES - first_b)
            self.tiles.load(weights, address, LINE, streams=True)
            for i, total in self._sums_of(p):
                if p == 0:
                    self.tiles.load(_N_SUMS + i, a + a_stride * (i * AMX_LINES), a_stride)
                self.tiles.multiply_add(total, _N_SUMS + i, weights)

    def _scale(self, panel: Value, column: Value) -> None:
        """From one panel's integer sums to C."""
        tile = self.tile
        with self.kernel.loop(0, self.rows) as row:
            total = (self.sums + row.index * LINE).load(_WORDS)
            c_in = tile.c_in + row.index * tile.c_in_stride + column
            start = tile.a + (row.index * tile.a_stride - tile.a_offset)
            result = self.dot.finish(total, c_in, start, panel, 0, tile.k)
            (tile.c + row.index * tile.c_stride + column).store(result)
