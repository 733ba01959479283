"""`data_dtype="bfloat16"` is the float32 primitive between a widening and a rounding."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import rnnprims as rp
from tests.support.pieces import with_flags
from tests.support.problems import assert_close, assert_same_bits, leaves, random_problem, tree_map
from tests.support.schedules import SPLITS, forced_split


def with_h(state, change):
    if isinstance(state, tuple):
        return change(state[0]), *state[1:]
    return None if state is None else change(state)


def run_forward(pd, problem, x, state, **keywords):
    packed = rp.reorder(problem.net.weights, pd.weights_layout)
    keywords |= {"lengths": problem.lengths, "attention": problem.attention}
    return packed, rp.Primitive(pd)(packed, x, state, **keywords)


def both_passes(desc, problem, x, state, apart=False, **keywords):
    """The outputs of inference and of training, and the gradients."""
    _, inferred = run_forward(rp.PrimitiveDesc(desc), problem, x, state, **keywords)
    if desc.weights_dtype:
        return [(inferred.y, inferred.state)], None
    pd = rp.PrimitiveDesc(desc, "forward_training")
    packed, result = run_forward(pd, problem, x, state, seed=problem.seed, **keywords)
    outputs = [(each.y, each.state) for each in (inferred, result)]
    rng, backward = np.random.default_rng(problem.seed), rp.Primitive(pd.backward())
    slopes = tree_map(lambda a: rng.standard_normal(a.shape, np.float32), outputs[1])
    found = backward(packed, x, result, *slopes, "data" if apart else "both")
    if apart:
        found.weights = backward(packed, x, result, wrt="weights", gates=found.gates).weights
    return outputs, (found.x, found.state, found.attention, found.weights)


def check(problem, placed=lambda array: array, options=None, **keywords):
    """`options` are the descriptor's, and `keywords` the calls'."""
    steps, batch = problem.sizes
    wide = replace(problem.net.desc, steps=steps, batch=batch, **options or {})
    x, state = problem.x.astype(bfloat16), with_h(problem.state, bfloat16)
    if "batch_sizes" in keywords:
        x = x[np.arange(batch) < keywords["batch_sizes"][:, None]]
    given = np.float32(x), with_h(state, np.float32)
    expected, gradients = both_passes(wide, problem, *given, **keywords)
    narrow, given = replace(wide, data_dtype="bfloat16"), tree_map(placed, (x, state))
    found, narrow_gradients = both_passes(narrow, problem, *given, problem.seed % 2, **keywords)
    assert_same_bits(narrow_gradients, gradients, problem)
    for (y, final), (wide_y, wide_final) in zip(found, expected, strict=True):
        assert y.dtype == leaves(final)[0].dtype == bfloat16
        assert_same_bits(final, with_h(wide_final, bfloat16), problem)
        if wide.direction == "bi_sum":  # the first direction is rounded before the sum is
            assert_close(np.float32(y), wide_y, 2**-7, problem)
        else:
            assert_same_bits(y, wide_y.astype(bfloat16), problem)


@pytest.fixture(params=["strict", "bf16"])
def fpmath(request, monkeypatch):
    if request.param == "bf16":
        monkeypatch.setenv("RNNPRIMS_ISA", "avx512_bf16")
    return {"fpmath": request.param}


@pytest.mark.posix
def test_results_are_rounded_once_and_gradients_keep_their_bits(fpmath):
    from tests.support.guards import Guards

    guards = Guards(np.random.default_rng(0))
    for seed in range(20):
        check(random_problem(seed), guards.sealed_copy, fpmath)


def test_with_resets_a_mask_or_packed_input_on_any_threads(fpmath):
    for seed, split in enumerate(SPLITS, start=20):
        problem, keywords = with_flags(random_problem(seed, batch_first=False))
        if seed % 3 == 0:
            (steps, batch), problem.lengths = problem.sizes, None
            keywords["batch_sizes"] = np.linspace(batch, 1, steps).astype(int)
        with forced_split(*split):
            check(problem, options=fpmath, **keywords)


def test_with_16_bit_weights_in_either_layer(fpmath):
    other = "float16" if fpmath["fpmath"] == "strict" else "float32"
    for seed in range(8):
        problem = random_problem(seed, cells=[rp.cells.Gru()])
        dtypes = (("bfloat16", other) * 3)[seed % 2 :][: problem.net.desc.num_layers]
        check(problem, options=fpmath | {"weights_dtype": dtypes})


def test_a_cell_that_reads_x_and_an_input_of_several_tiles():
    for cell, width, hidden in ((rp.cells.Sru(), 37, 37), (rp.cells.Lstm(), 601, 5)):
        problem = random_problem(0)
        problem.net = rp.Network(cell, width, hidden, 2, seed=0)
        problem.x = problem.rng.standard_normal((5, 3, width), np.float32)
        problem.state = problem.lengths = problem.attention = None
        check(problem)


def test_strided_input_and_an_ldnc_state_that_is_replaced_in_place():
    net, rng = rp.LSTM(5, 7, 2, direction="bi_concat", seed=0), np.random.default_rng(0)
    pd = rp.PrimitiveDesc(replace(net.desc, steps=4, batch=3, data_dtype="bfloat16"))
    x = rng.standard_normal((4, 3, 10)).astype(bfloat16)[..., ::2]
    state = with_h(tuple(rng.standard_normal((2, 2, 2, 3, 7), np.float32)), bfloat16)
    y, final = net(x, tuple(s.reshape(4, 3, 7) for s in state))
    out = np.empty(y.shape, bfloat16)
    rp.Primitive(pd)(rp.reorder(net.weights, pd.weights_layout), x, state, out=out, state_out=state)
    found = out, [s.reshape(4, 3, 7) for s in state]
    assert_same_bits(found, (y.astype(bfloat16), with_h(final, bfloat16)))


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
