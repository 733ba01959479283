"""The GEMM micro-kernels: one for each number of rows, up to the target's tallest tile.

    kernel(a, a_stride, b, panel_bytes, depth, panels, start, start_stride, c, c_stride, ahead)

    c[i, j] = start[i, j] + a[i, 0] b[0, j] + a[i, 1] b[1, j] + ...     (`depth` products)

for each of the kernel's rows i, and the columns j of `panels` adjacent panels. Strides are in
bytes. `start` may be `c`, or one row with stride 0. `depth` may be 0. The terms are added one at
a time in the order shown, whatever the tile, so a row's bits do not depend on its neighbours.

While it works, the kernel prefetches one line from `ahead` onward for every `UNROLL` values of k.
"""

from llvmlite import ir

from rnnprims.cpu.codegen.vector import FLOATS, Kernel, Value, bytes_of
from rnnprims.target import LINE, Target

__all__: list[str] = []

UNROLL = 4
_ARGUMENTS = "*a a_stride *b panel_bytes depth panels *start start_stride *c c_stride *ahead"


def emit_gemm(module: ir.Module, target: Target, dtype: str, a_is_panel: bool) -> None:
    """Defines `gemm_1` to `gemm_m`. With `a_is_panel`, a[i, k] is element i of line k."""
    for rows, widest in enumerate(target.tiles, start=1):
        with Kernel(module, f"gemm_{rows}", _ARGUMENTS) as kernel:
            tile = _Tile(kernel, target, dtype, rows, a_is_panel)
            panels = kernel.args[5]
            with kernel.loop(0, panels - (widest - 1), widest) as whole:
                tile.emit(whole.index, widest)
            for width in range(1, widest):
                with kernel.when((panels - whole.index).compare("==", width)):
                    tile.emit(whole.index, width)


class _Tile:
    """Emits rows x panels of the result, held in registers from `start` to `c`."""

    def __init__(
        self, kernel: Kernel, target: Target, dtype: str, rows: int, a_is_panel: bool
    ) -> None:
        self.kernel = kernel
        self.scalar = FLOATS[dtype]
        itemsize = bytes_of(self.scalar)
        self.vector = ir.VectorType(self.scalar, target.vector_bytes // itemsize)
        self.line = range(0, LINE, target.vector_bytes)  # the vectors of one line
        a, a_stride = kernel.args[:2]
        self.a_rows = [a + (i * itemsize if a_is_panel else a_stride * i) for i in range(rows)]
        self.a_step = LINE if a_is_panel else itemsize

    def emit(self, first_panel: Value, width: int) -> None:
        kernel = self.kernel
        _, _, b, panel_bytes, depth, _, start, start_stride, c, c_stride, ahead = kernel.args
        panels = [b + (first_panel + panel) * panel_bytes for panel in range(width)]

        def addresses(matrix: Value, stride: Value) -> list[Value]:
            rows = [matrix + first_panel * LINE + stride * i for i in range(len(self.a_rows))]
            return [r + (p * LINE + v) for r in rows for p in range(width) for v in self.line]

        sums = [address.load(self.vector) for address in addresses(start, start_stride)]
        with kernel.loop(0, depth - (UNROLL - 1), UNROLL, sums) as body:
            if len(self.a_rows) > 2:  # flatter tiles are bound by their loads as it is
                (ahead + body.index * (LINE // UNROLL)).prefetch()
            for k in range(UNROLL):
                body.carried = self._accumulate(body.carried, panels, body.index, k)
        with kernel.loop(body.index, depth, 1, body.carried) as tail:
            tail.carried = self._accumulate(tail.carried, panels, tail.index, 0)
        for address, total in zip(addresses(c, c_stride), tail.carried, strict=True):
            address.store(total)

    def _accumulate(self, sums: list[Value], panels: list[Value], k: Value, more: int) -> list:
        """Adds the outer product of column `k + more` of a and that row of b."""
        lines = [panel + k * LINE + more * LINE for panel in panels]
        weights = [(line + offset).load(self.vector) for line in lines for offset in self.line]
        totals = iter(sums)
        updated = []
        for row in self.a_rows:
            a = (row + k * self.a_step + more * self.a_step).load(self.scalar)
            spread = a.splat(self.vector.count)
            updated += [spread.fma(weight, next(totals)) for weight in weights]
        return updated
