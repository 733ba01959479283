"""What the executors need and Python lacks: records at addresses, calls, and the FPU mode.

An intrinsic is a function that emits IR. Its arguments and its result are 64-bit words: a record or
an executor stands for its address, and a record's class for its size.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from llvmlite import ir

from rnnprims.conf.target import ARM, host_cpu
from rnnprims.runtime.records import Record, Table

_R = TypeVar("_R")
_I1, _I8, _I32, WORD = (ir.IntType(bits) for bits in (1, 8, 32, 64))
_IS_X86 = host_cpu()[0].startswith("x86_64")
_IS_ARM = host_cpu()[0].startswith(ARM)

# For `compiler` to tell Numba of.
EXECUTORS: list[Callable[..., Any]] = []
INTRINSICS: list[tuple[Callable[..., Any], bool]] = []


def symbol_of(executor: Callable[..., Any]) -> str:
    return f"{executor.__module__}.{executor.__name__}"


def intrinsic(emit: Callable[..., Any], gives_record: bool = False) -> Any:
    """With `gives_record`, its result points to a record of the class of its first argument."""
    INTRINSICS.append((emit, gives_record))
    return emit


def declare(builder: ir.IRBuilder, name: str, result: ir.Type, *kinds: ir.Type) -> ir.Function:
    module = builder.module
    return module.globals.get(name) or ir.Function(module, ir.FunctionType(result, kinds), name)


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    return builder.call(declare(builder, name, result, *(arg.type for arg in args)), args)


def pointer_to(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type = WORD) -> ir.Value:
    return builder.inttoptr(address, kind.as_pointer())


class Words(Record):
    """Eight words, for a shape, for the arguments of a call, or for what a C function gives."""

    alignment = 64

    first: int


class _GivesRecord(Protocol):
    def __call__(self, record: type[_R], /, *words: object) -> _R: ...


class _GivesTable(Protocol):
    def __call__(self, record: type[_R], word: int, /) -> Table[_R]: ...


def _local(builder: ir.IRBuilder, size: ir.Constant, original: ir.Value | None = None) -> ir.Value:
    with builder.goto_entry_block():
        address = builder.ptrtoint(builder.alloca(WORD, size.constant // 8), WORD)
    if original is not None:
        copy_bytes(builder, address, original, size)
    return address


# local(Record) is uninitialised, and local(Record, original) a copy. It lies on the stack until the
# calling function returns.
local: _GivesRecord = intrinsic(_local, True)
at: _GivesRecord = intrinsic(lambda builder, size, address: address, True)
table_at: _GivesTable = intrinsic(lambda builder, size, address: address, True)
address_of: Callable[[object], int] = intrinsic(lambda builder, value: value)
size_of = address_of  # of a record's class


@intrinsic
def static_word(builder: ir.IRBuilder) -> ir.Value:
    """The address of a word that starts as 0, and lasts as long as the loaded module."""
    variable = ir.GlobalVariable(builder.module, WORD, builder.module.get_unique_name("static"))
    variable.initializer, variable.linkage = WORD(0), "internal"
    return builder.ptrtoint(variable, WORD)


def _reader(kind: ir.IntType) -> Any:
    """`read(table, index)` gives that element of an array of such signed integers."""

    def read(builder: ir.IRBuilder, table: ir.Value, index: ir.Value) -> ir.Value:
        element = builder.gep(pointer_to(builder, table, kind), [index])
        return builder.sext(builder.load(element, align=1), WORD)

    return intrinsic(read)


word, half_word, byte = map(_reader, (WORD, _I32, _I8))


@intrinsic
def set_word(builder: ir.IRBuilder, table: ir.Value, index: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.gep(pointer_to(builder, table), [index]), align=1)


@intrinsic
def call(builder: ir.IRBuilder, function: ir.Value, *args: ir.Value) -> ir.Value:
    """Calls the C function at this address. If that returns nothing, the result is garbage."""
    signature = ir.FunctionType(WORD, [WORD] * len(args))
    return builder.call(pointer_to(builder, function, signature), args)


@intrinsic
def copy_bytes(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, size: ir.Value) -> None:
    pointers = (pointer_to(builder, address, _I8) for address in (target, source))
    _call(builder, "llvm.memcpy.p0.p0.i64", ir.VoidType(), *pointers, size, _I1(0))


@intrinsic
def zero_bytes(builder: ir.IRBuilder, target: ir.Value, size: ir.Value) -> None:
    pointer = pointer_to(builder, target, _I8)
    _call(builder, "llvm.memset.p0.i64", ir.VoidType(), pointer, _I8(0), size, _I1(0))


@intrinsic
def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Starts to fetch this line into the L2 cache. Any address is safe."""
    read, level_2, data = map(_I32, (0, 2, 1))
    pointer = pointer_to(builder, address, _I8)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, read, level_2, data)


@intrinsic
def inverse_root(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """The bits of 1 / sqrt(count), as a double."""
    real = ir.DoubleType()
    root = _call(builder, "llvm.sqrt.f64", real, builder.sitofp(count, real))
    return builder.bitcast(builder.fdiv(real(1), root), WORD)


@intrinsic
def pause(builder: ir.IRBuilder) -> None:
    """Tells the core that this is a spin loop."""
    if _IS_X86:
        _call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif _IS_ARM:
        _call(builder, "llvm.aarch64.isb", ir.VoidType(), _I32(15))  # `yield` takes no time


@intrinsic
def swap_float_mode(builder: ir.IRBuilder, mode: ir.Value, is_x86: bool = _IS_X86) -> ir.Value:
    """Sets this thread's floating-point control word, and returns the old one."""
    if is_x86:
        slot = pointer_to(builder, _local(builder, WORD(8)), _I32)
        _call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
        old = builder.zext(builder.load(slot), WORD)
        builder.store(builder.trunc(mode, _I32), slot)
        _call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
        return old
    if _IS_ARM or _IS_X86:  # the latter compiles for Arm
        old = _call(builder, "llvm.aarch64.get.fpcr", WORD)
        _call(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)
        return old
    return mode


def float_mode(is_x86: bool) -> int:
    """Denormals flushed, rounding to nearest, no traps: in MXCSR, or in FPCR."""
    return 0x9FC0 if is_x86 else 1 << 24


KERNEL_FLOAT_MODE = float_mode(_IS_X86)


def c_function(name: str, returns_int: bool = False) -> Any:
    """A function of the C library or of CPython, by symbol: an address would not survive in the
    cache. Arguments are passed as words, which the 64-bit ABIs also accept for an int."""
    result = _I32 if returns_int else WORD
    return intrinsic(lambda builder, *args: builder.sext(_call(builder, name, result, *args), WORD))


malloc, free = c_function("malloc"), c_function("free")
