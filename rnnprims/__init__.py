"""Recurrent network primitives in oneDNN's style, compiled by Numba.

>>> import numpy as np
>>> import rnnprims as rp
>>> net = rp.LSTM(40, 256, num_layers=2, seed=0)
>>> x = np.random.default_rng(0).standard_normal((100, 3, 40))  # (T, N, C)
>>> y, (h, c) = net(x, lengths=[100, 62, 7])
>>> y.shape, h.shape
((100, 3, 256), (2, 3, 256))
>>> stream = net.stream(batch=3)  # the same, one frame at a time
>>> np.array_equal(stream.step(x[0]), y[0])
True

Where to start:
    LSTM, GRU, RNN, Network: run, stream, quantize, save and differentiate a network in NumPy.
    from_torch, from_onnx, from_keras, load: get a network with trained weights.
    rnnprims.torch: train or serve a PyTorch model.
    rnnprims.jax, rnnprims.keras: train a JAX or Keras model.
    rnnprims.onnx: run a whole ONNX model.
    rnnprims.cells: the built-in cells, and what it takes to write your own.
    RnnDesc, PrimitiveDesc, reorder, Primitive: the primitives under all of those.

Letters in shapes:
    T, N, C: the steps, the rows of the batch, and the width of x.
    H, S: the hidden units, and the width of h, which is H unless the cell has a projection.
    L, D, G: the layers, the directions (1 or 2), and the cell's gates.

Types in signatures:
    Input: numbers that NumPy can make an array of; for the CUDA engine, also an array on the GPU.
    Output: a NumPy array; or, if x is on a GPU, an array of its library: PyTorch, CuPy or Numba.
        An argument of this type must be such an array already.
    StateInput, State: h as an Input or an Output, or a tuple of them such as (h, c).
    WeightsInput, PlainWeights: a list with a dict of arrays for each layer and direction.
    DType: a name such as "float32", or NumPy's dtype or scalar type.

A name is public only if it is in an `__all__`: here, or in `cells` or a framework's package.
"""

from rnnprims import _pickles, cells
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.rnn import RnnConf, get_good_ld
from rnnprims.conf.static import Quantization
from rnnprims.importers import from_onnx, from_torch
from rnnprims.keras import from_keras
from rnnprims.network.layers import Network
from rnnprims.network.loading import load
from rnnprims.network.standard import GRU, LSTM, RNN
from rnnprims.network.stream import Stream
from rnnprims.primitive.base import Primitive
from rnnprims.primitive.descriptor import PrimitiveDesc, reorder
from rnnprims.primitive.results import Gradients, Result
from rnnprims.runtime import pickling
from rnnprims.runtime.parallelism import get_num_threads, set_num_threads
from rnnprims.runtime.pickling import unpickle
from rnnprims.weights.flat import from_flat, to_flat
from rnnprims.weights.plain import PackedWeights

__version__ = "0.2.0"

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
    "unpickle",
]

pickling.publish(__name__, map(globals().get, __all__))
_pickles.install()
