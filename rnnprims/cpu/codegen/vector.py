"""The vocabulary of the generated kernels: values with operators, loads, stores and loops."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

from rnnprims.jit.intrinsics import declare
from rnnprims.runtime.records import Record, layout_of


class _Bfloat(ir.Type):
    """llvmlite has no such type. `BF16` is the only instance."""

    def __str__(self) -> str:
        return "bfloat"


BF16 = _Bfloat()
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
POINTER = ir.PointerType()
FLOATS = {"float32": ir.FloatType(), "float64": ir.DoubleType()}

Operand: TypeAlias = "Value | float"


def element_of(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def bits_of(kind: ir.Type) -> int:
    """The width of one element."""
    element = element_of(kind)
    if isinstance(element, ir.IntType):
        return element.width
    return {"half": 16, "float": 32, "double": 64}[str(element)]


def bytes_of(kind: ir.Type) -> int:
    return bits_of(kind) // 8 * getattr(kind, "count", 1)


def _mangled(kind: ir.Type) -> str:
    prefix = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return f"{prefix}{'i' if isinstance(element_of(kind), ir.IntType) else 'f'}{bits_of(kind)}"


def _operator(float_op: str, integer_op: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: self._binary(float_op, integer_op, other)


def _comparison(op: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: self.compare(op, other)


class Value:
    """A scalar, vector or pointer. Python numbers that meet one take its type.

    Floating-point operations carry no fast-math flags: what is written here is what is computed,
    in the same order in every tile, which is why results do not depend on the batch.
    """

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.ir = value
        self.type = value.type
        self.is_float = not isinstance(element_of(self.type), ir.IntType | ir.PointerType)

    def _wrap(self, value: ir.Value) -> Value:
        return Value(self.builder, value)

    def like(self, other: Operand) -> Value:
        """`other` in this value's type; in bytes, if this is a pointer."""
        if isinstance(other, Value):
            return other
        return constant(self.builder, I64 if self.type == POINTER else self.type, other)

    def _binary(self, float_op: str, integer_op: str, other: Operand) -> Value:
        emit = getattr(self.builder, float_op if self.is_float else integer_op)
        return self._wrap(emit(self.ir, self.like(other).ir))

    def __add__(self, other: Operand) -> Value:
        if self.type == POINTER:
            return self._wrap(self.builder.gep(self.ir, [self.like(other).ir], source_etype=I8))
        return self._binary("fadd", "add", other)

    __radd__ = __add__
    __sub__, __truediv__ = _operator("fsub", "sub"), _operator("fdiv", "")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __floordiv__, __mod__ = _operator("", "udiv"), _operator("", "urem")
    __and__, __or__, __xor__ = _operator("", "and_"), _operator("", "or_"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self._wrap(self.builder.fneg(self.ir)) if self.is_float else 0 - self

    def __abs__(self) -> Value:
        return self.apply("fabs")

    def compare(self, op: str, other: Operand) -> Value:
        """Signed for integers; false on NaN for floats."""
        emit = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self._wrap(emit(op, self.ir, self.like(other).ir))

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        typed = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(typed, Value)
        choices = typed.like(if_true).ir, typed.like(if_false).ir
        return self._wrap(self.builder.select(self.ir, *choices))

    def at_most(self, bound: Operand) -> Value:
        """min(self, bound), keeping a NaN in self. One instruction on x86."""
        return (self.like(bound) < self).select(bound, self)

    def at_least(self, bound: Operand) -> Value:
        return (self.like(bound) > self).select(bound, self)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """self * factor + addend, fused wherever the CPU can."""
        return self.apply("fmuladd", factor, addend)

    def apply(self, name: str, *others: Operand) -> Value:
        """An LLVM intrinsic whose arguments and result all have this value's type."""
        args = [self, *map(self.like, others)]
        return intrinsic(f"llvm.{name}.{_mangled(self.type)}", self.type, *args)

    def with_element(self, element: ir.Type) -> ir.Type:
        vector = isinstance(self.type, ir.VectorType)
        return ir.VectorType(element, self.type.count) if vector else element

    def convert(self, how: str, element: ir.Type) -> Value:
        """Lane by lane, with the LLVM cast named `how`."""
        return self._wrap(getattr(self.builder, how)(self.ir, self.with_element(element)))

    def view(self, kind: ir.Type) -> Value:
        """The same bits as another type."""
        return self._wrap(self.builder.bitcast(self.ir, kind))

    def splat(self, lanes: int) -> Value:
        empty = ir.Constant(ir.VectorType(self.type, lanes), ir.Undefined)
        first = self._wrap(self.builder.insert_element(empty, self.ir, I32(0)))
        return first.shuffle([0] * lanes)

    def lane(self, index: int) -> Value:
        return self._wrap(self.builder.extract_element(self.ir, I32(index)))

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Picks lanes from this vector followed by `other`."""
        mask = constant(self.builder, ir.VectorType(I32, len(lanes)), lanes).ir
        return self._wrap(self.builder.shuffle_vector(self.ir, (other or self).ir, mask))

    def fold(self, merge: Callable[[Value, Value], Value]) -> Value:
        """Merges the two halves of the lanes until one lane is left, which it gives."""
        if not (half := self.type.count // 2):
            return self.lane(0)
        return merge(self.shuffle(range(half)), self.shuffle(range(half, 2 * half))).fold(merge)

    def opaque(self, registers: str, pinned: bool = False) -> Value:
        """The same value, in a register of this class, with its origin hidden from LLVM. If it is
        `pinned`, it also stays on its side of a fence."""
        signature = ir.FunctionType(self.type, [self.type])
        return self._wrap(self.builder.asm(signature, "", f"={registers},0", [self.ir], pinned))

    def load(self, kind: ir.Type) -> Value:
        """Loads and stores assume no alignment."""
        return self._wrap(self.builder.load(self.ir, typ=kind, align=1))

    def load_first(self, kind: ir.VectorType, count: Value) -> Value:
        """Reads only so many lanes. The others are zero."""
        lanes = constant(self.builder, ir.VectorType(I32, kind.count), range(kind.count))
        mask = lanes < count.convert("trunc", I32).splat(kind.count)
        arguments = self, self._wrap(I32(1)), mask, constant(self.builder, kind, 0)
        return intrinsic(f"llvm.masked.load.{_mangled(kind)}.p0", kind, *arguments)

    def store(self, value: Value) -> None:
        self.builder.store(value.ir, self.ir, align=1)

    def prefetch(self) -> None:
        """Starts to fetch this line into the L2 cache. Any address is safe."""
        read, level_2, data = (self._wrap(I32(flag)) for flag in (0, 2, 1))
        intrinsic("llvm.prefetch.p0", ir.VoidType(), self, read, level_2, data)


def constant(builder: ir.IRBuilder, kind: ir.Type, number: float | Sequence[float]) -> Value:
    held = tuple(number) if isinstance(number, Sequence) else number
    return Value(builder, _shared_constant(kind, held, repr(held)))


@functools.lru_cache(1024)
def _shared_constant(kind: ir.Type, number: float | tuple[float, ...], _: str) -> ir.Constant:
    """llvmlite formats each new vector lane by lane, which would take most of an emitter's time.
    The number's text tells 0.0 from -0.0."""
    if isinstance(kind, ir.VectorType) and not isinstance(number, tuple):
        number = (number,) * kind.count
    return ir.Constant(kind, [*number] if isinstance(number, tuple) else number)


def concatenated(vectors: Sequence[Value]) -> Value:
    """Side by side, and then undefined lanes up to a power of two. Their sizes are such powers,
    and do not rise. LLVM computes no register that nothing reads."""
    while len(vectors) > 1:
        size = vectors[-1].type.count
        first = next(index for index, each in enumerate(vectors) if each.type.count == size)
        blank = Value(vectors[0].builder, ir.Constant(vectors[-1].type, ir.Undefined))
        pairs = zip(vectors[first::2], [*vectors[first + 1 :: 2], blank], strict=False)
        vectors = [*vectors[:first], *(a.shuffle(range(2 * size), b) for a, b in pairs)]
    return vectors[0]


def intrinsic(name: str, result: ir.Type, *args: Value) -> Value:
    builder = args[0].builder
    function = declare(builder, name, result, *(arg.type for arg in args))
    return Value(builder, builder.call(function, [arg.ir for arg in args]))


@dataclass
class Loop:
    """`carried` holds the values that enter an iteration. The body assigns those that leave it,
    and after the loop it holds the last of them."""

    index: Value
    carried: list[Value]


class Kernel:
    """A C function under construction, whose arguments are pointers and 64-bit integers."""

    def __init__(
        self, module: ir.Module, name: str, arguments: str, returns: ir.Type = None
    ) -> None:
        """`arguments` names them in order, with a star before each pointer. If it `returns` a
        value, set `result` to that."""
        kinds = [POINTER if word.startswith("*") else I64 for word in arguments.split()]
        function = ir.Function(module, ir.FunctionType(returns or ir.VoidType(), kinds), name)
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.args = [Value(self.builder, arg) for arg in function.args]
        self.result: Value | None = None
        self._returns = returns

    def __enter__(self) -> Kernel:
        return self

    def __exit__(self, *error: Any) -> None:
        self.builder.ret(self.result.ir) if self.result else self.builder.ret_void()

    def return_unless(self, condition: Value, result: int) -> None:
        with self.builder.if_then(self.builder.not_(condition.ir)):
            self.builder.ret(self._returns(result)) if self._returns else self.builder.ret_void()

    def field(self, record: type[Record], name: str, kind: ir.Type = POINTER) -> Value:
        """Of the record that the first argument points to."""
        return (self.args[0] + layout_of(record)[0][name].offset).load(kind)

    def constant(self, kind: ir.Type, number: float | Sequence[float]) -> Value:
        return constant(self.builder, kind, number)

    def local(self, nbytes: int) -> Value:
        """Room on the stack that starts at a line. Ask for it before the first branch."""
        room = self.builder.alloca(I8, nbytes)
        room.align, room.type = 64, POINTER
        return Value(self.builder, room)

    def fence(self, values: Sequence[Value] = (), registers: str = "") -> None:
        """No instruction, but LLVM may not move loads across it, which it does until it spills.
        With a class of `registers`, these values are computed before it too."""
        held = [value.ir for value in values if registers]
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in held])
        self.builder.asm(signature, "", f"{registers}," * len(held) + "~{memory}", held, True)

    def when(self, condition: Value) -> contextlib.AbstractContextManager:
        return self.builder.if_then(condition.ir)

    @contextlib.contextmanager
    def loop(
        self, start: Operand, stop: Value, step: int = 1, carried: Sequence[Value] = ()
    ) -> Iterator[Loop]:
        """Runs while the index is below `stop`. Afterwards the index is where it stopped."""
        builder = self.builder
        entering = [stop.like(start), *carried]
        before, body, after = builder.block, *(builder.append_basic_block() for _ in range(2))
        builder.cbranch((entering[0] < stop).ir, body, after)

        def merge() -> list[Value]:
            phis = [builder.phi(value.type) for value in entering]
            for phi, value in zip(phis, entering, strict=True):
                phi.add_incoming(value.ir, before)
            return [Value(builder, phi) for phi in phis]

        builder.position_at_end(body)
        inside = merge()
        loop = Loop(inside[0], inside[1:])
        yield loop
        leaving, last = [inside[0] + step, *loop.carried], builder.block
        builder.cbranch((leaving[0] < stop).ir, body, after)
        builder.position_at_end(after)
        outside = merge()
        for phis in (inside, outside):
            for phi, value in zip(phis, leaving, strict=True):
                phi.ir.add_incoming(value.ir, last)
        loop.index, loop.carried = outside[0], outside[1:]

    def strips(self, stop: Value, widths: Sequence[int]) -> Iterator[tuple[Value, int]]:
        """Covers range(stop) with a loop for each width in turn. Gives its index, and the width."""
        done = stop.like(0)
        for width in widths:
            with self.loop(done, stop - (width - 1), width) as loop:
                yield loop.index, width
            done = loop.index
