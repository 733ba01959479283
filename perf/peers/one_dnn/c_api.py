"""The part of oneDNN's C API that runs an RNN: descriptors, memory, reorders and primitives."""

import ctypes
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from enum import IntEnum
from functools import cache, partial
from typing import Any

import numpy as np

from perf.peers.one_dnn import library

# The numbers are those of dnnl_types.h and dnnl_common_types.h.
_TYPES = {"uint16": 2, "float32": 3, "int8": 5, "uint8": 6}  # uint16 holds bfloat16
_PLAIN_TAGS = {3: 4, 4: 5, 5: 6}  # row-major, by rank
_ANY_TAG = _CPU = _IN_ORDER = _USER_SCRATCHPAD = 1
_INFERENCE, _TANH, _LEFT_TO_RIGHT, _BI_CONCAT = 96, 33, 1, 3
_IMPLEMENTATION_QUERY, _ARGUMENT_QUERY = 8, 255
_UNIMPLEMENTED = 3
_BY_GATE_AND_UNIT = 1 << 3 | 1 << 4
_ALLOCATE = c_void_p(-1)


class Role(IntEnum):
    """What an argument is to a primitive. A reorder goes from X to Y."""

    X = 1
    H = 2
    C = 3
    Y = 17
    FINAL_H = 18
    FINAL_C = 19
    LAYER = 33
    ITER = 34
    BIAS = 41
    SCRATCHPAD = 80


class Unimplemented(RuntimeError):
    """oneDNN has no code for this request on this CPU."""


class Handle(c_void_p):
    """An object of oneDNN's, which is destroyed along with this one."""

    keeps: Any = None  # what it points into


class _Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


def describe(shape: Sequence[int], dtype: Any, packed: bool = False) -> Handle:
    """Row-major, or with `packed` in the layout that the primitive likes best."""
    tag = _ANY_TAG if packed else _PLAIN_TAGS[len(shape)]
    sizes, kind = (c_int64 * 12)(*shape), _TYPES[np.dtype(dtype).name]
    return _create("memory_desc", "memory_desc_create_with_tag", len(shape), sizes, kind, tag)


def wrap(array: np.ndarray) -> Handle:
    """Memory that is the row-major `array` itself."""
    layout = describe(array.shape, array.dtype)
    memory = _create("memory", "memory_create", layout, _engine(), c_void_p(array.ctypes.data))
    memory.keeps = array
    return memory


def mover(memory: Handle) -> Callable[[c_void_p], int]:
    """A call that points `memory` at another address."""
    return partial(_function("memory_set_data_handle"), memory)


def attributes(
    data: tuple[float, float] | None = None, weight_scales: np.ndarray | None = None
) -> Handle:
    """For int8, `data` is a scale and a shift, and `weight_scales` is (G, H) in float32."""
    found = _create("primitive_attr", "primitive_attr_create")
    _call("primitive_attr_set_scratchpad_mode", found, _USER_SCRATCHPAD)
    if data is not None:
        _call("primitive_attr_set_rnn_data_qparams", found, *map(c_float, data))
    if weight_scales is not None:
        count, scales = c_int64(weight_scales.size), c_void_p(weight_scales.ctypes.data)
        _call("primitive_attr_set_rnn_weights_qparams", found, count, _BY_GATE_AND_UNIT, scales)
    return found


def plan_rnn(
    cell: str, bidirectional: bool, layouts: Mapping[Role, Handle], settings: Handle
) -> Handle:
    """A primitive descriptor for inference. States that `layouts` leaves out start from zero."""
    x, h, c, y, final_h, final_c, layer, recurrent, bias, _ = map(layouts.get, Role)
    direction = _BI_CONCAT if bidirectional else _LEFT_TO_RIGHT
    one_state = (direction, x, h, layer, recurrent, bias, y, final_h, 0)
    name, *arguments = {
        "lstm": (
            "lstm",
            *(direction, x, h, c, layer, recurrent, None, None, bias, y, final_h, final_c, 0),
        ),
        "gru": ("lbr_gru", *one_state),
        "rnn": ("vanilla_rnn", _TANH, *one_state, c_float(0), c_float(0)),
    }[cell]
    creator = f"{name}_forward_primitive_desc_create"
    return _create("primitive_desc", creator, _engine(), _INFERENCE, *arguments, settings)


def implementation(plan: Handle) -> str:
    name = c_char_p()
    _call("primitive_desc_query", plan, _IMPLEMENTATION_QUERY, 0, byref(name))
    return (name.value or b"").decode()


def reorder(array: np.ndarray, plan: Handle, role: Role, settings: Handle) -> Handle:
    """A copy of `array` in the layout and the type that `plan` wants for `role`."""
    source, target = describe(array.shape, array.dtype), _layout(plan, role)
    ends = source, _engine(), target, _engine()
    copy = _create("primitive_desc", "reorder_primitive_desc_create", *ends, settings)
    memory = _allocate(target)
    bind(copy, {Role.X: wrap(array), Role.Y: memory})
    return memory


def bind(plan: Handle, memories: Mapping[Role, Handle]) -> Callable[[], int]:
    """Runs the primitive, and gives a call that does so again. Under OpenMP no wait is needed."""
    primitive = _create("primitive", "primitive_create", plan)
    scratchpad = _layout(plan, Role.SCRATCHPAD)
    if _function("memory_desc_get_size", c_size_t)(scratchpad):
        memories = {**memories, Role.SCRATCHPAD: _allocate(scratchpad)}
    primitive.keeps = memories
    arguments = (_Argument * len(memories))(*((role, m.value) for role, m in memories.items()))
    run = partial(_function("primitive_execute"), primitive, _stream(), len(memories), arguments)
    _check("primitive_execute", run())
    return run


def _layout(plan: Handle, role: Role) -> c_void_p:
    """It belongs to `plan`."""
    return c_void_p(_function("primitive_desc_query_md", c_void_p)(plan, _ARGUMENT_QUERY, role))


def _allocate(layout: c_void_p) -> Handle:
    return _create("memory", "memory_create", layout, _engine(), _ALLOCATE)


@cache
def _engine() -> Handle:
    return _create("engine", "engine_create", _CPU, c_size_t(0))


@cache
def _stream() -> Handle:
    return _create("stream", "stream_create", _engine(), _IN_ORDER)


def _create(kind: str, creator: str, *arguments: Any) -> Handle:
    handle = Handle()
    _call(creator, byref(handle), *arguments)
    weakref.finalize(handle, _function(f"{kind}_destroy"), c_void_p(handle.value))
    return handle


def _call(name: str, *arguments: Any) -> None:
    _check(name, _function(name)(*arguments))


def _check(name: str, status: int) -> None:
    if status:
        error = Unimplemented if status == _UNIMPLEMENTED else RuntimeError
        raise error(f"oneDNN's {name}: expected success, found status {status}")


def _function(name: str, result: Any = c_int) -> Any:
    """It has no argtypes, which would slow each call. So only a C int may be a Python int."""
    function = getattr(library.require().functions, f"dnnl_{name}")
    function.restype = result
    return function
