"""Partial evaluation: what the structure of a graph tells of a value, whatever the inputs are.

Exporters repeat a stored state over the batch, by sizes that they read from an input. A size that
the model does not declare stays unknown here, and so does all that is computed from it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from rnnprims.onnx.folding import Folder
from rnnprims.onnx.graph import (
    ELEMENTWISE,
    MOVERS,
    SIZED,
    Dependence,
    GraphValue,
    Node,
    ancestors,
    walk,
)
from rnnprims.onnx.model import node_name, operator_name

UNKNOWABLE = (
    "expected the same state for any input, found one that depends on values or sizes that the "
    "model does not declare"
)
_MAX_RANK = 16  # the axes that stand for a shape whose rank is not declared
_FOLLOWED = MOVERS | SIZED | ELEMENTWISE
# These are followed only for values that do not depend on an input's entries. Along an axis of
# unknown size, they are tried with one entry and with two equal ones, and must give the same.
_REDUCING = {"Gemm", "LayerNormalization", "LogSoftmax", "MatMul", "Softmax"}
_REDUCING |= {f"Reduce{name}" for name in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum")}


@dataclass(frozen=True)
class PartialValue:
    """What is known of a value.

    Attributes:
        unknown: the entries of `array` that mean nothing, as a mask that broadcasts to it.
        repeated: the axes along which `array` is tiled an unknown number of times.
    """

    array: np.ndarray
    unknown: np.ndarray = field(default_factory=lambda: np.array(False))
    repeated: frozenset[int] = frozenset()

    @property
    def sizes(self) -> list[int]:
        """The shape, with -1 where it is unknown."""
        return [-1 if axis in self.repeated else n for axis, n in enumerate(self.array.shape)]

    @property
    def periodic(self) -> bool:
        """Whether several entries repeat in turn along an axis."""
        return any(self.array.shape[axis] != 1 for axis in self.repeated)

    def sample(self, size: int, folder: Folder) -> np.ndarray:
        """The value if every unknown number were `size`."""
        repeats = [size if n < 0 else 1 for n in self.sizes]
        folder.budget.claim((*repeats, *self.array.shape), self.array.dtype)
        return np.tile(np.where(self.unknown, self.array.dtype.type(size), self.array), repeats)


def evaluate_partially(value: GraphValue, folder: Folder) -> PartialValue:
    def wanted(value: GraphValue, node: Node) -> bool:
        followed = value.origin == Dependence.INPUTS and operator_name(node.proto) in _FOLLOWED
        return followed or value.origin == Dependence.INPUT_SHAPES

    results: dict[Node, list[PartialValue]] = {}
    typed: dict[int, Node] = {}

    def fetch(node: Node, index: int) -> PartialValue | None:
        if (value := node.inputs[index]) is None:
            return None
        if value.origin == Dependence.CONSTANTS:
            return PartialValue(folder.evaluate(value))
        if value.source in results:
            return results[value.source][value.index]
        if value.source and not typed:  # the graph's own inputs need no shape inference
            typed.update((twin.position, twin) for twin in walk(folder.model.typed_graph()))
        return _opaque((typed.get(node.position, node).inputs[index] or value).declared)

    if value.origin == Dependence.CONSTANTS:
        return PartialValue(folder.evaluate(value))
    for node in ancestors(value, wanted):
        inputs = [fetch(node, index) for index in range(len(node.inputs))]
        results[node] = _apply(node.proto, inputs, folder)
    assert isinstance(value.source, Node)
    return results[value.source][value.index]


def _opaque(declared: onnx.TypeProto | None) -> PartialValue:
    """A value of which only the declared type is known."""
    tensor = (declared or onnx.TypeProto()).tensor_type
    sizes = [dim.dim_value for dim in tensor.shape.dim]
    if not tensor.HasField("shape"):
        sizes = [0] * _MAX_RANK
    known = tensor.elem_type in onnx.helper.get_all_tensor_dtypes()
    one = np.ones((), onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if known else np.int64)
    repeated = frozenset(axis for axis, size in enumerate(sizes) if size <= 0)
    return PartialValue(np.broadcast_to(one, [max(n, 1) for n in sizes]), np.array(True), repeated)


def _apply(node: onnx.NodeProto, inputs: list[Any], folder: Folder) -> list[PartialValue]:
    """Follows one node. It may compute with unknown numbers, or repeat values by them."""
    name = operator_name(node)
    if not (inputs and inputs[0]):
        raise _refusal(node)
    if name == "Shape":
        bounds = {attribute.name: attribute.i for attribute in node.attribute}
        sizes = np.array(inputs[0].sizes[bounds.get("start") : bounds.get("end")], np.int64)
        return [PartialValue(sizes, sizes < 0)]
    if name == "CastLike":
        inputs = [inputs[0], *(e and PartialValue(np.ones((), e.array.dtype)) for e in inputs[1:])]
    elif name in ("Gather", "Slice") and any(e and e.unknown.any() for e in inputs[1:]):
        inputs = _known_selection(node, inputs)

    present = list(filter(None, inputs))
    repeated = any(entry.repeated for entry in present)
    unknown = [bool(entry.unknown.any()) for entry in present]
    if (repeated or any(unknown)) and name not in _FOLLOWED | _REDUCING:
        raise _refusal(node)
    if name != "Reshape" and any(entry.periodic for entry in present):
        raise _refusal(node)
    samples = [entry and entry.sample(1, folder) for entry in inputs]
    shortest = folder.run(node, samples)

    if name in ELEMENTWISE:  # an unknown size takes that of the axis that it broadcasts against
        (array,) = shortest
        mask = sum(entry.unknown for entry in present if entry.unknown.any())
        axes = {axis + array.ndim - e.array.ndim for e in present for axis in e.repeated}
        axes = {axis for axis in axes if array.shape[axis] == 1}
        return [PartialValue(array, np.asarray(mask, bool), frozenset(axes))]
    if not any(unknown[:-1] if name in SIZED else unknown):
        return _repeat(node, inputs, shortest, folder)
    data = len(present) if name == "Concat" else 1
    if repeated or any(unknown[data:]):
        raise _refusal(node)
    if name not in MOVERS:
        return [PartialValue(array, np.array(True)) for array in shortest]
    masks = [np.broadcast_to(entry.unknown, entry.array.shape) for entry in present[:data]]
    return list(map(PartialValue, shortest, folder.run(node, [*masks, *samples[data:]])))


def _repeat(
    node: onnx.NodeProto, inputs: list[Any], shortest: list[np.ndarray], folder: Folder
) -> list[PartialValue]:
    """The outputs, given those for unknown sizes of 1. A size of 2 must only repeat them."""
    samples = [entry and entry.sample(2, folder) for entry in inputs]
    if node.op_type == "Expand":  # an axis with several entries cannot grow
        fixed = np.array(shortest[0].shape[shortest[0].ndim - samples[1].size :]) > 1
        samples[1] = np.where(inputs[1].unknown & fixed, 1, samples[1])
    # A product repeats whatever only one factor repeats. Its rows may differ in their rounding.
    is_product = node.op_type in ("Gemm", "MatMul")
    repeats = is_product and not (inputs[0].repeated and inputs[1].repeated)
    outputs = []
    for short, long in zip(shortest, folder.run(node, samples), strict=True):
        grown = {i for i, (a, b) in enumerate(zip(short.shape, long.shape, strict=True)) if a != b}
        if node.op_type != "Tile":
            short = _first(short, grown)
            if (grown and not short.size) or not (repeats or (short == long).all()):
                raise _refusal(node)
        outputs.append(PartialValue(short, repeated=frozenset(grown)))
    return outputs


def _known_selection(node: onnx.NodeProto, inputs: list[Any]) -> list[Any]:
    """Inputs for a Gather or a Slice that give the same entries with no unknown index.

    There are such inputs only if the data is the same all along the axes concerned.
    """
    data, first, *rest = inputs
    if node.op_type == "Gather":
        axes = np.array([attribute.i for attribute in node.attribute] or [0])
        selection = [PartialValue(np.zeros_like(first.array), repeated=first.repeated)]
    else:
        ends, *rest = rest
        if not (first and ends) or any(entry and entry.unknown.any() for entry in rest):
            raise _refusal(node)
        vague = np.broadcast_to(first.unknown | ends.unknown, first.array.shape)
        axes = (rest[0].array if rest and rest[0] else np.arange(vague.size))[vague]
        bounds = np.where(vague, 0, first.array), np.where(vague, 2, ends.array)
        selection = [*map(PartialValue, bounds), *rest]
    chosen = set(np.arange(data.array.ndim)[axes].tolist())
    if data.unknown.any() or not (data.array == _first(data.array, chosen)).all():
        raise _refusal(node)
    return [PartialValue(_first(data.array, chosen), repeated=data.repeated | chosen), *selection]


def _refusal(node: onnx.NodeProto) -> ValueError:
    return ValueError(f"{UNKNOWABLE}, at {operator_name(node)} {node_name(node)!r}")


def _first(array: np.ndarray, axes: set[int]) -> np.ndarray:
    """Keeps one entry along each of these axes."""
    return array[(*(slice(1 if axis in axes else None) for axis in range(array.ndim)), ...)]
