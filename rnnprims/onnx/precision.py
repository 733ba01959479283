"""Chooses the precision of each node of a session."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rnnprims.conf.desc import INTEGER_DTYPES, RnnDesc
from rnnprims.network.calibration import with_default_precision
from rnnprims.network.layers import Network, network_of
from rnnprims.onnx.graph import MOVERS, Node, sources
from rnnprims.onnx.model import operator_name
from rnnprims.onnx.recurrent import OPERATORS

# The inputs that the operator had in one run, by their names in ONNX.
NodeCall: TypeAlias = dict[str, np.ndarray]


class Precision(NamedTuple):
    """The session's `dtype`, and what its sample brought to each node, by the node's position."""

    dtype: str | None
    calls: Mapping[int, Sequence[NodeCall]]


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


def narrowed(network: Network, dtype: str | None, calls: Sequence[NodeCall], role: Role) -> Network:
    """With no sample, a chain of nodes gets the types that `quantize` gives to such a stack."""
    if dtype is None or dtype not in INTEGER_DTYPES:
        return network.astype(dtype) if dtype else network
    if sample := _as_one_batch(network.desc, calls):
        return network.quantize(sample, dtype=dtype)
    exact = network._model.with_dtypes("float32", "float32")
    if role.is_first:
        return network_of(with_default_precision(exact, dtype, role.later_work), None)
    return network_of(exact.with_dtypes("float32", dtype), None)


def _as_one_batch(desc: RnnDesc, calls: Sequence[NodeCall]) -> dict[str, Any] | None:
    """A node in a loop runs many times. None if there is not one step in all."""
    xs = [call["X"].swapaxes(0, 1) if desc.batch_first else call["X"] for call in calls]
    lengths = [
        call.get("sequence_lens", np.full(x.shape[1], len(x)))
        for call, x in zip(calls, xs, strict=True)
    ]
    if not any(map(np.any, lengths)):
        return None
    steps = max(map(len, xs))
    x = np.concatenate([np.pad(x, [(0, steps - len(x)), (0, 0), (0, 0)]) for x in xs], axis=1)
    zeros = [np.zeros((desc.num_directions, len(rows), desc.hidden_size)) for rows in lengths]
    state = tuple(
        np.concatenate(
            [call.get(f"initial_{name}", zero) for call, zero in zip(calls, zeros, strict=True)],
            axis=1,
            dtype=np.float32,
        )
        for name in desc.cell.states
    )
    return {
        "x": (x.swapaxes(0, 1) if desc.batch_first else x).astype(np.float32, copy=False),
        "state": state if len(state) > 1 else state[0],
        "lengths": np.concatenate(lengths),
    }
