"""torch.nn's recurrent modules on our primitives. Needs the `torch` extra."""

from rnnprims.torch import drop_ins
from rnnprims.torch.drop_ins import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from rnnprims.torch.recurrent import Recurrent
from rnnprims.torch.swap import restore_modules, swap_modules

vars(drop_ins)["swap_modules"] = swap_modules  # where released pickles name it

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "Recurrent",
    "restore_modules",
    "swap_modules",
]
