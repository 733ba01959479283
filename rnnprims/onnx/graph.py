"""Walks a graph and its subgraphs, and traces where each value comes from."""

from __future__ import annotations

import graphlib
import itertools
from collections import ChainMap
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from enum import IntEnum

import onnx

from rnnprims.onnx.model import node_name, operator_name

# Operators that only select, repeat or rearrange the entries of their data.
MOVERS = {"Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"}
MOVERS |= {"Squeeze", "Tile", "Transpose", "Unsqueeze"}
# Operators whose last input has one size for each axis of their output.
SIZED = {"ConstantOfShape", "Expand", "Reshape", "Tile"}
# Operators that compute each entry from the entries at its place, after broadcasting.
ELEMENTWISE = {
    "Abs", "Add", "And", "Cast", "CastLike", "Ceil", "Celu", "Clip", "Cos", "DequantizeLinear",
    "Div", "Elu", "Equal", "Erf", "Exp", "Floor", "Gelu", "Greater", "GreaterOrEqual",
    "HardSigmoid", "HardSwish", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Min", "Mish",
    "Mod", "Mul", "Neg", "Not", "Or", "Pow", "PRelu", "QuantizeLinear", "Reciprocal", "Relu",
    "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Sub", "Sum", "Tanh",
    "Where",
    "com.microsoft.DequantizeLinear", "com.microsoft.QuantizeLinear",
}  # fmt: skip


class Dependence(IntEnum):
    """The most that a value depends on."""

    CONSTANTS = 0
    INPUT_SHAPES = 1
    INPUTS = 2


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class GraphValue:
    """A graph input, a stored tensor, or output `index` of a node, with its `declared` type."""

    name: str
    origin: Dependence
    source: Node | onnx.TensorProto | onnx.SparseTensorProto | None = None
    index: int = 0
    declared: onnx.TypeProto | None = None


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Node:
    proto: onnx.NodeProto
    inputs: tuple[GraphValue | None, ...]  # None where an optional input is left out
    scope: tuple[str, ...]  # the enclosing subgraphs, such as "If.then_branch"
    position: int  # after that of every node that it reads from
    graph: onnx.GraphProto
    place: int  # in the graph's list of nodes


def walk(graph: onnx.GraphProto) -> Iterator[Node]:
    """Every node, in the order of the file, with each subgraph after the node that holds it."""
    positions = itertools.count()

    def visit(graph: onnx.GraphProto, values: ChainMap, scope: tuple[str, ...]) -> Iterator[Node]:
        types = {entry.name: entry.type for entry in (*graph.value_info, *graph.output)}
        values, nodes = values.new_child(_leaves(graph)), {}
        for place in _running_order(graph, values.maps[0]):
            proto = graph.node[place]
            for name in proto.input:
                if name and name not in values:
                    raise ValueError(
                        f"node {node_name(proto)!r}: expected inputs that are defined, "
                        f"found {name!r}"
                    )
            inputs = tuple(values[name] if name else None for name in proto.input)
            node = nodes[place] = Node(proto, inputs, scope, next(positions), graph, place)
            origin = _origin(node)
            for index, name in enumerate(proto.output):
                values[name] = GraphValue(name, origin, node, index, types.get(name))
        for place, proto in enumerate(graph.node):
            yield nodes[place]
            for entry in proto.attribute:
                if entry.HasField("g"):
                    yield from visit(entry.g, values, (*scope, f"{proto.op_type}.{entry.name}"))

    return visit(graph, ChainMap(), ())


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def graph_of(node: onnx.NodeProto) -> onnx.GraphProto:
    """One that has the node's inputs and outputs, with no types."""
    sides = (filter(None, names) for names in (node.input, node.output))
    inputs, outputs = ([*map(onnx.helper.make_empty_tensor_value_info, side)] for side in sides)
    return onnx.helper.make_graph([node], "node", inputs, outputs)


def ancestors(value: GraphValue, wanted: Callable[[GraphValue, Node], bool]) -> list[Node]:
    """The nodes to run for `value`, in order. The search stops at an output that is not wanted."""
    nodes: set[Node] = set()
    pending = [value]
    while pending:
        node = (value := pending.pop()).source
        if isinstance(node, Node) and node not in nodes and wanted(value, node):
            nodes.add(node)
            pending += (entry for entry in node.inputs if entry and not _only_measures(node, entry))
    return sorted(nodes, key=lambda node: node.position)


def sources(value: GraphValue, through: Container[str]) -> Iterator[GraphValue]:
    """The values whose entries reach `value` through these operators. Sizes do not count."""
    pending, seen = [value], {value}
    while pending:
        node = (value := pending.pop()).source
        if (
            value.origin != Dependence.CONSTANTS
            and isinstance(node, Node)
            and operator_name(node.proto) in through
            and (data := set(_data_inputs(node)))
        ):
            pending += data - seen
            seen |= data
        else:
            yield value


def _data_inputs(node: Node) -> list[GraphValue]:
    """The inputs of a mover or an elementwise node whose entries reach its output."""
    name, inputs = node.proto.op_type, node.inputs
    if name == "Where":
        inputs = inputs[1:]
    elif name == "CastLike" or name in MOVERS - {"Concat"}:
        inputs = inputs[:1]
    return list(filter(None, inputs))


def _only_measures(node: Node, value: GraphValue) -> bool:
    return value.origin == Dependence.INPUTS and operator_name(node.proto) == "Shape"


def _running_order(graph: onnx.GraphProto, leaves: Container[str]) -> list[int]:
    """Some converters leave a node before the one that computes its input."""
    places: dict[str, int] = {}
    for place, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if name in places or name in leaves:
                raise ValueError(f"expected one source for {name!r}, found several")
            places[name] = place
    needs = {i: [places[n] for n in node.input if n in places] for i, node in enumerate(graph.node)}
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        name = node_name(graph.node[error.args[1][0]])
        raise ValueError(f"expected no cycle, found one through node {name!r}") from None


def _leaves(graph: onnx.GraphProto) -> dict[str, GraphValue]:
    """The values that no node computes. An input with an initializer counts as a constant."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    stored |= {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    inputs = {i.name: GraphValue(i.name, Dependence.INPUTS, declared=i.type) for i in graph.input}
    return inputs | {name: GraphValue(name, Dependence.CONSTANTS, stored[name]) for name in stored}


def _origin(node: Node) -> Dependence:
    if subgraphs(node.proto):
        return Dependence.INPUTS  # a subgraph may read any value around it
    origin = max((value.origin for value in node.inputs if value), default=Dependence.CONSTANTS)
    return min(origin, Dependence.INPUT_SHAPES) if operator_name(node.proto) == "Shape" else origin
