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


def _quotient(real: Any, dividend: Any, divisor: Any) -> Any:
    """Exact wherever it can be, since a cell may round or compare it. The hardware's is not in
    float32, so its remainder corrects it."""
    near = ptx.divide(dividend, divisor)
    if real is not np.float32:
        return near
    rest = ptx.divide(ptx.fma(-near, divisor, dividend), divisor)
    return ptx.select(ptx.function("abs", rest) < ptx.function("abs", near), near + rest, near)


def compute(real: Any, node: expr.Expr, known: Mapping[expr.Expr, Any]) -> Any:
    """Any node but a load, whose arguments are `known`."""
    arguments = [known[argument] for argument in node.args]
    match node.op:
        case "constant":
            return real(node.payload)
        case "where":
            return ptx.select(*arguments)
        case "mul" if node.payload == expr.ROUNDED:
            return ptx.rounded_product(*arguments)
        case "div":
            return _quotient(real, *arguments)
        case "sigmoid":
            return ptx.logistic(*arguments)
        case "sigmoid_slope":
            odds, y = ptx.odds_against(*arguments), ptx.logistic(*arguments)
            largest = np.finfo(real).max  # beyond which y is 0
            return ptx.select(odds > largest, largest, odds) * y * y
        case name if name in _OPERATORS:
            return _OPERATORS[name](*arguments)
    return ptx.function(node.op, *arguments)


def evaluate(
    form: NumberFormat, assignments: Assignments, inputs: Mapping[Place, Any]
) -> dict[Place, Any]:
    known: dict[expr.Expr, Any] = {}
    for node in expr.walk(value for _, value in assignments):
        known[node] = inputs[node.payload] if node.op == "load" else compute(form.real, node, known)
    return {place: known[value] for place, value in assignments}
