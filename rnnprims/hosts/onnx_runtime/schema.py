"""What ONNX Runtime asks of the operator as it loads a model: its signature, and its kernels."""

from collections.abc import Callable

from rnnprims.hosts.onnx_runtime.c_api import (
    KERNEL_INFO_GET_ATTRIBUTE_INT64,
    OPTIONAL,
    REQUIRED,
)
from rnnprims.hosts.onnx_runtime.callbacks import ask_python, release_object
from rnnprims.hosts.onnx_runtime.compute import KernelRecord, compute
from rnnprims.hosts.onnx_runtime.matrix import compute_matrix
from rnnprims.hosts.onnx_runtime.shapes import RecurrentOp, infer_shapes
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import call, set_word, word

DOMAIN = "rnnprims"
OP_TYPES = {"float32": "Recurrent", "float64": "DoubleRecurrent"}
HANDLE = "kernel"  # the attribute that names a node's kernel
MATRIX_OP_TYPE = "Matrix"
_INT32 = 6  # ONNX's number for it


@jit
def _name(op: RecurrentOp) -> int:
    return op.name


@jit
def _on_cpu() -> int:
    """Null stands for the CPU's provider, and 0 for its memory."""
    return 0


@jit
def _input_count(op: RecurrentOp) -> int:
    return op.n_inputs


@jit
def _output_count(op: RecurrentOp) -> int:
    return op.n_outputs


@jit
def _input_type(op: RecurrentOp, index: int) -> int:
    return _INT32 if index == op.lengths else op.element_type


@jit
def _output_type(op: RecurrentOp) -> int:
    return op.element_type


@jit
def _input_characteristic(op: RecurrentOp, index: int) -> int:
    return REQUIRED if index < op.n_required else OPTIONAL


@jit
def _output_characteristic() -> int:
    return OPTIONAL


@jit
def _create_kernel(op: RecurrentOp, api: int, info: int, kernel: int) -> int:
    """Puts the record's address in `*kernel`. The handle is kept there meanwhile."""
    status = call(word(api, KERNEL_INFO_GET_ATTRIBUTE_INT64), info, op.handle_attribute, kernel)
    answer = -status or ask_python(op.python, op.python.attach, word(kernel, 0), 0, 0)
    set_word(kernel, 0, max(answer, 0))
    return max(-answer, 0)


@jit
def _destroy_kernel(kernel: KernelRecord) -> None:
    release_object(kernel.owner)


# By their fields in `OrtCustomOp`. An executor leaves out last parameters that it does not use.
FUNCTIONS: dict[str, Callable[..., object]] = {
    "kernel_compute_v2": compute,
    "create_kernel_v2": _create_kernel,
    "kernel_destroy": _destroy_kernel,
    "infer_output_shape": infer_shapes,
    "get_name": _name,
    "get_execution_provider_type": _on_cpu,
    "get_input_memory_type": _on_cpu,
    "get_input_type_count": _input_count,
    "get_output_type_count": _output_count,
    "get_input_type": _input_type,
    "get_output_type": _output_type,
    "get_input_characteristic": _input_characteristic,
    "get_output_characteristic": _output_characteristic,
    "compute_matrix": compute_matrix,  # the first, for `MATRIX_OP_TYPE`
}
