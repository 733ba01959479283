"""Keeps weights from passing between torch.nn's modules and a `Recurrent` whose gates have another
order. The matrices of both have the same names and shapes, so `load_state_dict` alone would take
them. A state dict is a `Recurrent`'s if it has a key that torch.nn's cannot have.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from rnnprims.weights.conventions import TORCH

MARK = "cell_gate_order"  # a buffer, for a module with no other such key. Its value means nothing
_MATRICES = "weight_ih_l", "weight_hh_l", "weight_hr_l"


def _torchs_order(gates: tuple[str, ...]) -> tuple[str, ...]:
    return next((order for order in (TORCH.gru, TORCH.lstm) if set(order) == set(gates)), gates)


def needs_mark(gates: tuple[str, ...], names: Sequence[str]) -> bool:
    """For a `Recurrent` with parameters of these `names`."""
    return _torchs_order(gates) != gates and all(name.startswith(_MATRICES) for name in names)


def check_is_cells(
    gates: tuple[str, ...], names: Sequence[str], state_dict: Mapping[str, Any], prefix: str
) -> None:
    found = [name for name in (*names, MARK) if prefix + name in state_dict]
    if found and needs_mark(gates, found):
        raise RuntimeError(
            f"state_dict: expected {prefix}{found[0]} with the gates in the cell's order {gates}, "
            f"but it has only keys that torch.nn's has too, whose order is {_torchs_order(gates)}. "
            "If torch.nn's module wrote it, load it into rnnprims.torch's GRU or LSTM. If a "
            f"Recurrent did, say so first: state_dict[{prefix + MARK!r}] = torch.zeros(())"
        )


def check_is_torchs(mode: str, state_dict: Mapping[str, Any], prefix: str) -> None:
    """For a drop-in. Only `strict` would refuse these keys, and only after loading the others."""
    keys = (MARK, "bias_l0") if mode == "GRU" else (MARK,)
    for key in keys:
        if prefix + key in state_dict:
            raise RuntimeError(
                f"state_dict: expected the gates in torch.nn's order, but {prefix}{key} shows that "
                "a Recurrent wrote it, in its cell's order. Load it into a Recurrent"
            )
