"""The part of onnxruntime_c_api.h that the operator uses.

An `OrtApi` is a table of functions, which later versions only add to. Most return an `OrtStatus *`,
which is null on success.
"""

import ctypes
import struct
from collections.abc import Sequence
from ctypes import c_char_p, c_int64, c_ssize_t, c_void_p

from rnnprims.runtime.backend import Shape
from rnnprims.runtime.records import NULL, Function, Record

VERSION = 24  # that of ONNX Runtime 1.24

# Positions in the table.
CREATE_STATUS = 0
GET_ERROR_MESSAGE = 2
CREATE_CUSTOM_OP_DOMAIN = 26
CUSTOM_OP_DOMAIN_ADD = 27
ADD_CUSTOM_OP_DOMAIN = 28
GET_TENSOR_MUTABLE_DATA = 51
CREATE_TENSOR_TYPE_AND_SHAPE_INFO = 57
SET_TENSOR_ELEMENT_TYPE = 58
SET_DIMENSIONS = 59
GET_DIMENSIONS_COUNT = 61
GET_DIMENSIONS = 62
GET_SYMBOLIC_DIMENSIONS = 63
KERNEL_INFO_GET_ATTRIBUTE_INT64 = 86
KERNEL_CONTEXT_GET_INPUT = 90
KERNEL_CONTEXT_GET_OUTPUT = 91
RELEASE_STATUS = 93
RELEASE_TENSOR_TYPE_AND_SHAPE_INFO = 99
SHAPE_INFER_CONTEXT_GET_INPUT_TYPE_SHAPE = 268
SHAPE_INFER_CONTEXT_GET_ATTRIBUTE = 269
SHAPE_INFER_CONTEXT_SET_OUTPUT_TYPE_SHAPE = 270
SET_SYMBOLIC_DIMENSIONS = 271
READ_OP_ATTR = 272
KERNEL_CONTEXT_PARALLEL_FOR = 274
GET_TENSOR_ELEMENT_TYPE_AND_SHAPE_DATA_REFERENCE = 414

FAIL, INVALID_ARGUMENT = 1, 2  # of OrtErrorCode
OPTIONAL = 1  # of OrtCustomOpInputOutputCharacteristic
INT_ATTRIBUTE = 1  # of OrtOpAttrType


class OrtCustomOp(Record):
    """ONNX Runtime calls none of the functions that are null here."""

    version: int
    create_kernel: Function = NULL
    get_name: Function
    get_execution_provider_type: Function
    get_input_type: Function
    get_input_type_count: Function
    get_output_type: Function
    get_output_type_count: Function
    kernel_compute: Function = NULL
    kernel_destroy: Function
    get_input_characteristic: Function
    get_output_characteristic: Function
    get_input_memory_type: Function
    get_variadic_input_min_arity: Function = NULL
    get_variadic_input_homogeneity: Function = NULL
    get_variadic_output_min_arity: Function = NULL
    get_variadic_output_homogeneity: Function = NULL
    create_kernel_v2: Function
    kernel_compute_v2: Function
    infer_output_shape: Function
    get_start_version: Function = NULL
    get_end_version: Function = NULL
    get_may_inplace: Function = NULL
    release_may_inplace: Function = NULL
    get_alias_map: Function = NULL
    release_alias_map: Function = NULL


def _call(table: int, position: int, *arguments: object) -> int:
    """Each argument is an integer, bytes, or ctypes' array or reference."""
    function = c_ssize_t.from_address(table + 8 * position).value
    return ctypes.CFUNCTYPE(c_ssize_t, *[c_void_p] * len(arguments))(function)(*arguments)


def api_of(base: int) -> int:
    """The `OrtApi` that an `OrtApiBase` gives for our version."""
    return _call(base, 0, VERSION)


def new_status(api: int, code: int, message: str) -> int:
    return _call(api, CREATE_STATUS, code, message.encode(errors="replace"))


def invoke(api: int, position: int, *arguments: object, results: int = 0) -> list[int]:
    """Calls a function whose last few parameters point to its results. A failure raises."""
    words = [c_ssize_t() for _ in range(results)]
    if status := _call(api, position, *arguments, *map(ctypes.byref, words)):
        message = ctypes.string_at(_call(api, GET_ERROR_MESSAGE, status))
        _call(api, RELEASE_STATUS, status)
        raise RuntimeError(message.decode(errors="replace"))
    return [word.value for word in words]


def inputs_of(api: int, context: int, names: Sequence[str]) -> dict[str, tuple[Shape, int]]:
    """The shape and the address of each input that a running node has."""
    found, describe = {}, GET_TENSOR_ELEMENT_TYPE_AND_SHAPE_DATA_REFERENCE
    for index, name in enumerate(names):
        if value := invoke(api, KERNEL_CONTEXT_GET_INPUT, context, index, results=1)[0]:
            _, sizes, rank = invoke(api, describe, value, results=3)
            (data,) = invoke(api, GET_TENSOR_MUTABLE_DATA, value, results=1)
            found[name] = struct.unpack(f"{rank}q", ctypes.string_at(sizes, 8 * rank)), data
    return found


def inferred_input(api: int, context: int) -> list[int | bytes]:
    """The shape of a node's first input, in shape inference. A size that is not fixed is a name,
    which may be empty."""
    try:
        (info,) = invoke(api, SHAPE_INFER_CONTEXT_GET_INPUT_TYPE_SHAPE, context, 0, results=1)
    except RuntimeError:  # nothing is known of it
        return []
    (rank,) = invoke(api, GET_DIMENSIONS_COUNT, info, results=1)
    sizes, names = (c_int64 * rank)(), (c_char_p * rank)()
    invoke(api, GET_DIMENSIONS, info, sizes, rank)
    invoke(api, GET_SYMBOLIC_DIMENSIONS, info, names, rank)
    return [name if size < 0 else size for size, name in zip(sizes, names, strict=True)]


def infer_output(
    api: int, context: int, index: int, element_type: int, shape: Sequence[int | bytes]
) -> None:
    """Each size is a number or a name. The C API cannot say that one is unknown."""
    rank = len(shape)
    sizes = (c_int64 * rank)(*(-1 if isinstance(size, bytes) else size for size in shape))
    names = (c_char_p * rank)(*(size if isinstance(size, bytes) else b"" for size in shape))
    (info,) = invoke(api, CREATE_TENSOR_TYPE_AND_SHAPE_INFO, results=1)
    try:
        invoke(api, SET_TENSOR_ELEMENT_TYPE, info, element_type)
        invoke(api, SET_DIMENSIONS, info, sizes, rank)
        invoke(api, SET_SYMBOLIC_DIMENSIONS, info, names, rank)
        invoke(api, SHAPE_INFER_CONTEXT_SET_OUTPUT_TYPE_SHAPE, context, index, info)
    finally:
        _call(api, RELEASE_TENSOR_TYPE_AND_SHAPE_INFO, info)
