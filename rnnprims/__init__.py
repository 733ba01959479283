"""Recurrent network primitives in oneDNN's style, compiled by Numba.

A name is public only if it is in an `__all__`: here, or in `cells`, `torch` or `onnx`.
"""

from rnnprims import _pickles, cells
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.rnn import RnnConf, get_good_ld
from rnnprims.conf.static import Quantization
from rnnprims.interop.importers import from_onnx, from_torch
from rnnprims.interop.keras import from_keras
from rnnprims.network.layers import GRU, LSTM, RNN, Network, load
from rnnprims.network.stream import Stream
from rnnprims.primitive.backward import Gradients
from rnnprims.primitive.base import Primitive
from rnnprims.primitive.descriptor import PrimitiveDesc, reorder
from rnnprims.primitive.forward import Result
from rnnprims.runtime.parallelism import get_num_threads, set_num_threads
from rnnprims.weights.flat import from_flat, to_flat
from rnnprims.weights.plain import PackedWeights

__version__ = "0.1.0"

_pickles.install()

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Gradients",
    "Network",
    "PackedWeights",
    "Primitive",
    "PrimitiveDesc",
    "Quantization",
    "Result",
    "RnnConf",
    "RnnDesc",
    "Stream",
    "cells",
    "from_flat",
    "from_keras",
    "from_onnx",
    "from_torch",
    "get_good_ld",
    "get_num_threads",
    "load",
    "reorder",
    "set_num_threads",
    "to_flat",
]
