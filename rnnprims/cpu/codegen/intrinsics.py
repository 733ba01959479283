"""What the executors need and Python lacks: records at addresses, calls, atomics, the FPU mode."""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.extending import NativeValue, intrinsic, models, register_model, typeof_impl, unbox

from rnnprims.conf.target import host_cpu

__all__: list[str] = []

_R = typing.TypeVar("_R")
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_IS_X86 = host_cpu()[0].startswith("x86_64")
_IS_ARM = host_cpu()[0].startswith(("aarch64", "arm64"))


@typing.dataclass_transform(kw_only_default=True)
class RecordClass(type):
    """Makes each class a dataclass, and lets compiled code name it as a type."""

    def __init__(cls, *arguments: Any) -> None:
        super().__init__(*arguments)
        dataclasses.dataclass(kw_only=True)(typing.cast(Any, cls))


class Record(metaclass=RecordClass):
    """A C struct of 64-bit integers and of other records.

    Python builds instances and lays them out with `as_array`. Compiled code gets a reference to
    one from `at` or `local`, and uses the same attribute names.
    """


@functools.cache
def dtype_of(record: type) -> np.dtype:
    fields = typing.get_type_hints(record).items()
    return np.dtype([(name, np.int64 if kind is int else dtype_of(kind)) for name, kind in fields])


def _words(record: Record) -> list[int]:
    words: list[int] = []
    for value in vars(record).values():
        words += _words(value) if isinstance(value, Record) else [value]
    return words


class _Structs(np.ndarray):
    points_to: object


def as_array(records: Iterable[Record], points_to: object = None) -> np.ndarray:
    """The array keeps `points_to` alive."""
    array = np.array([_words(record) for record in records], np.int64).view(_Structs)
    array.points_to = points_to
    return array


@typeof_impl.register(RecordClass)
def _typeof_record_class(record: type, context: Any) -> types.Type:
    return types.TypeRef(from_dtype(dtype_of(record)))


class _AddressType(types.Integer):
    """An int64 that Python may also pass as an array or as None."""

    def can_convert_to(self, context: Any, other: types.Type) -> Conversion | None:
        return context.can_convert(types.int64, other)

    def unify(self, context: Any, other: types.Type) -> types.Type | None:
        return context.unify_pairs(types.int64, other)


ADDRESS = _AddressType("int64", 64, True)
register_model(_AddressType)(models.IntegerModel)


class _ObjectType(_AddressType):
    """An int64 that is the address of whatever object Python passes."""


OBJECT = _ObjectType("int64", 64, True)
register_model(_ObjectType)(models.IntegerModel)


@unbox(_ObjectType)
def _unbox_object(_: Any, value: ir.Value, c: Any) -> NativeValue:
    return NativeValue(c.builder.ptrtoint(value, _I64))


@unbox(_AddressType)
def _unbox_address(_: Any, value: ir.Value, c: Any) -> NativeValue:
    builder = c.builder
    result = cgutils.alloca_once_value(builder, _I64(0))
    with builder.if_then(builder.icmp_unsigned("!=", value, c.pyapi.borrow_none())):
        integer_type = builder.bitcast(c.pyapi.get_c_object("PyLong_Type"), value.type)
        is_integer = builder.icmp_unsigned("==", c.pyapi.get_type(value), integer_type)
        with builder.if_else(is_integer) as (integer, array):
            with integer:
                builder.store(c.pyapi.long_as_longlong(value), result)
            with array:  # PyArray_DATA: NumPy's ABI puts it right after the object's header
                field = builder.add(builder.ptrtoint(value, _I64), _I64(object.__basicsize__))
                builder.store(builder.load(_word(builder, field)), result)
    return NativeValue(builder.load(result))


def _word(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, _I64.as_pointer())


def _declare(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _on_words(emit: Any) -> Any:
    """An intrinsic from `emit(builder, *words)`, which takes and may return 64-bit integers."""

    def typer(context: Any, *words: types.Type) -> Any:
        def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            values = zip(cgutils.unpack_tuple(builder, args[0]), words, strict=True)
            result = emit(builder, *(context.cast(builder, v, t, types.int64) for v, t in values))
            return _I64(0) if result is None else result

        return types.int64(types.StarArgTuple.from_types(words)), codegen

    typer.__name__, typer.__doc__ = emit.__name__, emit.__doc__
    return intrinsic(typer)


@intrinsic
def _at(context: Any, record: Any, address: Any, index: Any) -> Any:
    """Element `index` of the array of records at `address`."""
    kind = record.instance_type

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        start = builder.add(args[1], builder.mul(args[2], _I64(kind.size)))
        return builder.inttoptr(start, context.get_value_type(kind))

    return kind(record, types.int64, types.int64), codegen


@intrinsic
def _local(context: Any, record: Any) -> Any:
    """An uninitialised record on the stack. It lasts until the calling function returns."""
    kind = record.instance_type

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        words = cgutils.alloca_once(builder, _I64, size=kind.size // 8)
        return builder.bitcast(words, context.get_value_type(kind))

    return kind(record), codegen


@intrinsic
def _address_of(context: Any, record: Any) -> Any:
    return types.int64(record), lambda context, builder, _, args: builder.ptrtoint(args[0], _I64)


class _At(typing.Protocol):
    def __call__(self, record: type[_R], address: int, index: int, /) -> _R: ...


class _Local(typing.Protocol):
    def __call__(self, record: type[_R], /) -> _R: ...


at = typing.cast(_At, _at)
local = typing.cast(_Local, _local)
address_of = typing.cast(Callable[[Record], int], _address_of)


@_on_words
def word(builder: ir.IRBuilder, table: ir.Value, index: ir.Value) -> ir.Value:
    """Element `index` of an int64 array."""
    return builder.load(builder.gep(_word(builder, table), [index]))


@_on_words
def call(builder: ir.IRBuilder, function: ir.Value, *args: ir.Value) -> ir.Value:
    """Calls the C function at this address. If that returns nothing, the result is garbage."""
    signature = ir.FunctionType(_I64, [_I64] * len(args))
    return builder.call(builder.inttoptr(function, signature.as_pointer()), args)


@_on_words
def copy_bytes(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, size: ir.Value) -> None:
    pointers = (builder.inttoptr(address, _I8.as_pointer()) for address in (target, source))
    cgutils.raw_memcpy(builder, *pointers, size, 1)


@_on_words
def zero_bytes(builder: ir.IRBuilder, target: ir.Value, size: ir.Value) -> None:
    cgutils.memset(builder, builder.inttoptr(target, _I8.as_pointer()), size, 0)


@_on_words
def atomic_load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load_atomic(_word(builder, address), "seq_cst", 8)


@_on_words
def atomic_store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    """Publishes all earlier writes, but does not order later reads as `atomic_swap` does."""
    builder.store_atomic(value, _word(builder, address), "release", 8)


@_on_words
def atomic_add(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> ir.Value:
    """Returns the old value."""
    return builder.atomic_rmw("add", _word(builder, address), value, "seq_cst")


@_on_words
def atomic_swap(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> ir.Value:
    """Returns the old value."""
    return builder.atomic_rmw("xchg", _word(builder, address), value, "seq_cst")


@_on_words
def atomic_replace(builder: ir.IRBuilder, address: ir.Value, old: ir.Value, new: ir.Value) -> Any:
    """Stores `new` if the word is `old`, and returns whether it did."""
    outcome = builder.cmpxchg(_word(builder, address), old, new, "seq_cst", "seq_cst")
    return builder.zext(builder.extract_value(outcome, 1), _I64)


@_on_words
def pause(builder: ir.IRBuilder) -> None:
    """Tells the core that this is a spin loop."""
    if _IS_X86:
        _declare(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif _IS_ARM:
        _declare(builder, "llvm.aarch64.hint", ir.VoidType(), _I32(1))


def _swap_float_mode(builder: ir.IRBuilder, mode: ir.Value) -> ir.Value:
    if _IS_X86:
        slot = cgutils.alloca_once(builder, _I32)
        _declare(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
        old = builder.zext(builder.load(slot), _I64)
        builder.store(builder.trunc(mode, _I32), slot)
        _declare(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
        return old
    if _IS_ARM:
        old = _declare(builder, "llvm.aarch64.get.fpcr", _I64)
        _declare(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)
        return old
    return mode


# Sets this thread's floating-point control word, and returns the old one.
swap_float_mode = _on_words(_swap_float_mode)
# Denormals flushed, rounding to nearest, no traps: in MXCSR, or in FPCR.
KERNEL_FLOAT_MODE = 0x9FC0 if _IS_X86 else 1 << 24


def c_function(name: str, returns_int: bool = False) -> Any:
    """A function of the C library or of CPython, by symbol: an address would not survive in the
    cache. Arguments are passed as words, which the 64-bit ABIs also accept for an int."""

    def emit(builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
        result = _declare(builder, name, _I32 if returns_int else _I64, *args)
        return builder.sext(result, _I64)

    emit.__name__ = name
    return _on_words(emit)
