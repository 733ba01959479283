"""Cells whose values are (heads, inner, units), against a loop in PyTorch."""
# ruff: noqa: RUF012

import numpy as np
import pytest
import torch

import rnnprims as rp
from rnnprims import cells
from rnnprims.cells import TraceError, inner_sum, shaped

HEADS, INNER, UNITS = 2, 3, 5


class Memory(cells.Cell):
    """A gated delta rule with a normaliser, which has each kind of broadcast."""

    states = {"S": (HEADS, INNER, UNITS), "n": (HEADS, INNER, 1)}

    def equations(self, step):
        S, n = step.states
        key = shaped(step.dense(step.x, HEADS * INNER, "key", False), HEADS, INNER, 1)
        value = shaped(step.dense(step.x, HEADS * UNITS, "value", False), HEADS, 1, UNITS)
        keep = shaped(cells.sigmoid(step.dense(step.x, HEADS, "keep", False)), HEADS, 1, 1)
        (gain,) = step.vectors("gain", 1, width=UNITS)
        (leak,) = step.vectors("leak", 1, width=HEADS * INNER * UNITS)
        S, n = cells.maximum(keep * S * shaped(leak, HEADS, INNER, UNITS), -0.1), keep * n + key
        S = S + key * gain * (value - inner_sum(key * S))
        step.output(inner_sum(S * key) / (1 + inner_sum(n * n)))
        return S, n


def loop(xs, weights):
    S, n, ys = xs.new_zeros(xs.shape[1], HEADS, INNER, UNITS), 0, []
    for x in xs:
        key = (x @ weights["key"][:, 0]).view(-1, HEADS, INNER, 1)
        value = (x @ weights["value"][:, 0]).view(-1, HEADS, 1, UNITS)
        keep = (x @ weights["keep"][:, 0]).sigmoid().view(-1, HEADS, 1, 1)
        S, n = (keep * S * weights["leak"].view(S.shape[1:])).clamp(min=-0.1), keep * n + key
        S = S + key * weights["gain"] * (value - (key * S).sum(2, keepdim=True))
        ys.append(((S * key).sum(2) / (1 + (n * n).sum(2))).flatten(1))
    return torch.stack(ys), S.flatten(1), n.flatten(1)


def test_results_and_gradients_are_the_loops():
    net = rp.Network(Memory(), 4, 1, dtype="float64", seed=0)
    x, dy = (np.random.default_rng(0).normal(size=(6, 3, n)) for n in (4, HEADS * UNITS))
    (y, (S, n)), pullback = net.vjp(x)
    slopes = pullback(dy)
    weights = {name: torch.tensor(w, requires_grad=True) for name, w in net.weights[0].items()}
    results = loop(xs := torch.tensor(x, requires_grad=True), weights)
    expected = torch.autograd.grad(results[0], [xs, *weights.values()], torch.tensor(dy))
    found = y, S[0], n[0], slopes.x, *map(slopes.weights[0].get, weights)
    for ours, theirs in zip(found, (*results, *expected), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), 1e-10, 1e-12, strict=True)


def test_dropout_has_a_mask_for_each_element():
    class Dropping(cells.Cell):
        states = {"S": (2, 2, 8)}

        def equations(self, step):
            return step.dropout(0 * step.h + 1, 0.5)

    (y, _), _ = rp.Network(Dropping(), 1, 1).vjp(np.zeros((50, 1, 1)), seed=0)
    assert set(y.flat) == {0, 2} and np.unique(y[:, 0], axis=1).shape == (50, 32)


@pytest.mark.parametrize(
    ("shape", "new", "message"),
    [
        ((2, 3, 4), lambda s: s.h * shaped(s.x, 2, 2, 2), r"width 2 \* 2 \* 2, found 6"),
        ((2, 3, 4), lambda s: s.h * shaped(s.x, 3, 2, 1), "shapes that broadcast"),
        ((2, 3, 4), lambda s: s.h * s.x, "values of one width"),
        ((2, 3, 4), lambda s: s.h * inner_sum(s.x), "a value that has a shape"),
        ((2, 3, 4), lambda s: inner_sum(s.h), r"a new state of shape \(2, 3, 4\)"),
        ((20, 20, 4), lambda s: s.h, "at most 128, found 400"),
        ((2, 0, 4), lambda s: s.h, "states"),
        ((2, 3), lambda s: s.h, "states"),
    ],
)
def test_wrong_shapes_are_refused(shape, new, message):
    members = {"states": {"S": shape}, "equations": lambda self, step: new(step)}
    with pytest.raises(TraceError, match=message):
        rp.Network(type("Wrong", (cells.Cell,), members)(), 6, 1)
