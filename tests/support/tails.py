"""Checks of values and slopes at the ends of the functions' ranges, for any engine."""

import numpy as np
from scipy.special import expit, ndtr

import rnnprims as rp
from rnnprims import cells
from rnnprims.cells.activations import FORMULAS


class Gate(cells.Cell):
    gates = ("sum",)

    def __init__(self, formula):
        self.formula = formula

    def equations(self, step):
        return self.formula(*step.inputs())


def value_and_slope(formula, x, engine):
    net = rp.Network(
        Gate(formula), 1, 1, bias=False, dtype=x.dtype, weights=[{"layer": np.ones((1, 1, 1))}]
    )
    (y, _), pullback = net.to(engine).vjp(x.reshape(1, -1, 1))
    return y.ravel(), pullback(np.ones_like(y)).x.ravel()


def check_sigmoid(dtype, engine):
    """The bound is a few roundings of the result, and one of x."""
    info = np.finfo(dtype)
    end = -np.log(info.tiny) - 1
    x = np.r_[np.linspace(-end, end, 23), -38.5, -17, -14, 14, 17].astype(dtype)
    exact = expit(x.astype(float)), expit(x.astype(float)) * expit(-x.astype(float))
    for found, expected in zip(value_and_slope(cells.sigmoid, x, engine), exact, strict=True):
        assert (abs(found / expected - 1) <= (6 + abs(x)) * info.eps).all()
    ends = np.array([-np.inf, -1e30, -800, 800, 1e30, np.inf, np.nan], dtype)
    y, slope = value_and_slope(cells.sigmoid, ends, engine)
    np.testing.assert_array_equal(y, [0, 0, 0, 1, 1, 1, np.nan])
    np.testing.assert_array_equal(slope, [0, 0, 0, 0, 0, 0, np.nan])


def check_ratio_and_log_of_shut_gates(dtype, engine):
    """A minLSTM's f / (f + i), and a gate in the log domain."""

    def formula(a):
        f, i = cells.sigmoid(a), cells.sigmoid(a - 1)
        return f / (f + i) + cells.log(f) / a

    x = np.array([-15, -16, -17, -38, -60], dtype)
    f, i = expit(wide := x.astype(float)), expit(wide - 1)
    y, slope = value_and_slope(formula, x, engine)
    tolerance = 40 * np.finfo(dtype).eps
    np.testing.assert_allclose(y, f / (f + i) + np.log(f) / wide, rtol=tolerance)
    expected = f * i * (i - f) / (f + i) ** 2 + (1 - f) / wide - np.log(f) / wide**2
    np.testing.assert_allclose(slope, expected, rtol=0, atol=tolerance)


def check_the_unused_side_of_a_where(dtype, engine):
    def formula(a):
        rising = cells.where(a > 0, a * cells.sqrt(a) + cells.tanh(cells.log(a)), 0)
        return rising + cells.where(a < -1, cells.exp(a) / a, 0)

    _, slope = value_and_slope(formula, np.array([-2, -0.5, 0, 1, 1e4], dtype), engine)
    np.testing.assert_allclose(slope, [-0.75 * np.exp(-2), 0, 0, 2.5, 150], rtol=1e-5)


def check_slope_of_expm1(dtype, engine):
    """Which is that of elu."""
    x = np.array([-60, -40, -17, -1, 20], dtype)
    _, slope = value_and_slope(cells.expm1, x, engine)
    np.testing.assert_allclose(slope, np.exp(x.astype(float)), rtol=4 * np.finfo(dtype).eps)


def check_smooth_ramps(dtype, engine):
    """They go on falling, and end at 0."""
    x = np.array([-8, -12, -45, -70, -1e4, -np.inf], dtype)
    wide = np.maximum(x.astype(float), -1e4)
    for name, gate, tolerance in (
        ("silu", expit(wide), 1e-5),
        ("mish", np.tanh(np.log1p(np.exp(wide))), 1e-5),
        ("gelu", ndtr(wide), 0.013),
    ):
        y, slope = value_and_slope(FORMULAS[name][0], x, engine)
        np.testing.assert_allclose(y, (wide * gate).astype(dtype), rtol=tolerance)
        assert (slope <= 0).all() and not slope[-2:].any()


IN_THE_TAILS = (
    check_sigmoid, check_ratio_and_log_of_shut_gates, check_slope_of_expm1, check_smooth_ramps,
)  # fmt: skip
