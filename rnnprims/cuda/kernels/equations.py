"""A cell's equations as CUDA arithmetic, for one row and unit."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rnnprims.cells import expr
from rnnprims.cells.program import Assignments, Place
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.kernels.formats import NumberFormat

_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
}


def evaluate(
    form: NumberFormat, assignments: Assignments, inputs: Mapping[Place, Any]
) -> dict[Place, Any]:
    real, known = form.real, {}  # type: Any, dict[expr.Expr, Any]
    for node in expr.walk(value for _, value in assignments):
        arguments = [known[argument] for argument in node.args]
        match node.op:
            case "load":
                value = inputs[node.payload]
            case "constant":
                value = real(node.payload)
            case "where":
                value = ptx.select(*arguments)
            case "div":
                value = ptx.divide(*arguments)
            case "sigmoid":
                value = ptx.logistic(*arguments)
            case "sigmoid_slope":
                odds, y = ptx.odds_against(*arguments), ptx.logistic(*arguments)
                largest = np.finfo(real).max  # beyond which y is 0
                value = ptx.select(odds > largest, largest, odds) * y * y
            case name if name in _OPERATORS:
                value = _OPERATORS[name](*arguments)
            case name:
                value = ptx.function(name, *arguments)
        known[node] = value
    return {place: known[value] for place, value in assignments}
