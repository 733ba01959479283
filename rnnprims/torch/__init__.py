"""torch.nn's recurrent modules on our primitives. Needs the `torch` extra."""

from rnnprims.torch.drop_ins import GRU, LSTM, RNN, swap_modules
from rnnprims.torch.recurrent import Recurrent

__all__ = ["GRU", "LSTM", "RNN", "Recurrent", "swap_modules"]
