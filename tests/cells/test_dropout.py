import numpy as np
import pytest

import rnnprims as rp
from tests.support.problems import assert_same_bits
from tests.support.schedules import SPLITS, forced_split

WIDTH = 45
ONES = np.ones((50, 40, WIDTH), np.float32)


def identity(rate, layers=2):
    """A network whose y is x times its dropout masks."""
    eye = np.eye(WIDTH)[:, None]
    weights = [{"layer": eye, "iter": 0 * eye}] * layers
    return rp.RNN(
        WIDTH, WIDTH, layers, activations="relu", bias=False, dropout=rate, weights=weights
    )


def masks(net, seed):
    (y, _), _ = net.vjp(ONES, seed=seed)
    return y


def assert_share(events, share):
    assert abs(events.mean() - share) <= 4 * np.sqrt(share * (1 - share) / events.size)


@pytest.mark.parametrize("rate", [0, 0.01, 0.5, 0.9, 1])
def test_the_rate_is_dropped_and_the_rest_scaled_up(rate):
    y = masks(identity(rate), seed=0)
    assert_share(y == 0, rate)
    np.testing.assert_allclose(y[y != 0] * (1 - rate), 1, rtol=1e-6)


def test_draws_are_independent_along_steps_rows_units_layers_and_seeds():
    net = identity(0.5)
    kept = masks(net, seed=0) > 0
    for axis in range(3):
        assert_share(np.diff(kept, axis=axis), 0.5)
    for seed in (1, 2**32, 2**63 - 1):
        assert_share(kept ^ (masks(net, seed) > 0), 0.5)
    assert_share(masks(identity(0.5, layers=3), seed=0) > 0, 0.25)
    assert (masks(net, None) != masks(net, None)).any()


def test_a_seed_fixes_the_masks_of_forward_and_backward_on_any_threads():
    expected = masks(identity(0.3), seed=7)
    for split in SPLITS:
        with forced_split(*split):
            (y, _), pullback = identity(0.3).vjp(ONES, seed=7)
            assert_same_bits((y, pullback(ONES).x), (expected, expected))


def test_inference_and_the_last_layer_drop_nothing():
    assert (identity(0.5)(ONES)[0] == 1).all()
    assert (masks(identity(0.5, layers=1), seed=0) == 1).all()
