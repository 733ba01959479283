"""What ONNX Runtime asks of the operator as it loads a model: its signature, shapes and kernels."""

from collections.abc import Callable

from rnnprims.hosts.onnx_runtime import callbacks
from rnnprims.hosts.onnx_runtime.c_api import (
    INT_ATTRIBUTE,
    KERNEL_INFO_GET_ATTRIBUTE_INT64,
    OPTIONAL,
    READ_OP_ATTR,
    RELEASE_STATUS,
    SHAPE_INFER_CONTEXT_GET_ATTRIBUTE,
    OrtCustomOp,
)
from rnnprims.hosts.onnx_runtime.callbacks import Callbacks, ask_python, release_object
from rnnprims.hosts.onnx_runtime.compute import KernelRecord, compute
from rnnprims.hosts.onnx_runtime.matrix import compute_matrix
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import Words, at, call, local, set_word, word
from rnnprims.runtime.records import Constants, Pointer, Record

DOMAIN = "rnnprims"
MADE_UP = f"{DOMAIN}."  # how the names that we add to a model start
OP_TYPES = {"float32": "Recurrent", "float64": "DoubleRecurrent"}
HANDLE = "kernel"  # the attribute that names a node's kernel
MATRIX_OP_TYPE = "Matrix"
_MOST_TENSORS = 6  # that any of the operators takes, or gives
_INT32 = 6  # ONNX's number for it


class RecurrentOp(Record):
    base: OrtCustomOp
    python: Pointer[Callbacks]
    name: Constants
    handle_attribute: Constants
    element_type: int
    lengths: int  # the input that has int32, or -1


@jit
def _name(op: RecurrentOp) -> int:
    return op.name


@jit
def _on_cpu() -> int:
    """Null stands for the CPU's provider, and 0 for its memory."""
    return 0


@jit
def _count() -> int:
    return _MOST_TENSORS


@jit
def _input_type(op: RecurrentOp, index: int) -> int:
    return _INT32 if index == op.lengths else op.element_type


@jit
def _output_type(op: RecurrentOp) -> int:
    return op.element_type


@jit
def _optional() -> int:
    """Only a session makes our nodes, and it has checked that each has what it needs."""
    return OPTIONAL


@jit
def _infer_shapes(op: RecurrentOp, context: int) -> int:
    """Finds the node's handle, and leaves the rest to its kernel. ONNX Runtime would neither read
    nor release a status."""
    api, method = op.python.api, callbacks.INFER_SHAPES
    attribute, handle, length = local(Words), local(Words), local(Words)
    find = word(api, SHAPE_INFER_CONTEXT_GET_ATTRIBUTE)
    status = call(find, context, op.handle_attribute, attribute)
    if not status and attribute.first:
        status = call(word(api, READ_OP_ATTR), attribute.first, INT_ATTRIBUTE, handle, 8, length)
        status = status or -ask_python(op.python, method, handle.first, context, op.element_type)
    call(word(api, RELEASE_STATUS), status)
    return 0


@jit
def _create_kernel(op: RecurrentOp, api: int, info: int, kernel: int) -> int:
    """Puts the record's address in `*kernel`. The handle is kept there meanwhile."""
    status = call(word(api, KERNEL_INFO_GET_ATTRIBUTE_INT64), info, op.handle_attribute, kernel)
    answer = -status or ask_python(op.python, callbacks.ATTACH, word(kernel, 0), 0, 0)
    set_word(kernel, 0, max(answer, 0))
    if answer > 0:
        at(KernelRecord, answer).python = op.python
    return max(-answer, 0)


@jit
def _destroy_kernel(kernel: KernelRecord) -> None:
    release_object(kernel.owner)


# By their fields in `OrtCustomOp`. An executor leaves out last parameters that it does not use.
FUNCTIONS: dict[str, Callable[..., object]] = {
    "kernel_compute_v2": compute,
    "create_kernel_v2": _create_kernel,
    "kernel_destroy": _destroy_kernel,
    "infer_output_shape": _infer_shapes,
    "get_name": _name,
    "get_execution_provider_type": _on_cpu,
    "get_input_memory_type": _on_cpu,
    "get_input_type_count": _count,
    "get_output_type_count": _count,
    "get_input_type": _input_type,
    "get_output_type": _output_type,
    "get_input_characteristic": _optional,
    "get_output_characteristic": _optional,
    "compute_matrix": compute_matrix,  # the first, for `MATRIX_OP_TYPE`
}
