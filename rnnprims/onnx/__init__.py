"""ONNX's RNN, LSTM and GRU operators, alone or in whole models. Needs the `onnx` extra.

A model, whose type is written `Source`, is a path, the bytes of a file, or an `onnx.ModelProto`.
"""

import importlib.util
from typing import TYPE_CHECKING

from rnnprims.runtime import extras, forks, pickling

try:
    from rnnprims.onnx.backend import Backend
    from rnnprims.onnx.importer import recurrent_nodes
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(extras.missing(__name__, "onnx", error), name=error.name) from error

if TYPE_CHECKING:
    from rnnprims.onnx.session import InferenceSession

__all__ = ["Backend", "InferenceSession", "recurrent_nodes"]

pickling.publish(__name__, [Backend, recurrent_nodes])


def __getattr__(name: str) -> object:
    """Only the session needs ONNX Runtime, so that is imported when the session is asked for."""
    if name != "InferenceSession":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        with forks.uninterrupted():
            from rnnprims.onnx.session import InferenceSession
    except ImportError as error:
        raise ImportError(extras.missing(name, "onnx", error)) from error
    InferenceSession.__module__ = __name__
    return InferenceSession


def __dir__() -> list[str]:
    """Shows the session to `help` and to completion, if ONNX Runtime is there for it."""
    return [*globals(), *(["InferenceSession"] if importlib.util.find_spec("onnxruntime") else [])]
