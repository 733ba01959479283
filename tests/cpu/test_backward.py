from dataclasses import replace

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.conf.blocking import GRADIENT_KC, GRADIENT_NC
from tests.support.isolation import isolated
from tests.support.problems import (
    CELLS,
    Problem,
    assert_close,
    assert_same_bits,
    check_backward,
    gradients,
    random_problem,
    tree_map,
)
from tests.support.schedules import GEOMETRIES, SPLITS, forced_split, geometry, renewed
from tests.support.user_cells import CarriesInReverse

WIDE = 8 * GRADIENT_NC  # float64 values in the width of a tile


def problem_of(net, steps, batch):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((steps, batch, net.desc.input_size))
    return Problem(net, x, lengths=rng.integers(steps - 1, steps + 1, batch), rng=rng)


def problems_across_tiles():
    """More rows, columns and lines than one tile of the whole-sequence GEMMs holds."""
    options = {"dtype": "float64", "seed": 0, "direction": "bi_concat"}
    yield problem_of(rp.LSTM(WIDE + 3, WIDE + 9, peephole=True, **options), 4, GRADIENT_KC // 3)
    yield problem_of(rp.GRU(WIDE + 1, WIDE + 1, skip_input=True, **options), 3, GRADIENT_KC // 2)
    yield problem_of(rp.GRU(3, 9, 2, **options), 7, GRADIENT_KC // 2)
    yield problem_of(rp.LSTM(2, 2 * GRADIENT_KC + 9, proj_size=5, **options), 2, 3)
    for rows in (GRADIENT_KC - 1, GRADIENT_KC, GRADIENT_KC + 1):
        problem = problem_of(rp.RNN(3, 5, **options), 1, rows)
        problem.lengths = None
        yield problem


@pytest.mark.parametrize("name", GEOMETRIES)
def test_random_gradients_match_the_references_slopes(name):
    first = 1000 * GEOMETRIES.index(name)
    with geometry(name):
        for index, cell in enumerate(CELLS):
            check_backward(random_problem(first + index, "float64", [cell]))


def test_gradients_match_across_tiles():
    for problem in problems_across_tiles():
        check_backward(problem)


def test_float32_gradients_match_float64():
    smooth = [cell for cell in CELLS if not cell.clip]  # rounding can take a value over a corner
    for seed in range(25):
        problem = random_problem(seed, cells=smooth)
        exact = renewed(problem)
        exact.net = problem.net.astype("float64")
        assert_close(gradients(problem), gradients(exact), 2e-5, problem)


@isolated
def test_every_split_gives_the_gradients_of_one_thread():
    long = problem_of(
        rp.LSTM(5, 45, 2, peephole=True, proj_size=41, dtype="float64", seed=0), 300, 3
    )
    problems = [long, *problems_across_tiles(), *(random_problem(s, "float64") for s in range(10))]
    for problem in problems:
        with forced_split():
            expected = gradients(problem)
        for split in (split for split in SPLITS if len(split) == 3):  # training has no pipeline
            with forced_split(*split):
                found = gradients(renewed(problem))
            assert_same_bits(found[:-1], expected[:-1], (split, problem))
            # Groups of rows change the order in which a weight's gradient is summed.
            assert_close(found[-1], expected[-1], 1e-12 * (split[1] > 1), (split, problem))


@pytest.mark.parametrize("cell", [CELLS[3], rp.cells.LayerNormLstm()], ids=repr)
def test_vector_gradients_of_several_runs_of_steps_wait_for_a_later_weights_pass(cell):
    net = rp.Network(cell, 3, 17, 2, dtype="float64", seed=0)
    problem = problem_of(net, 130, 9)
    problem.lengths = np.array([65, 130, 0, 64, 1, 129, 128, 63, 130])
    if cell is CELLS[3]:  # the other is too steep for slopes over so many steps
        check_backward(problem)
    with forced_split():  # this machine's own split may have several groups of rows
        (y, _), pullback = renewed(problem).vjp()
        expected = pullback(y).weights
    for split in ((1, 1, 1), (1, 1, 3), (1, 4, 2)):
        with forced_split(*split):
            pd = rp.PrimitiveDesc(replace(net.desc, steps=130, batch=9), "forward_training")
            given = rp.reorder(net.weights, pd.weights_layout), problem.x
            given += (rp.Primitive(pd)(*given, lengths=problem.lengths),)
            backward = rp.Primitive(pd.backward())
            dirty = np.full(backward.pd.scratchpad_size, 0xFF, np.uint8)
            gates = backward(*given, y, wrt="data", scratchpad=dirty).gates
            backward(*given, -y, scratchpad=dirty)
            found = backward(*given, wrt="weights", gates=gates, scratchpad=dirty).weights
        assert_close(found, expected, 1e-12 * (split[1] > 1), split)


def test_the_thread_count_may_change_between_forward_and_backward():
    problem = problem_of(rp.GRU(32, 32, 2, direction="bi_sum", dtype="float64", seed=0), 30, 64)
    found = []
    for forward_threads, backward_threads in ((1, 1), (8, 1), (8, 3), (1, 8)):
        rp.set_num_threads(forward_threads)
        outputs, pullback = problem.vjp()
        rp.set_num_threads(backward_threads)
        grads = pullback(*tree_map(np.ones_like, outputs))
        found.append((grads.x, grads.state, grads.weights))
    assert_close(found[1:], found[:1] * 3, 1e-12)


def test_equations_may_read_h_in_one_direction_alone():
    net = rp.Network(CarriesInReverse(), 2, 3, direction="bi_sum", dtype="float64", seed=0)
    x = np.random.default_rng(0).standard_normal((4, 2, 2))
    (y, _), pullback = net.vjp(x)
    slope = (net(x + 1e-6)[0].sum() - net(x - 1e-6)[0].sum()) / 2e-6
    assert pullback(np.ones_like(y)).x.sum() == pytest.approx(slope, rel=1e-6)


@pytest.mark.slow
@isolated
def test_weight_gradients_over_a_million_rows_are_as_accurate_as_pytorchs():
    import torch

    from rnnprims.torch import LSTM

    torch.manual_seed(0)
    theirs, ours = torch.nn.LSTM(8, 16), LSTM(8, 16)
    ours.load_state_dict(theirs.state_dict())
    x, noise = torch.randn(1000, 1000, 8), torch.randn(1000, 1000, 16)

    def gradients_of(module, dtype=torch.float32):
        y, weights, dy = module(x.to(dtype))[0], [*module.parameters()], noise.to(dtype)
        of_noise = torch.autograd.grad(y, weights, dy, retain_graph=True)
        return of_noise + torch.autograd.grad(y, weights, torch.ones_like(dy))

    found = zip(gradients_of(ours), gradients_of(theirs), strict=True)
    for exact, (our, their) in zip(gradients_of(ours.double(), torch.float64), found, strict=True):
        assert (our - exact).norm() <= min((their - exact).norm(), 1e-6 * exact.norm())


@pytest.mark.parametrize("threads", [1, 3])
def test_gradients_that_are_summed_in_groups_of_blocks_equal_those_of_the_parts(threads):
    rp.set_num_threads(threads)
    net = rp.LSTM(19, 35, peephole=True, proj_size=21, dtype="float64", seed=0)
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((90, 103, 19)), rng.standard_normal((90, 103, 21))
    whole, *parts = (net.vjp(x[:, rows])[1](dy[:, rows]).weights for rows in np.s_[:, :50, 50:])
    assert_close(whole, tree_map(np.add, *parts), 1e-12)
