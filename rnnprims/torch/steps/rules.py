"""What each elementwise ATen operator is in a cell's terms.

Booleans and integers are held as real numbers. Where a function has a corner, the gradient is the
one that PyTorch gives there.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from rnnprims import cells
from rnnprims.cells import clamp, erf, exp, expm1, log, log1p, sigmoid, sqrt, tanh, where
from rnnprims.cells.expr import FUNCTIONS, Expr, as_expr

# These only move elements, so they run on the tags as they stand.
VIEWS = {
    "view", "_unsafe_view", "reshape", "_reshape_alias", "t", "transpose", "permute", "squeeze",
    "unsqueeze", "expand", "repeat", "alias", "clone",
}  # fmt: skip
MOVES = VIEWS | {
    "slice", "select", "narrow", "split", "unsafe_split", "split_with_sizes", "unbind", "getitem",
    "unsafe_split_with_sizes", "cat", "stack", "flip", "roll", "unfold", "diagonal", "overwritten",
    "slice_scatter", "select_scatter", "replication_pad1d", "reflection_pad1d",
}  # fmt: skip
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "embedding"}
Rule = Callable[..., Any]
_SIXTH = 0.1666666716337204  # the slope of PyTorch's hard sigmoid, which is a float32


def flag(comparison: Expr) -> Expr:
    return where(comparison, 1, 0)


def equal(a: Any, b: Any) -> Expr:
    return where(a <= b, flag(a >= b), 0)


def choose(condition: Expr, a: Any, b: Any) -> Expr:
    if condition.op == "where" and [arg.payload for arg in condition.args[1:]] == [1, 0]:
        return where(condition.args[0], a, b)
    return where(condition > 0, a, b)


def truth(x: Expr) -> Expr:
    return where(abs(x) <= 0, 0, 1)


def _nonzero(x: Expr) -> Expr:
    """For the side of a `where` that is not taken at 0, whose slope must be finite there."""
    return where(abs(x) <= 0, 1, x)


def _sign(x: Expr) -> Expr:
    return where(x > 0, 1, where(x < 0, -1, 0))


def _maximum(a: Expr, b: Expr) -> Expr:
    return where(a > b, a, where(a < b, b, 0.5 * a + 0.5 * b))


def softplus(x: Expr) -> Expr:
    return cells.relu(x) + log1p(exp(where(x <= 0, x, -x)))


def _within(x: Expr, low: Any, high: Any) -> Expr:
    """Unlike `clamp`, it has no slope at the bounds."""
    return where(x <= low, low, where(x >= high, high, x))


def _rewritten(old: Expr, new: Expr) -> Expr:
    """The new value, with the old one's gradient."""
    return cells.stop_gradient(new) + where(abs(old) < math.inf, old - cells.stop_gradient(old), 0)


def _atan(x: Expr) -> Expr:
    """Three halvings of the angle, and then its series."""
    x = clamp(x, -1e18, 1e18)
    for _ in range(3):
        x = x / (1 + sqrt(1 + x * x))
    square, series = x * x, as_expr(0)
    for odd in range(23, 0, -2):
        series = 1 / odd - square * series
    return 8 * x * series


def _atan2(y: Expr, x: Expr) -> Expr:
    half_turn = where(y < 0, -math.pi, math.pi)
    flat = _atan(y / _nonzero(x)) + where(x < 0, half_turn, 0)
    return where(abs(y) > abs(x), 0.5 * half_turn - _atan(x / _nonzero(y)), flat)


def _asinh(x: Expr) -> Expr:
    """For x from 0 up."""
    return log1p(x + x * x / (1 + sqrt(1 + x * x)))


def root(x: Expr) -> Expr:
    """A norm has slope 0 at 0."""
    return where(x <= 0, 0, sqrt(_nonzero(x)))


def rounded(x: Expr) -> Expr:
    """A float64 to the nearest float32."""
    large = x * 2.0**29 + x
    return where(abs(x) < 1e39, large - (large - x), x)


def narrowed(x: Expr) -> Expr:
    """The same, with its gradient rounded too."""
    return cells.custom_gradient(rounded(x), (x, rounded))


def elementwise(dtype: torch.dtype) -> dict[str, Rule]:
    """Functions of `Expr`, in arithmetic of this type."""
    whole = 1 / torch.finfo(dtype).eps  # from here up, every number is an integer

    def nearest(x: Expr) -> Expr:
        shift = where(x < 0, -whole, whole)
        return cells.stop_gradient(where(abs(x) < whole, x + shift - shift, x))

    def floor(x: Expr) -> Expr:
        return nearest(x) - flag(nearest(x) > x)

    def trunc(x: Expr) -> Expr:
        return _sign(x) * floor(abs(x))

    def power(x: Expr, p: Expr) -> Expr:
        sign = where(x < 0, where(p > floor(p), math.nan, 1 - 2 * (p - 2 * floor(p / 2))), 1)
        at_zero = where(p > 0, equal(p, 1) * x, where(p < 0, math.inf, 1))
        return where(abs(x) <= 0, at_zero, sign * exp(p * log(abs(_nonzero(x)))))

    def divide(a: Expr, b: Expr, rounding_mode: str | None = None) -> Expr:
        return {"floor": floor, "trunc": trunc}.get(rounding_mode or "", as_expr)(a / b)

    def gelu(x: Expr, approximate: str = "none") -> Expr:
        cubic = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
        return 0.5 * x * (1 + (erf(x * math.sqrt(0.5)) if approximate == "none" else tanh(cubic)))

    def bounded(x: Expr, min: Any = None, max: Any = None) -> Expr:
        x = x if min is None else cells.maximum(x, min)
        return x if max is None else cells.minimum(x, max)

    def elu(x: Expr, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Expr:
        return scale * where(x > 0, x, alpha * expm1(cells.minimum(x, 0) * input_scale))

    def finite(x: Expr, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Expr:
        most = torch.finfo(dtype).max
        high, low, nan = (
            d if v is None else v for v, d in ((posinf, most), (neginf, -most), (nan, 0))
        )
        return where(x > most, high, where(x < -most, low, where(x <= x, x, nan)))

    def logit(x: Expr, eps: Any = None) -> Expr:
        x = x if eps is None else clamp(x, eps, 1 - eps)
        return log(x / (1 - x))

    def scaled(x: Expr, factor: Any) -> Expr:
        return x if factor is None else x * factor

    rules: dict[str, Rule] = {
        **{name: getattr(cells, name) for name in (*FUNCTIONS, "relu")},
        **{n: lambda a, b, n=n: flag(getattr(operator, n)(a, b)) for n in ("lt", "le", "gt", "ge")},
        "add": lambda a, b, alpha=None: a + scaled(b, alpha),
        "sub": lambda a, b, alpha=None: a - scaled(b, alpha),
        "rsub": lambda a, b, alpha=None: b - scaled(a, alpha),
        "addcmul": lambda x, a, b, value=None: x + scaled(a * b, value),
        "addcdiv": lambda x, a, b, value=None: x + scaled(a / b, value),
        "mul": operator.mul, "div": divide, "neg": operator.neg, "abs": abs, "pow": power,
        "lerp": lambda a, b, weight: a + weight * (b - a),
        "reciprocal": lambda x: 1 / x,
        "rsqrt": lambda x: 1 / sqrt(x),
        "exp2": lambda x: exp(x * math.log(2)),
        "log2": lambda x: log(x) / math.log(2),
        "log10": lambda x: log(x) / math.log(10),
        "logit": logit,
        "logaddexp": lambda a, b: _maximum(a, b) + log1p(exp(-abs(a - b))),
        "erfc": lambda x: 1 - erf(x),
        "tan": lambda x: cells.sin(x) / cells.cos(x),
        "atan": _atan,
        "atan2": _atan2,
        "asin": lambda x: _atan2(x, sqrt((1 - x) * (1 + x))),
        "acos": lambda x: _atan2(sqrt((1 - x) * (1 + x)), x),
        "atanh": lambda x: 0.5 * (log1p(x) - log1p(-x)),
        "asinh": lambda x: where(x < 0, -_asinh(-x), _asinh(x)),
        "sinh": lambda x: 0.5 * (expm1(x) - expm1(-x)),
        "cosh": lambda x: 0.5 * (exp(x) + exp(-x)),
        "hypot": lambda a, b: sqrt(a * a + b * b),
        "sign sgn": _sign, "round": nearest, "floor": floor, "trunc": trunc,
        "ceil": lambda x: -floor(-x),
        "frac": lambda x: x - trunc(x),
        "floor_divide": lambda a, b: floor(a / b),
        "remainder": lambda a, b: a - b * floor(a / b),
        "fmod": lambda a, b: a - b * trunc(a / b),
        "maximum": _maximum,
        "minimum": lambda a, b: -_maximum(-a, -b),
        "clamp clamp_min": bounded,
        "clamp_max": cells.minimum,
        "nan_to_num": finite,
        "eq": equal,
        "ne": lambda a, b: 1 - equal(a, b),
        "isnan": lambda x: 1 - equal(x, x),
        "isinf": lambda x: flag(abs(x) >= math.inf),
        "logical_not bitwise_not": lambda x: 1 - truth(x),
        "logical_and bitwise_and __and__": lambda a, b: truth(a) * truth(b),
        "logical_or bitwise_or __or__": lambda a, b: truth(abs(a) + abs(b)),
        "logical_xor bitwise_xor __xor__": lambda a, b: abs(truth(a) - truth(b)),
        "where": choose,
        "masked_fill": lambda x, mask, value: choose(mask, value, x),
        "heaviside": lambda x, at_zero: where(x > 0, 1, where(x < 0, 0, at_zero)),
        "detach": cells.stop_gradient, "rewritten": _rewritten,
        "to_bool": truth, "same": as_expr,
        "leaky_relu _prelu_kernel": lambda x, slope=0.01: where(x > 0, x, slope * x),
        "threshold": lambda x, limit, value: where(x <= limit, value, x),
        "elu": elu,
        "celu": lambda x, alpha=1: elu(x, alpha, 1, 1 / alpha),
        "gelu": gelu,
        "silu": lambda x: x * sigmoid(x),
        "mish": lambda x: x * tanh(softplus(x)),
        "softplus": lambda x, b=1, limit=20: where(x * b > limit, x, softplus(x * b) / b),
        "hardtanh": lambda x, low=-1, high=1: _within(x, low, high),
        "hardsigmoid": lambda x: _rewritten((z := _within(x + 3, 0, 6)) * _SIXTH, z / 6),
        "hardswish": lambda x: x * _within(x + 3, 0, 6) / 6,
        "hardshrink": lambda x, limit=0.5: where(abs(x) <= limit, 0, x),
        "softshrink": lambda x, limit=0.5: where(abs(x) <= limit, 0, x - _sign(x) * limit),
    }  # fmt: skip
    return {name: rule for names, rule in rules.items() for name in names.split()}


def power_by_products(exponent: float) -> Rule | None:
    """For a small multiple of one half."""
    if not (0 < abs(exponent) <= 8 and 2 * exponent % 1 == 0):
        return None

    def rule(x: Expr) -> Expr:
        if exponent % 1 and exponent > 1:
            return where(abs(x) <= 0, 0, sqrt(_nonzero(x)) ** int(2 * exponent))
        result = sqrt(x) ** int(2 * abs(exponent)) if exponent % 1 else x ** int(abs(exponent))
        return result if exponent > 0 else 1 / result

    return rule
