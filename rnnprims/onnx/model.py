"""Reads a model and its tensors, trusting nothing that the file says about sizes or paths."""

from __future__ import annotations

import math
import mmap
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from numpy.typing import DTypeLike

from rnnprims.onnx import wire
from rnnprims.runtime import options

Source: TypeAlias = str | os.PathLike | bytes | onnx.ModelProto

FIRST_OPSET = 7
MAX_FILE_BYTES = 2**31 - 1  # the most that protobuf can parse
MAX_CONSTANT_BYTES = 2**31  # read and computed for one recurrent node
MAX_NESTING = 16
MAX_NODES = 200_000
STANDARD_DOMAINS = ("", "ai.onnx")
BAD_DATA = (ArithmeticError, IndexError, TypeError, ValueError)  # what a bad model makes code raise
_VERSION = attrgetter("st_ino", "st_size", "st_mtime_ns")  # of a file


@contextmanager
def blaming(culprit: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns what bad data raises within into a ValueError that starts with `culprit`."""
    kinds = kinds or BAD_DATA
    try:
        yield
    except kinds as error:
        raise ValueError(f"{culprit}: {error}") from error


class ExpansionError(ValueError):
    """A model's functions would make it larger than any reader should allow."""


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
    """A parsed model of a version that we know, and the folder of its external data.

    Attributes:
        proto: the model, with calls to its functions replaced by their bodies. It may be changed
            unless it was given as a `ModelProto`. Large tensors of a file or of bytes are detached
            from it: `read` gives their values, and `pieces` the whole model.
        graph: its main graph.
        written: the main graph as the file has it.
        functions: those that could not be inlined, since they use another opset.
    """

    def __init__(self, source: Source) -> None:
        options.instance("model", source, Source, "a path, bytes or a ModelProto")
        self.path = Path(source) if isinstance(source, str | os.PathLike) else None
        with self.blamed():
            given: Any = source
            self._fetch: wire.Fetch = lambda start, end: memoryview(given)[start:end]
            if isinstance(source, str | os.PathLike):
                source, self._fetch = _read_file(Path(source))
            proto = _parse(source) if isinstance(source, bytes) else source
            self.opset = _checked_opset(proto)
            self.written: onnx.GraphProto = proto.graph
            _check_expanded_size(proto)
            if proto.functions:
                with blaming("functions", Exception):
                    proto = onnx.inliner.inline_local_functions(proto)
        self.proto = proto
        self.graph: onnx.GraphProto = proto.graph
        self.functions: Sequence[onnx.FunctionProto] = proto.functions

    def blamed(self) -> AbstractContextManager[None]:
        return blaming(str(self.path or "model"))

    def pieces(self) -> wire.Pieces:
        """The bytes of `proto` as it now is, with its large tensors."""
        return wire.attach(self.proto.SerializeToString(), self._fetch)

    def close(self) -> None:
        """Frees the parsed model."""
        del self.proto, self.graph, self.written, self.functions

    def typed_graph(self) -> onnx.GraphProto:
        """A copy of `graph` that also declares the shapes that follow from those of its inputs."""
        with blaming("shape inference", Exception):
            return onnx.shape_inference.infer_shapes(self.proto).graph

    def tensors(self) -> Iterator[onnx.TensorProto]:
        """Those of initializers and of attributes, in subgraphs and functions too."""
        pending: list[onnx.GraphProto | onnx.FunctionProto] = [self.graph, *self.functions]
        while pending:
            yield from getattr(scope := pending.pop(), "initializer", ())
            for sparse in getattr(scope, "sparse_initializer", ()):
                yield from (sparse.values, sparse.indices)
            for attribute in (attribute for node in scope.node for attribute in node.attribute):
                yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
                pending += [attribute.g] if attribute.HasField("g") else []

    def read(self, tensor: onnx.TensorProto, budget: Budget) -> np.ndarray:
        with blaming(f"tensor {tensor.name!r}"):
            dtype = numpy_dtype(tensor.data_type)
            budget.claim(tensor.dims, dtype)
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                bits = re.search(r"\d+", dtype.name)  # types such as int4 are stored packed
                size = -(-math.prod(tensor.dims) * int(bits[0] if bits else 8) // 8)
                data = wire.data_of(tensor, self._fetch) or self._read_external(tensor, size)
                if len(data) != size:
                    raise ValueError(f"expected {size} bytes, found {len(data)}")
                if size == math.prod(tensor.dims) * dtype.itemsize:
                    return np.frombuffer(data, dtype).reshape(tensor.dims)
                tensor = onnx.TensorProto(
                    dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(data)
                )
            array = onnx.numpy_helper.to_array(tensor)
            if array.dtype.names:  # an outdated onnx gives the bit patterns of narrow types
                raise ValueError(f"expected an onnx that reads its type, found {onnx.__version__}")
            return array

    def external_file(self, location: str) -> Path:
        if self.path is None:
            raise ValueError(f"its data is in {location!r}, so pass the model's path")
        # In a download cache, the model and its data are both links into one other folder.
        folders = os.path.realpath(self.path.parent), os.path.dirname(os.path.realpath(self.path))
        file = Path(os.path.realpath(self.path.parent / location))
        if not any(map(file.is_relative_to, folders)):
            raise ValueError(
                f"expected external data inside the model's folder, found {location!r}"
            )
        if not os.path.isfile(file):
            raise ValueError(f"expected external data in {location!r}, found no such file")
        return file

    def _read_external(self, tensor: onnx.TensorProto, needed: int) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file = self.external_file(location := entries.get("location", ""))
        offset = int(entries.get("offset", 0))
        length = min(int(entries.get("length", needed)), file.stat().st_size - offset)
        if offset < 0 or length != needed:
            raise ValueError(
                f"expected {needed} bytes at offset {offset} of {location!r}, "
                f"found {0 if offset < 0 else max(length, 0)}"
            )
        return _read_range(file, offset, needed)


def external_location(tensor: onnx.TensorProto) -> str:
    """The file that holds its data, or "" if that is the model's own."""
    location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    is_external = tensor.data_location == onnx.TensorProto.EXTERNAL and location != wire.DETACHED
    return location if is_external else ""


def numpy_dtype(data_type: int) -> np.dtype:
    """NumPy's type for one of ONNX's floating-point, integer or boolean types."""
    if data_type in onnx.helper.get_all_tensor_dtypes():
        dtype = onnx.helper.tensor_dtype_to_np_dtype(data_type)
        if dtype.kind not in "cO":
            return dtype
    known = data_type in onnx.TensorProto.DataType.values()
    found = onnx.TensorProto.DataType.Name(data_type) if known else f"type {data_type}"
    raise ValueError(f"expected real numbers, found {found}")


def operator_name(node: onnx.NodeProto) -> str:
    """The operator, with its domain unless that is the standard one."""
    return str(node.op_type) if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def node_name(node: onnx.NodeProto) -> str:
    """The node's name, or else that of its first output."""
    return str(next(filter(None, (node.name, *node.output)), node.op_type))


def _read_file(path: Path) -> tuple[bytes, wire.Fetch]:
    """Its bytes, and a way to read some of them again."""
    status, path = path.stat(), path.absolute()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("expected an ONNX model, found something other than a file")
    if status.st_size > MAX_FILE_BYTES:
        raise ValueError(f"expected at most {MAX_FILE_BYTES} bytes, found {status.st_size}")

    def read_again(start: int, end: int) -> memoryview:
        data = _read_range(path, start, end - start)
        if _VERSION(path.stat()) != _VERSION(status):
            raise ValueError(
                "expected a file that stays the same while it is read, found it changed"
            )
        return data

    return path.read_bytes(), read_again


def _read_range(path: Path, start: int, size: int) -> memoryview:
    """Into pages of their own, which go back to the system as soon as they are dropped."""
    pages = memoryview(mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY))[:size]
    with path.open("rb") as stream:
        stream.seek(start)
        return pages[: stream.readinto(pages)]


def _parse(data: bytes) -> onnx.ModelProto:
    if data[4:8] == b"ORTM":
        raise ValueError(
            "expected an ONNX model, found ONNX Runtime's own .ort format "
            "(pass the .onnx file that it was converted from)"
        )
    try:
        return onnx.ModelProto.FromString(wire.detach(data))
    except DecodeError as error:
        raise ValueError(
            f"expected an ONNX model, found data that is truncated, damaged, nested too deeply "
            f"or in another format ({error})"
        ) from error


def _checked_opset(proto: onnx.ModelProto) -> int:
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
    return max(opsets)


def _check_expanded_size(proto: onnx.ModelProto) -> None:
    """Counts each function's body once for every call, as inlining will copy it."""
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
    if len(functions) != len(proto.functions):
        raise ValueError("expected functions with different names, found one name twice")
    count = copied = 0
    refusal = ExpansionError if functions else ValueError
    pending = [(proto.graph.node, 0, 0)]
    while pending:
        nodes, depth, passed = pending.pop()
        count += len(nodes)
        if depth > MAX_NESTING:
            raise refusal(
                f"expected subgraphs and functions nested at most {MAX_NESTING} deep, found more"
            )
        if count > MAX_NODES:
            raise refusal(f"expected at most {MAX_NODES} nodes, found {count} or more")
        for node in nodes:
            pending += [(a.g.node, depth + 1, passed) for a in node.attribute if a.HasField("g")]
            # An attribute that a caller passes is copied wherever the body refers to it.
            copied += passed * sum(bool(a.ref_attr_name) for a in node.attribute)
            if function := functions.get((node.domain, node.op_type, node.overload)):
                copied += function.ByteSize()
                given = [a.ByteSize() for a in (*node.attribute, *function.attribute_proto)]
                pending.append((function.node, depth + 1, max([passed, *given])))
            if copied > MAX_FILE_BYTES:
                raise refusal(f"expected functions that expand to at most {MAX_FILE_BYTES} bytes")
