"""Where the loop raises at a later step, so does scan; and it raises where it cannot be exact."""

from unittest import mock

import pytest
import torch
from torch import distributions
from torch.nn import functional as F

from rnnprims.cells import TraceError
from rnnprims.torch import scan
from rnnprims.torch.steps import capture
from tests.support import scans
from tests.support.scans import check, leaf

T, N, H = 4, 3, 5
TABLE = torch.linspace(0, 1, H * H, dtype=torch.float64).view(H, H)


def index(v):
    return (v[:, 0] * H).floor().long()


# Each is valid for v between 0 and 1, and not for the number beside it.
FAILING = {
    "embedding": (1.1, lambda v: F.embedding(index(v), TABLE)),
    "a negative embedding": (-0.1, lambda v: F.embedding(index(v), TABLE)),
    "a table": (-1.1, lambda v: TABLE[index(v)]),
    "index_select": (-0.1, lambda v: TABLE.index_select(0, index(v))),
    "gather": (1.1, lambda v: v.gather(1, index(v)[:, None])),
    "scatter": (-0.1, lambda v: v.scatter(1, index(v)[:, None], 0.5)),
    "one_hot": (1.1, lambda v: F.one_hot(index(v), H)),
    "a scale": (-0.1, lambda v: distributions.Normal(v, v).rsample()),
    "a mean": (torch.nan, lambda v: distributions.Normal(v, 1).mean),
    "a support": (-0.1, lambda v: distributions.Exponential(1.0).log_prob(v)),
    "probabilities": (1.1, lambda v: distributions.Bernoulli(v).mean),
    "logits": (torch.nan, lambda v: distributions.Categorical(logits=v).probs),
    "a covariance": (
        -0.1,
        lambda v: distributions.MultivariateNormal(v, v.diag_embed()).mean,
    ),
    "normal": (-0.1, lambda v: torch.normal(v, v)),
    "bernoulli": (1.1, lambda v: torch.bernoulli(v)),
    "multinomial": (-0.1, lambda v: torch.multinomial(v, 1)),
}


def sequences(bad):
    """Good ones, and the same with the bad number at step 2 of row 1."""
    good = torch.rand(T, N, H)
    spoilt = good.clone()
    spoilt[2, 1] = bad
    return good, spoilt


def check_failure(step, bad, lines=True):
    init, (good, spoilt) = leaf(N, H), sequences(bad)
    check(step, init, good)
    with pytest.raises(Exception) as expected:
        scans.loop(step, init, spoilt)
    rehearsed = mock.patch.object(capture, "StepRecorder", side_effect=AssertionError)
    with pytest.raises(expected.type, match=__file__ if lines else None), rehearsed:
        scan(step, init, spoilt)
    found, clean = (
        scans.results(scan, step, init, x, [], lengths=[T, 2, 1]) for x in (spoilt, good)
    )
    scans.assert_close(found, clean, 0)


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("name", FAILING)
def test_the_loops_error_is_raised(name):
    bad, function = FAILING[name]
    check_failure(lambda h, x: ((h + function(x + 0 * h)).tanh(), None), bad)
    check_failure(lambda h, x: ((h + function(x)).tanh(), None), bad, lines=False)
    check_failure(lambda h, x: (h.tanh(), function(x + 0 * h)), bad, lines=False)


def test_the_kernels_find_a_bad_index():
    check_failure(lambda h, x: (h + F.embedding(index(x + 0 * h), TABLE), h), 1.1)


@pytest.mark.usefixtures("without_kernels")
def test_an_operator_that_only_checks_is_run():
    check_failure(lambda h, x: (h + torch.linalg.cholesky(x.diag_embed()).sum(1), h), -1, False)
    check_failure(lambda h, x: ((x + 0 * h).diag_embed().inverse().sum(1), h), 0, False)
    check_failure(lambda h, x: (h, (x + 0 * h).diag_embed().inverse()), 0, False)


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize(
    ("message", "bad", "function"),
    [
        ("holds integers", 1e3, lambda v: ((v + 1).long() * 40001 + 1) % 2),
        ("holds integers", 300, lambda v: v.to(torch.uint8)),
        ("divided by 0", -1, lambda v: 7 // (v + 1).long()),
        ("lost its phase", 1e9, torch.sin),
        ("lost its phase", 1e9, lambda v: v % 0.3),
    ],
)
def test_what_float32_cannot_follow_is_refused(message, bad, function):
    def step(h, x):
        return 0.5 * h + function(x + 0 * h), None

    with scans.default_dtype(torch.float32):
        init, (good, spoilt) = leaf(N, H), sequences(bad)
        check(step, init, good)
        with pytest.raises(TraceError, match=message):
            scan(step, init, spoilt)


def test_a_timestamp_outside_the_recurrence_keeps_its_phase():
    with scans.default_dtype(torch.float32):
        check(lambda h, x: (0.5 * h + x.sin() + x % 7, h), leaf(N, H), 1e9 * torch.rand(T, N, H))


@pytest.mark.usefixtures("without_kernels")
def test_a_weight_that_has_become_invalid_is_found():
    scale, init, xs = torch.ones(H), leaf(N, H), leaf(T, N, H)

    def step(h, x):
        return distributions.Normal(h + x, scale).rsample(), None

    check(step, init, xs)
    scale[1] = -1
    with pytest.raises(ValueError, match="not valid"):
        scan(step, init, xs)
