import copy
import dataclasses
import pickle
import warnings

import numpy as np
import pytest
import torch

import rnnprims as rp
from rnnprims.cells import Gru
from rnnprims.torch import Recurrent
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


@pytest.mark.parametrize(
    "make",
    [
        lambda layers, p: rp.RnnDesc(Gru(), 3, 5, layers, dropout=p),
        lambda layers, p: rp.Network(Gru(), 3, 5, layers, dropout=p),
        lambda layers, p: rp.GRU(3, 5, layers, dropout=p),
        lambda layers, p: Recurrent(Gru(), 3, 5, layers, dropout=p),
    ],
)
def test_dropout_on_one_layer_warns_once_at_the_users_line(make):
    with pytest.warns(UserWarning, match="dropout: 0.5 has no effect with num_layers=1") as caught:
        make(1, 0), make(2, 0.5), make(1, 0.5)
    assert [(w.filename, w.lineno) for w in caught] == [(__file__, make.__code__.co_firstlineno)]


def test_what_is_made_from_it_does_not_warn_again(tmp_path):
    with pytest.warns(UserWarning, match="dropout"):
        net, module = rp.GRU(3, 5, dropout=0.5), Recurrent(Gru(), 3, 5, dropout=0.5)
        theirs = torch.nn.GRU(3, 5, dropout=0.5)
    with warnings.catch_warnings(action="error"):
        net.save(tmp_path / "net.npz")
        made = [rp.load(tmp_path / "net.npz"), net.astype("float64"), net.quantize()]
        made += [pickle.loads(pickle.dumps(net)), *map(rp.from_torch, (module, theirs))]
        descs = [dataclasses.replace(net.desc, steps=9), copy.deepcopy(module)._desc]
        module(torch.ones(2, 3))
    assert {desc.dropout for desc in descs + [each.desc for each in made]} == {0.5}
