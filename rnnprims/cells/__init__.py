"""The built-in cells, and what it takes to write another.

A cell is a subclass of `Cell` whose `equations` compute the new states from what a `Step` offers,
with + - * /, comparisons and the functions here. They work on an `Expr`, a symbolic value that
stands for an (N, width) array, unit by unit. A `Value` is an `Expr` or a number.
"""

from rnnprims.cells.activations import Activation
from rnnprims.cells.base import Cell
from rnnprims.cells.expr import (
    TraceError,
    cat,
    clamp,
    cos,
    custom_gradient,
    erf,
    exp,
    expm1,
    inner_sum,
    layer_norm,
    log,
    log1p,
    maximum,
    mean,
    minimum,
    relu,
    shaped,
    sigmoid,
    sin,
    split,
    sqrt,
    stop_gradient,
    tanh,
    total,
    where,
)
from rnnprims.cells.gru import Gru
from rnnprims.cells.layer_norm_gru import LayerNormGru
from rnnprims.cells.layer_norm_lstm import LayerNormLstm
from rnnprims.cells.lstm import Lstm
from rnnprims.cells.min_gru import MinGru
from rnnprims.cells.rnn import Rnn
from rnnprims.cells.slstm import SLstm
from rnnprims.cells.sru import Sru
from rnnprims.cells.standard import StandardCell
from rnnprims.cells.trace import Step
from rnnprims.runtime import pickling

BUILT_IN = {
    cell.__name__: cell
    for cell in (Rnn, Lstm, Gru, LayerNormLstm, LayerNormGru, SLstm, MinGru, Sru)
}


def is_built_in(cell: Cell) -> bool:
    """Whether its name and options give its equations. A subclass may have others, and so may
    that of an activation."""
    if type(cell) not in BUILT_IN.values():
        return False
    roles = cell.roles(False) + cell.roles(True) if isinstance(cell, StandardCell) else ()
    return all(type(each).__call__ is Activation.__call__ for each in roles)


__all__ = [
    "Activation",
    "Cell",
    "Gru",
    "LayerNormGru",
    "LayerNormLstm",
    "Lstm",
    "MinGru",
    "Rnn",
    "SLstm",
    "Sru",
    "Step",
    "TraceError",
    "cat",
    "clamp",
    "cos",
    "custom_gradient",
    "erf",
    "exp",
    "expm1",
    "inner_sum",
    "layer_norm",
    "log",
    "log1p",
    "maximum",
    "mean",
    "minimum",
    "relu",
    "shaped",
    "sigmoid",
    "sin",
    "split",
    "sqrt",
    "stop_gradient",
    "tanh",
    "total",
    "where",
]

pickling.publish(__name__, map(globals().get, __all__))
