"""Recurrent network primitives in oneDNN's style, compiled by Numba."""

from rnnprims import cells
from rnnprims.conf import RnnConf, get_good_ld
from rnnprims.desc import RnnDesc
from rnnprims.flat import from_flat, to_flat
from rnnprims.importers import from_onnx, from_torch
from rnnprims.keras import from_keras
from rnnprims.layers import GRU, LSTM, RNN, Network, load
from rnnprims.parallelism import get_num_threads, set_num_threads
from rnnprims.primitive import Gradients, Primitive, Result
from rnnprims.primitive_desc import PrimitiveDesc, reorder
from rnnprims.static import Quantization
from rnnprims.stream import Stream
from rnnprims.weights import PackedWeights

__version__ = "0.1.0"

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
