"""ONNX's RNN, LSTM and GRU operators. Needs the `onnx` extra."""

from rnnprims.onnx.backend import Backend
from rnnprims.onnx.importer import recurrent_nodes

__all__ = ["Backend", "recurrent_nodes"]
