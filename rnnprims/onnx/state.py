"""Decides whether a node's initial state is zeros, is stored in the model, or is the call's."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from rnnprims.onnx.folding import Folder
from rnnprims.onnx.graph import ELEMENTWISE, MOVERS, Dependence, GraphValue, Node, sources
from rnnprims.onnx.model import blaming, operator_name
from rnnprims.onnx.partial import UNKNOWABLE, evaluate_partially
from rnnprims.onnx.recurrent import Operator


def stored_state(operator: Operator, hidden: int, folder: Folder) -> Any:
    """The `initial_state` of the node's network. None stands for zeros, or for a call's state."""
    parts, one_row = {}, operator.swap_layout(np.empty((operator.directions, 1, hidden))).shape
    for name in operator.states:
        if (value := operator.inputs.get(name)) is None or _is_given(value):
            continue
        try:
            with blaming(name):
                if all(_is_zero(v, folder) for v in sources(value, {*MOVERS, "Cast", "CastLike"})):
                    continue
                rows = operator.swap_layout(_evaluate(value, one_row, folder))
        except ValueError as error:
            if value.origin != Dependence.INPUTS:
                raise
            # The inputs choose among stored values, as in an embedding. So each call has its own.
            warnings.warn(
                f"{error}. The network starts from zeros unless a call gives `state`", stacklevel=5
            )
            continue
        if rows.any():  # equal rows serve a batch of any size
            parts[name] = rows[:, :1] if (rows == rows[:, :1]).all() else rows
    batch = max((rows.shape[1] for rows in parts.values()), default=1)
    for name, rows in parts.items():
        parts[name] = operator.swap_layout(rows.repeat(batch, 1) if rows.shape[1] == 1 else rows)
    return operator.initial_state(parts, batch, hidden)


def _is_given(value: GraphValue) -> bool:
    """Whether the entries of the graph's inputs make up some of the value."""
    return any(
        source.origin == Dependence.INPUTS and not _fill(source)
        for source in sources(value, MOVERS | ELEMENTWISE)
    )


def _fill(value: GraphValue) -> Node | None:
    """The ConstantOfShape node that gives the value, if one does."""
    node = value.source
    if isinstance(node, Node) and operator_name(node.proto) == "ConstantOfShape":
        return node
    return None


def _is_zero(value: GraphValue, folder: Folder) -> bool:
    if node := _fill(value):
        return not folder.run(node.proto, [np.ones(1, np.int64)])[0].any()
    return value.origin == Dependence.CONSTANTS and not folder.evaluate(value).any()


def _evaluate(value: GraphValue, one_row: tuple[int, ...], folder: Folder) -> np.ndarray:
    """The state, with the size of `one_row` on each axis along which it repeats."""
    state = evaluate_partially(value, folder)
    if state.unknown.any() or state.periodic:
        raise ValueError(UNKNOWABLE)
    sizes = state.sizes  # a rank that is not declared leaves surplus axes in front
    if len(sizes) < 3 or 0 in sizes or max(sizes[:-3], default=-1) >= 0:
        raise ValueError(f"expected 3 axes, none empty, found {state.array.shape}")
    shape = [row if size < 0 else size for size, row in zip(sizes[-3:], one_row, strict=True)]
    folder.budget.claim(shape, state.array.dtype)
    return np.broadcast_to(state.array.reshape(state.array.shape[-3:]), shape)
