"""A network of the right class from a saved file."""

import copy
import os

from rnnprims.cells import Cell
from rnnprims.conf.ports import join_state
from rnnprims.network import storage
from rnnprims.network.layers import Network, network_of
from rnnprims.network.standard import GRU, LSTM, RNN

_CLASSES = {cls._saved_as: cls for cls in (RNN, LSTM, GRU, Network)}


def load(path: str | os.PathLike, cell: Cell | None = None) -> Network:
    """The network that `Network.save` wrote, on the CPU. Nothing in the file is run or imported.

    Args:
        path: the file. One that is damaged, or of a newer format, raises a `ValueError`.
        cell: for a network of a user-defined cell, an instance with the equations and attributes
            that it was saved with. Any other raises a `ValueError`.
    """
    kind, model, states, flip, merge = storage.read(path, copy.copy(cell))
    return network_of(model, states and join_state(states), flip, merge, _CLASSES[kind])
