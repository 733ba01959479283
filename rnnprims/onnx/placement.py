"""Decides which recurrent nodes of a model run on our kernels, and hands those over."""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime

from rnnprims.conf.desc import INTEGER_DTYPES, RnnDesc
from rnnprims.hosts.onnx_runtime.kernel import MatrixNodeKernel, NodeKernel
from rnnprims.hosts.onnx_runtime.schema import MATRIX_OP_TYPE
from rnnprims.hosts.python import pack_and_drop
from rnnprims.network.calibration import SampleError, work_of
from rnnprims.network.model import Model, Passes
from rnnprims.onnx import attention, importer, rewriting
from rnnprims.onnx.folding import Folder
from rnnprims.onnx.graph import Dependence, GraphValue, Node, ancestors
from rnnprims.onnx.model import BAD_DATA, ModelFile, blaming, external_location
from rnnprims.onnx.precision import NodeCall, Role, layers_before, narrowed
from rnnprims.onnx.recurrent import OPERATORS, Operator
from rnnprims.onnx.settings import Overrides, threads_of
from rnnprims.runtime import pickling

_Made = tuple[Model, np.dtype]  # with the dtype of the node's inputs and outputs


@dataclass(frozen=True)
class NodePlacement:
    """Where a recurrent node runs.

    Attributes:
        node: as `recurrent_nodes` lists it.
        desc: its problem on our kernels, or None if ONNX Runtime runs it or it is a
            LinearAttention.
        reason: why ONNX Runtime runs it, if it does.
    """

    node: importer.RecurrentNode
    desc: RnnDesc | None
    reason: str | None = None

    def __str__(self) -> str:
        if self.desc is None:
            where = (
                "rnnprims, in float32" if self.reason is None else f"ONNX Runtime: {self.reason}"
            )
            return f"{self.node} on {where}"
        return f"{self.node} on rnnprims, in {(self.desc.weights_dtype or [self.desc.dtype])[0]}"


pickling.register("placement", NodePlacement)


def _find(file: ModelFile) -> tuple[list[Node], list[Node]]:
    """The recurrent nodes and the LinearAttention ones, in one walk."""
    nodes = importer.find_nodes(file, (*OPERATORS, *attention.NAMES))
    linear = [node for node in nodes if node.proto.op_type == attention.OPERATOR]
    return [node for node in nodes if node.proto.op_type != attention.OPERATOR], linear


def nodes_of(file: ModelFile) -> list[importer.RecurrentNode]:
    """In the order of `place_nodes`."""
    (nodes, linear), left = _find(file), [node for _, node in importer.left_in_functions(file)]
    return [*map(importer.describe, nodes), *left, *map(importer.describe, linear)]


def place_nodes(
    file: ModelFile,
    options: onnxruntime.SessionOptions,
    dtype: str | None,
    sampled: Mapping[int, Sequence[NodeCall]],
    calls: dict[int, list[NodeCall]] | None = None,
) -> tuple[tuple[NodePlacement, ...], list[NodeKernel]]:
    """Rewrites the model. The kernels that it then refers to must outlast its loading.

    If `calls` is given, each node notes there what its runs bring, under its position. That
    is what a later placement takes as `sampled`, to choose each node's precision within `dtype`.
    """
    (nodes, linear), threads = _find(file), threads_of(options)
    models = _NodeModels(file, dtype, Overrides(options)).of_all(nodes, sampled)
    read = {name for node in nodes for name in node.proto.output if name}
    read, placements, kernels = read.intersection(rewriting.names_read(file.graph)), [], []
    replacements: list[rewriting.Replacement] = []
    for position, node in enumerate(nodes):
        described = importer.describe(node)
        if isinstance(made := models[node], str):
            placements.append(NodePlacement(described, None, made))
            continue
        (model, outer), outputs = made, node.proto.output
        gives = not read.isdisjoint(outputs[:1]), not read.isdisjoint(outputs[1:])  # Y, the states
        placements.append(NodePlacement(described, model.desc))
        compiled = model.passes.on_batches, model.packed
        noted = None if calls is None else calls.setdefault(position, [])
        kernels.append(kernel := NodeKernel(str(described), *compiled, *gives, threads, noted))
        replacements.append(rewriting.Replacement(node, kernel.handle, model.desc, outer, *gives))
    for function, described in importer.left_in_functions(file):
        reason = f"function {function!r} uses another opset than the model"
        placements.append(NodePlacement(described, None, reason))
    for node in linear:
        described, refusal = importer.describe(node), None
        try:
            kernels.append(_attention_kernel(node, str(described), threads))
            rewriting.hand_to_kernel(node.proto, MATRIX_OP_TYPE, kernels[-1].handle)
        except BAD_DATA as error:
            refusal = str(error)
        placements.append(NodePlacement(described, None, refusal))
    if kernels:
        rewriting.rewrite(file.proto, replacements)
    return tuple(placements), kernels


def _attention_kernel(node: Node, label: str, threads: int) -> NodeKernel:
    own = attention.AttentionNode(node)
    if own.gives_all_states or len([*filter(None, node.proto.output)]) != 2:
        raise ValueError("expected its output and its last state, and no other states")
    if own.is_declared_narrow():
        raise ValueError("expected float32")
    own.inputs = {}  # which would keep the whole model
    facts = own.plans, own.heads, own.scale, attention.INPUTS, own.sizes
    return MatrixNodeKernel(label, *facts, threads)


class _NodeModels:
    """Makes each node's model. Nodes with equal weights and attributes share one."""

    def __init__(self, file: ModelFile, dtype: str | None, overrides: Overrides) -> None:
        self._file, self._dtype, self._overrides = file, dtype, overrides
        feeds = file.proto.ir_version >= rewriting.FEEDS_INITIALIZERS
        self._fed = {entry.name for entry in file.graph.input if feeds}
        self._digests: dict[GraphValue, bytes] = {}
        self._passes: dict[RnnDesc, Passes] = {}
        self._made: dict[Hashable, _Made] = {}

    def of_all(
        self, nodes: list[Node], sampled: Mapping[int, Sequence[NodeCall]]
    ) -> dict[Node, _Made | str]:
        """A node that cannot be ours has the reason."""
        made: dict[Node, _Made | str] = {}
        later_work: collections.Counter[Node] = collections.Counter()
        for position, node in sorted(enumerate(nodes), key=lambda entry: -entry[1].position):
            before = layers_before(node) if self._dtype in INTEGER_DTYPES else []
            role = Role(not before, 0 if before else later_work[node])
            try:
                model, _ = made[node] = self._of(node, sampled.get(position, ()), role)
            except SampleError as error:
                raise ValueError(f"{error}, at {importer.describe(node)}") from error
            except BAD_DATA as error:
                made[node] = str(error)
                continue
            for other in before:
                later_work[other] += (work_of(model.desc) + later_work[node]) // len(before)
        return made

    def _of(self, node: Node, calls: Sequence[NodeCall], role: Role) -> _Made:
        operator = Operator(node, as_onnx_runtime=True)
        tensors: dict[str, np.ndarray] = {}
        if not self._digests.keys() >= set(operator.weights.values()):
            tensors = self._read(operator)
        key: Hashable = (
            node.proto.op_type,
            role,
            *(attribute.SerializeToString() for attribute in node.proto.attribute),
            *operator.weights,
            *map(self._digests.get, operator.weights.values()),
        )
        if calls or key not in self._made:
            tensors = tensors or self._read(operator)
            outer = np.dtype(np.float32) if operator.quantized else tensors["W"].dtype
            model = narrowed(importer.model_with(operator, tensors), self._dtype, calls, role)
            key = (key, model.desc) if calls else key
            if key not in self._made:
                self._made[key] = self._packed(model), outer
        return self._made[key]

    def _read(self, operator: Operator) -> dict[str, np.ndarray]:
        """The weights, whose digests it notes."""
        for name, value in operator.weights.items():
            with blaming(name):
                self._check_fixed(value)
        tensors = importer.weights_of(operator, Folder(self._file))
        for name, value in operator.weights.items():
            self._digests[value] = self._digests.get(value) or _digest(tensors[name])
        return tensors

    def _packed(self, model: Model) -> Model:
        """One that holds its weights once, and shares its passes with those of its `desc`."""
        passes = self._passes.setdefault(model.desc, model.passes)
        model = Model(passes.desc, model.weights, passes)
        layout = passes.conf.weights_layout
        model.packed = model.packed if layout.is_narrow else pack_and_drop(layout, model.weights)
        model.weights = []
        return model

    def _check_fixed(self, value: GraphValue) -> None:
        """Weights are packed once from the model, so nothing must be able to give others."""
        if value.origin != Dependence.CONSTANTS:
            raise ValueError(
                f"expected constants, found {value.name!r}, which a run gives or computes"
            )
        nodes = ancestors(value, lambda *_: True)
        for source in (value, *(entry for node in nodes for entry in node.inputs if entry)):
            if source.name in self._fed:
                raise ValueError(
                    f"expected constants, found {source.name!r}, which a run may replace "
                    "(remove it from the graph's inputs)"
                )
            tensor, overrides = source.source, self._overrides
            location = isinstance(tensor, onnx.TensorProto) and external_location(tensor)
            is_elsewhere = location and (overrides.has_folder or overrides.has_file(location))
            if is_elsewhere or overrides.has_tensor(source.name):
                raise ValueError(
                    f"expected the model's own values, found {source.name!r}, which sess_options "
                    "supplies"
                )


def _digest(array: np.ndarray) -> bytes:
    digest = hashlib.sha256(f"{array.dtype.name} {array.shape}".encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.digest()
