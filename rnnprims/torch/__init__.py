"""torch.nn's recurrent modules on our primitives. Needs the `torch` extra.

    model = swap_modules(torch.nn.LSTM(8, 32))  # or any model that holds such modules
    y, (h, c) = model(torch.randn(20, 4, 8))  # (T, N, C) gives y of (T, N, H)

`swap_modules` converts a model in place, `LSTM` and its kin stand in for torch.nn's classes,
`Recurrent` takes any cell, and `scan` fuses a loop that is written in PyTorch.
`selective_scan` and `linear_attention` are the recurrences of Mamba and its successors.
"""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        'rnnprims.torch: needs PyTorch. In the checkout of rnnprims, run: pip install ".[torch]"',
        name="torch",
    )

from rnnprims.runtime import pickling
from rnnprims.torch import drop_ins
from rnnprims.torch.drop_ins import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from rnnprims.torch.recurrent import Recurrent
from rnnprims.torch.state_space import linear_attention, selective_scan
from rnnprims.torch.steps.call import scan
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
    "linear_attention",
    "restore_modules",
    "scan",
    "selective_scan",
    "swap_modules",
]

# `swap` says how the other three are pickled.
pickling.publish(__name__, [GRUCell, LSTMCell, RNNCell, Recurrent, restore_modules, swap_modules])
