"""Reads a model and its tensors, trusting nothing that the file says about sizes or paths."""

from __future__ import annotations

import math
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import DTypeLike

__all__: list[str] = []

Source: TypeAlias = str | os.PathLike | bytes | onnx.ModelProto

FIRST_OPSET = 7
MAX_FILE_BYTES = 2**31 - 1  # the most that protobuf can parse
MAX_CONSTANT_BYTES = 2**31  # read and computed for one recurrent node
STANDARD_DOMAINS = ("", "ai.onnx")
FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Turns what bad data raises within into a ValueError that starts with `culprit`."""
    try:
        yield
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{culprit}: {error}") from error


class Budget:
    """The memory that constants may still take. It is claimed before it is allocated."""

    def __init__(self) -> None:
        self.spent = 0

    def claim(self, shape: Sequence[int], dtype: DTypeLike) -> None:
        if any(size < 0 for size in shape):
            raise ValueError(f"expected sizes of 0 or more, found {tuple(shape)}")
        self.spent += math.prod(shape) * np.dtype(dtype).itemsize
        if self.spent > MAX_CONSTANT_BYTES:
            raise ValueError(
                f"expected constants of at most {MAX_CONSTANT_BYTES} bytes in all, "
                f"found {self.spent} with shape {tuple(shape)}"
            )


class ModelFile:
    """A parsed model of a version that we know, and the folder of its external data."""

    def __init__(self, source: Source) -> None:
        if not isinstance(source, str | os.PathLike | bytes | onnx.ModelProto):
            raise TypeError(
                f"model: expected a path, bytes or a ModelProto, found {type(source).__name__}"
            )
        self.path = Path(source) if isinstance(source, str | os.PathLike) else None
        with self.blamed():
            if isinstance(source, str | os.PathLike):
                source = _read_file(Path(source))
            proto = _parse(source) if isinstance(source, bytes) else source
            _check_versions(proto)
        self.graph: onnx.GraphProto = proto.graph
        self.has_functions = bool(proto.functions)

    def blamed(self) -> AbstractContextManager[None]:
        return blaming(str(self.path or "model"))

    def read(self, tensor: onnx.TensorProto, budget: Budget) -> np.ndarray:
        with blaming(f"tensor {tensor.name!r}"):
            dtype, shape = numpy_dtype(tensor.data_type), tuple(tensor.dims)
            budget.claim(shape, dtype)
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._read_external(tensor, dtype, math.prod(shape)).reshape(shape)
            return onnx.numpy_helper.to_array(tensor)

    def _read_external(self, tensor: onnx.TensorProto, dtype: np.dtype, count: int) -> np.ndarray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if self.path is None:
            raise ValueError(f"its data is in {location!r}, so pass the model's path")
        folder = Path(os.path.realpath(self.path.parent))
        file = Path(os.path.realpath(folder / location))
        if not file.is_relative_to(folder):
            raise ValueError(
                f"expected external data inside the model's folder, found {location!r}"
            )
        if not os.path.isfile(file):
            raise ValueError(f"expected external data in {location!r}, found no such file")
        offset, needed = int(entries.get("offset", 0)), count * dtype.itemsize
        length = min(int(entries.get("length", needed)), file.stat().st_size - offset)
        if offset < 0 or length != needed:
            raise ValueError(
                f"expected {needed} bytes at offset {offset} of {location!r}, "
                f"found {0 if offset < 0 else max(length, 0)}"
            )
        return np.fromfile(file, dtype, count, offset=offset)


def numpy_dtype(data_type: int) -> np.dtype:
    """NumPy's type for one of ONNX's floating-point, integer or boolean types."""
    if data_type in onnx.helper.get_all_tensor_dtypes():
        dtype = onnx.helper.tensor_dtype_to_np_dtype(data_type)
        if dtype.kind in "biu" or dtype.name in FLOAT_TYPES:
            return dtype
    known = data_type in onnx.TensorProto.DataType.values()
    found = onnx.TensorProto.DataType.Name(data_type) if known else f"type {data_type}"
    raise ValueError(f"expected floats of 16 to 64 bits or integers of 8 to 64, found {found}")


def operator_name(node: onnx.NodeProto) -> str:
    """The operator, with its domain unless that is the standard one."""
    return str(node.op_type) if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def node_name(node: onnx.NodeProto) -> str:
    """The node's name, or else that of its first output."""
    return str(next(filter(None, (node.name, *node.output)), node.op_type))


def _read_file(path: Path) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("expected an ONNX model, found something other than a file")
    if status.st_size > MAX_FILE_BYTES:
        raise ValueError(f"expected at most {MAX_FILE_BYTES} bytes, found {status.st_size}")
    return path.read_bytes()


def _parse(data: bytes) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ValueError(
            f"expected an ONNX model, found data that is truncated, damaged, nested too deeply "
            f"or in another format ({error})"
        ) from error


def _check_versions(proto: onnx.ModelProto) -> None:
    opsets = [entry.version for entry in proto.opset_import if entry.domain in STANDARD_DOMAINS]
    if not (proto.HasField("graph") and opsets):
        missing = "standard opset" if proto.HasField("graph") else "graph"
        raise ValueError(f"expected an ONNX model, found no {missing} (is it truncated?)")
    for what, found, first, last in (
        ("IR version", proto.ir_version, 3, onnx.IR_VERSION),
        ("opset", max(opsets), FIRST_OPSET, onnx.defs.onnx_opset_version()),
    ):
        if not first <= found <= last:
            hint = f", which is newer than onnx {onnx.__version__}" if found > last else ""
            raise ValueError(f"expected {what} {first} to {last}, found {found}{hint}")
