"""Finds the recurrent nodes of a model, and makes a network of one."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx

from rnnprims.conf.desc import RnnDesc
from rnnprims.network.layers import Network, network_of
from rnnprims.network.model import stored_model
from rnnprims.onnx.folding import Folder
from rnnprims.onnx.graph import GraphValue, Node, Origin, walk
from rnnprims.onnx.model import ModelFile, Source, blaming, node_name, operator_name
from rnnprims.onnx.quantized import quantized_arguments
from rnnprims.onnx.recurrent import OPERATORS, SCALES, WEIGHTS, Operator
from rnnprims.onnx.state import stored_state
from rnnprims.runtime import options


@dataclass(frozen=True)
class RecurrentNode:
    """An entry of `recurrent_nodes`.

    Attributes:
        name: the node's name, or else that of its first output.
        operator: "RNN", "LSTM", "GRU" or "DynamicQuantizeLSTM".
        scope: the subgraphs around it, outermost first, such as "If.then_branch".
    """

    name: str
    operator: str
    scope: tuple[str, ...]

    def __str__(self) -> str:
        place = f" in {' > '.join(self.scope)}" if self.scope else ""
        return f"{self.operator} {self.name!r}{place}"


def recurrent_nodes(model: Source) -> list[RecurrentNode]:
    """The RNN, LSTM and GRU nodes of a model, those in subgraphs too, in the order of the file.

    Those in the model's functions come last, once for each call.
    """
    loaded = ModelFile(model)
    with loaded.blamed():
        return [_describe(node) for nodes in _find(loaded) for node in nodes]


def import_node(source: Source, wanted: str | int | None) -> Network:
    if not isinstance(wanted, str | None):
        wanted = options.integer("node", wanted, 0)
    model = ModelFile(source)
    with model.blamed():
        node = _choose(model, wanted)
        with blaming(str(_describe(node))):
            return _network(node, Folder(model))


def _find(model: ModelFile) -> tuple[list[Node], list[Node]]:
    """The recurrent nodes outside the model's functions, and those inside them."""
    for function in model.functions:
        if _has_recurrent(function.node):
            warnings.warn(
                f"model: the recurrent nodes of function {function.name!r} are left out, since it "
                "uses another opset than the model (onnx.version_converter can align them)",
                stacklevel=3,
            )
    written, nodes = (
        [node for node in walk(graph) if operator_name(node.proto) in OPERATORS]
        for graph in (model.written, model.graph)
    )
    outside = set(map(_describe, written))
    inside = {node for node in nodes if _describe(node) not in outside}
    return [n for n in nodes if n not in inside], [n for n in nodes if n in inside]


def _has_recurrent(nodes: Iterable[onnx.NodeProto]) -> bool:
    return any(
        operator_name(node) in OPERATORS or any(_has_recurrent(a.g.node) for a in node.attribute)
        for node in nodes
    )


def _describe(node: Node) -> RecurrentNode:
    return RecurrentNode(node_name(node.proto), node.proto.op_type, node.scope)


def _choose(model: ModelFile, wanted: str | int | None) -> Node:
    outside, inside = _find(model)
    if not (nodes := outside + inside):
        raise ValueError(
            "expected an RNN, LSTM or GRU node, found none (an exporter may have unrolled the "
            "layer, as PyTorch's does with torch.nn.RNN unless dynamo=False)"
        )
    if wanted is None and len(outside) == 1 and inside:
        warnings.warn(
            f"node: taking {_describe(outside[0])}, but the model's functions hold {len(inside)} "
            "more (rnnprims.onnx.recurrent_nodes lists them all)",
            stacklevel=4,
        )
        return outside[0]
    matches = [n for i, n in enumerate(nodes) if wanted in (None, i, node_name(n.proto))]
    if len(matches) != 1:
        shared = ", which several share" if matches and wanted is not None else ""
        listing = "".join(f"\n  {i}: {_describe(node)}" for i, node in enumerate(nodes))
        raise ValueError(
            f"node: expected one of these by name or position, found {wanted!r}{shared}{listing}"
        )
    return matches[0]


def _network(node: Node, folder: Folder) -> Network:
    operator = Operator(node.proto)
    tensors: dict[str, np.ndarray] = {}
    for name, position in operator.inputs.items():
        value = node.inputs[position]
        assert value is not None
        with blaming(name):
            if name in WEIGHTS + SCALES:
                tensors[name] = _weights(value, folder)
            elif name == "sequence_lens" and value.origin == Origin.CONSTANTS:
                _check_constant_lengths(folder.evaluate(value))
    read = quantized_arguments if operator.quantized else Operator.network_arguments
    arguments = read(operator, tensors)
    state = stored_state(node, operator, arguments["hidden_size"], folder)
    if not operator.quantized:
        return Network(**arguments, initial_state=state)
    weights = arguments.pop("weights")
    return network_of(stored_model(RnnDesc(**arguments, weights_dtype="int8"), weights), state)


def _weights(value: GraphValue, folder: Folder) -> np.ndarray:
    if value.origin != Origin.CONSTANTS:
        raise ValueError(
            f"expected constants, found {value.name!r}, which depends on the graph's inputs "
            "(rnnprims.onnx.Backend takes weights as inputs)"
        )
    return folder.evaluate(value)


def _check_constant_lengths(lengths: np.ndarray) -> None:
    """Lengths belong to a call. Equal ones are what an export for one fixed shape leaves behind."""
    if not lengths.size or lengths.min() != lengths.max():
        raise ValueError(
            f"expected an input, found the constant {lengths}, which a network cannot hold "
            "(rnnprims.onnx.Backend can)"
        )
    warnings.warn(
        f"sequence_lens: the model fixes every length at {lengths.flat[0]}, but the network runs "
        "all the steps of x unless it is given lengths",
        stacklevel=5,
    )
