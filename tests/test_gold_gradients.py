"""The CPU engine reproduces every gradient of MIOpen's and oneDNN's cases."""

import numpy as np
import pytest

import rnnprims as rp
from tests.support import gold

# Added to the source's own error.
PRECISIONS = pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 0)])


@PRECISIONS
@pytest.mark.parametrize("case", gold.backward_cases(), ids=str)
def test_padded_input(case, dtype, tolerance):
    net = rp.Network(**case.arguments, weights=case.weights, dtype=dtype)
    (y, state), pullback = net.vjp(case.x, case.state, case.lengths, attention=case.attention)
    case.check_forward(y, state, tolerance)
    expected = case.gradients
    found = pullback(expected.dy, expected.dstate)
    gold.assert_close(
        [found.x, found.state, found.weights],
        [expected.x, expected.state, expected.weights],
        case.tolerance + tolerance,
    )


@PRECISIONS
@pytest.mark.parametrize("case", gold.miopen(), ids=str)
def test_miopens_own_packed_rows_and_flat_buffers(case, dtype, tolerance):
    given = {name: np.array(value) for name, value in case.source["inputs"].items()}
    given |= {name: np.array(value) for name, value in case.source["outputs"].items()}
    weights = rp.from_flat(case.desc(dtype=dtype), given["w"], "miopen")
    net = rp.Network(**case.arguments, weights=weights, dtype=dtype)
    _, pullback = net.vjp(given["x"], case.state, batch_sizes=case.source["batch_sizes"])
    found = pullback(given["dy"], (given["dhy"], given["dcy"]))
    gold.assert_close(
        [found.x, *found.state, rp.to_flat(net.desc, found.weights, "miopen", gradient=True)],
        [given[name] for name in ("dx", "dhx", "dcx", "dw")],
        case.tolerance + tolerance,
    )
