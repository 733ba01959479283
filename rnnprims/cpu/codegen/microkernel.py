"""The GEMM micro-kernels: one for each number of rows, up to the target's tallest tile.

    kernel(a, a_stride, b, panel_bytes, depth, panels, start, start_stride, c, c_stride,
           ahead, pace)

    c[i, j] = start[i, j] + a[i, 0] b[0, j] + a[i, 1] b[1, j] + ...     (`depth` products)

for each of the kernel's rows i, and the columns j of `panels` adjacent panels. Strides are in
bytes. `start` may be `c`, or one row with stride 0. `depth` may be 0. The terms are added one at
a time in the order shown, whatever the tile, so a row's bits do not depend on its neighbours.

While it works, a tall tile prefetches from `ahead` bytes past the start of each panel, moving
on by `pace` bytes for each line that it reads.
What the operands hold, and how they are multiplied, is up to a `Dot`.
"""

import functools

from llvmlite import ir

from rnnprims.conf.target import LINE
from rnnprims.cpu.codegen.dot import Dot
from rnnprims.cpu.codegen.vector import Kernel, Value

__all__: list[str] = []

_ARGUMENTS = "*a a_stride *b panel_bytes depth panels *start start_stride *c c_stride ahead pace"


def emit_gemm(module: ir.Module, dot: Dot) -> None:
    """Defines `gemm_1` to `gemm_m`."""
    for rows, widest in enumerate(dot.target.tiles, start=1):
        with Kernel(module, f"gemm_{rows}", _ARGUMENTS) as kernel:
            panels = kernel.args[5]
            with kernel.loop(0, panels - (widest - 1), widest) as whole:
                _emit_tile(kernel, dot, rows, whole.index, widest)
            for width in range(1, widest):
                with kernel.when((panels - whole.index).compare("==", width)):
                    _emit_tile(kernel, dot, rows, whole.index, width)


def _emit_tile(kernel: Kernel, dot: Dot, rows: int, first_panel: Value, width: int) -> None:
    """`rows` x `width` panels of the result, held in registers from `start` to `c`."""
    a, a_stride, b, panel_bytes, depth, _, start, start_stride, c, c_stride, ahead, pace = (
        kernel.args
    )
    a_rows = [dot.row(a, a_stride, i) for i in range(rows)]
    panels = [b + (first_panel + panel) * panel_bytes for panel in range(width)]
    # One accumulator for each (row, panel, vector of the panel's line).
    cells = [(i, p, v) for i in range(rows) for p in range(width) for v in range(dot.vectors)]
    if rows < width * dot.vectors:
        # The smaller operand of a step stays in registers, and the larger passes through one.
        cells.sort(key=lambda cell: cell[1:])

    def addresses(matrix: Value, stride: Value) -> list[Value]:
        origins = [matrix + first_panel * LINE + stride * i for i in range(rows)]
        return [origins[i] + (p * LINE + v * dot.target.vector_bytes) for i, p, v in cells]

    def accumulate(sums: list[Value], k: Value, more: int | None) -> list[Value]:
        """Adds the outer product of step `k + more`; k is even unless `more` is None."""
        lefts = functools.cache(lambda i: dot.left(a_rows[i], k, more or 0))
        weights = functools.cache(lambda p, v: dot.weights(panels[p], v, k, more))
        updated = [
            dot.multiply_add(lefts(i), weights(p, v), total)
            for (i, p, v), total in zip(cells, sums, strict=True)
        ]
        kernel.fence()
        return updated

    sums = [dot.begin(address) for address in addresses(start, start_stride)]
    # Flat tiles have short bodies, and wide ones are long enough as they are.
    steps, unroll = dot.steps(depth), 4 if width == 1 or rows <= 2 else 2
    with kernel.loop(0, steps - (unroll - 1), unroll, sums) as body:
        # Flatter tiles are bound by their loads, and read enough streams to fill the bus.
        # In the fullest wide tiles, a prefetch makes LLVM spill the sums.
        for panel in panels if rows > 2 and (width == 1 or len(cells) < 20) else ():
            fetched = panel + ahead + body.index * (pace * dot.step_bytes >> 6)
            for line in range(max(unroll * dot.step_bytes // LINE, 1)):
                (fetched + line * LINE).prefetch()
        for more in range(unroll):
            body.carried = accumulate(body.carried, body.index, more)
    with kernel.loop(body.index, steps, 1, body.carried) as tail:
        tail.carried = accumulate(tail.carried, tail.index, None)
    places = zip(addresses(start, start_stride), addresses(c, c_stride), strict=True)
    for (i, p, v), total, (source, result) in zip(cells, tail.carried, places, strict=True):
        result.store(dot.finish(total, source, a_rows[i], panels[p], v, depth))
