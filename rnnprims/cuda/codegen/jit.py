"""The three kinds of function that run on the GPU.

kernel     an entry point, `@cuda.jit`. Its parameters are 64-bit integers, alone or in tuples
device     a function with loops and branches, which Numba compiles and inlines
unrolled   straight-line code. Python runs it while Numba compiles the caller, on `IrValue`s, so its
           loops vanish and its tuples live in registers. Numba itself cannot promise to unroll

All three stay plain Python functions, which is what lets the tests run them thread by thread.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, get_origin

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.extending import lower_builtin, register_jitable
from numba.cuda.typing.templates import AbstractTemplate, infer_global, signature

from rnnprims.cuda.codegen import values
from rnnprims.cuda.codegen.values import IrValue
from rnnprims.runtime.lazy import lazy

Function = TypeVar("Function", bound=Callable[..., Any])

_SCALARS = {
    types.boolean: values.BOOL,
    types.int64: values.WORD,
    types.int32: values.ELEMENTS[np.int32],
    types.float32: values.REALS[np.float32],
    types.float64: values.REALS[np.float64],
}


@dataclass(frozen=True, eq=False)
class CudaKernel:
    """An entry point with its block size. Nothing is compiled until a device loads it.

    `key` tells it from others of the same name, and `parameters` holds zeros in the shape of its
    arguments. The blocks of a `cooperative` kernel wait for each other, so all must be resident.
    So many neighbours along y form a `cluster`, whose blocks reach each other's shared memory.
    """

    function: Callable[..., None]
    key: str
    threads: int
    shared_bytes: int
    cooperative: bool
    parameters: tuple[Any, ...]
    cluster: int = 1

    @property
    def name(self) -> str:
        return self.function.__name__

    @lazy
    def dispatcher(self) -> Any:
        return cuda.jit(self.function)

    @property
    def signature(self) -> tuple[Any, ...]:
        return tuple(map(_type_of, self.parameters))


def kernel(
    key: object, threads: int, shared_bytes: int = 0, cooperative: bool = False, /, **lengths: int
) -> Callable[[Callable[..., None]], CudaKernel]:
    """`lengths` gives the length of each parameter or field that is a `tuple[int, ...]`."""

    def zeros(name: str, kind: Any) -> Any:
        if get_origin(kind) is tuple:
            return (0,) * lengths[name]
        return kind(*(zeros(*f) for f in kind.__annotations__.items())) if kind is not int else 0

    def decorate(function: Callable[..., None]) -> CudaKernel:
        named = inspect.signature(function).parameters.items()
        parameters = tuple(zeros(name, parameter.annotation) for name, parameter in named)
        return CudaKernel(function, repr(key), threads, shared_bytes, cooperative, parameters)

    return decorate


def device(function: Function) -> Function:
    return register_jitable(forceinline=True)(function)


def unrolled(function: Function) -> Function:
    """Arguments and results are numbers and tuples of them. A dtype or None may be an argument."""

    def emit(builder: ir.IRBuilder, kinds: Any, arguments: Any) -> Any:
        token = values.BUILDER.set(builder)
        try:
            return function(*map(_unpack, kinds, arguments))
        finally:
            values.BUILDER.reset(token)

    @functools.cache
    def result_type(kinds: tuple[Any, ...]) -> Any:
        trial = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "trial")
        return _type_of(emit(ir.IRBuilder(trial.append_basic_block()), kinds, [None] * len(kinds)))

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            kinds = tuple(map(types.unliteral, arguments))
            return signature(result_type(kinds), *kinds)

    @lower_builtin(function, types.VarArg(types.Any))
    def lower(context: Any, builder: ir.IRBuilder, called: Any, arguments: Any) -> Any:
        return _pack(context, builder, called.return_type, emit(builder, called.args, arguments))

    infer_global(function, types.Function(Template))
    return function


def _type_of(tree: Any) -> Any:
    if tree is None:
        return types.none
    if isinstance(tree, tuple):
        return types.BaseTuple.from_types([_type_of(branch) for branch in tree], type(tree))
    scalar = values.lift(tree).type
    return next(kind for kind, known in _SCALARS.items() if known == scalar)


def _unpack(kind: Any, value: Any) -> Any:
    """Numba's value as `IrValue`s in Python's tuples. None stands for any value of that type."""
    if kind == types.none:
        return None
    if isinstance(kind, types.NumberClass):
        return getattr(np, kind.instance_type.name)
    if not isinstance(kind, types.BaseTuple):
        return IrValue(ir.Constant(_SCALARS[kind], ir.Undefined) if value is None else value)
    fields = [
        _unpack(field, None if value is None else values.builder().extract_value(value, index))
        for index, field in enumerate(kind)
    ]
    return kind.instance_class(*fields) if isinstance(kind, types.BaseNamedTuple) else (*fields,)


def _pack(context: Any, builder: ir.IRBuilder, kind: Any, tree: Any) -> Any:
    if tree is None:
        return context.get_dummy_value()
    if isinstance(tree, tuple):
        fields = [_pack(context, builder, *pair) for pair in zip(kind, tree, strict=True)]
        return context.make_tuple(builder, kind, fields)
    return values.lift(tree).ir
