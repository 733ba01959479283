"""Chooses the precision of each node of a session."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from rnnprims.conf.desc import INTEGER_DTYPES
from rnnprims.conf.ports import join_state
from rnnprims.network.calibration import choose_precision, with_default_precision
from rnnprims.network.layers import DEFAULT_TOLERANCE, network_of
from rnnprims.network.model import Model
from rnnprims.onnx.graph import MOVERS, Node, sources
from rnnprims.onnx.model import operator_name
from rnnprims.onnx.recurrent import OPERATORS

# The inputs that the operator had in one run, by their names in ONNX.
NodeCall: TypeAlias = dict[str, np.ndarray]


class Role(NamedTuple):
    """Where a node stands in a stack of layers, which exporters write as a chain of nodes."""

    is_first: bool
    later_work: int  # of the nodes that follow a first one


def layers_before(node: Node) -> list[Node]:
    """The recurrent nodes whose Y or Y_h, rearranged, is all of this node's X. Else none."""
    x = node.inputs[0] if node.inputs else None
    values = list(sources(x, {*MOVERS, "Cast"})) if x else []
    before = [
        value.source
        for value in values
        if isinstance(value.source, Node)
        and operator_name(value.source.proto) in OPERATORS
        and value.index < 2
    ]
    return list(dict.fromkeys(before)) if len(before) == len(values) else []


def narrowed(model: Model, dtype: str | None, calls: Sequence[NodeCall], role: Role) -> Model:
    """With no sample, a chain of nodes gets the types that `quantize` gives to such a stack."""
    if dtype is None or dtype not in INTEGER_DTYPES:
        return model.with_dtypes("float32", dtype) if dtype else model
    exact = model.with_dtypes("float32", "float32")
    if any(np.any(call.get("sequence_lens", call["X"].size)) for call in calls):  # a step has run
        replay = functools.partial(_replay, calls)
        return choose_precision(exact, dtype, DEFAULT_TOLERANCE, replay)[0]
    if role.is_first:
        return with_default_precision(exact, dtype, role.later_work)
    return exact.with_dtypes("float32", dtype)


def _replay(calls: Sequence[NodeCall], model: Model) -> np.ndarray:
    """All the y. A node in a loop runs many times."""
    network, desc, outputs = network_of(model, None), model.desc, []
    for call in calls:
        batch = call["X"].shape[0 if desc.batch_first else 1]
        zeros = np.zeros((desc.num_directions, batch, desc.hidden_size), np.float32)
        state = join_state([call.get(f"initial_{name}", zeros) for name in desc.cell.states])
        outputs.append(network(call["X"], state, call.get("sequence_lens"))[0])
    return np.concatenate(outputs, axis=None)
