"""Lets a user's own `@njit` function take a stream as an argument and call its `step`."""

from typing import Any, NoReturn

import numpy as np
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.imputils import lower_constant
from numba.extending import (
    NativeValue,
    intrinsic,
    models,
    overload_method,
    register_model,
    typeof_impl,
    unbox,
)

from rnnprims.cpu.codegen.intrinsics import Record, as_array, at, call

__all__: list[str] = []


class _Step(Record):
    function: int  # `grid.forward`, whose arguments follow
    plan: int
    split: int
    weights: int
    scratch: int
    h: int
    c: int
    batch: int
    input_size: int
    output_size: int


class NativeStep:
    """One step of a stream, as compiled code sees it. It keeps its arrays alive."""

    def __init__(self, function: int, arrays: dict[str, Any], dtype: np.dtype, **sizes: int):
        addresses = {name: 0 if a is None else a.ctypes.data for name, a in arrays.items()}
        self._alive = arrays, as_array([_Step(function=function, **addresses, **sizes)])
        self.address = self._alive[1].ctypes.data
        self.type = _StreamType(from_dtype(dtype))


class _StreamType(types.Type):
    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"rnnprims.Stream({dtype})")


def register(stream_class: type) -> None:
    """Instances must have a `NativeStep` as `_native`."""
    typeof_impl.register(stream_class)(lambda stream, context: stream._native.type)


@register_model(_StreamType)
class _StreamModel(models.StructModel):
    """`owner` holds the `NativeStep`: a generator or a typed list can outlive the stream."""

    def __init__(self, manager: Any, kind: _StreamType) -> None:
        members = [("owner", types.MemInfoPointer(types.voidptr)), ("address", types.int64)]
        super().__init__(manager, kind, members)


@unbox(_StreamType)
def _unbox_stream(kind: _StreamType, stream: Any, c: Any) -> NativeValue:
    value = cgutils.create_struct_proxy(kind)(c.context, c.builder)
    native = c.pyapi.object_getattr_string(stream, "_native")
    failed = cgutils.is_null(c.builder, native)
    with c.builder.if_then(c.builder.not_(failed)):
        address = c.pyapi.object_getattr_string(native, "address")
        value.address = c.pyapi.long_as_longlong(address)
        value.owner = c.pyapi.nrt_meminfo_new_from_pyobject(cgutils.voidptr_t(None), native)
        c.pyapi.decref(address)
        c.pyapi.decref(native)
    return NativeValue(value._getvalue(), is_error=failed)


@lower_constant(_StreamType)
def _refuse_constant(*arguments: Any) -> NoReturn:
    raise TypingError("stream: expected an argument of the @njit function, found a global")


@intrinsic
def _address(context: Any, stream: Any) -> Any:
    return types.int64(stream), lambda context, builder, _, args: builder.extract_value(args[0], 1)


@overload_method(_StreamType, "step")
def _step(stream, x, out=None):  # type: ignore[no-untyped-def]  # Numba compares the signatures
    allocates = out is None or isinstance(out, types.NoneType | types.Omitted)
    for name, array in (("x", x), ("out", x if allocates else out)):
        if not (isinstance(array, types.Array) and array.dtype == stream.dtype):
            raise TypingError(f"{name}: expected an array of {stream.dtype}, found {array}")
        if array.ndim not in (1, 2) or array.ndim != x.ndim:
            raise TypingError(f"{name}: expected one frame, as (N, width) or (width,)")
    if not allocates and not out.mutable:
        raise TypingError("out: expected a writable array, found a read-only one")

    def step(stream, x, out=None):  # type: ignore[no-untyped-def]
        s = at(_Step, _address(stream), 0)
        if x.shape[-1] != s.input_size or x.size != s.batch * s.input_size:
            raise ValueError("x: expected one frame of the stream's batch and input size")
        y = np.empty((*x.shape[:-1], s.output_size), x.dtype) if out is None else out
        if y.shape[-1] != s.output_size or y.size != s.batch * s.output_size:
            raise ValueError("out: expected one frame of the stream's batch and output size")
        if not y.flags.c_contiguous:
            raise ValueError("out: expected a C-contiguous array")
        frame = np.ascontiguousarray(x)
        source, target = frame.ctypes.data, y.ctypes.data
        if source < target + y.nbytes and target < source + frame.nbytes:
            raise ValueError("out: expected memory of its own, found an overlap with x")
        call(
            s.function, s.plan, s.split, s.weights, 0, 0, 0, 0,
            s.scratch, s.h, s.c, s.h, s.c, source, target,
        )  # fmt: skip
        _keep_until_here((frame, stream))
        return y

    return step


@intrinsic
def _keep_until_here(context: Any, values: Any) -> Any:
    """Numba frees a value after its last use, and an address does not count as one."""
    return types.void(values), lambda context, *_: context.get_dummy_value()
