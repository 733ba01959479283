"""Numbers that emit LLVM IR when they are used. Unrolled functions compute with them."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
from llvmlite import ir

BOOL, WORD = ir.IntType(1), ir.IntType(64)
REALS: dict[Any, ir.Type] = {np.float32: ir.FloatType(), np.float64: ir.DoubleType()}
# The types of elements in memory. An int32 holds packed narrow values, or an int8 accumulator.
ELEMENTS = REALS | {
    np.int32: ir.IntType(32),
    np.uint16: ir.IntType(16),
    np.uint8: ir.IntType(8),
    np.int64: WORD,
}

BUILDER = ContextVar[ir.IRBuilder]("builder")  # set while an unrolled function is being emitted
builder = BUILDER.get


def lift(number: Any) -> IrValue:
    """A bool, an int or a NumPy scalar as a constant."""
    if isinstance(number, IrValue):
        return number
    if isinstance(number, int):
        return IrValue(ir.Constant(BOOL if isinstance(number, bool) else WORD, int(number)))
    return IrValue(ir.Constant(ELEMENTS[type(number)], number.item()))


def alike(first: Any, second: Any) -> tuple[ir.Value, ir.Value]:
    """Both values as IR of one type. The only promotion is from a bool to a 64-bit integer."""
    pair = lift(first), lift(second)
    if {value.type for value in pair} == {BOOL, WORD}:
        return builder().zext(pair[0].ir, WORD), builder().zext(pair[1].ir, WORD)
    return pair[0].ir, pair[1].ir


def _operator(
    on_integers: str, on_reals: str = "", swapped: bool = False
) -> Callable[..., IrValue]:
    def apply(self: IrValue, other: Any) -> IrValue:
        operands = alike(other, self) if swapped else alike(self, other)
        return IrValue(getattr(builder(), on_reals if self.is_real else on_integers)(*operands))

    return apply


def _comparison(symbol: str) -> Callable[..., Any]:
    def apply(self: IrValue, other: Any) -> IrValue:
        compare = builder().fcmp_ordered if self.is_real else builder().icmp_signed
        return IrValue(compare(symbol, *alike(self, other)))

    return apply


class IrValue:
    """A bool, a 64-bit integer or an element. `//` and `%` are for integers that are not negative.

    An integer is also tracked as `base + offset`. Accesses that share a base then share one
    register, with the offset in the instruction; LLVM would compute each address on its own.
    """

    __array_ufunc__ = None  # so that NumPy's scalars leave the operation to us

    def __init__(self, value: ir.Value, base: ir.Value | None = None, offset: int = 0) -> None:
        self.ir, self.base, self.offset = value, base or value, offset
        self.type = value.type
        self.is_real = not isinstance(value.type, ir.IntType)

    def __add__(self, other: Any) -> IrValue:
        total = _operator("add", "fadd")(self, other)
        if self.type == WORD and isinstance(other, int):
            return IrValue(total.ir, self.base, self.offset + other)
        if self.type == WORD == other.type and (offset := self.offset + other.offset):
            return IrValue(total.ir, builder().add(self.base, other.base), offset)
        return total

    def __mul__(self, other: Any) -> IrValue:
        product = _operator("mul", "fmul")(self, other)
        if self.offset and isinstance(other, int):
            return IrValue(product.ir, builder().mul(self.base, WORD(other)), self.offset * other)
        return product

    __radd__, __rmul__ = __add__, __mul__
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__ = __rand__ = _operator("and_")
    __or__ = __ror__ = _operator("or_")
    __xor__ = __rxor__ = _operator("xor")
    __rshift__ = _operator("ashr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __neg__(self) -> IrValue:
        return IrValue(builder().fsub(ir.Constant(self.type, -0.0), self.ir))

    def __bool__(self) -> bool:
        raise TypeError("an unrolled function cannot branch on a value: use ptx.select")
