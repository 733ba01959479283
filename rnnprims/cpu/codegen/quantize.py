"""Row kernels of the int8 schemes. None reads or writes past the elements that it is given.

    quantize(target, source, count, scheme)      float32 to a quantized row for `Int8Dot`
    quantize_fixed, quantize_u8                  the same with the static scheme's scale and shift
    snap, encode, encode_add, decode             float32 or u8 rows, on the static scheme's grid

`scheme` is the address of the data scale and shift, as two float32.
"""

import math
from collections.abc import Callable

from llvmlite import ir

from rnnprims.conf.static import U8_MIDPOINT
from rnnprims.conf.target import Target
from rnnprims.cpu.codegen.dot import SCALE_BYTES, quantized_bias, quantized_type
from rnnprims.cpu.codegen.vector import FLOATS, I8, I32, Kernel, Value, bytes_of, intrinsic

_F32 = FLOATS["float32"]
_ARGUMENTS = "*target *source count *scheme"
_Convert = Callable[["_RowEmitter", Value, Value], Value]
_ROUNDER = 1.5 * 2.0**23  # adding it rounds to an integer, ties to even, held in the low bits


def emit_quantize(module: ir.Module, target: Target) -> None:
    for name in ("quantize", "quantize_fixed", "quantize_u8"):
        with Kernel(module, name, _ARGUMENTS) as kernel:
            getattr(_RowEmitter(kernel, target), name)()
    conversions: dict[str, tuple[ir.Type, ir.Type, _Convert]] = {
        "snap": (_F32, _F32, lambda row, value, _: row.decode(row.encode(value))),
        "decode": (I8, _F32, lambda row, level, _: row.decode(level.convert("uitofp", _F32))),
        "encode": (_F32, I8, lambda row, value, _: _byte(row.encode(value))),
        "encode_add": (_F32, I8, _encode_sum),
    }
    for name, (source, result, convert) in conversions.items():
        with Kernel(module, name, _ARGUMENTS) as kernel:
            _RowEmitter(kernel, target).map(source, result, 0, convert)


def _bits(value: Value) -> Value:
    return value.convert("bitcast", I32)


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
        self.stored, self.bias = quantized_type(target), quantized_bias(target)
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
        done = self.count.like(0)
        for lanes in (self.lanes, 4, 1):
            with self.kernel.loop(done, self.count - (lanes - 1), lanes) as loop:
                kind = ir.VectorType(source, lanes)
                value = (self.source + loop.index * bytes_of(source)).load(kind)
                address = self.target + offset + loop.index * bytes_of(result)
                address.store(convert(self, value, address))
            done = loop.index

    def _largest(self) -> Value:
        """The greatest magnitude. Compared as integers, a NaN is greater than any number."""
        done, largest = self.count.like(0), self.kernel.constant(I32, 0)
        for lanes in (self.lanes, 4, 1):
            start = [self.kernel.constant(ir.VectorType(I32, lanes), 0)]
            with self.kernel.loop(done, self.count - (lanes - 1), lanes, start) as loop:
                bits = (self.source + loop.index * 4).load(start[0].type) & 0x7FFFFFFF
                loop.carried = [bits.at_least(loop.carried[0])]
            reduced = intrinsic(f"llvm.vector.reduce.smax.v{lanes}i32", I32, loop.carried[0])
            done, largest = loop.index, largest.at_least(reduced)
        return largest.view(_F32)

    def _store_row(self, scale: Value, source: ir.Type, level_of: Callable[[Value], Value]) -> None:
        """`level_of` gives int32 values from -128 to 127."""
        self.target.store(scale)
        self.map(
            source, self.stored, SCALE_BYTES,
            lambda _, value, __: (level_of(value) + self.bias).convert("trunc", self.stored),
        )  # fmt: skip

    def quantize(self) -> None:
        # A row with a NaN or an infinity gets the scale NaN, and with it all of its sums.
        largest = self._largest()
        scale = (largest < math.inf).select(largest * (1 / 127), math.nan)
        factor = 127 / largest.at_least(1e-35)
        self._store_row(scale, _F32, lambda x: _bits(x.fma(factor.splat(x.type.count), _ROUNDER)))

    def quantize_fixed(self) -> None:
        scale = (self._largest() <= math.inf).select(1 / self.scheme.load(_F32), math.nan)
        self._store_row(scale, _F32, lambda x: _bits(self.encode(x) + _ROUNDER) - U8_MIDPOINT)

    def quantize_u8(self) -> None:
        scale = 1 / self.scheme.load(_F32)
        self._store_row(scale, I8, lambda level: level.convert("zext", I32) - U8_MIDPOINT)
