"""ONNX's RNN, LSTM and GRU operators, alone or in whole models. Needs the `onnx` extra."""

from typing import TYPE_CHECKING

from rnnprims.onnx.backend import Backend
from rnnprims.onnx.importer import recurrent_nodes
from rnnprims.runtime import forks

if TYPE_CHECKING:
    from rnnprims.onnx.session import InferenceSession

__all__ = ["Backend", "InferenceSession", "recurrent_nodes"]


def __getattr__(name: str) -> object:
    """Only the session needs ONNX Runtime, so that is imported when the session is asked for."""
    if name != "InferenceSession":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        with forks.uninterrupted():
            from rnnprims.onnx.session import InferenceSession
    except ImportError as error:
        raise ImportError(f"{name}: needs the onnx extra of rnnprims ({error})") from error
    return InferenceSession
