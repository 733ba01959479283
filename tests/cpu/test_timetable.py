"""`resets` and `mask`, against the pieces of each row run apart."""

from dataclasses import replace

import numpy as np
import pytest

import rnnprims as rp
from tests.support import problems, schedules
from tests.support.pieces import gradients_in_pieces, run_in_pieces, with_flags


@pytest.mark.parametrize("seed", range(40))
def test_a_row_has_the_bits_of_its_pieces(seed):
    problem, flags = with_flags(problems.random_problem(seed))
    problems.assert_same_bits(problem.run(**flags), run_in_pieces(problem, **flags), problem)


@pytest.mark.parametrize("seed", range(40, 64))
def test_no_gradient_crosses_a_reset_or_comes_from_a_skipped_step(seed):
    problem, flags = with_flags(problems.random_problem(seed, "float64", dropout=0))
    expected = gradients_in_pieces(problem, **flags)
    problems.assert_close(problems.gradients(problem, **flags), expected, 1e-12, problem)


@pytest.mark.parametrize("split", schedules.SPLITS, ids=str)
def test_every_split_gives_the_same_bits(split):
    for seed in (3, 8, 21):
        problem, flags = with_flags(problems.random_problem(seed + sum(split)))
        expected = problem.run(**flags), problems.gradients(problem, **flags)[:2]
        with schedules.forced_split(*split):
            problem = schedules.renewed(problem)
            found = problem.run(**flags), problems.gradients(problem, **flags)[:2]
        problems.assert_same_bits(found, expected, problem)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_integer_weights_take_both(dtype):
    problem, flags = with_flags(problems.random_problem(5, skip_input=False))
    problem.net = problem.net.quantize(dtype=dtype)
    problems.assert_close(problem.run(**flags), run_in_pieces(problem, **flags), 0)


def test_flags_that_change_nothing_keep_the_dropout_masks():
    net, none = rp.GRU(2, 9, 3, dropout=0.4, direction="bi_concat"), np.zeros((6, 3), bool)
    problem = problems.Problem(net, np.ones((6, 3, 2)))
    problems.assert_same_bits(problem.vjp(resets=none, mask=~none)[0], problem.vjp()[0])


def test_packed_input_equals_padded_input():
    rng = np.random.default_rng(0)
    net, lengths = rp.LSTM(3, 7, 2, direction="bi_concat", seed=0), np.array([9, 9, 4, 1])
    x, present = rng.standard_normal((9, 4, 3)), np.arange(9)[:, None] < lengths
    flags = {"resets": rng.random((9, 4)) < 0.3, "mask": rng.random((9, 4)) < 0.6}
    (y, state), pullback = net.vjp(x, lengths=lengths, **flags)
    packed, packed_pullback = net.vjp(x[present], batch_sizes=present.sum(1), **flags)
    problems.assert_same_bits(packed, (y[present], state))
    problems.assert_same_bits(packed_pullback(y[present]).x, pullback(y).x[present])


def test_a_single_sequence_takes_flags_of_one_axis():
    net, x = rp.GRU(3, 5, seed=0), np.random.default_rng(0).standard_normal((4, 3))
    y, h = net(x, resets=[False, False, True, False])
    problems.assert_same_bits((y[:2], (y[2:], h)), (net(x[:2])[0], net(x[2:])))


def test_the_output_is_flipped_within_the_length_whatever_the_mask():
    net, x = rp.GRU(3, 5, seed=0), np.random.default_rng(0).standard_normal((5, 1, 3))
    flipped = rp.GRU(3, 5, weights=net.weights, flip_output=True)
    given = {"lengths": [4], "mask": np.array([[0], [1], [1], [0], [1]], bool)}
    problems.assert_same_bits(flipped(x, **given)[0][:4], net(x, **given)[0][3::-1])


@pytest.mark.parametrize("name", ["resets", "mask"])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.ones((2, 4), bool), r"shape \(4, 2\), found \(2, 4\)"),
        (np.ones((4, 2)), "dtype bool, found float64"),
        (True, r"shape \(4, 2\)"),
    ],
)
def test_wrong_flags_are_named(name, value, message):
    net = rp.GRU(3, 5, batch_first=True)
    for call in (net, net.vjp):
        with pytest.raises((TypeError, ValueError), match=f"{name}: expected {message}"):
            call(np.zeros((2, 4, 3)), **{name: value})


@pytest.mark.parametrize("sizes", [(4, 0), (0, 3)])
@pytest.mark.parametrize("name", ["resets", "mask"])
def test_an_empty_call_reads_nothing_from_its_scratchpad(name, sizes):
    net, x = rp.LSTM(3, 5, direction="bi_sum", seed=0), np.zeros((*sizes, 3), np.float32)
    pd = rp.PrimitiveDesc(replace(net.desc, steps=4, batch=3), "forward_training")
    packed = rp.reorder(net.weights, pd.weights_layout)
    dirty = np.full(pd.scratchpad_size + pd.backward().scratchpad_size, 0x7F, np.uint8)
    result = rp.Primitive(pd)(packed, x, scratchpad=dirty, **{name: np.ones(sizes, bool)})
    found = rp.Primitive(pd.backward())(packed, x, result, result.y, scratchpad=dirty)
    assert result.y.shape == (*sizes, 5)
    assert not any(each.any() for each in problems.leaves((result.state, found.weights)))
