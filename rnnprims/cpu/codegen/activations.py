"""Transcendental functions on vectors, without branches or calls. Each keeps a NaN."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from rnnprims.cpu.codegen.vector import Value, bits_of, element_of
from rnnprims.runtime import forks

# tanh(x) = x P(x^2) / Q(x^2): a minimax fit on [0, 8], with relative error 7e-9 before rounding.
# It passes 1 before x = 9 and keeps rising, so clamping the result saturates it exactly.
_TANH_P = (1.0, 0.134467945, 0.00357431243, 2.19391095e-05, 1.52924375e-08)
_TANH_Q = (1.0, 0.467801243, 0.0261748005, 0.000341571722, 8.5476853e-07)
_TANH_LIMIT = 9.0


class _Format(NamedTuple):
    mantissa_bits: int
    exponent_bias: int
    exp_terms: int  # of the Taylor series of expm1 on [-ln 2 / 2, ln 2 / 2]
    log_terms: int  # of the series of atanh on [-0.172, 0.172]
    ln2_high: float  # ln 2 cut short, so that its product with an exponent is exact
    ln2_low: float
    erf_limit: float  # from where erf rounds to 1
    erf_terms: int
    sine_terms: int  # of the Taylor series on [-pi / 2, pi / 2]
    pi: tuple[float, ...]  # a sum of short pieces, whose products with a multiple are exact


def _pieces_of_pi(bits: int, count: int) -> tuple[float, ...]:
    """Each but the last has so many bits."""
    pieces, rest = [], math.pi
    for index in range(1, count):
        pieces.append(math.ldexp(math.floor(math.ldexp(rest, bits * index - 2)), 2 - bits * index))
        rest -= pieces[-1]
    return *pieces, rest + math.sin(math.pi)  # which is what a float lacks of pi


_FORMATS = {
    32: _Format(
        23, 127, 7, 5, 0.693359375, -2.1219444005469057e-4, 4.25, 14, 7, _pieces_of_pi(8, 4)
    ),
    64: _Format(
        52,
        1023,
        13,
        11,
        0.6931471803691238,
        1.9082149292705877e-10,
        6.25,
        36,
        12,
        _pieces_of_pi(22, 3),
    ),
}


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule; the constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _scaled_tanh(x: Value, scale: float) -> Value:
    """scale * tanh(scale * x) in float32. A power of two folds into the coefficients for free."""
    square = (x * x).at_most((_TANH_LIMIT / scale) ** 2)
    p = _polynomial(square, [c * scale ** (2 * n + 2) for n, c in enumerate(_TANH_P)])
    q = _polynomial(square, [c * scale ** (2 * n) for n, c in enumerate(_TANH_Q)])
    return (x * p / q).at_most(scale).at_least(-scale)


def tanh(x: Value) -> Value:
    if bits_of(x.type) == 32:
        return _scaled_tanh(x, 1.0)
    grown = expm1((2 * abs(x)).at_most(40))
    return (grown / (grown + 2)).apply("copysign", x)


def sigmoid(x: Value) -> Value:
    if bits_of(x.type) == 32:
        return _scaled_tanh(x, 0.5) + 0.5
    # Zero from where its mirror image rounds to one.
    return (x < -38).select(0, 1 / (1 + exp(-x)))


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
    """1 - exp(-x P(x)), where P interpolates -log(erfc(x)) / x. That is accurate near 0 too."""
    form = _FORMATS[bits_of(x.type)]
    size, half = abs(x).at_most(form.erf_limit), form.erf_limit / 2
    exponent = size * _polynomial(size.fma(1 / half, -1), _erf_exponent(half, form.erf_terms))
    return expm1(-exponent).apply("copysign", x)


def _erf_exponent(half: float, terms: int) -> list[float]:
    """The coefficients of P in t = x / half - 1."""

    def exact(t: float) -> float:
        x = half * (t + 1)
        return -(math.log1p(-math.erf(x)) if x < 0.5 else math.log(math.erfc(x))) / x

    with forks.uninterrupted():
        from numpy.polynomial import chebyshev

    nodes = chebyshev.chebpts1(4 * terms)  # so many that their rounding errors average out
    return chebyshev.cheb2poly(
        chebyshev.chebfit(nodes, list(map(exact, nodes)), terms - 1)
    ).tolist()


def sin(x: Value) -> Value:
    return _sine(x, 0)


def cos(x: Value) -> Value:
    return _sine(x, 0.5)


def _sine(x: Value, half_turns: float) -> Value:
    """sin(x + half_turns pi) = (-1)^n sin(r), where n pi + r is that angle."""
    form, integers = _FORMATS[bits_of(x.type)], ir.IntType(bits_of(x.type))
    shift = 1.5 * 2.0**form.mantissa_bits
    shifted = x.fma(1 / math.pi, half_turns) + shift
    multiple, r = shifted - shift - half_turns, x
    for piece in form.pi:
        r = multiple.fma(-piece, r)
    r = r.at_most(2).at_least(-2)  # for an x so large that it has no fraction of a turn left
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, form.sine_terms)]
    sine = (r * r * r).fma(_polynomial(r * r, series), r).at_most(1).at_least(-1)
    sign = shifted.convert("bitcast", integers) << (bits_of(x.type) - 1)
    return (sine.convert("bitcast", integers) ^ sign).view(x.type)


def sqrt(x: Value) -> Value:
    return x.apply("sqrt")
