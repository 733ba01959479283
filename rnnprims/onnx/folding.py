"""Computes the values that exporters leave as small graphs over constants, with onnx.reference."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from rnnprims.onnx.graph import MOVERS, SIZED, GraphValue, Node, ancestors, graph_of
from rnnprims.onnx.model import Budget, ModelFile, blaming, node_name, numpy_dtype, operator_name

_MAX_INTEGERS = 4096  # in a list of axes, sizes or offsets
# The budget for memory does not bound the time that these take in onnx.reference.
_SLOW = re.compile(
    "Attention|Col2Im|Conv|Det|Einsum|FT$|GatherND|GRU|Grid|Image|LRN|Loss|LSTM|Mel|NonMax|[Pp]ool|"
    "Resize|Reverse|RNN|Roi|Scatter|TfIdf|Upsample"
)
# These run in a later version. onnx.reference lacks the early quantizers, and the later ones also
# cover ONNX Runtime's variants. The first Slice has no full shape inference.
_LEAST_OPSETS = {"DequantizeLinear": 21, "QuantizeLinear": 21, "Slice": 13}

_Inputs = Sequence[np.ndarray | None]
_Layouts = list[tuple[tuple[int, ...], np.dtype]]


class Folder:
    """Evaluates constants, each once, under one budget."""

    def __init__(self, model: ModelFile) -> None:
        self.model = model
        self.budget = Budget()
        self._tensors: dict[GraphValue, np.ndarray] = {}
        self._results: dict[Node, list[np.ndarray]] = {}

    def evaluate(self, value: GraphValue) -> np.ndarray:
        for node in ancestors(value, lambda _, node: node not in self._results):
            inputs = [self.evaluate(entry) if entry else None for entry in node.inputs]
            self._results[node] = self.run(node.proto, inputs)
        if isinstance(value.source, Node):
            return self._results[value.source][value.index]
        if not isinstance(value.source, onnx.TensorProto):
            raise ValueError(f"expected a dense tensor, found the sparse {value.name!r}")
        if value not in self._tensors:
            self._tensors[value] = self.model.read(value.source, self.budget)
        return self._tensors[value]

    def run(self, proto: onnx.NodeProto, inputs: _Inputs) -> list[np.ndarray]:
        """The node's outputs. Their sizes are inferred and claimed before anything is computed."""
        # ONNX raises errors of many kinds for a bad node.
        label = f"{operator_name(proto)} {node_name(proto)!r}"
        with blaming(label, Exception), np.errstate(all="ignore"):
            if operator_name(proto) == "Slice":
                proto, inputs = _plain_slice(proto, inputs)
            node, opset = self._standalone(proto)
            feeds = {f"in{i}": array for i, array in enumerate(inputs) if array is not None}
            outputs = _infer_outputs(node, opset, feeds)
            for shape, dtype in outputs + _other_work(node.op_type, list(feeds.values()), outputs):
                self.budget.claim(shape, dtype)
            if all(0 in shape for shape, _ in outputs):  # Tile could still fill memory on its way
                return [np.empty(*output) for output in outputs]
            evaluator = ReferenceEvaluator(graph_of(node), {"": opset})
            results = list(map(np.asarray, evaluator.run(None, feeds)))
            if (found := [(result.shape, result.dtype) for result in results]) != outputs:
                raise ValueError(f"expected {outputs} from onnx.reference, found {found}")
            return results

    def _standalone(self, proto: onnx.NodeProto) -> tuple[onnx.NodeProto, int]:
        """A copy with numbered inputs and outputs and no external data, and its opset."""
        name, opset = operator_name(proto), self.model.opset
        if name.removeprefix("com.microsoft.") in _LEAST_OPSETS:
            name, opset = proto.op_type, max(opset, _LEAST_OPSETS[proto.op_type])
        if not onnx.defs.has(name, opset):
            raise ValueError(f"expected an operator of ONNX's opset {opset}, found another")
        if _SLOW.search(name) or "seed" in onnx.defs.get_schema(name, opset).attributes:
            raise ValueError("expected a constant, found an operator that is random or too slow")
        inputs = [f"in{index}" if entry else "" for index, entry in enumerate(proto.input)]
        node = helper.make_node(name, inputs, [f"out{i}" for i in range(len(proto.output))])
        node.attribute.extend(proto.attribute)
        for attribute in node.attribute:
            if attribute.HasField("sparse_tensor"):
                raise ValueError(f"{attribute.name}: expected a dense tensor, found a sparse one")
            if attribute.HasField("t"):
                array = self.model.read(attribute.t, self.budget)
                attribute.t.CopyFrom(numpy_helper.from_array(array))
        return node, opset


def _plain_slice(proto: onnx.NodeProto, inputs: _Inputs) -> tuple[onnx.NodeProto, _Inputs]:
    """The Slice with its bounds as inputs, and with no start before the first entry.

    Going backwards from there, ONNX takes that entry and onnx.reference takes none.
    """
    given = {attribute.name: np.array(attribute.ints, np.int64) for attribute in proto.attribute}
    data, starts, ends, axes, steps = list(inputs) + [None] * (5 - len(inputs))
    if given:
        starts, ends, axes = map(given.get, ("starts", "ends", "axes"))
    if data is None or starts is None:
        raise ValueError("expected data and starts, found fewer inputs")
    axes = np.arange(starts.size, dtype=starts.dtype) if axes is None else axes
    starts = np.maximum(starts, -np.array(data.shape, starts.dtype)[axes])
    inputs = [data, starts, ends, axes, np.ones_like(starts) if steps is None else steps]
    return helper.make_node("Slice", ["given"] * 5, proto.output), inputs


def _infer_outputs(node: onnx.NodeProto, opset: int, feeds: dict[str, np.ndarray]) -> _Layouts:
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in feeds.items()
    }
    short = {n: numpy_helper.from_array(a) for n, a in feeds.items() if a.size <= _MAX_INTEGERS}
    if node.op_type in SIZED and not short.keys() >= set(node.input[-1:]):
        raise ValueError(f"expected a list of at most {_MAX_INTEGERS} sizes, found none")
    inferred = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op_type, opset), node, types, short,
        opset_imports=[helper.make_opsetid("", opset)],
    )  # fmt: skip
    tensors = [inferred.get(name, onnx.TypeProto()).tensor_type for name in node.output]
    for tensor in tensors:
        if not (
            tensor.HasField("shape") and all(d.HasField("dim_value") for d in tensor.shape.dim)
        ):
            raise ValueError("expected outputs whose size is known beforehand, found others")
    return [(tuple(d.dim_value for d in t.shape.dim), numpy_dtype(t.elem_type)) for t in tensors]


def _other_work(operator: str, inputs: list[np.ndarray], outputs: _Layouts) -> _Layouts:
    """What is read or multiplied beyond the size of the outputs. Claiming it bounds the time."""
    shape, dtype = outputs[0]
    if "MatMul" in operator or operator == "Gemm":
        k = max(inputs[0].shape) if operator == "Gemm" else inputs[0].shape[-1]
        return [((*shape, k), dtype)]
    if operator in ("Erf", "Gelu"):  # onnx.reference makes Python objects of the entries
        return [((*shape, 8), np.dtype(np.float64))]
    read = [] if operator in (*MOVERS, "Shape") else inputs
    return [(array.shape, array.dtype) for array in read if array.shape != shape or read[2:]]
