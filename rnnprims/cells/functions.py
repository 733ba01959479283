"""The elementwise functions of array libraries, in a cell's terms, for the front ends.

Booleans and integers are held as real numbers. The names are PyTorch's, and so is the gradient
where a function has a corner. No rule overflows, or cancels, where PyTorch's operator does not.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from rnnprims import cells
from rnnprims.cells import clamp, erf, exp, expm1, log, log1p, sigmoid, sqrt, tanh, where
from rnnprims.cells.activations import FORMULAS
from rnnprims.cells.expr import FUNCTIONS, Expr, as_expr

Rule = Callable[..., Any]
softplus = FORMULAS["softplus"][0]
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


def outside(x: Expr, low: float, high: float) -> Expr:
    """1 unless it is strictly between them."""
    return where(x > low, where(x < high, 0, 1), 1)


def has_lost_phase(whole: float, x: Expr, period: Any = 0.5) -> Expr:
    """Of one of the `PERIODIC`: x is finite, and holds too many periods to count."""
    period = abs(as_expr(period))
    return flag(abs(x) >= period * whole) * flag(abs(x) < math.inf) * flag(period > 0)


def with_slopes(value: Expr, *pairs: tuple[Expr, Any]) -> Expr:
    """Pairs of an operand and the slope in it, where the value's own formula would lose that."""
    rules = [(where(value < 0, x, x), functools.partial(operator.mul, s)) for x, s in pairs]
    return cells.custom_gradient(value, *rules)  # the `where` gives x the value's width


def signed(size: Any, like: Expr) -> Expr:
    """Negated if `like` is negative, or is -0."""
    return where(like + 1 / like < 0, -size, size)


def _through_zero(function: Rule, curve: float) -> Rule:
    """For one that starts as x + curve x^2. The kernels' own give 0 for -0."""

    def rule(x: Expr) -> Expr:
        zero = where(abs(x) <= 0, x, 0)
        return where(abs(x) <= 0, zero * (1 + curve * zero), function(x))

    return rule


_expm1 = _through_zero(expm1, 0.5)


def _nonzero(x: Expr) -> Expr:
    """For the side of a `where` that is not taken at 0, whose slope must be finite there."""
    return where(abs(x) <= 0, 1, x)


def _sign(x: Expr) -> Expr:
    return where(x > 0, 1, where(x < 0, -1, 0))


def _maximum(a: Expr, b: Expr) -> Expr:
    return where(a > b, a, where(a < b, b, 0.5 * a + 0.5 * b))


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


def _ratio(a: Expr, b: Expr) -> Expr:
    """The smaller size over the larger. It is 0 for two zeros, and 1 for two infinities."""
    a, b = abs(a), abs(b)
    ratio = where(a < b, a, b) / _nonzero(where(a < b, b, a))
    return where(a >= math.inf, where(b >= math.inf, 1, ratio), ratio)


def _atan2(y: Expr, x: Expr) -> Expr:
    angle = where(abs(y) > abs(x), math.pi / 2 - (small := _atan(_ratio(y, x))), small)
    angle = signed(where(x + 1 / x < 0, math.pi - angle, angle), y)
    scale = where((square := x * x + y * y) <= 0, 0, 1 / square)
    return with_slopes(angle, (y, x * scale), (x, -y * scale))


def _hypot(a: Expr, b: Expr) -> Expr:
    size = where(abs(a) < abs(b), abs(b), abs(a)) * sqrt(1 + _ratio(a, b) ** 2)
    size = where(abs(a) >= math.inf, math.inf, where(abs(b) >= math.inf, math.inf, size))
    return with_slopes(size, (a, a / size), (b, b / size))


def _asinh(x: Expr) -> Expr:
    near = log1p(abs(x) + x * x / (1 + sqrt(1 + x * x)))
    size = where(abs(x) > 1e9, log(abs(x)) + math.log(2), near)
    return with_slopes(signed(size, x), (x, 1 / sqrt(1 + x * x)))


def _hyperbolic(x: Expr) -> tuple[Expr, Expr]:
    """sinh and cosh, from those of half of x, which overflow no sooner."""
    sinh = 0.5 * (_expm1(0.5 * x) - expm1(-0.5 * x))
    return sinh * (exp(0.5 * x) + exp(-0.5 * x)), 1 + 2 * sinh * sinh


def _erfc(terms: int, x: Expr) -> Expr:
    """Its tail is a continued fraction."""
    z, rest = cells.minimum(x, 30), as_expr(0)
    for n in range(terms, 0, -1):
        rest = 2 * n * (2 * n - 1) / (2 * z * z + (4 * n + 1) - rest)
    bell = exp(-x * x) * (2 / math.sqrt(math.pi))
    return with_slopes(where(x > 1.5, bell * z / (2 * z * z + 1 - rest), 1 - erf(x)), (x, -bell))


def _logaddexp(a: Expr, b: Expr) -> Expr:
    gap = choose(equal(a, b) * flag(abs(a) >= math.inf), 0, where(a > b, b - a, a - b))
    return where(a > b, a, b) + log1p(exp(gap))


def root(x: Expr) -> Expr:
    """A norm has slope 0 at 0."""
    return where(x <= 0, 0, sqrt(_nonzero(x)))


def _whole_power(x: Any, p: Expr) -> Expr:
    """By squaring, so it is exact wherever it can be. NaN unless p is whole and below 128."""
    rest, power = abs(p), as_expr(1)
    for bit in 64, 32, 16, 8, 4, 2, 1:
        power = power * power * where(is_set := rest >= bit, x, 1)
        rest = where(is_set, rest - bit, rest)
    return where(rest <= 0, where(p < 0, 1 / power, power), math.nan)


def shortened(x: Expr, lost: float) -> Expr:
    """To the nearest number whose mantissa is shorter by this factor."""
    large = x * lost + x
    return large - (large - x)


def elementwise(dtype: str) -> dict[str, Rule]:
    """Functions of `Expr`, in arithmetic of this type."""
    whole = 1 / float(np.finfo(dtype).eps)  # from here up, every number is an integer

    def nearest(x: Expr) -> Expr:
        size = abs(x) + whole - whole
        return cells.stop_gradient(where(abs(x) < whole, where(x > 0, size, 0 * x - size), x))

    def floor(x: Expr) -> Expr:
        return (near := nearest(x)) - flag(near > x)

    def trunc(x: Expr) -> Expr:
        return where(x < 0, -floor(-x), floor(x))

    def exactly(size: Expr, exponent: Expr, x: Any, p: Expr) -> Expr:
        """x ** p, given `size` = exp(`exponent`), which may be just below a whole result. Products
        take its place where they agree with it within its error."""
        gap = cells.stop_gradient(_whole_power(x, p) - size)
        return size + where(abs(gap) < size * (2 + 2 * abs(exponent)) / whole, gap, 0)

    def logarithm(base: int, x: Expr) -> Expr:
        near = nearest(value := log(x) / math.log(base))
        gap = choose(equal(_whole_power(base, near), x), near - value, 0)
        return value + cells.stop_gradient(gap)

    def power(x: Expr, p: Expr) -> Expr:
        log_size, is_one = log(size := abs(x)), equal(x, 1) + equal(x, -1) * equal(p, p)
        at_fraction = where(x < 0, where(x > -math.inf, math.nan, 1), 1)

        def raised(p: Expr, is_exact: bool) -> Expr:
            exponent = p * log_size  # which is 0 even for an infinity or a NaN, if one factor is
            undefined = choose(is_one + equal(p, 0), 0, math.nan)
            value = exp(where(exponent <= exponent, exponent, undefined))
            value = exactly(value, exponent, size, p) if is_exact else value
            from_even = abs(p - 2 * nearest(p / 2))  # 0 to 1
            unless_odd = where(from_even > 0, value * at_fraction, value)
            return where(from_even >= 1, signed(value, x), unless_odd)

        value = raised(p, is_exact=True)
        by_x = choose(equal(p, 0), 0, p * raised(p - 1, is_exact=False))
        by_p = choose(equal(x, 0) * flag(p >= 0), 0, value * log(x))
        return with_slopes(choose(equal(p, 1), x, value), (x, by_x), (p, by_p))

    def halves(x: Expr) -> tuple[Expr, Expr]:
        """They add up to x, and are so short that their products are exact."""
        return (high := shortened(x, 2.0 ** (math.log2(whole) // 2 + 1))), x - high

    def left_over(a: Expr, b: Expr) -> Expr:
        """fmod. It is exact, since a quotient that rounds up to an integer would cost a whole b."""
        count, scale = floor(abs(a / b)), where(abs(b) > 1, 2.0**-40, 2.0**40)
        rest, size = abs(a) * scale, abs(b) * scale
        for left, right in itertools.product(halves(count), halves(size)):
            rest = rest - left * right
        return where(count <= 0, a, signed(where(rest < 0, rest + size, rest) / scale, a))

    def is_past(a: Expr, b: Expr) -> Expr:
        """Whether rounding the quotient down differs from rounding it towards 0."""
        return flag(left_over(a, b) * _sign(b) < 0)

    def floor_divide(a: Expr, b: Expr) -> Expr:
        count = nearest((a - left_over(a, b)) / b) - is_past(a, b)
        beyond = where(abs(b) <= 0, a / b, where(abs(a) < math.inf, a / b, math.nan))
        return cells.stop_gradient(where(abs(a / b) < whole, signed(abs(count), a / b), beyond))

    def remainder(a: Expr, b: Expr) -> Expr:
        value = choose(is_past(a, b), left_over(a, b) + b, left_over(a, b))
        return with_slopes(value, (a, 1), (b, -floor_divide(a, b)))

    def divide(a: Expr, b: Expr, rounding_mode: str | None = None) -> Expr:
        if rounding_mode == "floor":
            return floor_divide(a, b)
        return trunc(a / b) if rounding_mode else a / b

    def gelu(x: Expr, approximate: str = "none") -> Expr:
        cubic = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
        return 0.5 * x * (1 + (erf(x * math.sqrt(0.5)) if approximate == "none" else tanh(cubic)))

    def bounded(x: Expr, min: Any = None, max: Any = None) -> Expr:
        if min is not None and max is not None:  # a bound that meets the other has no slope
            min = where(min < max, min, cells.stop_gradient(min))
        x = x if min is None else where(min <= min, cells.maximum(x, min), min)
        return x if max is None else where(max <= max, cells.minimum(x, max), max)

    def elu(x: Expr, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Expr:
        return scale * where(x > 0, x, alpha * _expm1(cells.minimum(x, 0) * input_scale))

    def finite(x: Expr, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Expr:
        most = float(np.finfo(dtype).max)
        high, low, nan = (
            d if v is None else v for v, d in ((posinf, most), (neginf, -most), (nan, 0))
        )
        return where(x > most, high, where(x < -most, low, where(x <= x, x, nan)))

    def logit(x: Expr, eps: Any = None) -> Expr:
        x = x if eps is None else clamp(x, eps, 1 - eps)
        return log(x) - log1p(-x)

    def scaled(x: Expr, factor: Any) -> Expr:
        return x if factor is None else x * factor

    rules: dict[str, Rule] = {
        **{name: getattr(cells, name) for name in (*FUNCTIONS, "relu")},
        **{n: lambda a, b, n=n: flag(getattr(operator, n)(a, b)) for n in ("lt", "le", "gt", "ge")},
        "add": lambda a, b, alpha=None: a + scaled(b, alpha),
        "sub": lambda a, b, alpha=None: a - scaled(b, alpha),
        "rsub": lambda a, b, alpha=None: b - scaled(a, alpha),
        "addcmul": lambda x, a, b, value=None: x + scaled(a, value) * b,
        "addcdiv": lambda x, a, b, value=None: x + scaled(a, value) / b,
        "mul": operator.mul, "div": divide, "neg": operator.neg, "abs": abs, "pow": power,
        "lerp": lambda a, b, w: where(abs(w) < 0.5, a + w * (b - a), b + (w - 1) * (b - a)),
        "reciprocal": lambda x: 1 / x,
        "rsqrt": lambda x: 1 / sqrt(x),
        "exp2": lambda x: exactly(exp(exponent := x * math.log(2)), exponent, 2, x),
        "log2": functools.partial(logarithm, 2),
        "log10": functools.partial(logarithm, 10),
        "logit": logit,
        "expm1": _expm1,
        "log1p": _through_zero(log1p, -0.5),
        "sin": (sin := _through_zero(cells.sin, 0)),
        "logaddexp": _logaddexp,
        "erfc": functools.partial(_erfc, 7 if dtype == "float32" else 22),
        "tan": lambda x: sin(x) / cells.cos(x),
        "atan": lambda x: with_slopes(_atan(x), (x, 1 / (1 + x * x))),
        "atan2": _atan2,
        "asin": lambda x: with_slopes(_atan(x / (c := sqrt((1 - x) * (1 + x)))), (x, 1 / c)),
        "acos": lambda x: with_slopes(
            2 * _atan(sqrt((1 - x) / (1 + x))), (x, -1 / sqrt((1 - x) * (1 + x)))
        ),
        "atanh": _through_zero(lambda x: 0.5 * (log1p(x) - log1p(-x)), 0),
        "asinh": _asinh,
        "sinh": lambda x: with_slopes((both := _hyperbolic(x))[0], (x, both[1])),
        "cosh": lambda x: with_slopes((both := _hyperbolic(x))[1], (x, both[0])),
        "hypot": _hypot,
        "sign sgn": _sign, "round": nearest, "floor": floor, "trunc": trunc,
        "ceil": lambda x: -floor(-x),
        "frac": lambda x: x - trunc(x),
        "floor_divide": floor_divide, "remainder": remainder,
        "fmod": lambda a, b: with_slopes(left_over(a, b), (a, 1), (b, -trunc(a / b))),
        "maximum": _maximum,
        "minimum": lambda a, b: -_maximum(-a, -b),
        "clamp clamp_min": bounded,
        "clamp_max": lambda x, max: bounded(x, max=max),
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
        "heaviside": lambda x, at_zero: where(abs(x) <= 0, at_zero, flag(x > 0)),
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
    """For a small integer, or a square root."""
    if abs(exponent) == 0.5:
        return sqrt if exponent > 0 else lambda x: 1 / sqrt(x)
    if abs(exponent) in range(1, 9):
        return lambda x: (x if exponent > 0 else 1 / x) ** int(abs(exponent))
    return None
