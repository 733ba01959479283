"""Forward results: against the reference, and against themselves when only the schedule differs."""

from dataclasses import replace

import numpy as np
import pytest

import rnnprims as rp
from tests.support.isolation import isolated
from tests.support.problems import (
    Problem,
    assert_same_bits,
    check_forward,
    random_problem,
    tree_map,
)
from tests.support.schedules import GEOMETRIES, SPLITS, forced_split, geometry, renewed

PRECISIONS = ["float32", "float64", "bfloat16", "float16", "int8", "int16"]


def problem_in(precision, seed, **fixed):
    problem = random_problem(seed, "float64" if precision == "float64" else "float32", **fixed)
    net = (
        problem.net.quantize(dtype=precision)
        if "int" in precision
        else problem.net.astype(precision)
    )
    return replace(problem, net=net)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_random_problems_match_the_reference(name, dtype):
    first = 1000 * GEOMETRIES.index(name)
    with geometry(name):
        for seed in range(first, first + 30):
            check_forward(problem := random_problem(seed, dtype))
        assert rp.PrimitiveDesc(problem.net.desc).conf.target.name == name


@pytest.mark.parametrize("cell", [rp.cells.Lstm(), rp.cells.Gru(linear_before_reset=False)])
@pytest.mark.parametrize(("steps", "batch", "width", "hidden"), [(3, 230, 9, 40), (5, 9, 530, 400)])
def test_sizes_beyond_the_caches_match_the_reference(cell, steps, batch, width, hidden):
    x = np.random.default_rng(0).standard_normal((steps, batch, width), np.float32)
    check_forward(Problem(rp.Network(cell, width, hidden, 2, seed=0), x))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_row_has_the_same_bits_alone(precision):
    for seed in range(15):
        problem = problem_in(precision, seed, batch_first=False)
        y, state = problem.run()
        steps, batch = problem.sizes
        for row in problem.rng.permutation(batch)[:3]:
            length = steps if problem.lengths is None else problem.lengths[row]

            def alone(tree, stop=None, row=row):
                return tree_map(lambda array: array[:stop, row], tree)

            found = problem.net(
                alone(problem.x, length),
                alone(problem.state),
                attention=alone(problem.attention, length),
            )
            assert_same_bits(found, (alone(y, length), alone(state)), problem)


@isolated
def test_every_split_gives_the_bits_of_one_thread():
    for seed in range(3 * len(PRECISIONS)):
        problem = problem_in(PRECISIONS[seed % len(PRECISIONS)], seed)
        with forced_split():
            expected = problem.run()
        for split in SPLITS:
            with forced_split(*split):
                threaded = renewed(problem)
                for _ in range(3):  # the first call is over before the workers wake
                    assert_same_bits(threaded.run(), expected, (split, problem))


@isolated
def test_teams_and_relays_keep_in_step_through_long_sequences():
    """Long enough that every member takes part, and that the system interrupts some."""
    x = np.random.default_rng(0).standard_normal((600, 3, 20), np.float32)
    for net in (
        rp.LSTM(20, 85, 2, direction="bi_concat", proj_size=70, seed=0),
        rp.GRU(20, 85, 3, linear_before_reset=False, seed=0).quantize(),
        rp.LSTM(20, 85, 4, direction="bi_sum", merge="last_layer", seed=0),
    ):
        problem = Problem(net, x, lengths=np.array([590, 600, 7]))
        with forced_split():
            expected = problem.run()
        for split in SPLITS:
            with forced_split(*split):
                assert_same_bits(renewed(problem).run(), expected, split)


@pytest.mark.parametrize(("direction", "batch"), [("l2r", 1), ("bi_concat", 1), ("bi_concat", 24)])
def test_the_schedules_own_choices_give_the_same_bits(direction, batch):
    net = rp.LSTM(64, 96, 2, direction=direction, seed=0)
    x = np.random.default_rng(0).standard_normal((24, batch, 64), np.float32)
    rp.set_num_threads(1)
    expected = net(x)
    for threads in (2, 3, 8, 64):
        rp.set_num_threads(threads)
        for _ in range(40):  # a call's splits are tried in turn
            assert_same_bits(net(x), expected, threads)


def test_the_final_state_does_not_need_the_sequence():
    for seed in range(20):
        problem = random_problem(seed)
        y, state = problem.run(return_sequence=False)
        assert y is None
        assert_same_bits(state, problem.run()[1], problem)
