"""A small cell's one function gives the bits of the cell executor, which other tests hold right."""

import contextlib
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.conf import small
from rnnprims.conf.desc import interface_of, programs_of
from rnnprims.runtime import cache
from tests.support import general_cells, problems
from tests.support.guards import POISON
from tests.support.problems import assert_same_bits, gradients, leaves, tree_map
from tests.support.research_cells import READY_CELLS
from tests.support.schedules import forced_split, renewed
from tests.support.small_cells import IS_SMALL


def both_ways(run):
    """Whether the cell was small, after checking that this changes no bit."""
    answers = []

    def is_small(conf):
        answers.append(IS_SMALL(conf))
        return answers[-1]

    with mock.patch.object(small, "is_small", lambda conf: False):
        expected = run()
    with mock.patch.object(small, "is_small", is_small):
        # A product with zeros, which the cell executor skips, turns a -0 into 0.
        assert_same_bits(*(tree_map(lambda a: a + 0, found) for found in (run(), expected)))
    return any(answers)


def small_problem(seed, dtype="float32", cells=problems.CELLS):
    """The first from this seed on that is narrow enough."""
    found = (problems.random_problem(100 * seed + more, dtype, cells) for more in range(100))
    return next(problem for problem in found if problem.net.desc.hidden_size < 40)


def results(problem, **keywords):
    problem = renewed(problem)
    return problem.run(**keywords), gradients(problem, **keywords)


@pytest.mark.parametrize("seed", range(12))
def test_random_problems_keep_their_bits(seed):
    problem, rng = (
        small_problem(seed, "float32" if seed % 4 else "float64"),
        np.random.default_rng(0),
    )
    flags = {name: rng.random(problem.sizes) < 0.5 for name in ("resets", "mask")[: seed % 3]}
    assert both_ways(lambda: results(problem, **flags))


@pytest.mark.parametrize("cell", READY_CELLS[::3], ids=repr)
def test_so_do_cells_with_means_vectors_and_dropout(cell):
    x = np.random.default_rng(0).standard_normal((70, 7, 5)).astype("float32")
    problem = problems.Problem(rp.Network(cell, 5, 12, seed=0), x)
    both_ways(lambda: results(problem))


@pytest.mark.parametrize("kind", general_cells.NAMED)
def test_so_do_general_cells(kind):
    net, rng = rp.Network(kind(), 5, 7, seed=0, direction="r2l"), np.random.default_rng(0)
    names, widths = programs_of(net.desc)[0].side_inputs, interface_of(net.desc).side_input_sizes
    sides = {n: rng.random((70, 7, *[w][:w])) for n, w in zip(names, widths, strict=True)}
    x = rng.standard_normal((70, 7, 5))

    def run():
        outputs, pullback = (own := net.to("cpu")).vjp(x, **sides)
        found = pullback(*outputs)
        return own(x, **sides), outputs, found.x, found.state, found.side_inputs, found.weights

    assert both_ways(run)


def test_cells_that_differ_only_in_whether_y_is_h_do_not_share_a_function():
    class Sum(rp.cells.Cell):
        def __init__(self, y_is_h):
            self.y_is_h = y_is_h

        def equations(self, step):
            h = rp.cells.stop_gradient(step.h + step.x)
            step.output(*[h] * self.y_is_h, -step.x)
            return h

    x = np.random.default_rng(0).standard_normal((4, 3, 5)).astype("float32")
    with mock.patch.object(small, "is_small", IS_SMALL):
        np.testing.assert_array_equal(rp.Network(Sum(False), 5, 5)(x)[0], -x)
        np.testing.assert_array_equal(rp.Network(Sum(True), 5, 5)(x)[0][0], x.cumsum(0))


@pytest.mark.parametrize("isa", ["avx512", "neon", "portable"])
def test_so_do_the_tiles_of_other_instruction_sets(isa, monkeypatch):
    monkeypatch.setenv("RNNPRIMS_ISA", isa)
    x = np.random.default_rng(0).standard_normal((5, 7, 3)).astype("float32")
    problem = problems.Problem(rp.LSTM(3, 18, 2, seed=0), x)
    assert both_ways(lambda: results(problem))


@pytest.mark.parametrize("kind", [rp.LSTM, rp.GRU])
def test_so_do_two_rows_that_share_a_vector(kind):
    x = np.random.default_rng(0).standard_normal((3, 9, 3)).astype("float32")
    assert both_ways(lambda: kind(3, 4, seed=0)(x))


def test_backward_ignores_the_half_of_a_shared_vector_that_forward_never_wrote():
    net, x = rp.LSTM(3, 4, seed=0), np.random.default_rng(0).standard_normal((3, 9, 3), np.float32)

    def gradients_after(byte):
        pd = rp.PrimitiveDesc(replace(net.desc, steps=3, batch=9), "forward_training")
        packed = rp.reorder(net.weights, pd.weights_layout)
        result = rp.Primitive(pd)(packed, x, workspace=np.full(pd.workspace_size, byte, np.uint8))
        found = rp.Primitive(pd.backward())(packed, x, result, result.y)
        return found.x, found.state, found.weights

    with mock.patch.object(small, "is_small", lambda conf: conf.is_fwd):
        assert_same_bits(gradients_after(POISON), gradients_after(0))


@pytest.mark.parametrize(
    "split", [{}, {"groups": 2}, {"team": 2}, {"team": 2, "pipeline_steps": 2}]
)
def test_a_stack_goes_round_its_rings_on_any_threads(split):
    x = np.random.default_rng(0).standard_normal((131, 7, 3)).astype("float32")
    net = rp.LSTM(3, 25, 3, seed=0, direction="r2l")
    with forced_split(**split) if split else contextlib.nullcontext():
        assert both_ways(lambda: net.to("cpu")(x))


def test_a_new_width_of_x_compiles_nothing():
    with mock.patch.object(small, "is_small", IS_SMALL):
        rp.LSTM(3, 25)(np.ones((2, 1, 3), "float32"))
        before = cache.compilations()
        for width in 1, 40, 700:
            assert np.isfinite(leaves(rp.LSTM(width, 25, 2)(np.ones((9, 5, width))))[0]).all()
    assert cache.compilations() == before
