"""Adds the operator to ONNX Runtime's `SessionOptions`."""

import ctypes
import functools
import weakref

import numpy as np
import onnxruntime
from onnx import helper

from rnnprims.hosts.onnx_runtime import c_api, library, schema
from rnnprims.hosts.onnx_runtime.compute import LENGTHS
from rnnprims.hosts.onnx_runtime.kernel import c_string, callbacks
from rnnprims.jit import executors
from rnnprims.runtime import forks
from rnnprims.runtime.records import Linked

# The library's `RegisterCustomOps` notes its arguments by a builtin, which no signal can interrupt.
_given: dict[int, int] = {}
_register_custom_ops = ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 3)(_given.__setitem__)
_REGISTER = ctypes.cast(_register_custom_ops, ctypes.c_void_p).value or 0

# ONNX Runtime refuses options that have a domain twice.
_registered: weakref.WeakSet[onnxruntime.SessionOptions] = weakref.WeakSet()


@forks.prepares
def register(options: onnxruntime.SessionOptions) -> None:
    """Other sessions can still use the options.

    Raises ImportError or OSError where the operator cannot load.
    """
    if options in _registered:
        return
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, c_api.VERSION):
        raise ImportError(
            f"expected onnxruntime 1.{c_api.VERSION} or later, found {onnxruntime.__version__}"
        )
    library.require_support()
    address, base = _addresses_behind(options)
    api = c_api.api_of(base)
    c_api.invoke(api, c_api.ADD_CUSTOM_OP_DOMAIN, address, _domain(api))
    _registered.add(options)


def _addresses_behind(options: onnxruntime.SessionOptions) -> tuple[int, int]:
    """Its `OrtSessionOptions` and the `OrtApiBase`, which a library is given as it is loaded."""
    options.register_custom_ops_library(library.exporting(_REGISTER))
    return _given.popitem()


@functools.cache
def _domain(api: int) -> int:
    """An `OrtCustomOpDomain` with all of our operators. It lasts as long as the process."""
    functions = dict(zip(schema.FUNCTIONS, executors.load(*schema.FUNCTIONS.values()), strict=True))
    (domain,) = c_api.invoke(api, c_api.CREATE_CUSTOM_OP_DOMAIN, schema.DOMAIN.encode(), results=1)
    own = {"kernel_compute_v2": functions.pop("compute_matrix"), "infer_output_shape": 0}
    kinds = [(*pair, functions, LENGTHS) for pair in schema.OP_TYPES.items()]
    kinds.append(("float32", schema.MATRIX_OP_TYPE, functions | own, -1))
    for dtype, name, table, lengths in kinds:
        op = schema.RecurrentOp(
            base=c_api.OrtCustomOp(version=c_api.VERSION, **table),
            lengths=lengths,
            python=callbacks(api),
            name=c_string(name),
            handle_attribute=c_string(schema.HANDLE),
            element_type=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)),
        )
        linked = Linked(op)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(linked))
        c_api.invoke(api, c_api.CUSTOM_OP_DOMAIN_ADD, domain, linked.address)
    return domain
