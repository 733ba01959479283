"""The error of each vector activation and function, as docs/guarantees.md states it.

The float32 sweep takes every n-th bit pattern. RNNPRIMS_TEST_STRIDE sets n.
"""

import os

import numpy as np
import pytest
import scipy.special

import rnnprims as rp
from rnnprims.cells import Activation, Cell, expr
from rnnprims.cells.activations import FORMULAS
from rnnprims.reference import _ACTIVATIONS
from tests.support import tails

# (absolute, relative) in units of the dtype's epsilon. Flushed denormals come on top.
BOUNDS = {
    "relu": (0, 0),
    "thresholded_relu": (0, 0),
    "affine": (0, 0),
    "leaky_relu": (0, 1),
    "hard_sigmoid": (0.5, 0),
    "softsign": (0, 1.5),
    "elu": (0, 1.5),
    "softplus": (0, 3),
    "tanh": (0, 3.5),
    "scaled_tanh": (0, 3.5),
    "sigmoid": (0, 4),
    "hard_tanh": (0, 0),
    "selu": (0.5, 3),
    "hard_swish": (2, 1),
    "silu": (0.5, 2),
    "mish": (0.5, 5),
    "gelu": (2, 1),
}


# The functions of the cell language that are not activations too.
FUNCTIONS = [name for name in expr.FUNCTIONS if name not in FORMULAS]
BOUNDS |= {"sqrt": (0, 0.5), "exp": (0, 1), "expm1": (0, 1.5), "log": (0, 2), "log1p": (0, 3)}
BOUNDS |= {"erf": (0, 3), "sin": (1, 0), "cos": (1, 0)}


class Function(Cell):
    gates = ("unused",)

    def __init__(self, name):
        self.name = name

    def equations(self, step):
        step.inputs()
        return getattr(rp.cells, self.name)(step.x)


def exact_erf(x):
    """SciPy has none in extended precision. This series has no terms that cancel."""
    if x.dtype == np.float64:
        return scipy.special.erf(x)
    total = term = x = np.clip(x, -7, 7)
    for n in range(1, 160):
        total = total + (term := term * (2 * x * x / (2 * n + 1)))
    return total * np.exp(-x * x) / np.sqrt(np.arctan(np.longdouble(1)))


def exact_values(name, x):
    with np.errstate(all="ignore"):
        if name in FUNCTIONS:
            return exact_erf(x) if name == "erf" else getattr(np, name)(x)
        return _ACTIVATIONS[name](x, Activation(name).alpha, Activation(name).beta)


def as_function(activation, dtype):
    """One step of a vanilla RNN without input weights, bias or state is the activation of x."""
    if activation in FUNCTIONS:
        net = rp.Network(Function(activation), 16, 16, skip_input=True, dtype=dtype)
    else:
        net = rp.RNN(16, 16, skip_input=True, bias=False, activations=activation, dtype=dtype)
    return lambda x: net(np.resize(x, (1, -(-len(x) // 16), 16)))[0].ravel()[: len(x)]


def check_bound(name, dtype, batches):
    function, (absolute, relative), info = as_function(name, dtype), BOUNDS[name], np.finfo(dtype)
    wider = np.float64 if dtype == "float32" else np.longdouble
    for x in batches:
        x = x[np.isfinite(x)]
        if name in ("log", "sqrt"):  # to which it matters that a denormal counts as 0
            x = x[abs(x) >= info.tiny]
        exact, found = exact_values(name, x.astype(wider)), function(x)
        with np.errstate(all="ignore"):
            allowed = (absolute + relative * abs(exact)) * info.eps + 2 * info.tiny
            is_close = (abs(found - exact) <= allowed) & np.isfinite(exact) | (found == exact)
        overflows = (exact > info.max) & (found == np.inf)
        wrong = ~(overflows | is_close | np.isnan(exact) & np.isnan(found))
        assert not wrong.any(), x[wrong]


def bit_patterns(start, stop, stride):
    for first in range(start, stop, stride << 16):
        patterns = np.arange(first, min(first + (stride << 16), stop), stride)
        yield patterns.astype(np.uint32).view(np.float32)


@pytest.mark.parametrize("name", [*FORMULAS, *FUNCTIONS])
def test_float32_error_is_bounded_over_the_whole_range(name):
    stride = int(os.environ.get("RNNPRIMS_TEST_STRIDE", 2039))
    check_bound(name, "float32", bit_patterns(0, 2**32, stride))


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="no wider type to compare with")
@pytest.mark.parametrize("name", [*FORMULAS, *FUNCTIONS])
def test_float64_error_is_bounded_on_samples(name):
    rng, count = np.random.default_rng(0), 100_000
    anywhere = rng.integers(0, 2**64, count, np.uint64).view(np.float64)
    moderate = rng.standard_normal(count) * 10 ** rng.uniform(-3, 3, count)
    near_one = 1 + rng.standard_normal(1000) * 10 ** rng.uniform(-16, 0, 1000)
    check_bound(name, "float64", [anywhere, moderate, near_one])


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="no wider type to compare with")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_angles_at_the_ends_of_the_quadrants(name, dtype):
    eighths = np.geomspace(1, 1e18, 40_000).round()
    check_bound(name, dtype, [(sign * eighths * np.pi / 4).astype(dtype) for sign in (1, -1)])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_exact_at_zero_and_beyond_their_domain(name, dtype):
    own = {"log": [-1, 1], "log1p": [-2, -1], "sqrt": [-1, 4], "erf": [-7, 7]}.get(name, [])
    x, function = np.array([-np.inf, -0.0, 0, np.inf, np.nan, *own]), as_function(name, dtype)
    np.testing.assert_array_equal(function(x), exact_values(name, x))
    if name in ("sin", "expm1"):
        assert function(np.array([2.0**-60])) == 2.0**-60


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FORMULAS)
def test_parameters_infinities_and_nan_follow_the_definition(name, dtype):
    activation = Activation(name, *(0.75, -0.5)[: len(FORMULAS[name][1])])
    x = np.array([-np.inf, -3, -0.25, 0, 0.5, 0.75, 2, np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        exact = _ACTIVATIONS[name](x.astype(float), activation.alpha, activation.beta)
    found = as_function(activation, dtype)(x)
    np.testing.assert_allclose(found, exact, rtol=0, atol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("name", "low"), [("sigmoid", 0), ("tanh", -1)])
def test_gates_stay_in_range_and_reach_its_ends(name, low, dtype):
    function, x = as_function(name, dtype), np.linspace(-800, 800, 1_000_001)
    y = function(x)
    assert (y.min(), y.max()) == (low, 1)
    assert (y[x < (-40 if low else np.log(np.finfo(dtype).tiny) - 2)] == low).all()
    assert (y[x > 40] == 1).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("check", tails.IN_THE_TAILS)
def test_gates_and_their_slopes_are_accurate_in_both_tails(check, dtype):
    check(dtype, "cpu")


def test_a_long_memory_behind_a_nearly_shut_gate_does_not_drift():
    bias = np.array([[-14.0], [14], [2], [5]])
    weights = [{"layer": np.zeros((1, 4, 1)), "iter": np.zeros((1, 4, 1)), "bias": bias}]
    net, x = rp.LSTM(1, 1, weights=weights), np.zeros((100_000, 1, 1))
    assert abs(net(x)[0] - net.astype("float64")(x)[0]).max() < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_unused_side_of_a_where_adds_nothing_to_a_gradient(dtype):
    tails.check_the_unused_side_of_a_where(dtype, "cpu")
