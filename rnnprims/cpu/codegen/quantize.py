"""Kernels that convert the operands of a GEMM. None reads past the elements that it is given.

    quantize_int8(target, source, count, scheme) float32 to a quantized row for `IntegerDot`
    quantize_int16                               the same
    quantize_fixed, quantize_u8                  the same with the static scheme's scale and shift
    snap, encode, encode_add, decode             float32 or u8 rows, on the static scheme's grid
    widen, narrow, narrow_add                    rows from and to a caller's bfloat16
    to_bfloat16, copy_bfloat16                   a row for `PairDot`, padded to an even length
    pair_lines(target, source, count, stride)    float32 lines to a `PairDot` panel, even in place
    pair_columns                                 the same to AMX's A: a row for each column

`scheme` is the address of the data scale and shift, as two float32.
"""

import functools
import math
import operator
from collections.abc import Callable

from llvmlite import ir

from rnnprims.conf.blocking import GRADIENT_ROW_BYTES
from rnnprims.conf.desc import INT16_NORM
from rnnprims.conf.static import U8_MIDPOINT
from rnnprims.conf.target import AMX_LINES, LINE, Target
from rnnprims.cpu.codegen.dot import SCALE_BYTES, IntegerDot
from rnnprims.cpu.codegen.rows import transposed
from rnnprims.cpu.codegen.vector import BF16, FLOATS, I8, I16, I32, Kernel, Value, bytes_of

_F32 = FLOATS["float32"]
_ARGUMENTS = "*target *source count *scheme"
_Combine = Callable[[Value, Value], Value]
_Round = Callable[[Value], Value]
_Convert = Callable[["_RowEmitter", Value, Value], Value]
_ROUNDER = 1.5 * 2.0**23  # adding it rounds to an integer, ties to even, held in the low bits


def emit_quantize(module: ir.Module, target: Target, native: bool = False) -> None:
    """`native` says that this machine has the target's instructions."""
    for name in ("quantize_int8", "quantize_int16", "quantize_fixed", "quantize_u8"):
        with Kernel(module, name, _ARGUMENTS) as kernel:
            getattr(_RowEmitter(kernel, target), name)()
    rounded = functools.partial(to_bfloat16, native=native and bool(target.bf16_dot))
    with Kernel(module, "to_bfloat16", _ARGUMENTS) as kernel:
        _RowEmitter(kernel, target).to_pairs(_F32, rounded)
    with Kernel(module, "copy_bfloat16", _ARGUMENTS) as kernel:
        _RowEmitter(kernel, target).to_pairs(I16, lambda bits: bits)
    with Kernel(module, "pair_lines", "*target *source count stride") as kernel:
        _pair_lines(kernel, rounded, *kernel.args)
    if target.has_amx:
        with Kernel(module, "pair_columns", "*target *source count stride") as kernel:
            _pair_columns(kernel, rounded, *kernel.args)
    conversions: dict[str, tuple[ir.Type, ir.Type, _Convert]] = {
        "snap": (_F32, _F32, lambda row, value, _: row.decode(row.encode(value))),
        "decode": (I8, _F32, lambda row, level, _: row.decode(level.convert("uitofp", _F32))),
        "encode": (_F32, I8, lambda row, value, _: _byte(row.encode(value))),
        "encode_add": (_F32, I8, _encode_sum),
        "widen": (I16, _F32, lambda _, bits, __: from_bfloat16(bits)),
        "narrow": (_F32, I16, lambda _, value, __: rounded(value)),
        "narrow_add": (
            _F32,
            I16,
            lambda _, value, y: rounded(from_bfloat16(y.load(value.with_element(I16))) + value),
        ),
    }
    for name, (source, result, convert) in conversions.items():
        with Kernel(module, name, _ARGUMENTS) as kernel:
            _RowEmitter(kernel, target).map(source, result, 0, convert)


def _pair_lines(kernel: Kernel, rounded: _Round, *arguments: Value) -> None:
    target, source, count, stride = arguments

    def line(index: Value) -> Value:
        (source + index * stride + 2 * LINE).prefetch()
        return rounded((source + index * stride).load(ir.VectorType(_F32, LINE // 4)))

    with kernel.loop(0, count - 1, 2) as pairs:
        pair = _interleaved(line(pairs.index), line(pairs.index + 1))
        (target + pairs.index * (LINE // 2)).store(pair)
    with kernel.when(pairs.index < count):
        pair = _interleaved(last := line(pairs.index), last.like(0))
        (target + pairs.index * (LINE // 2)).store(pair)


def _pair_columns(kernel: Kernel, rounded: _Round, *arguments: Value) -> None:
    """Pairs a block of lines, and transposes its 16 x 16 words."""
    target, source, count, stride = arguments
    paired, words = kernel.local(AMX_LINES * LINE), ir.VectorType(I32, AMX_LINES)
    with kernel.loop(0, count, 2 * AMX_LINES) as block:
        lines = (count - block.index).at_most(2 * AMX_LINES)
        _pair_lines(kernel, rounded, paired, source + block.index * stride, lines, stride)
        rows = [(paired + index * LINE).load(words) for index in range(AMX_LINES)]
        for index, row in enumerate(transposed(rows)):
            (target + index * GRADIENT_ROW_BYTES + block.index * 2).store(row)


def _interleaved(even: Value, odd: Value) -> Value:
    lanes = even.type.count
    return even.shuffle([lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)], odd)


def _bits(value: Value) -> Value:
    return value.convert("bitcast", I32)


def to_bfloat16(value: Value, native: bool) -> Value:
    """The 16 bits, rounded to nearest with ties to even. x86's own instruction flushes denormals,
    as its product does."""
    if native:
        return value.convert("fptrunc", BF16).convert("bitcast", I16)
    bits = _bits(value)
    rounded = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16
    return value.compare("==", value).select(rounded, 0x7FC0).convert("trunc", I16)


def from_bfloat16(bits: Value) -> Value:
    return (bits.convert("zext", I32) << 16).convert("bitcast", _F32)


def _byte(level: Value) -> Value:
    return _bits(level + _ROUNDER).convert("trunc", I8)


def _encode_sum(row: "_RowEmitter", value: Value, target: Value) -> Value:
    """Adds real values: adding quantized ones would count the shift twice."""
    first = target.load(value.with_element(I8)).convert("uitofp", _F32)
    return _byte(row.encode(row.decode(first) + value))


class _RowEmitter:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel = kernel
        self.lanes = 2 * target.vector_bytes // 4  # two registers narrow into one
        self.dot_for = functools.partial(IntegerDot, target, emulate=False)
        self.target, self.source, self.count, self.scheme = kernel.args

    def _parameter(self, index: int, like: Value) -> Value:
        return (self.scheme + 4 * index).load(_F32).splat(like.type.count)

    def encode(self, value: Value) -> Value:
        """The quantized value, still as a float, so that a NaN stays one."""
        scaled = value * self._parameter(0, value) + self._parameter(1, value)
        return scaled.at_least(0).at_most(255) + _ROUNDER - _ROUNDER

    def decode(self, level: Value) -> Value:
        return (level - self._parameter(1, level)) / self._parameter(0, level)

    def map(self, source: ir.Type, result: ir.Type, offset: int, convert: _Convert) -> None:
        """target[i] = convert(self, source[i], the address of target[i])."""
        for index, lanes in self.kernel.strips(self.count, (self.lanes, 8, 1)):
            value = (self.source + index * bytes_of(source)).load(ir.VectorType(source, lanes))
            address = self.target + offset + index * bytes_of(result)
            address.store(convert(self, value, address))

    def _reduce(self, kind: ir.Type, combine: _Combine, merge: _Combine) -> Value:
        """Combines the source into each lane, and then merges the lanes, in one fixed order."""
        done, results = self.count.like(0), []
        for lanes in (16, 4, 1):  # whatever the instruction set
            start = [self.kernel.constant(ir.VectorType(kind, lanes), 0)]
            with self.kernel.loop(done, self.count - (lanes - 1), lanes, start) as loop:
                loaded = (self.source + loop.index * 4).load(start[0].type)
                loop.carried = [combine(loop.carried[0], loaded)]
            done = loop.index
            results.append(loop.carried[0].fold(merge))
        return functools.reduce(merge, results)

    def _largest(self) -> Value:
        """The greatest magnitude. Compared as integers, a NaN is greater than any number."""
        bits = self._reduce(I32, lambda most, x: most.at_least(x & 0x7FFFFFFF), Value.at_least)
        return bits.view(_F32)

    def _store_row(
        self, scale: Value, source: ir.Type, level_of: Callable[[Value], Value], dtype: str = "int8"
    ) -> None:
        """The scale, and then the values of `level_of` as the products of `dtype` take them."""
        dot = self.dot_for(dtype)
        stored, bias = dot.operand.element, dot.bias
        self.target.store(scale)
        self.map(
            source, stored, SCALE_BYTES,
            lambda _, value, __: (level_of(value) + bias).convert("trunc", stored),
        )  # fmt: skip

    def quantize_int8(self) -> None:
        # A row with a NaN or an infinity gets the scale NaN, and with it all of its sums.
        largest = self._largest()
        scale = (largest < math.inf).select(largest * (1 / 127), math.nan)
        factor = 127 / largest.at_least(1e-35)
        self._store_row(scale, _F32, lambda x: _bits(x.fma(factor.splat(x.type.count), _ROUNDER)))

    def quantize_int16(self) -> None:
        # The row is brought to a greatest magnitude of 128 first, so that its squares are in range.
        largest = self._largest()
        unit = 128 / largest.at_least(1e-33)

        def add_square(total: Value, x: Value) -> Value:
            scaled = x * unit.splat(x.type.count)
            return scaled.fma(scaled, total)

        norm = self._reduce(_F32, add_square, operator.add).apply("sqrt")
        # Its norm becomes `INT16_NORM`, unless its greatest element would then leave int16.
        factor = unit * (INT16_NORM / norm).at_most(32767 / 128)
        scale = (largest < math.inf).select(1 / factor, math.nan)
        self._store_row(
            scale, _F32, lambda x: _bits(x.fma(factor.splat(x.type.count), _ROUNDER)), "int16"
        )

    def quantize_fixed(self) -> None:
        scale = (self._largest() <= math.inf).select(1 / self.scheme.load(_F32), math.nan)
        self._store_row(scale, _F32, lambda x: _bits(self.encode(x) + _ROUNDER) - U8_MIDPOINT)

    def quantize_u8(self) -> None:
        scale = 1 / self.scheme.load(_F32)
        self._store_row(scale, I8, lambda level: level.convert("zext", I32) - U8_MIDPOINT)

    def to_pairs(self, source: ir.Type, rounded: Callable[[Value], Value]) -> None:
        # Zeroes the second of the last pair. If the count is even, the row then overwrites it.
        (self.target + ((self.count - 1) | 1) * 2).store(self.kernel.constant(I16, 0))
        self.map(source, I16, 0, lambda _, value, __: rounded(value))
