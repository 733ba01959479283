"""Puts the custom operator in the place of a recurrent node, and removes what only fed that one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from rnnprims.conf.desc import RnnDesc
from rnnprims.hosts.onnx_runtime import compute, schema
from rnnprims.hosts.onnx_runtime.kernel import output_shapes
from rnnprims.onnx.graph import Node, subgraphs
from rnnprims.onnx.recurrent import Operator

FEEDS_INITIALIZERS = 4  # from this IR version, a run may replace an initializer that is an input
_Declared = dict[str, onnx.ValueInfoProto]


class Replacement(NamedTuple):
    node: Node
    handle: int  # of its kernel
    desc: RnnDesc
    dtype: np.dtype  # of the node's inputs and outputs
    has_y: bool
    has_states: bool


def rewrite(model: onnx.ModelProto, replacements: Sequence[Replacement]) -> None:
    declared: dict[int, _Declared] = {}  # the outputs of each graph
    outputs = {name for entry in replacements for name in entry.node.proto.output}
    # From the last, so that the nodes which are added move none that is still to come.
    for replacement in sorted(replacements, key=lambda entry: -entry.node.place):
        if id(graph := replacement.node.graph) not in declared:
            # Edits of a model leave the shapes in between stale. These are inferred anew.
            keep(graph.value_info, [entry.name not in outputs for entry in graph.value_info])
            declared[id(graph)] = {entry.name: entry for entry in graph.output}
        _replace(replacement, declared[id(graph)])
    model.opset_import.add(domain=schema.DOMAIN, version=1)
    graph = model.graph
    if model.ir_version < FEEDS_INITIALIZERS:
        stored = {tensor.name for tensor in graph.initializer}
        keep(graph.input, [entry.name not in stored for entry in graph.input])
        model.ir_version = FEEDS_INITIALIZERS
    _prune(graph)


def _replace(replacement: Replacement, declared: _Declared) -> None:
    """Casts and transposes make up for what the operator has differently. ONNX Runtime cancels the
    transpose of Y against the one that exporters put after it."""
    node, handle, desc, dtype, has_y, has_states = replacement
    proto, operator = node.proto, Operator(node)
    names = (f"{schema.MADE_UP}{handle:x}.{index}" for index in itertools.count())
    ours, theirs = (helper.np_dtype_to_tensor_dtype(np.dtype(d)) for d in (desc.dtype, dtype))
    swaps_states = [1, 0, 2] if operator.batch_first else None
    swaps_y = [0, 2, 1, 3] if operator.directions == 2 and not operator.batch_first else None
    before: list[onnx.NodeProto] = []
    after: list[onnx.NodeProto] = []

    inputs = []
    for name in compute.INPUTS:
        value = operator.inputs[name].name if name in operator.inputs else ""
        if value and name != "sequence_lens":
            for step in _conversions(theirs, ours, None if name == "X" else swaps_states):
                step.input.append(value)
                step.output.append(value := next(names))
                before.append(step)
        inputs.append(value)

    y, state = output_shapes(desc, None, None)
    outputs = []
    for index in range(1 + has_states * len(operator.states)):
        value = proto.output[index] if index < len(proto.output) and (index or has_y) else ""
        for step in _conversions(ours, theirs, swaps_states if index else swaps_y)[::-1]:
            if value:
                step.output.append(value)
                step.input.append(value := next(names))
                after.insert(0, step)
        outputs.append(value or (next(names) if index else ""))  # it gives all states or none
        if value:
            entry = declared.get(value) or node.graph.value_info.add(name=value)
            _declare(entry, ours, state if index else y)

    proto.input[:], proto.output[:] = inputs, outputs
    hand_to_kernel(proto, schema.OP_TYPES[desc.dtype], handle)
    for place, steps in ((node.place + 1, after), (node.place, before)):
        for step in reversed(steps):
            node.graph.node.insert(place, step)


def hand_to_kernel(proto: onnx.NodeProto, op_type: str, handle: int) -> None:
    """Makes it a node of our operator, with the same inputs and outputs. `rewrite` must follow."""
    given = op_type, proto.input, proto.output, proto.name
    proto.CopyFrom(helper.make_node(*given, domain=schema.DOMAIN))
    proto.attribute.append(helper.make_attribute(schema.HANDLE, handle))


def _conversions(source: int, target: int, axes: list[int] | None) -> list[onnx.NodeProto]:
    """Nodes that have no inputs or outputs yet."""
    cast = [helper.make_node("Cast", [], [], to=target)] if source != target else []
    return cast + ([helper.make_node("Transpose", [], [], perm=axes)] if axes else [])


def _declare(entry: onnx.ValueInfoProto, element: int, shape: Sequence[int | None]) -> None:
    """The sizes that hold whatever X is. The operator infers the others."""
    if not _agrees(entry.type.tensor_type.shape.dim, shape):
        entry.type.CopyFrom(helper.make_tensor_type_proto(element, shape))
    for dim, size in zip(entry.type.tensor_type.shape.dim, shape, strict=True):
        if size:
            dim.dim_value = size


def _agrees(dims: Sequence[onnx.TensorShapeProto.Dimension], shape: Sequence[int | None]) -> bool:
    """A declared shape that is wrong in one place is stale, so none of it can be trusted."""
    return len(dims) == len(shape) and all(
        dim.dim_value == size
        for dim, size in zip(dims, shape, strict=True)
        if isinstance(size, int) and dim.HasField("dim_value") and dim.dim_value >= 0
    )


def _prune(graph: onnx.GraphProto) -> set[str]:
    """Removes the nodes and stored tensors that no output depends on. Inputs stay.

    Returns the names that are still read, in this graph or from those around it.
    """
    sources = {name: place for place, node in enumerate(graph.node) for name in node.output if name}
    pending = [entry.name for entry in (*graph.output, *graph.input)]
    read, live = set(pending), [False] * len(graph.node)
    while pending:
        if (place := sources.get(pending.pop())) is not None and not live[place]:
            live[place], node = True, graph.node[place]
            names = set(node.input).union(*map(_prune, subgraphs(node))) - read
            read |= names
            pending += names
    keep(graph.node, live)
    keep(graph.initializer, [tensor.name in read for tensor in graph.initializer])
    keep(graph.value_info, [entry.name in read for entry in graph.value_info])
    return read


def keep(entries: list, wanted: list[bool]) -> None:
    for place in reversed(range(len(wanted))):
        if not wanted[place]:
            del entries[place]


def names_read(graph: onnx.GraphProto) -> Iterator[str]:
    """By the graph's outputs, its nodes and their subgraphs."""
    yield from (entry.name for entry in graph.output)
    for node in graph.node:
        yield from node.input
        for subgraph in subgraphs(node):
            yield from names_read(subgraph)
