"""Finds the recurrent nodes of a model, and makes a network of one."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import numpy as np

from rnnprims.conf.desc import RnnDesc
from rnnprims.network.layers import Network, network_of
from rnnprims.network.model import stored_model
from rnnprims.onnx.folding import Folder
from rnnprims.onnx.graph import Node, Origin, Value, walk
from rnnprims.onnx.model import ModelFile, Source, blaming, node_name, operator_name
from rnnprims.onnx.quantized import quantized_arguments
from rnnprims.onnx.recurrent import OPERATORS, SCALES, WEIGHTS, Operator
from rnnprims.runtime import options

__all__: list[str] = []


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
    """The RNN, LSTM and GRU nodes of a model, those in subgraphs too, in the order of the file."""
    loaded = ModelFile(model)
    with loaded.blamed():
        return [_describe(node) for node in _find(loaded)]


def import_node(source: Source, wanted: str | int | None) -> Network:
    if not isinstance(wanted, str | None):
        wanted = options.integer("node", wanted, 0)
    model = ModelFile(source)
    with model.blamed():
        node = _choose(model, wanted)
        with blaming(str(_describe(node))):
            return _network(node, Folder(model))


def _find(model: ModelFile) -> list[Node]:
    return [node for node in walk(model.graph) if operator_name(node.proto) in OPERATORS]


def _describe(node: Node) -> RecurrentNode:
    return RecurrentNode(node_name(node.proto), node.proto.op_type, node.scope)


def _choose(model: ModelFile, wanted: str | int | None) -> Node:
    nodes = _find(model)
    if not nodes:
        hint = " outside its functions (onnx.inliner expands them)" if model.has_functions else ""
        raise ValueError(f"expected an RNN, LSTM or GRU node, found none{hint}")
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
            elif name in operator.states and (state := _state(value, folder)) is not None:
                tensors[name] = state
    read = quantized_arguments if operator.quantized else Operator.network_arguments
    arguments = read(operator, tensors)
    states = [tensors[name] for name in operator.states if name in tensors]
    batch = operator.swap_layout(states[0]).shape[1] if states and states[0].ndim == 3 else 1
    state = operator.initial_state(tensors, batch, arguments["hidden_size"])
    if not operator.quantized:
        return Network(**arguments, initial_state=state)
    weights = arguments.pop("weights")
    return network_of(stored_model(RnnDesc(**arguments, weights_dtype="int8"), weights), state)


def _weights(value: Value, folder: Folder) -> np.ndarray:
    if value.origin != Origin.CONSTANTS:
        raise ValueError(
            f"expected constants, found {value.name!r}, which depends on the graph's inputs "
            "(rnnprims.onnx.Backend takes weights as inputs)"
        )
    return folder.evaluate(value)


def _state(value: Value, folder: Folder) -> np.ndarray | None:
    """An initial state that the model fixes, unless it is the default of zeros.

    Exporters spread a constant state over the batch by reading the shape of an input. Such a state
    is evaluated for one row, and then for two to see that the size does nothing but repeat it.
    """
    if value.origin == Origin.INPUTS:
        return None
    state = folder.evaluate(value)
    if value.origin == Origin.INPUT_SHAPES:
        wider = folder.evaluate(value, unknown_size=2)
        if not np.array_equal(np.broadcast_to(state, wider.shape), wider):
            raise ValueError("expected the same state for any input, found one that varies")
    return state if state.any() else None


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
