"""The operator's shape inference, so that ONNX Runtime knows as much as it would of its own node.

A node lists its outputs' sizes in an attribute: four for Y, three for a state, and the number of
outputs. The operator fills in those that are sizes of X.
"""

from rnnprims.hosts.onnx_runtime import c_api
from rnnprims.hosts.onnx_runtime.c_api import (
    CREATE_TENSOR_TYPE_AND_SHAPE_INFO,
    GET_DIMENSIONS,
    GET_DIMENSIONS_COUNT,
    GET_SYMBOLIC_DIMENSIONS,
    READ_OP_ATTR,
    RELEASE_STATUS,
    RELEASE_TENSOR_TYPE_AND_SHAPE_INFO,
    SET_DIMENSIONS,
    SET_SYMBOLIC_DIMENSIONS,
    SET_TENSOR_ELEMENT_TYPE,
    SHAPE_INFER_CONTEXT_GET_ATTRIBUTE,
    SHAPE_INFER_CONTEXT_GET_INPUT_TYPE_SHAPE,
    SHAPE_INFER_CONTEXT_SET_OUTPUT_TYPE_SHAPE,
)
from rnnprims.hosts.onnx_runtime.callbacks import Callbacks
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import Words, address_of, call, local, set_word, word, zero_bytes
from rnnprims.runtime.records import Constants, Pointer, Record

SIZES = "sizes"
FIRST, SECOND = -1, -2  # in that attribute, they stand for the first two sizes of X
# The C API cannot say that one size is unknown. So a node has a name for it in this attribute.
UNKNOWN = "unknown_size"
_ROOM = Words.alignment  # bytes
_INTS, _STRING = 2, 5  # of OrtOpAttrType


class RecurrentOp(Record):
    base: c_api.OrtCustomOp
    python: Pointer[Callbacks]
    name: Constants
    handle_attribute: Constants
    sizes_attribute: Constants
    unknown_attribute: Constants
    element_type: int
    n_inputs: int
    n_required: int  # of those
    n_outputs: int
    lengths: int  # the input that has int32, or -1


@jit
def infer_shapes(op: RecurrentOp, context: int) -> int:
    """`InferOutputShapeFn`. Where nothing is known of X, the shapes stay as the model declares."""
    api, x, rank = op.python.api, local(Words), local(Words)
    sizes, names, wanted, unknown = local(Words), local(Words), local(Words), local(Words)
    if not (
        _succeeds(api, call(word(api, SHAPE_INFER_CONTEXT_GET_INPUT_TYPE_SHAPE), context, 0, x))
        and _succeeds(api, call(word(api, GET_DIMENSIONS_COUNT), x.first, rank))
        and rank.first == 3
        and _succeeds(api, call(word(api, GET_DIMENSIONS), x.first, sizes, 3))
        and _succeeds(api, call(word(api, GET_SYMBOLIC_DIMENSIONS), x.first, names, 3))
        and _read_attribute(api, context, op.sizes_attribute, _INTS, wanted)
        and _read_attribute(api, context, op.unknown_attribute, _STRING, unknown)
    ):
        return 0
    known = 2
    for axis in range(2):
        if word(sizes, axis) < 0 and not _has_text(word(names, axis)):
            set_word(names, axis, address_of(unknown))
            known -= 1
    if known:
        _set_output(op, context, 0, address_of(wanted), sizes, names)
        for index in range(1, min(word(wanted, 7), 3)):
            _set_output(op, context, index, address_of(wanted) + 32, sizes, names)
    return 0


@jit
def _succeeds(api: int, status: int) -> bool:
    if status:
        call(word(api, RELEASE_STATUS), status)
    return not status


@jit
def _has_text(string: int) -> bool:
    """Reads the aligned word that holds the first character, which lies in the same page."""
    return bool(word(string & -8, 0) >> 8 * (string & 7) & 255)


@jit
def _read_attribute(api: int, context: int, name: Constants, kind: int, room: Words) -> bool:
    found, length = local(Words), local(Words)
    zero_bytes(room, _ROOM)
    get, read = word(api, SHAPE_INFER_CONTEXT_GET_ATTRIBUTE), word(api, READ_OP_ATTR)
    if not _succeeds(api, call(get, context, name, found)) or not found.first:
        return False
    return _succeeds(api, call(read, found.first, kind, room, _ROOM - (kind == _STRING), length))


@jit
def _set_output(
    op: RecurrentOp, context: int, index: int, wanted: int, x_sizes: Words, x_names: Words
) -> None:
    api, rank = op.python.api, 3 if index else 4
    made, sizes, names, no_name = local(Words), local(Words), local(Words), local(Words)
    no_name.first = 0
    for axis in range(rank):
        size = word(wanted, axis)
        of_x = 0 if size == FIRST else 1
        set_word(sizes, axis, word(x_sizes, of_x) if size < 0 else size)
        set_word(names, axis, word(x_names, of_x) if size < 0 else address_of(no_name))
    if _succeeds(api, call(word(api, CREATE_TENSOR_TYPE_AND_SHAPE_INFO), made)):
        info, set_output = made.first, word(api, SHAPE_INFER_CONTEXT_SET_OUTPUT_TYPE_SHAPE)
        status = call(word(api, SET_TENSOR_ELEMENT_TYPE), info, op.element_type)
        status = status or call(word(api, SET_DIMENSIONS), info, sizes, rank)
        status = status or call(word(api, SET_SYMBOLIC_DIMENSIONS), info, names, rank)
        _succeeds(api, status or call(set_output, context, index, info))
        call(word(api, RELEASE_TENSOR_TYPE_AND_SHAPE_INFO), info)
