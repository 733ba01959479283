"""Small kernels on single rows and tiles. None touches a byte outside the elements it is given.

store(target, target_step, source, count)   target[i] = source[i]; the step is in bytes
add(target, target_step, source, count)     target[i] += source[i]; step 0 sums the source
sum(target, source, stride, rows, lines)    target[i] += the sum of column i of the source
dropout(row, count, seed, layer, step, index, threshold, scale)
copy_tile(target, source, source_stride)    as many lines as a line has elements
transpose_tile(target, source, source_stride)
"""

from collections.abc import Callable

from llvmlite import ir

from rnnprims.cells import dropout
from rnnprims.conf.target import LINE, Target
from rnnprims.cpu.codegen.microkernel import over_panels
from rnnprims.cpu.codegen.vector import FLOATS, I32, Kernel, Value, bytes_of


def emit_rows(module: ir.Module, target: Target, dtype: str) -> None:
    scalar = FLOATS[dtype]
    vector = ir.VectorType(scalar, target.vector_bytes // bytes_of(scalar))
    _emit_update(module, "store", vector, lambda target, value: value)
    _emit_update(module, "add", vector, lambda target, value: target.load(value.type) + value)
    _emit_sum(module, scalar)
    _emit_dropout(module, vector)
    _emit_copy_tile(module, scalar)
    _emit_transpose_tile(module, scalar)


def _emit_update(
    module: ir.Module, name: str, vector: ir.VectorType, combine: Callable[[Value, Value], Value]
) -> None:
    with Kernel(module, name, "*target target_step *source count") as kernel:
        target, step, source, count = kernel.args
        itemsize = bytes_of(vector.element)

        def update(index: Value, kind: ir.Type) -> None:
            address = target + index * step
            address.store(combine(address, (source + index * itemsize).load(kind)))

        whole = step.compare("==", itemsize).select(count - (vector.count - 1), 0)
        with kernel.loop(0, whole, vector.count) as body:
            update(body.index, vector)
        with kernel.loop(body.index, count) as tail:
            update(tail.index, vector.element)


def _emit_sum(module: ir.Module, scalar: ir.Type) -> None:
    with Kernel(module, "sum", "*target *source stride rows lines") as kernel:
        target, source, stride, rows, lines = kernel.args
        zeros = kernel.constant(ir.VectorType(scalar, LINE // bytes_of(scalar)), 0)

        def add_lines(first: Value, count: int) -> None:
            offsets = [first * LINE + index * LINE for index in range(count)]
            with kernel.loop(0, rows, 1, [zeros] * count) as loop:
                for index, offset in enumerate(offsets):
                    address = source + loop.index * stride + offset
                    (address + stride * 16).prefetch()
                    loop.carried[index] += address.load(zeros.type)
            for offset, total in zip(offsets, loop.carried, strict=True):
                (target + offset).store((target + offset).load(zeros.type) + total)

        over_panels(kernel, lines, 4, add_lines)


def _emit_dropout(module: ir.Module, vector: ir.VectorType) -> None:
    with Kernel(module, "dropout", "*row count seed layer step index threshold *scale") as kernel:
        row, count, seed, *position, threshold, scale = kernel.args
        words = (value.convert("trunc", I32) for value in (seed, seed >> 32, *position))
        key = dropout.row_key(*words)
        for index, lanes in kernel.strips(count, (vector.count, 1)):
            ramp = kernel.constant(ir.VectorType(I32, lanes), range(lanes))
            draws = dropout.draw(key.splat(lanes), index.convert("trunc", I32).splat(lanes) + ramp)
            kept = draws >= threshold.convert("trunc", I32).splat(lanes)
            factor = kept.select(scale.load(vector.element).splat(lanes), 0)
            address = row + index * bytes_of(vector.element)
            address.store(address.load(factor.type) * factor)


def _emit_copy_tile(module: ir.Module, scalar: ir.Type) -> None:
    with Kernel(module, "copy_tile", "*target *source source_stride") as kernel:
        target, source, stride = kernel.args
        line = ir.VectorType(scalar, LINE // bytes_of(scalar))
        for row in range(line.count):
            (target + row * LINE).store((source + stride * row).load(line))


def _emit_transpose_tile(module: ir.Module, scalar: ir.Type) -> None:
    """By quarters of half a line square."""
    with Kernel(module, "transpose_tile", "*target *source source_stride") as kernel:
        target, source, stride = kernel.args
        half = LINE // 2
        side = half // bytes_of(scalar)
        for down, across in ((0, 0), (1, 0), (0, 1), (1, 1)):
            corner = source + stride * (down * side) + across * half
            rows = [(corner + stride * i).load(ir.VectorType(scalar, side)) for i in range(side)]
            for i, row in enumerate(transposed(rows)):
                (target + ((across * side + i) * LINE + down * half)).store(row)


def transposed(rows: list[Value]) -> list[Value]:
    """A square of vectors, in log2(side) rounds of shuffles."""
    for level in range(len(rows).bit_length() - 1):
        rows = _swap_blocks(rows, 1 << level)
    return rows


def _swap_blocks(rows: list[Value], distance: int) -> list[Value]:
    """Exchanges the bit `distance` of each element's row number with that of its lane number."""
    side = len(rows)
    upper = [side + lane - distance if lane & distance else lane for lane in range(side)]
    return [
        rows[i - distance].shuffle([lane + distance for lane in upper], rows[i])
        if i & distance
        else rows[i].shuffle(upper, rows[i + distance])
        for i in range(side)
    ]
