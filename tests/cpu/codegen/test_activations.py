"""The error of each vector activation, as docs/guarantees.md states it.

The float32 sweep takes every n-th bit pattern. RNNPRIMS_TEST_STRIDE sets n.
"""

import os

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.cells import Activation
from rnnprims.cells.activations import FORMULAS
from rnnprims.reference import _ACTIVATIONS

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
    "sigmoid": (1.6, 0),
    "hard_tanh": (0, 0),
    "selu": (0.5, 3),
    "hard_swish": (2, 1),
    "silu": (0.5, 2),
    "mish": (0.5, 5),
    "gelu": (2, 1),
}


def as_function(activation, dtype):
    """One step of a vanilla RNN without input weights, bias or state is the activation of x."""
    net = rp.RNN(16, 16, skip_input=True, bias=False, activations=activation, dtype=dtype)
    return lambda x: net(np.resize(x, (1, -(-len(x) // 16), 16)))[0].ravel()[: len(x)]


def check_bound(name, dtype, batches):
    activation, info = Activation(name), np.finfo(dtype)
    function, (absolute, relative) = as_function(activation, dtype), BOUNDS[name]
    wider = np.float64 if dtype == "float32" else np.longdouble
    for x in batches:
        x = x[np.isfinite(x)]
        with np.errstate(all="ignore"):
            exact = _ACTIVATIONS[name](x.astype(wider), activation.alpha, activation.beta)
        allowed = (absolute + relative * abs(exact)) * info.eps + 2 * info.tiny
        found = function(x)
        overflows = (exact > info.max) & (found == np.inf)
        wrong = ~(overflows | (abs(found - exact) <= allowed))
        assert not wrong.any(), x[wrong]


def bit_patterns(start, stop, stride):
    for first in range(start, stop, stride << 16):
        patterns = np.arange(first, min(first + (stride << 16), stop), stride)
        yield patterns.astype(np.uint32).view(np.float32)


@pytest.mark.parametrize("name", FORMULAS)
def test_float32_error_is_bounded_over_the_whole_range(name):
    stride = int(os.environ.get("RNNPRIMS_TEST_STRIDE", 1021))
    check_bound(name, "float32", bit_patterns(0, 2**32, stride))


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="no wider type to compare with")
@pytest.mark.parametrize("name", FORMULAS)
def test_float64_error_is_bounded_on_samples(name):
    rng, count = np.random.default_rng(0), 200_000
    anywhere = rng.integers(0, 2**64, count, np.uint64).view(np.float64)
    moderate = rng.standard_normal(count) * 10 ** rng.uniform(-3, 3, count)
    check_bound(name, "float64", [anywhere, moderate])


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
    function, x = as_function(name, dtype), np.linspace(-100, 100, 1_000_001)
    y = function(x)
    assert (y.min(), y.max()) == (low, 1)
    assert (y[x < -40] == low).all()
    assert (y[x > 40] == 1).all()
