"""Finds the recurrent nodes of a model, and makes a network of one."""

from __future__ import annotations

import warnings
from collections.abc import Container, Iterator
from dataclasses import dataclass

import numpy as np

from rnnprims.network.layers import Network, network_of
from rnnprims.network.model import Model, stored_model
from rnnprims.onnx.folding import Folder
from rnnprims.onnx.graph import Dependence, Node, subgraphs, walk
from rnnprims.onnx.model import ModelFile, Source, blaming, node_name, operator_name
from rnnprims.onnx.quantized import int8_problem
from rnnprims.onnx.recurrent import OPERATORS, Operator
from rnnprims.onnx.state import stored_state
from rnnprims.runtime import options, pickling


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


pickling.register("onnx node", RecurrentNode)


def recurrent_nodes(model: Source) -> list[RecurrentNode]:
    """The RNN, LSTM and GRU nodes of a model, those in subgraphs too, in the order of the file.

    Those in the model's functions come last, once for each call.
    """
    loaded = ModelFile(model)
    with loaded.blamed():
        return [describe(node) for node in _find(loaded)]


def import_node(source: Source, wanted: str | int | None) -> Network:
    if not isinstance(wanted, str | None):
        wanted = options.integer("node", wanted, 0)
    model = ModelFile(source)
    with model.blamed():
        node = _choose(model, wanted)
        with blaming(str(describe(node))):
            return _network(node, Folder(model))


def _find(model: ModelFile) -> list[Node]:
    for name in dict(left_in_functions(model)):
        warnings.warn(
            f"model: the recurrent nodes of function {name!r} are left out, since it "
            "uses another opset than the model (onnx.version_converter can align them)",
            stacklevel=3,
        )
    return find_nodes(model)


def find_nodes(model: ModelFile, operators: Container[str] = OPERATORS) -> list[Node]:
    """Those outside the model's functions, and then those inside them."""
    nodes = [node for node in walk(model.graph) if operator_name(node.proto) in operators]
    if model.written is model.graph:
        return nodes
    outside = {describe(n) for n in walk(model.written) if operator_name(n.proto) in operators}
    return sorted(nodes, key=lambda node: describe(node) not in outside)


def left_in_functions(model: ModelFile) -> Iterator[tuple[str, RecurrentNode]]:
    """Each recurrent node of a function that could not be inlined, after that function's name."""
    for function in model.functions:
        pending = list(function.node)[::-1]
        while pending:
            node = pending.pop()
            pending += [inner for graph in subgraphs(node) for inner in graph.node][::-1]
            if operator_name(node) in OPERATORS:
                yield function.name, RecurrentNode(node_name(node), node.op_type, (function.name,))


def describe(node: Node) -> RecurrentNode:
    return RecurrentNode(node_name(node.proto), node.proto.op_type, node.scope)


def _choose(model: ModelFile, wanted: str | int | None) -> Node:
    if not (nodes := _find(model)):
        raise ValueError(
            "expected an RNN, LSTM or GRU node, found none (an exporter may have unrolled the "
            "layer, as PyTorch's does with torch.nn.RNN unless dynamo=False, or "
            "rnnprims.torch.swap_modules has replaced it)"
        )
    names, labels = [node_name(n.proto) for n in nodes], [str(describe(n)) for n in nodes]
    return nodes[options.position("node", wanted, names, labels)]


def _network(node: Node, folder: Folder) -> Network:
    operator = Operator(node)
    tensors = weights_of(operator, folder)
    if (lengths := operator.inputs.get("sequence_lens")) and lengths.origin == Dependence.CONSTANTS:
        with blaming("sequence_lens"):
            _check_constant_lengths(folder.evaluate(lengths), _steps(node, operator, folder.model))
    model = model_with(operator, tensors)
    return network_of(model, stored_state(operator, model.desc.hidden_size, folder))


def weights_of(operator: Operator, folder: Folder) -> dict[str, np.ndarray]:
    tensors = {}
    for name, value in operator.weights.items():
        with blaming(name):
            if value.origin != Dependence.CONSTANTS:
                raise ValueError(
                    f"expected constants, found {value.name!r}, which depends on the graph's "
                    "inputs (rnnprims.onnx.Backend takes weights as inputs)"
                )
            tensors[name] = folder.evaluate(value)
    return tensors


def model_with(operator: Operator, tensors: dict[str, np.ndarray]) -> Model:
    """It may take the weights out of `tensors`."""
    problem = int8_problem if operator.quantized else Operator.problem
    return stored_model(*problem(operator, tensors))


def _steps(node: Node, operator: Operator, model: ModelFile) -> int | None:
    """The node's T, if the model fixes it."""
    twin = next(twin for twin in walk(model.typed_graph()) if twin.position == node.position)
    declared = twin.inputs[0] and twin.inputs[0].declared
    dims = declared.tensor_type.shape.dim if declared else ()
    return (dims[operator.batch_first].dim_value or None) if len(dims) == 3 else None


def _check_constant_lengths(lengths: np.ndarray, steps: int | None) -> None:
    """Lengths belong to a call. An export for one fixed shape leaves some that cut nothing off."""
    if set(lengths.flat) != {steps}:
        raise ValueError(
            f"expected an input or the model's fixed T, found the constant {lengths}, which a "
            "network cannot hold (rnnprims.onnx.InferenceSession can; or remove it from the node, "
            "and give each call `lengths`)"
        )
