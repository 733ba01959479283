"""Decides which recurrent nodes of a model run on our kernels, and hands those over."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rnnprims.conf.desc import INTEGER_DTYPES, RnnDesc
from rnnprims.network.layers import Network
from rnnprims.onnx import importer, rewriting
from rnnprims.hosts.onnx_runtime.kernel import NodeKernel
from rnnprims.onnx.folding import Folder
from rnnprims.onnx.graph import GraphValue, Node, Origin, ancestors, walk
from rnnprims.onnx.model import BAD_DATA, ModelFile, blaming
from rnnprims.onnx.recurrent import SCALES, WEIGHTS, Operator


@dataclass(frozen=True)
class NodePlacement:
    """Where a recurrent node runs.

    Attributes:
        node: as `recurrent_nodes` lists it.
        desc: its problem on our kernels, or None if ONNX Runtime runs it.
        reason: why ONNX Runtime runs it, if it does.
    """

    node: importer.RecurrentNode
    desc: RnnDesc | None
    reason: str | None = None

    def __str__(self) -> str:
        if self.desc is None:
            return f"{self.node} on ONNX Runtime: {self.reason}"
        return f"{self.node} on rnnprims, in {(self.desc.weights_dtype or [self.desc.dtype])[0]}"


def place_nodes(
    file: ModelFile, dtype: str | None, threads: int, api: int
) -> tuple[tuple[NodePlacement, ...], list[NodeKernel]]:
    """Rewrites the model. The kernels that it then refers to must outlast its loading."""
    outside, inside = importer.find_nodes(file)
    read, placements, kernels = set(rewriting.names_read(file.graph)), [], []
    replacements: list[rewriting.Replacement] = []
    typed = _typed_nodes(file) if outside or inside else {}
    for node in outside + inside:
        described = importer.describe(node)
        has_y = any(name in read for name in node.proto.output[:1] if name)
        try:
            network, outer = _network(node, file, dtype)
        except BAD_DATA as error:
            placements.append(NodePlacement(described, None, str(error)))
            continue
        placements.append(NodePlacement(described, network.desc))
        packed = network._model.passes.inference.conf, network._model.packed
        kernels.append(kernel := NodeKernel(str(described), *packed, has_y, threads, api))
        x = typed.get(node.position, node).inputs[0]
        x_type = x.declared if x else None
        replacements.append(
            rewriting.Replacement(node, kernel.handle, network.desc, outer, has_y, x_type)
        )
    for function, described in importer.left_in_functions(file):
        reason = f"function {function!r} uses another opset than the model"
        placements.append(NodePlacement(described, None, reason))
    if replacements:
        rewriting.rewrite(file.proto, replacements)
    return tuple(placements), kernels


def _typed_nodes(file: ModelFile) -> dict[int, Node]:
    """Each node by its position, with the shapes that follow from those of the inputs.

    Those that the model declares in between may be stale. ONNX Runtime corrects them, but only for
    operators that it knows. Nor may a shape follow from an initializer that a run can replace.
    """
    bare = ModelFile(file.proto, copy=True)
    for graph in {id(node.graph): node.graph for node in walk(bare.graph)}.values():
        graph.ClearField("value_info")
        for entry in graph.output:
            if entry.type.HasField("tensor_type"):
                entry.type.tensor_type.ClearField("shape")
    if bare.proto.ir_version >= rewriting.FEEDS_INITIALIZERS:
        fed, stored = {entry.name for entry in bare.graph.input}, bare.graph.initializer
        rewriting.keep(stored, [tensor.name not in fed for tensor in stored])
    try:
        return {node.position: node for node in walk(bare.typed_graph())}
    except ValueError:  # ONNX Runtime will say what is wrong, if it minds
        return {}


def _network(node: Node, file: ModelFile, dtype: str | None) -> tuple[Network, np.dtype]:
    """The node's weights as a network, and the dtype of the node's inputs and outputs."""
    operator = Operator(node.proto)
    for name, position in operator.inputs.items():
        if name in WEIGHTS + SCALES and (value := node.inputs[position]):
            with blaming(name):
                _check_fixed(value, file)
    tensors = importer.weights_of(node, operator, Folder(file))
    network = importer.network_with(operator, tensors)
    if dtype:
        network = (
            network.quantize(dtype=dtype) if dtype in INTEGER_DTYPES else network.astype(dtype)
        )
    return network, np.dtype(np.float32) if operator.quantized else tensors["W"].dtype


def _check_fixed(value: GraphValue, file: ModelFile) -> None:
    """Weights are packed once, so a run must not be able to give others."""
    if value.origin != Origin.CONSTANTS:
        raise ValueError(f"expected constants, found {value.name!r}, which a run gives or computes")
    nodes = ancestors(value, lambda *_: True)
    sources = {value.name, *(name for node in nodes for name in node.proto.input)}
    fed = [entry.name for entry in file.graph.input if entry.name in sources]
    if fed and file.proto.ir_version >= rewriting.FEEDS_INITIALIZERS:
        raise ValueError(
            f"expected constants, found {fed[0]!r}, which a run may replace "
            "(remove it from the graph's inputs)"
        )
