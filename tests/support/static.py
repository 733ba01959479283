"""Runs the static int8 scheme on either engine, and compares its codes."""

import dataclasses

import numpy as np

import rnnprims as rp
from tests.support import gold
from tests.support.problems import leaves


def run(desc, weights, *arguments, engine="cpu", **keywords):
    pd = rp.PrimitiveDesc(desc, engine=engine)
    result = rp.Primitive(pd)(rp.reorder(weights, pd.weights_layout), *arguments, **keywords)
    return result.y, result.state


def assert_same_codes(scheme, found, expected):
    """y and h are within one code, and nearly all exact. c stays in floating point."""
    (y, h, *c), (expected_y, expected_h, *expected_c) = leaves(found), leaves(expected)
    assert (y.dtype, h.dtype) == (scheme.output_dtype, scheme.state_dtype)
    errors = []
    for ours, theirs in ((y, expected_y), (h, expected_h)):
        assert ours.shape == theirs.shape
        codes_per_unit = 1 if ours.dtype == np.uint8 else scheme.data_scale
        errors += [*np.abs(ours.astype(float) - theirs).ravel() * codes_per_unit]
    exact = np.less(errors, 1e-3)
    assert max(errors) < 1.001
    assert exact.mean() >= 0.98
    gold.assert_close(c, expected_c, 1e-5 if exact.all() else 1 / scheme.data_scale)


def check_gold_case(case, engine="cpu"):
    scheme = rp.Quantization(**dataclasses.asdict(case.quantization))
    weights = [{key: np.float32(value) for key, value in cell.items()} for cell in case.weights]
    h, c = case.state
    state = h.astype(scheme.state_dtype), c.astype(np.float32)
    found = run(case.desc(quantization=scheme), weights, case.x, state, engine=engine)
    assert_same_codes(scheme, found, (case.y, case.final_state))
