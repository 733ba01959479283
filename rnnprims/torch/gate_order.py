"""Keeps the weights of torch.nn's modules out of a `Recurrent` whose gates have another order.

The matrices of both have the same names and shapes, so `load_state_dict` alone would take them.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from rnnprims.weights.conventions import TORCH

VERSION = 2  # in the metadata of a `Recurrent`'s state dict. torch.nn's has 1, as ours once had


def check(
    gates: tuple[str, ...],
    names: Sequence[str],
    state_dict: Mapping[str, Any],
    prefix: str,
    version: int | None,
) -> None:
    """For a module with parameters of these `names`. A plain dict has no `version`."""
    matrix = state_dict.get(f"{prefix}weight_hh_l0")
    theirs = next((order for order in (TORCH.gru, TORCH.lstm) if set(order) == set(gates)), gates)
    if theirs == gates or not isinstance(matrix, Tensor):
        return
    orders = f"the gates in the cell's order {gates}, where torch.nn has {theirs}"
    remedy = "Load torch.nn's weights into rnnprims.torch's GRU or LSTM"
    only_ours = [prefix + name for name in names if not name.startswith("weight_")]
    has_theirs = f"{prefix}bias_ih_l0" in state_dict
    if version in (None, 1) and not has_theirs and state_dict.keys().isdisjoint(only_ours):
        # A module of this process that has version 1 is torch.nn's. Only a file may be an older one
        # of ours, and `torch.load` gives storages that cannot be resized.
        has_theirs = version == 1 and (bool(only_ours) or matrix.untyped_storage().resizable())
        if not has_theirs:
            warnings.warn(
                f"state_dict: {prefix}weight_hh_l0 is taken to have {orders}. It does not say "
                f"which wrote it. {remedy}; save a Recurrent's state_dict() again, as it is",
                stacklevel=2,
            )
    if has_theirs:
        raise RuntimeError(
            f"state_dict: expected {prefix}weight_hh_l0 with {orders}, but it seems to be "
            f"torch.nn's. {remedy}. If it is a Recurrent's, pass dict(state_dict)"
        )
