"""The built-in cells, and what it takes to write another."""

from rnnprims.cells.activations import Activation
from rnnprims.cells.base import Cell
from rnnprims.cells.expr import (
    TraceError,
    clamp,
    exp,
    expm1,
    log1p,
    maximum,
    minimum,
    relu,
    sigmoid,
    sqrt,
    tanh,
    where,
)
from rnnprims.cells.gru import Gru
from rnnprims.cells.lstm import Lstm
from rnnprims.cells.rnn import Rnn
from rnnprims.cells.trace import Step

BUILT_IN = {cell.__name__: cell for cell in (Rnn, Lstm, Gru)}

__all__ = [
    "Activation",
    "Cell",
    "Gru",
    "Lstm",
    "Rnn",
    "Step",
    "TraceError",
    "clamp",
    "exp",
    "expm1",
    "log1p",
    "maximum",
    "minimum",
    "relu",
    "sigmoid",
    "sqrt",
    "tanh",
    "where",
]
