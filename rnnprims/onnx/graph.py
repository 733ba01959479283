"""Walks a graph and its subgraphs, and traces where each value comes from."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import onnx

from rnnprims.onnx.model import node_name, operator_name

MAX_NESTING = 16
MAX_NODES = 200_000


class Origin(IntEnum):
    """The most that a value depends on."""

    CONSTANTS = 0
    INPUT_SHAPES = 1
    INPUTS = 2


@dataclass(frozen=True, eq=False, repr=False)
class GraphValue:
    """A graph input, a stored tensor, or output number `index` of a node."""

    name: str
    origin: Origin
    source: Node | onnx.TensorProto | onnx.SparseTensorProto | None = None
    index: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    proto: onnx.NodeProto
    inputs: tuple[GraphValue | None, ...]  # None where an optional input is left out
    scope: tuple[str, ...]  # the enclosing subgraphs, such as "If.then_branch"
    position: int  # after that of every node that it reads from


def walk(graph: onnx.GraphProto) -> Iterator[Node]:
    """Every node, in the order of the file, with each subgraph after the node that holds it."""
    declared = position = 0

    def visit(graph: onnx.GraphProto, values: ChainMap, scope: tuple[str, ...]) -> Iterator[Node]:
        nonlocal declared, position
        if len(scope) > MAX_NESTING:
            raise ValueError(f"expected subgraphs nested at most {MAX_NESTING} deep, found more")
        declared += len(graph.node)
        if declared > MAX_NODES:
            raise ValueError(f"expected at most {MAX_NODES} nodes, found {declared} or more")
        values = values.new_child(_leaves(graph))
        for proto in graph.node:
            for name in proto.input:
                if name and name not in values:
                    raise ValueError(
                        f"node {node_name(proto)!r}: expected inputs that are defined before it, "
                        f"found {name!r}"
                    )
            inputs = tuple(values[name] if name else None for name in proto.input)
            node, position = Node(proto, inputs, scope, position), position + 1
            yield node
            subgraphs = [attribute for attribute in proto.attribute if attribute.HasField("g")]
            for attribute in subgraphs:
                yield from visit(attribute.g, values, (*scope, f"{proto.op_type}.{attribute.name}"))
            # A subgraph may read any value around it, beyond the node's own inputs.
            origin = Origin.INPUTS if subgraphs else _origin(node)
            for index, name in enumerate(proto.output):
                values[name] = GraphValue(name, origin, node, index)

    return visit(graph, ChainMap(), ())


def _leaves(graph: onnx.GraphProto) -> dict[str, GraphValue]:
    """The values that no node computes. An input with an initializer counts as a constant."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    stored |= {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    inputs = {entry.name: GraphValue(entry.name, Origin.INPUTS) for entry in graph.input}
    return inputs | {name: GraphValue(name, Origin.CONSTANTS, stored[name]) for name in stored}


def _origin(node: Node) -> Origin:
    origin = max((value.origin for value in node.inputs if value), default=Origin.CONSTANTS)
    return min(origin, Origin.INPUT_SHAPES) if operator_name(node.proto) == "Shape" else origin
