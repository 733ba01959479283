"""Each family of kernels reproduces the figures of MIGraphX, MIOpen and oneDNN."""

import pytest

import rnnprims as rp
from tests.support import gold

pytestmark = pytest.mark.usefixtures("gpu", "family")
TOLERANCE = 2e-6  # beside the source's own error


@pytest.mark.parametrize("case", gold.forward_cases(), ids=str)
def test_gold(case):
    net = rp.Network(**case.arguments, weights=case.weights, engine="cuda")
    arguments = case.x, case.state, case.lengths
    if (expected := case.gradients) is None:
        case.check_forward(*net(*arguments, attention=case.attention), TOLERANCE)
        return
    outputs, pullback = net.vjp(*arguments, attention=case.attention)
    case.check_forward(*outputs, TOLERANCE)
    found = pullback(expected.dy, expected.dstate)
    gold.assert_close(
        [found.x, found.state, found.weights],
        [expected.x, expected.state, expected.weights],
        case.tolerance + TOLERANCE,
    )
