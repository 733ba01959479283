"""Each family of kernels reproduces the figures of MIGraphX, MIOpen and oneDNN."""

import numpy as np
import pytest

import rnnprims as rp
from tests.support import gold
from tests.support.problems import tree_map

TOLERANCE = 2e-6  # beside the source's own error


def narrow(arrays):
    return tree_map(lambda array: array.astype(np.float32), arrays)


@pytest.mark.in_turns
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("case", gold.forward_cases(), ids=str)
@pytest.mark.slow(one_in=3)
def test_gold(case, family):
    expected = case.gradients
    pd = rp.PrimitiveDesc(
        case.desc(), "forward_training" if expected else "forward_inference", "cuda"
    )
    weights, x, state, attention = narrow([case.weights, case.x, case.state, case.attention])
    packed = rp.reorder(weights, pd.weights_layout)
    result = rp.Primitive(pd)(packed, x, state, case.lengths, attention=attention)
    case.check_forward(result.y, result.state, TOLERANCE)
    if expected:
        found = rp.Primitive(pd.backward())(
            packed, x, result, *narrow([expected.dy, expected.dstate])
        )
        for name in ("x", "state", "weights"):
            tolerance = case.tolerance + TOLERANCE
            gold.assert_close(getattr(found, name), getattr(expected, name), tolerance)
