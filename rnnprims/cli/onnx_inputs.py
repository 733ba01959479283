"""Inputs for a whole ONNX model: read from a .npz file, or made up from their declared types."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx

from rnnprims.onnx.model import blaming, numpy_dtype
from rnnprims.runtime import memory

Feeds: TypeAlias = dict[str, np.ndarray]
_Axis: TypeAlias = str | tuple[str, int]  # by its own name, or else by its input and position

_LENGTHS = (100, 256, 512)  # the longer ones are what models of audio frames take
_MOST_AXES = 4
_WAY_OUT = "give them with --input X.npz"


def read_inputs(path: Path, graph: onnx.GraphProto) -> Feeds:
    """Arrays are cast to the model's types where their kind allows, as float64 is to float32."""
    with path.open("rb") as file, blaming(f"{path}: expected arrays in .npz format", Exception):
        feeds = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
    required, types = [entry.name for entry in _required(graph)], {i.name: i for i in graph.input}
    if not set(required) <= feeds.keys() <= types.keys():
        raise ValueError(f"{path}: expected arrays named {required}, found {list(feeds)}")
    for name, array in feeds.items():
        with contextlib.suppress(TypeError, ValueError):  # ONNX Runtime will name the right type
            dtype = numpy_dtype(types[name].type.tensor_type.elem_type)
            feeds[name] = np.asarray(array).astype(dtype, casting="same_kind")
    return feeds


def make_up_inputs(graph: onnx.GraphProto, run: Callable[[Feeds], object]) -> Feeds:
    """The first guess that `run` takes. In each, at most one open axis is longer than 1."""
    entries = _required(graph)
    for entry in entries:
        if not entry.type.tensor_type.HasField("shape"):
            raise ValueError(f"expected inputs with shapes, found {entry.name!r} ({_WAY_OUT})")
    axes = dict.fromkeys(a for entry in entries for a in _axes(entry) if not isinstance(a, int))
    likely = sorted(axes, key=_is_batch)[:_MOST_AXES]
    for long, length in [*((axis, n) for axis in likely for n in _LENGTHS), (None, 1)]:
        generator = np.random.default_rng(0)
        feeds = {entry.name: _made_up(entry, long, length, generator) for entry in entries}
        try:
            run(feeds)
        except ValueError as error:
            failure = error
        else:
            return feeds
    raise ValueError(f"no made-up inputs would run ({_WAY_OUT}): {failure}")


def _required(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    stored = {tensor.name for tensor in graph.initializer}
    return [entry for entry in graph.input if entry.name not in stored]


def _axes(entry: onnx.ValueInfoProto) -> list[int | _Axis]:
    return [
        dim.dim_value if dim.dim_value > 0 else dim.dim_param or (entry.name, position)
        for position, dim in enumerate(entry.type.tensor_type.shape.dim)
    ]


def _is_batch(axis: _Axis) -> bool:
    return isinstance(axis, str) and ("batch" in axis.lower() or axis.lower() in ("b", "n"))


def _made_up(
    entry: onnx.ValueInfoProto, long: _Axis | None, length: int, generator: np.random.Generator
) -> np.ndarray:
    """Real numbers are random. Others are 1, unless their name says that they are lengths."""
    shape = [a if isinstance(a, int) else length if a == long else 1 for a in _axes(entry)]
    with blaming(f"input {entry.name!r}", ValueError, MemoryError):
        dtype = numpy_dtype(entry.type.tensor_type.elem_type)
        memory.require("its data", 16 * int(np.prod(shape, dtype=object)))
    if dtype.kind in "biu":
        return np.full(shape, length if "len" in entry.name.lower() else 1).astype(dtype)
    return generator.uniform(-1, 1, shape).astype(dtype)
