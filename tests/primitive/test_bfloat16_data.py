"""`data_dtype="bfloat16"` is the float32 primitive between a widening and a rounding."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import rnnprims as rp
from tests.support.problems import assert_close, assert_same_bits, leaves, random_problem, tree_map


def with_h(state, change):
    if isinstance(state, tuple):
        return change(state[0]), *state[1:]
    return None if state is None else change(state)


def both_passes(desc, problem, x, state):
    """The outputs of inference and of training, and the gradients."""
    outputs, weights = [], problem.net.weights
    for kind, seed in (("forward_inference", None), ("forward_training", problem.seed)):
        pd = rp.PrimitiveDesc(desc, kind)
        packed = rp.reorder(weights, pd.weights_layout)
        result = rp.Primitive(pd)(
            packed, x, state, problem.lengths, attention=problem.attention, seed=seed
        )
        outputs.append((result.y, result.state))
    rng = np.random.default_rng(problem.seed)
    slopes = tree_map(lambda a: rng.standard_normal(a.shape, np.float32), outputs[1])
    found = rp.Primitive(pd.backward())(packed, x, result, *slopes)
    return outputs, (found.x, found.state, found.attention, found.weights)


def check(problem, fpmath="strict", placed=lambda array: array):
    steps, batch = problem.sizes
    wide = replace(problem.net.desc, steps=steps, batch=batch, fpmath=fpmath)
    x, state = problem.x.astype(bfloat16), with_h(problem.state, bfloat16)
    expected, gradients = both_passes(wide, problem, np.float32(x), with_h(state, np.float32))
    narrow = replace(wide, data_dtype="bfloat16")
    found, narrow_gradients = both_passes(narrow, problem, placed(x), tree_map(placed, state))
    assert_same_bits(narrow_gradients, gradients, problem)
    for (y, final), (wide_y, wide_final) in zip(found, expected, strict=True):
        assert y.dtype == leaves(final)[0].dtype == bfloat16
        assert_same_bits(final, with_h(wide_final, bfloat16), problem)
        if wide.direction == "bi_sum":  # the first direction is rounded before the sum is
            assert_close(np.float32(y), wide_y, 2**-7, problem)
        else:
            assert_same_bits(y, wide_y.astype(bfloat16), problem)


@pytest.mark.posix
@pytest.mark.parametrize("fpmath", ["strict", "bf16"])
def test_results_are_rounded_once_and_gradients_keep_their_bits(fpmath, monkeypatch):
    from tests.support.guards import Guards

    if fpmath == "bf16":
        monkeypatch.setenv("RNNPRIMS_ISA", "avx512_bf16")
    guards = Guards(np.random.default_rng(0))
    for seed in range(40):
        check(random_problem(seed), fpmath, guards.sealed_copy)


def test_a_cell_that_reads_x_and_an_input_of_several_tiles():
    for cell, width, hidden in ((rp.cells.Sru(), 37, 37), (rp.cells.Lstm(), 601, 5)):
        problem = random_problem(0)
        problem.net = rp.Network(cell, width, hidden, 2, seed=0)
        problem.x = problem.rng.standard_normal((5, 3, width), np.float32)
        problem.state = problem.lengths = problem.attention = None
        check(problem)


def test_other_types_are_refused_by_name():
    desc = rp.RnnDesc(rp.cells.Lstm(), 3, 4, data_dtype=bfloat16)
    assert pickle.loads(pickle.dumps(desc)) == desc != replace(desc, data_dtype="float32")
    pd, weights = rp.PrimitiveDesc(desc), rp.LSTM(3, 4).weights
    assert "bf16_float32" in str(pd)
    for dtype in (np.float32, np.float16, np.uint16, "V2"):
        with pytest.raises(TypeError, match=r"^x: expected dtype bfloat16"):
            rp.Primitive(pd)(rp.reorder(weights, pd.weights_layout), np.zeros((1, 1, 3), dtype))
    for wrong in ({"data_dtype": "float16"}, {"dtype": "float64"}, {"weights_dtype": "int8"}):
        with pytest.raises(ValueError, match=r"^data_dtype: expected"):
            replace(desc, **wrong)
