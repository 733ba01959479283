"""ONNX's backend interface, for graphs that hold nothing but recurrent nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx.backend import base

from rnnprims.network.layers import Network, network_of
from rnnprims.onnx.attention import OPERATOR, AttentionNode
from rnnprims.onnx.graph import Node, graph_of, walk
from rnnprims.onnx.importer import model_with
from rnnprims.onnx.model import Budget, ModelFile, Source, blaming, node_name, operator_name
from rnnprims.onnx.recurrent import CELLS, WEIGHTS, Operator, floats
from rnnprims.runtime import options

Feeds: TypeAlias = Sequence[ArrayLike] | Mapping[str, ArrayLike] | np.ndarray


class _PreparedNode:
    """One node. Weights that are stored in the model are packed once."""

    def __init__(self, node: Node, model: ModelFile) -> None:
        self._label = f"{node.proto.op_type} {node_name(node.proto)!r}"
        self._outputs, self._network, budget = list(node.proto.output), None, Budget()
        with blaming(self._label):
            operator = AttentionNode(node) if node.proto.op_type == OPERATOR else Operator(node)
            self._operator, self._stored = operator, {}
            for name, value in operator.inputs.items():
                if isinstance(value.source, onnx.TensorProto):
                    self._stored[name] = model.read(value.source, budget)
            if isinstance(operator, Operator) and self._stored.keys() >= operator.weights.keys():
                self._network = network_of(model_with(operator, dict(self._stored)), None)

    def run(self, values: dict[str, np.ndarray]) -> None:
        """Adds the node's outputs to `values`, which holds the inputs and earlier outputs."""
        operator, network = self._operator, self._network
        fed = {n: values[v.name] for n, v in operator.inputs.items() if v.name in values}
        with blaming(self._label):
            if isinstance(operator, AttentionNode):
                results = operator.apply(self._stored | fed)
            else:
                if network is None or any(name in fed for name in WEIGHTS):
                    network = network_of(model_with(operator, self._stored | fed), None)
                results = _apply(operator, network, self._stored | fed, any(self._outputs[:1]))
        values.update(pair for pair in zip(self._outputs, results, strict=False) if pair[0])


def _apply(
    operator: Operator, network: Network, tensors: Mapping[str, np.ndarray], wants_y: bool
) -> list[Any]:
    desc, x, lengths = network.desc, tensors["X"], tensors.get("sequence_lens")
    if x.ndim != 3 or x.dtype != tensors["W"].dtype:
        raise ValueError(f"X: expected 3 axes of {tensors['W'].dtype}, found {x.dtype} {x.shape}")
    floats("X", x, (*x.shape[:2], desc.input_size))
    steps, batch, _ = operator.swap_layout(x).shape
    state = operator.initial_state(tensors, batch, desc.hidden_size)
    y, state = network(x.astype(desc.dtype, copy=False), state, lengths, return_sequence=wants_y)
    finals = state if isinstance(state, tuple) else (state,)
    for final in finals:
        # As in ONNX Runtime, an empty row ends in zeros and not in its initial state.
        final[:, np.full(batch, steps == 0) if lengths is None else lengths == 0] = 0
    if wants_y:
        y = y.reshape(*x.shape[:2], operator.directions, desc.hidden_size)
        y = np.ascontiguousarray(y if operator.batch_first else y.swapaxes(1, 2), x.dtype)
    return [y, *(np.ascontiguousarray(operator.swap_layout(f), x.dtype) for f in finals)]


class PreparedModel(base.BackendRep):
    """A model that is ready to run, from `Backend.prepare`."""

    def __init__(self, model: ModelFile) -> None:
        graph = model.graph
        if others := _other_operators(graph):
            raise ValueError(
                f"expected only RNN, LSTM, GRU and {OPERATOR} nodes, found {', '.join(others)} "
                "(rnnprims.from_onnx takes one node out of a larger graph)"
            )
        if graph.sparse_initializer:
            raise ValueError("expected dense initializers, found sparse ones")
        nodes = sorted(walk(graph), key=lambda node: node.position)
        self._steps = [_PreparedNode(node, model) for node in nodes]
        stored = {tensor.name: tensor for tensor in graph.initializer}
        self._inputs = [entry.name for entry in graph.input]
        self._required = [name for name in self._inputs if name not in stored]
        self._outputs = [entry.name for entry in graph.output]
        known = {*self._required, *(name for node in graph.node for name in node.output if name)}
        for name in self._outputs:
            if name not in known:
                raise ValueError(f"expected outputs that a node computes, found {name!r}")
        self._result = base.namedtupledict("Outputs", self._outputs)

    def run(self, inputs: Feeds, **kwargs: object) -> tuple[np.ndarray, ...]:
        """The graph's outputs, which may be indexed by position or by name.

        Args:
            inputs: a list with an array for each graph input that has no initializer, or a dict
                by name, which may also replace initializers that are graph inputs.
        """
        _refuse(kwargs)
        values = {name: np.asarray(value) for name, value in self._by_name(inputs).items()}
        for step in self._steps:
            step.run(values)
        return self._result(*(values[name] for name in self._outputs))

    def _by_name(self, inputs: Any) -> Mapping[str, Any]:
        if isinstance(inputs, Mapping):
            if not set(self._required) <= inputs.keys() <= set(self._inputs):
                raise ValueError(f"inputs: expected {self._required}, found {list(inputs)}")
            return inputs
        arrays = [inputs] if isinstance(inputs, np.ndarray) else inputs
        options.instance("inputs", arrays, list | tuple, "a list or a dict")
        if len(arrays) != len(self._required):
            raise ValueError(f"inputs: expected {self._required}, found {len(arrays)} arrays")
        return dict(zip(self._required, arrays, strict=True))


class Backend(base.Backend):
    """Runs graphs of RNN, LSTM, GRU and LinearAttention: `Backend.prepare(model).run(inputs)`.

    It implements `onnx.backend.base.Backend`, with ONNX's shapes: X is (T, N, C), Y is
    (T, D, N, H) and a state is (D, N, H), or each has N first under `layout=1`. `Feeds` are the
    graph's inputs, as a list or as a dict by name.
    """

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """True for "CPU" alone."""
        return device == "CPU"

    @classmethod
    def is_compatible(cls, model: Source, device: str = "CPU", **kwargs: object) -> bool:
        """Whether the device is "CPU", and the graph holds only such nodes."""
        return cls.supports_device(device) and not _other_operators(ModelFile(model).graph)

    @classmethod
    def prepare(cls, model: Source, device: str = "CPU", **kwargs: object) -> PreparedModel:
        """Checks the model and reads its weights. It has no options: any keyword is refused."""
        options.choice("device", device, ["CPU"])
        _refuse(kwargs)
        loaded = ModelFile(model)
        with loaded.blamed():
            return PreparedModel(loaded)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Feeds,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: object,
    ) -> tuple[np.ndarray, ...]:
        """Runs one node. Its outputs' types and shapes follow from it, without `outputs_info`.
        The one keyword is `opset_version`, by default the newest."""
        opset: Any = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        opsets = [onnx.helper.make_opsetid("", opset)]
        model = onnx.helper.make_model(graph_of(node), opset_imports=opsets)
        return cls.prepare(model, device, **kwargs).run(inputs)


def _other_operators(graph: onnx.GraphProto) -> list[str]:
    return sorted({operator_name(node) for node in graph.node} - {*CELLS, OPERATOR})


def _refuse(unknown: Mapping[str, Any]) -> None:
    if unknown:
        raise TypeError(f"{', '.join(unknown)}: the backend has no such option")
