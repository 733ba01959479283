"""Computes the values that exporters leave as small graphs over constants."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from rnnprims.onnx.graph import Node, Origin, Value
from rnnprims.onnx.model import Budget, ModelFile, blaming, node_name, numpy_dtype, operator_name

__all__: list[str] = []

_MAX_INTEGERS = 4096  # in a list of axes, sizes or offsets
_SEQUENCE_RANK = 3


class Folder:
    """Evaluates values that depend on no input's contents, each once, under one budget."""

    def __init__(self, model: ModelFile) -> None:
        self.model = model
        self.budget = Budget()
        self._tensors: dict[Value, np.ndarray] = {}

    def evaluate(self, value: Value, unknown_size: int = 1) -> np.ndarray:
        """The value, given that every axis of an input has `unknown_size` entries."""
        results: dict[Node, Sequence[np.ndarray]] = {}

        def fetch(value: Value) -> np.ndarray:
            if value.origin == Origin.INPUTS:  # reached through Shape alone
                return np.broadcast_to(0, (unknown_size,) * _SEQUENCE_RANK)
            if isinstance(value.source, Node):
                return results[value.source][value.index]
            if not isinstance(value.source, onnx.TensorProto):
                raise ValueError(f"expected a dense tensor, found the sparse {value.name!r}")
            if value not in self._tensors:
                self._tensors[value] = self.model.read(value.source, self.budget)
            return self._tensors[value]

        for node in _ancestors(value):
            operator = operator_name(node.proto)
            if operator not in _OPERATORS:
                raise ValueError(
                    f"expected constants under {', '.join(sorted(_OPERATORS))}; "
                    f"found {operator} at node {node_name(node.proto)!r}"
                )
            inputs = [fetch(entry) if entry else None for entry in node.inputs]
            with blaming(f"{operator} {node_name(node.proto)!r}"), np.errstate(all="ignore"):
                result = _OPERATORS[operator](_Call(self, node.proto, inputs))
                results[node] = result if isinstance(result, list) else [np.asarray(result)]
                if len(results[node]) != len(node.proto.output):
                    raise ValueError(
                        f"expected {len(results[node])} outputs, found {len(node.proto.output)}"
                    )
        return fetch(value)


def _ancestors(value: Value) -> list[Node]:
    """The nodes to run for `value`, in order. A loop, since chains can be long."""
    nodes: set[Node] = set()
    pending = [value]
    while pending:
        value = pending.pop()
        node = value.source
        if value.origin != Origin.INPUTS and isinstance(node, Node) and node not in nodes:
            nodes.add(node)
            pending += filter(None, node.inputs)
    return sorted(nodes, key=lambda node: node.position)


@dataclass
class _Call:
    """One node with its inputs. An operator calls `claim` before it makes anything new."""

    folder: Folder
    node: onnx.NodeProto
    inputs: list[np.ndarray | None]

    def __getitem__(self, index: int) -> np.ndarray:
        if (array := self.optional(index)) is None:
            raise ValueError(f"expected input {index}, found none")
        return array

    def optional(self, index: int) -> np.ndarray | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        found = (onnx.helper.get_attribute_value(a) for a in self.node.attribute if a.name == name)
        return next(found, default)

    def integers(self, name: str, index: int, default: Sequence[int] | None = None) -> list[int]:
        """A list that is the attribute `name` in early opsets, and input `index` in later ones."""
        given = self.optional(index)
        array = np.asarray(self.attribute(name, default) if given is None else given)
        if array.size > _MAX_INTEGERS or (array.size and array.dtype.kind not in "iu"):
            raise ValueError(
                f"{name}: expected a short list of integers, found {array.dtype} {array.shape}"
            )
        return array.ravel().tolist()

    def axis(self, default: int | None = None) -> int:
        return np.lib.array_utils.normalize_axis_index(
            self.attribute("axis", default), self[0].ndim
        )

    def claim(self, shape: Sequence[int], dtype: np.dtype | None = None) -> None:
        self.folder.budget.claim(shape, self[0].dtype if dtype is None else dtype)

    def tensor(self, tensor: object) -> np.ndarray:
        if not isinstance(tensor, onnx.TensorProto):
            raise ValueError(f"value: expected a dense tensor, found {type(tensor).__name__}")
        return self.folder.model.read(tensor, self.folder.budget)


def _constant(call: _Call) -> np.ndarray:
    for kind, dtype in (("int", np.int64), ("float", np.float32)):
        for name in (f"value_{kind}", f"value_{kind}s"):
            if (value := call.attribute(name)) is not None:
                return np.array(value, dtype)
    return call.tensor(call.attribute("value"))


def _constant_of_shape(call: _Call) -> np.ndarray:
    given = call.attribute("value")
    value = np.zeros((), np.float32) if given is None else call.tensor(given).reshape(())
    call.claim(shape := call.integers("shape", 0), value.dtype)
    return np.broadcast_to(value, shape)


def _expand(call: _Call) -> np.ndarray:
    call.claim(shape := np.broadcast_shapes(call[0].shape, call.integers("shape", 1)))
    return np.broadcast_to(call[0], shape)


def _tile(call: _Call) -> np.ndarray:
    repeats = call.integers("repeats", 1)
    # NumPy repeats one axis at a time, so a later zero does not spare the earlier copies.
    call.claim([size * (count or 1) for size, count in zip(call[0].shape, repeats, strict=True)])
    return np.tile(call[0], repeats)


def _cast(call: _Call, dtype: np.dtype) -> np.ndarray:
    call.claim(call[0].shape, dtype)
    return call[0].astype(dtype)


def _concat(call: _Call) -> np.ndarray:
    parts = [call[index] for index in range(len(call.inputs))]
    call.claim([sum(part.size for part in parts)])
    return np.concatenate(parts, call.axis(), dtype=call[0].dtype, casting="no")


def _gather(call: _Call) -> np.ndarray:
    axis, shape = call.axis(0), call[0].shape
    call.claim((*shape[:axis], *call[1].shape, *shape[axis + 1 :]))
    return call[0].take(call[1], axis)


def _reshape(call: _Call) -> np.ndarray:
    shape = call.integers("shape", 1)
    if not call.attribute("allowzero"):
        shape = [size or call[0].shape[axis] for axis, size in enumerate(shape)]
    call.claim(call[0].shape)
    return call[0].reshape(shape)


def _flatten(call: _Call) -> np.ndarray:
    call.claim(shape := call[0].shape)
    return call[0].reshape(math.prod(shape[: call.attribute("axis", 1)]), -1)


def _slice(call: _Call) -> np.ndarray:
    starts, ends = call.integers("starts", 1), call.integers("ends", 2)
    axes = call.integers("axes", 3, range(len(starts)))
    steps = call.integers("steps", 4, [1] * len(starts))
    index = [slice(None)] * call[0].ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backwards from before the first entry, ONNX takes that entry and Python none.
        index[axis] = slice(max(start, -call[0].shape[axis]), end, step)
    return call[0][tuple(index)]


def _split(call: _Call) -> list[np.ndarray]:
    axis, parts = call.axis(0), len(call.node.output)
    equal = math.ceil(call[0].shape[axis] / parts)
    sizes = call.integers("split", 1, [equal] * parts)
    return np.split(call[0], np.cumsum(sizes[:-1]), axis)


def _elementwise(function: Callable[..., np.ndarray], arity: int) -> Callable[[_Call], np.ndarray]:
    def apply(call: _Call) -> np.ndarray:
        operands = [call[index] for index in range(arity)]
        widest = max((operand.dtype for operand in operands), key=lambda dtype: dtype.itemsize)
        call.claim(np.broadcast_shapes(*(operand.shape for operand in operands)), widest)
        return function(*operands)

    return apply


def _divide(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Integers round towards zero."""
    return (left - np.fmod(left, right)) // right if left.dtype.kind in "iu" else left / right


def _dequantize(call: _Call) -> np.ndarray:
    if call.attribute("block_size"):
        raise ValueError(f"block_size: expected 0, found {call.attribute('block_size')}")
    codes, scale, zero = call[0], call[1], call.optional(2)
    shape = [1] * codes.ndim
    if scale.size > 1:
        shape[call.axis(1)] = codes.shape[call.axis(1)]
    call.claim(codes.shape, np.dtype(np.float32))
    centred = codes.astype(np.float32) - (0 if zero is None else zero.reshape(shape))
    return (centred * scale.reshape(shape)).astype(scale.dtype)


_OPERATORS: dict[str, Callable[[_Call], np.ndarray | list[np.ndarray]]] = {
    "Add": _elementwise(np.add, 2),
    "Cast": lambda call: _cast(call, numpy_dtype(call.attribute("to"))),
    "CastLike": lambda call: _cast(call, call[1].dtype),
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DequantizeLinear": _dequantize,
    "Div": _elementwise(_divide, 2),
    "Equal": _elementwise(np.equal, 2),
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "Identity": lambda call: call[0],
    "Mul": _elementwise(np.multiply, 2),
    "Neg": _elementwise(np.negative, 1),
    "Reshape": _reshape,
    "Shape": lambda call: np.array(
        call[0].shape[call.attribute("start") : call.attribute("end")], np.int64
    ),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda call: call[0].squeeze(tuple(call.integers("axes", 1, ())) or None),
    "Sub": _elementwise(np.subtract, 2),
    "Tile": _tile,
    "Transpose": lambda call: call[0].transpose(call.attribute("perm")),
    "Unsqueeze": lambda call: np.expand_dims(call[0], tuple(call.integers("axes", 1))),
    "Where": _elementwise(np.where, 3),
}
