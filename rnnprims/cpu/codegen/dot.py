"""How a micro-kernel loads and multiplies its operands: one `Dot` for each dtype of weights.

A kernel advances in *steps* of one or a few values of k. In each it takes a vector of weights for
every few columns, and the matching elements of a row of a, spread over all lanes.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from rnnprims.conf.desc import INTEGER_DTYPES
from rnnprims.conf.layout import INTEGER_HEADER
from rnnprims.conf.target import LINE, Target
from rnnprims.cpu.codegen.vector import (
    BF16,
    FLOATS,
    I8,
    I16,
    I32,
    Value,
    bytes_of,
    constant,
    intrinsic,
)

SCALE_BYTES = 4  # a quantized row starts with its float32 scale


class Dot:
    """Weights and rows of the same floating-point type. A micro-kernel calls:

        steps(K)                                  how many steps cover K
        row(tile, i)                              the address of row i of a
        begin(c_in)                               an accumulator's first value
        left(tile, row, k, more)                  that row's elements for step `k + more`
        weights(panel, vector, k, more)           one vector of the panel for that step
        multiply_add(left, weights, total)
        finish(total, c_in, row, panel, ...)      the vector to store in c

    `more` is a constant of the unrolled loop, in which k is even. `weights` gets None for it in
    the loop's tail, where k may be odd.
    """

    step_bytes = LINE  # of one panel
    header = 0  # the bytes of a panel before its first step
    is_transposed = False

    def __init__(self, target: Target, emulate: bool, dtype: str = "float32") -> None:
        """With `emulate`, plain IR stands in for what this machine lacks."""
        self.target, self.emulate = target, emulate
        # The accumulators' register class, if each step's fence must pin them. Only AVX-512's
        # tiles need that.
        self.registers = "v" if target.vector_bytes == LINE and not emulate else ""
        self.scalar = FLOATS[dtype]
        self.lanes = target.vector_bytes // bytes_of(self.scalar)
        self.vector = ir.VectorType(self.scalar, self.lanes)
        self.vectors = LINE // target.vector_bytes  # in one line of the result

    def steps(self, k_size: Value) -> Value:
        return k_size

    def row(self, tile: Any, index: int) -> Value:
        return (tile.a + tile.a_stride * index).opaque("r")  # or LLVM recomputes it every step

    def left(self, tile: Any, row: Value, k: Value, more: int) -> Value:
        size = bytes_of(self.scalar)
        return (row + k * size + more * size).load(self.scalar).splat(self.lanes)

    def weights(self, panel: Value, vector: int, k: Value, more: int | None) -> Value:
        return self._load(panel, vector, k, more, self.vector)

    def _load(self, start: Value, vector: int, k: Value, more: int | None, kind: ir.Type) -> Value:
        offset = (more or 0) * self.step_bytes + vector * bytes_of(kind)
        return (start + k * self.step_bytes + offset).load(kind)

    def begin(self, c_in: Value) -> Value:
        return c_in.load(self.vector)

    def multiply_add(self, left: Value, weights: Value, total: Value) -> Value:
        return left.fma(weights, total)

    def finish(
        self, total: Value, c_in: Value, row: Value, panel: Value, vector: int, k_size: Value
    ) -> Value:
        return total


class TransposedDot(Dot):
    """For weight gradients. a[i, k] is element i of a line of gate gradients in row k.

    K is one block of many, so its products are summed on their own and then added to c_in.
    """

    is_transposed = True

    def begin(self, c_in: Value) -> Value:
        return constant(c_in.builder, self.vector, 0)

    def finish(self, total: Value, c_in: Value, *others: object) -> Value:
        return total + c_in.load(self.vector)

    def row(self, tile: Any, index: int) -> Value:
        return tile.a + index * bytes_of(self.scalar)

    def left(self, tile: Any, row: Value, k: Value, more: int) -> Value:
        return (row + (k + more) * tile.a_step).load(self.scalar).splat(self.lanes)


class Float16Dot(Dot):
    step_bytes = LINE // 2

    def weights(self, panel: Value, vector: int, k: Value, more: int | None) -> Value:
        half = self._load(panel, vector, k, more, ir.VectorType(I16, self.lanes))
        if self.target.name == "portable":
            return self._widen_by_hand(half.convert("zext", I32))
        return half.convert("bitcast", ir.HalfType()).convert("fpext", self.scalar)

    def _widen_by_hand(self, half: Value) -> Value:
        """For finite values. A denormal is read with an implied leading one, which is then
        subtracted; so no float32 denormal arises, to be flushed."""
        magnitude = (half & 0x7FFF) << 13
        normal = (magnitude + ((127 - 15) << 23)).view(self.vector)
        denormal = (magnitude + ((127 - 14) << 23)).view(self.vector) - 2.0**-14
        value = (magnitude < (1 << 23)).select(denormal, normal)
        return (value.view(half.type) | ((half >> 15) << 31)).view(self.vector)


class Bfloat16Dot(Dot):
    """bfloat16 weights, widened for float32 products. A 32-bit word holds a column's weights for an
    even k and the next, so a shift widens the first and a mask the second."""

    step_bytes = LINE // 2

    def weights(self, panel: Value, vector: int, k: Value, more: int | None) -> Value:
        kind = ir.VectorType(I32, self.lanes)
        if more is None:
            pair = self._load(panel, vector, k & -2, 0, kind)
            shift = (((k & 1) ^ 1) << 4).convert("trunc", I32).splat(self.lanes)
            return ((pair << shift) & -0x10000).view(self.vector)
        pair = self._load(panel, vector, k, more & -2, kind)
        return (pair & -0x10000 if more & 1 else pair << 16).view(self.vector)


class PairDot(Dot):
    """Products of bfloat16, summed in float32. A word of either operand holds two adjacent k, and
    is loaded as if it were one float32."""

    def __init__(self, target: Target, emulate: bool) -> None:
        super().__init__(target, emulate)
        self.pairs = ir.VectorType(BF16, 2 * self.lanes)

    def steps(self, k_size: Value) -> Value:
        return (k_size + 1) >> 1

    def multiply_add(self, left: Value, weights: Value, total: Value) -> Value:
        if self.emulate:
            return _out_of_line(self._widened, left, weights, total)
        name = {
            "vdpbf16ps": "llvm.x86.avx512bf16.dpbf16ps.512",
            "bfdot": "llvm.aarch64.neon.bfdot.v4f32.v8bf16",
        }[self.target.bf16_dot]
        return intrinsic(name, self.vector, total, weights.view(self.pairs), left.view(self.pairs))

    def _widened(self, left: Value, weights: Value, total: Value) -> Value:
        a, b = (each.convert("bitcast", I32) for each in (left, weights))
        for x, y in ((a & -0x10000, b & -0x10000), (a << 16, b << 16)):
            total = x.view(self.vector).fma(y.view(self.vector), total)
        return total


class TransposedPairDot(PairDot, TransposedDot):
    """For weight gradients."""


class IntegerDot(Dot):
    """c = c_in + (sum of products of quantized values) * (the row's scale * the column's scale).

    The sum is exact. For int8, `vpmaddubsw`, the usual choice on AVX2, saturates at 16 bits, so
    without a dot-product instruction the weights are widened and go through `vpmaddwd`. At a large
    MR that costs nothing: both forms are limited to two multiplications a cycle.
    """

    header = INTEGER_HEADER

    def __init__(self, target: Target, dtype: str, emulate: bool) -> None:
        super().__init__(target, emulate)
        on_int16 = target.int8_dot.replace("vpdpbusd", "vpdpwssd")
        on_int16 = "smlal" if "aarch64" in target.needs else on_int16
        self.instruction = target.int8_dot if dtype == "int8" else on_int16
        self.weight = I8 if dtype == "int8" else I16
        # A row's quantized values are stored four bytes to a step. `vpdpbusd` wants them unsigned.
        stored = I8 if self.instruction in ("vpdpbusd", "sdot") else I16
        self.bias = 128 if self.instruction == "vpdpbusd" else 0
        self.group = 32 // stored.width
        self.step_bytes = LINE // 4 * self.group * bytes_of(self.weight)
        self.accumulator = ir.VectorType(I32, self.lanes)
        self.operand = ir.VectorType(stored, self.lanes * self.group)

    def steps(self, k_size: Value) -> Value:
        return (k_size + (self.group - 1)) >> (self.group.bit_length() - 1)

    def left(self, tile: Any, row: Value, k: Value, more: int) -> Value:
        return (row + k * 4 + (SCALE_BYTES + more * 4)).load(I32).splat(self.lanes)

    def weights(self, panel: Value, vector: int, k: Value, more: int | None) -> Value:
        kind = ir.VectorType(self.weight, self.operand.count)
        values = self._load(panel + self.header, vector, k, more, kind)
        if self.instruction == "smlal" and not self.emulate:  # which takes one k at a time
            return values.shuffle([0, 2, 4, 6, 1, 3, 5, 7])
        return values.convert("sext", self.operand.element)

    def begin(self, c_in: Value) -> Value:
        return constant(c_in.builder, self.accumulator, 0)

    def multiply_add(self, left: Value, weights: Value, total: Value) -> Value:
        """Sums are opaque, or LLVM regroups them, which keeps many products alive and spills."""
        bits, a = 8 * self.target.vector_bytes, left.view(self.operand)
        if self.emulate:
            return _out_of_line(self._plain, a, weights, total)
        if self.instruction == "smlal":
            for k in range(2):
                factors = weights.shuffle(range(4 * k, 4 * k + 4)), a.shuffle([k] * 4)
                product = intrinsic("llvm.aarch64.neon.smull.v4i32", self.accumulator, *factors)
                total = (total + product).opaque("w", pinned=True)
            return total
        if self.instruction == "plain":
            total = self._plain(a, weights, total)
            return total.opaque("w") if self.target.name == "neon" else total
        if self.instruction == "vpmaddwd":
            name = {256: "llvm.x86.avx2.pmadd.wd", 512: "llvm.x86.avx512.pmaddw.d.512"}[bits]
            return (total + intrinsic(name, self.accumulator, a, weights)).opaque("v")
        if self.instruction in ("vpdpbusd", "vpdpwssd"):
            name = f"llvm.x86.avx512.{self.instruction}.{bits}"
            return intrinsic(name, self.accumulator, total, left, weights.view(self.accumulator))
        return intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", self.accumulator, total, a, weights)

    def _plain(self, a: Value, weights: Value, total: Value) -> Value:
        wide = a.convert("zext" if self.bias else "sext", I32)
        products = wide * weights.convert("sext", I32)
        for first in range(self.group):
            total = total + products.shuffle(range(first, self.operand.count, self.group))
        return total

    def finish(
        self, total: Value, c_in: Value, row: Value, panel: Value, vector: int, k_size: Value
    ) -> Value:
        header = panel + vector * self.target.vector_bytes
        if bias := self.bias:
            total = total - (k_size > 0).select((header + LINE).load(self.accumulator) * bias, 0)
        scale = row.load(self.scalar).splat(self.lanes) * header.load(self.vector)
        return total.convert("sitofp", self.scalar).fma(scale, c_in.load(self.vector))


def _out_of_line(body: Callable[..., Value], *args: Value) -> Value:
    """Emits `body` once for the module. Repeated in every tile, it takes a minute to compile."""
    module, result = args[0].builder.module, args[-1].type
    if body.__name__ not in module.globals:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        function = ir.Function(module, signature, body.__name__)
        function.linkage = "internal"
        builder = ir.IRBuilder(function.append_basic_block())
        builder.ret(body(*(Value(builder, arg) for arg in function.args)).ir)
    return intrinsic(body.__name__, result, *args)


def dot_for(target: Target, weights_dtype: str, emulate: bool, transposed: bool = False) -> Dot:
    """`weights_dtype` may also be "pairs", for bfloat16 on both sides."""
    if weights_dtype == "pairs":
        return (TransposedPairDot if transposed else PairDot)(target, emulate)
    if transposed:
        return TransposedDot(target, emulate, weights_dtype)
    if weights_dtype in INTEGER_DTYPES:
        return IntegerDot(target, weights_dtype, emulate)
    narrow = {"float16": Float16Dot, "bfloat16": Bfloat16Dot}.get(weights_dtype)
    return narrow(target, emulate) if narrow else Dot(target, emulate, weights_dtype)
