"""Transcendental functions on vectors. Each keeps a NaN, and only a huge angle takes a branch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from rnnprims.cpu.codegen.vector import Value, bits_of, element_of
from rnnprims.runtime import forks

# tanh(x) = x P(x^2) / Q(x^2): a minimax fit on [0, 8], with relative error 7e-9 before rounding.
# It passes 1 before x = 9 and keeps rising, so clamping the result saturates it exactly.
# Its latency sets its speed, not its length: fewer terms, or Estrin's scheme, gain nothing.
_TANH_P = (1.0, 0.134467945, 0.00357431243, 2.19391095e-05, 1.52924375e-08)
_TANH_Q = (1.0, 0.467801243, 0.0261748005, 0.000341571722, 8.5476853e-07)
_TANH_LIMIT = 9.0
# exp(-r): a minimax fit on [-ln 2 / 2, ln 2 / 2], with relative error 9e-8. Its terms are in pairs,
# for Estrin's scheme.
_DECAY = ((1.0, -0.999999702), (0.499991477, -0.166676372), (0.0418980233, -0.00829029549))
_ERF_SLOPE = 2 / math.sqrt(math.pi)


class _Format(NamedTuple):
    mantissa_bits: int
    exponent_bias: int
    exp_terms: int  # of the Taylor series of expm1 on [-ln 2 / 2, ln 2 / 2]
    log_terms: int  # of the series of atanh on [-0.172, 0.172]
    ln2_high: float  # ln 2 cut short, so that its product with an exponent is exact
    ln2_low: float
    erf_limit: float  # from where erf rounds to 1
    erf_terms: int
    sine_terms: int  # of the Taylor series of sine and cosine together, on [-pi / 4, pi / 4]
    pi: tuple[float, ...]  # a sum of short pieces, whose products with a multiple are exact
    largest_angle: float  # up to which they are


def _pieces_of_pi(bits: int, count: int) -> tuple[float, ...]:
    """Each but the last has so many bits."""
    pieces, rest = [], math.pi
    for index in range(1, count):
        pieces.append(math.ldexp(math.floor(math.ldexp(rest, bits * index - 2)), 2 - bits * index))
        rest -= pieces[-1]
    return *pieces, rest + math.sin(math.pi)  # which is what a float lacks of pi


_FORMATS = {
    32: _Format(
        mantissa_bits=23, exponent_bias=127, exp_terms=7, log_terms=5,
        ln2_high=0.693359375, ln2_low=-2.1219444005469057e-4,
        erf_limit=4.25, erf_terms=13, sine_terms=11, pi=_pieces_of_pi(8, 4), largest_angle=1e5,
    ),
    64: _Format(
        mantissa_bits=52, exponent_bias=1023, exp_terms=13, log_terms=11,
        ln2_high=0.6931471803691238, ln2_low=1.9082149292705877e-10,
        erf_limit=6.25, erf_terms=35, sine_terms=18, pi=_pieces_of_pi(22, 3), largest_angle=1e9,
    ),
}  # fmt: skip


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule; the constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def tanh(x: Value) -> Value:
    if bits_of(x.type) == 32:
        square = (x * x).at_most(_TANH_LIMIT**2)
        ratio = x * _polynomial(square, _TANH_P) / _polynomial(square, _TANH_Q)
        return ratio.at_most(1).at_least(-1)
    grown = expm1((2 * abs(x)).at_most(40))
    return (grown / (grown + 2)).apply("copysign", x)


def _odds_against(x: Value) -> tuple[Value, Value]:
    """Two factors of exp(-x), whose product is exact. In float32 they cost half of `exp`."""
    if bits_of(x.type) == 64:
        return exp(-x), x.like(1)
    x = x.at_least(-128 * math.log(2)).at_most(127 * math.log(2))  # the power is then inf, or 0
    shift = 1.5 * 2**23 + 127  # see `_reduced_exp`
    shifted = x.fma(-1 / math.log(2), shift)
    r = (shifted - shift).fma(math.log(2), x)
    square, (low, middle, high) = r * r, (_polynomial(r, pair) for pair in _DECAY)
    power = (shifted.convert("bitcast", ir.IntType(32)) << 23).view(x.type)
    return power, high.fma(square, middle).fma(square, low)


def sigmoid(x: Value) -> Value:
    power, rest = _odds_against(x)
    return 1 / power.fma(rest, 1)


def sigmoid_slope(x: Value) -> Value:
    """exp(-x) sigmoid(x)^2. LLVM shares all but the last products with the sigmoid itself."""
    (power, rest), y = _odds_against(x), sigmoid(x)
    largest = 2.0 ** _FORMATS[bits_of(x.type)].exponent_bias  # beyond which y is 0
    return (power * rest).at_most(largest) * y * y


def _reduced_exp(x: Value) -> tuple[Value, Value]:
    """(2^(n - 1), exp(r) - 1) for x = n ln 2 + r. The halved power stays finite up to where exp
    overflows, and is 0 from just above where exp becomes denormal."""
    form = _FORMATS[bits_of(x.type)]
    x = x.at_least((1 - form.exponent_bias) * math.log(2))
    x = x.at_most((form.exponent_bias + 1.25) * math.log(2))
    # Adding 1.5 * 2^mantissa_bits rounds to an integer, and leaves it in the low bits.
    shift = 1.5 * 2.0**form.mantissa_bits + form.exponent_bias - 1
    shifted = x.fma(1 / math.log(2), shift)
    n = shifted - shift
    r = n.fma(-form.ln2_low, n.fma(-form.ln2_high, x))
    tail = _polynomial(r, [1 / math.factorial(k) for k in range(2, form.exp_terms + 1)])
    power = shifted.convert("bitcast", ir.IntType(bits_of(x.type))) << form.mantissa_bits
    return power.view(x.type), (r * r).fma(tail, r)


def exp(x: Value) -> Value:
    half_power, rest = _reduced_exp(x)
    return half_power.fma(rest, half_power) * 2


def expm1(x: Value) -> Value:
    half_power, rest = _reduced_exp(x)
    return half_power.fma(rest, half_power - 0.5) * 2


def log1p(x: Value) -> Value:
    u = x + 1
    return _log(u, (x - (u - 1)) / u)  # with what rounding 1 + x dropped


def log(x: Value) -> Value:
    return _log(x, x.like(0))


def _log(u: Value, lost: Value) -> Value:
    """log(u) + lost, where `lost` is tiny."""
    form, integers = _FORMATS[bits_of(u.type)], ir.IntType(bits_of(u.type))
    # u = 2^n m, with m between the square roots of 1/2 and 2.
    one, root = (u.like(v).convert("bitcast", integers) for v in (1.0, math.sqrt(0.5)))
    bits = u.convert("bitcast", integers) + (one - root)
    n = ((bits >> form.mantissa_bits) - form.exponent_bias).convert("sitofp", element_of(u.type))
    m = ((bits & ((1 << form.mantissa_bits) - 1)) + root).view(u.type)
    s = (m - 1) / (m + 1)
    log_m = s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(form.log_terms)])
    result = n.fma(form.ln2_high, n.fma(form.ln2_low, lost) + log_m)
    special = (u < 0).select(math.nan, u.compare("==", 0).select(-math.inf, u))
    return ((u > 0) & (u < math.inf)).select(result, special)


def erf(x: Value) -> Value:
    """1 - exp(-x (s + x Q(x))), where s is erf's slope at 0. That is accurate near 0 too."""
    form = _FORMATS[bits_of(x.type)]
    size, half = abs(x).at_most(form.erf_limit), form.erf_limit / 2
    q = _polynomial(size.fma(1 / half, -1), _erf_exponent(half, form.erf_terms))
    return expm1(-size * size.fma(q, _ERF_SLOPE)).apply("copysign", x)


def _erf_exponent(half: float, terms: int) -> list[float]:
    """The coefficients of Q in t = x / half - 1, fitted for the error of s + x Q."""

    def exact(x: float) -> float:
        exponent = -(math.log1p(-math.erf(x)) if x < 0.5 else math.log(math.erfc(x)))
        return (exponent / x - _ERF_SLOPE) / x

    with forks.uninterrupted():
        from numpy.polynomial import chebyshev

    nodes = chebyshev.chebpts1(4 * terms)  # so many that their rounding errors average out
    sizes = half * (nodes + 1)
    fit = chebyshev.chebfit(nodes, list(map(exact, sizes)), terms - 1, w=sizes / (1 + sizes) ** 2)
    return chebyshev.cheb2poly(fit).tolist()


def sin(x: Value) -> Value:
    return _sine(x, 0)


def cos(x: Value) -> Value:
    return _sine(x, 1)


def _sine(x: Value, quarter_turns: int) -> Value:
    """sin(x + quarter_turns pi / 2). With x = n pi / 2 + r, that is the sine or the cosine of r,
    or its negative, as the quadrant has it."""
    form, integers = _FORMATS[bits_of(x.type)], ir.IntType(bits_of(x.type))
    shift = 1.5 * 2.0**form.mantissa_bits + quarter_turns
    shifted = x.fma(2 / math.pi, shift)
    n, r = shifted - shift, x
    for piece in form.pi:
        r = n.fma(-piece / 2, r)
    series = [(-1) ** (k // 2) / math.factorial(k) for k in range(form.sine_terms)]
    square, quadrant = r * r, shifted.convert("bitcast", integers)
    sine = (square * r).fma(_polynomial(square, series[3::2]), r)
    value = ((quadrant & 1) > 0).select(_polynomial(square, series[::2]), sine)
    value = ((quadrant & 2) > 0).select(-value, value)
    # Huge angles go to the C library. The other lanes keep their bits.
    is_huge, builder = abs(x) > form.largest_angle, x.builder
    usual, lanes = builder.block, getattr(x.type, "count", 1)
    with builder.if_then(is_huge.view(ir.IntType(lanes)).compare("!=", 0).ir, likely=False):
        mended, rare = is_huge.select(x.apply(("sin", "cos")[quarter_turns]), value), builder.block
    merged = builder.phi(x.type)
    merged.add_incoming(value.ir, usual)
    merged.add_incoming(mended.ir, rare)
    return Value(builder, merged)


def sqrt(x: Value) -> Value:
    return x.apply("sqrt")
