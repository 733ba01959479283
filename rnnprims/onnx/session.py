"""ONNX Runtime's session, with the recurrent nodes on our kernels."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence

import onnx
import onnxruntime
from onnx import numpy_helper

from rnnprims.conf.desc import NARROW_DTYPES
from rnnprims.hosts.onnx_runtime import registration
from rnnprims.onnx.model import Budget, ModelFile, Source
from rnnprims.onnx.placement import NodePlacement, place_nodes
from rnnprims.runtime import options, parallelism, system
from rnnprims.runtime.hints import DType

PROVIDERS = ["CPUExecutionProvider"]
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class InferenceSession(onnxruntime.InferenceSession):
    """An `onnxruntime.InferenceSession` on the CPU whose RNN, LSTM and GRU nodes run on rnnprims.

    `run` and its other methods are ONNX Runtime's, so inputs and outputs have the model's shapes.
    Any number of threads may run it at once. Its weights are freed with its last reference.

    Args:
        model: a path, the bytes of a file, or an `onnx.ModelProto`, which is left as it is.
        sess_options: an `onnxruntime.SessionOptions`, in which the operator is registered.
        dtype: "int8", "int16", "float16" or "bfloat16", for the weights of the recurrent nodes.
            By default they stay as the model has them.
        providers: so that a call written for ONNX Runtime works. It may name only the CPU's.
    """

    def __init__(
        self,
        model: Source,
        sess_options: onnxruntime.SessionOptions | None = None,
        *,
        dtype: DType | None = None,
        providers: Sequence[str] | None = None,
    ) -> None:
        if providers not in (None, PROVIDERS, tuple(PROVIDERS)):
            raise ValueError(f"providers: expected None or {PROVIDERS}, found {providers!r}")
        dtype = None if dtype is None else options.dtype_name("dtype", dtype, NARROW_DTYPES)
        sess_options = _checked(sess_options)
        file = ModelFile(model, copy=True)
        api, threads = registration.register(sess_options), _threads(sess_options)
        with file.blamed():
            self._placements, self._kernels = place_nodes(file, dtype, threads, api)
        left = "; ".join(str(place) for place in self._placements if not place.desc)
        if dtype and (left or not self._placements):
            unaffected = left or "a model with no RNN, LSTM or GRU node"
            warnings.warn(f"dtype: {dtype} does not apply to {unaffected}", stacklevel=2)
        super().__init__(serialized(file, sess_options), sess_options, PROVIDERS)

    @property
    def placements(self) -> tuple[NodePlacement, ...]:
        """Each recurrent node, with where it runs and why."""
        return self._placements


def serialized(file: ModelFile, sess_options: onnxruntime.SessionOptions) -> bytes:
    """The model as it now is, with as much of its external data in it as it can hold.

    The options are told the folder of the rest. For a model in bytes, ONNX Runtime follows no link
    out of that folder, which a download cache needs.
    """
    budget, folder = Budget(), ""
    budget.spent = file.proto.ByteSize() + 1
    for tensor in file.tensors():
        if file.path and tensor.data_location == onnx.TensorProto.EXTERNAL:
            try:
                tensor.CopyFrom(numpy_helper.from_array(file.read(tensor, budget), tensor.name))
            except ValueError:
                folder = os.path.abspath(file.path.parent)
    if folder:
        sess_options.add_session_config_entry(_DATA_FOLDER, folder)
    return file.proto.SerializeToString()


def _threads(sess_options: onnxruntime.SessionOptions) -> int:
    """The most that a node uses. By default ONNX Runtime has one for each physical core."""
    limit, asked = parallelism.get_num_threads(), sess_options.intra_op_num_threads
    return min(limit, asked if asked > 0 else system.physical_cores() or limit)


def _checked(sess_options: object) -> onnxruntime.SessionOptions:
    if sess_options is None:
        return onnxruntime.SessionOptions()
    if not isinstance(sess_options, onnxruntime.SessionOptions):
        raise TypeError(
            "sess_options: expected an onnxruntime.SessionOptions, "
            f"found {type(sess_options).__name__}"
        )
    if sess_options.optimized_model_filepath:
        raise ValueError(
            "sess_options: expected no optimized_model_filepath, since that file would lack the "
            "weights of the recurrent nodes (write it with onnxruntime.InferenceSession)"
        )
    return sess_options
