"""The CPU engine reproduces the forward figures of MIGraphX, MIOpen and oneDNN."""

import pytest

import rnnprims as rp
from tests.support import gold


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 0)])
@pytest.mark.parametrize("case", gold.forward_cases(), ids=str)
def test_forward(case, dtype, tolerance):
    net = rp.Network(**case.arguments, weights=case.weights, dtype=dtype)
    y, state = net(case.x, case.state, case.lengths, attention=case.attention)
    assert y.dtype == dtype
    case.check_forward(y, state, tolerance)
