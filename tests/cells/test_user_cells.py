"""User-defined cells on the CPU, against their equations in plain NumPy."""

import copy
import pickle

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.cells import Cell, sigmoid, tanh, where
from rnnprims.cells.staging import MAX_NODES
from rnnprims.conf.desc import DIRECTIONS
from rnnprims.runtime import cache
from tests.support import problems
from tests.support.problems import assert_close, assert_same_bits
from tests.support.user_cells import USER_CELLS, Leaky, name_of, user_problem

X = np.random.default_rng(0).standard_normal((4, 2, 3)).astype(np.float32)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("cell", USER_CELLS, ids=name_of)
class TestInEveryDirection:
    def test_forward(self, cell, direction):
        for seed in range(4):
            seed += 100 * DIRECTIONS.index(direction)
            problems.check_forward(user_problem(cell, seed, direction=direction))

    def test_gradients_match_finite_differences(self, cell, direction):
        for seed in range(2):
            seed += 10 * DIRECTIONS.index(direction)
            problems.check_backward(user_problem(cell, seed, "float64", direction=direction))


def test_an_lstm_written_by_a_user_has_the_bits_of_the_built_in_one():
    class Mine(Cell):
        gates, states = ("i", "f", "g", "o"), ("h", "c")

        def equations(self, step):
            i, f, g, o = step.sums(step.h)
            c = sigmoid(f) * step.states[1] + sigmoid(i) * tanh(g)
            return sigmoid(o) * tanh(c), c

    built_in = rp.LSTM(3, 21, 2, seed=0)
    assert_same_bits(rp.Network(Mine(), 3, 21, 2, weights=built_in.weights)(X), built_in(X))


def pointwise(function, **keywords):
    """A network whose y is `function` of x."""

    class Pointwise(Cell):
        gates = ("x",)

        def equations(self, step):
            return function(step, step.split_sums(step.h)[0][0])

    return rp.Network(Pointwise(), 3, 3, skip_input=True, bias=False, **keywords)


def test_numpy_numbers_may_stand_on_either_side():
    two = np.float32(2)
    net = pointwise(lambda step, x: where(np.float64(0.5) < x, two * x - two, np.int64(3) / +x))
    assert_close(net(X)[0], np.where(X > 0.5, 2 * X - 2, 3 / X), 1e-6)


def test_a_constant_beyond_float32_is_infinite():
    net = pointwise(lambda step, x: rp.cells.clamp(x, -np.inf, 1e300))
    assert_same_bits(net(X)[0], X)


def test_the_second_direction_may_have_other_equations():
    net = pointwise(lambda step, x: -x if step.reverse else x, direction="bi_concat")
    assert_same_bits(net(X)[0], np.concatenate([X, -X], axis=2))


def test_a_state_may_be_a_constant():
    (y, _), pullback = pointwise(lambda step, x: 0.5).vjp(X)
    assert (y == 0.5).all()
    assert not any(leaf.any() for leaf in problems.leaves(pullback(y).weights))
    assert not pullback(y).x.any()


def test_a_graph_deeper_than_pythons_stack_runs():
    depth = MAX_NODES - 1

    def negate_often(step, x):
        for _ in range(depth):
            x = -x
        return x

    (y, _), pullback = pointwise(negate_often).vjp(X)
    assert_same_bits((y, pullback(X).x), ((-1) ** depth * X,) * 2)


def test_another_scalar_compiles_nothing():
    first = rp.Network(Leaky(0.5), 3, 4, seed=0)(X)[0]
    before = cache.compilations()
    assert not np.array_equal(rp.Network(Leaky(0.6), 3, 4, seed=0)(X)[0], first)
    assert cache.compilations() == before


def test_changing_a_cell_does_not_reach_its_networks():
    cell = Leaky(0.5)
    net, twin = (rp.Network(each, 3, 4, seed=0) for each in (cell, Leaky(0.5)))
    cell.rate, cell.gates, cell.states = 0.9, ("a", "b"), ("h",)
    state = twin(X)[1]
    for derive in (lambda n: n, copy.deepcopy, lambda n: n.quantize(), lambda n: n.to("cpu")):
        assert_same_bits(derive(net)(X, state), derive(twin)(X, state))


@pytest.mark.parametrize(
    "derive",
    [
        lambda net: net.astype("float64"),
        lambda net: net.quantize(X),
        lambda net: pickle.loads(pickle.dumps(net)),
    ],
)
def test_equations_that_have_changed_are_not_taken_for_the_old_ones(derive, monkeypatch):
    net = rp.Network(Leaky(), 3, 4, seed=0)
    expected = net(X)
    monkeypatch.setattr(Leaky, "equations", lambda self, step: step.sums(step.h) * 2)
    assert_same_bits(net(X, lengths=[4, 4]), expected)
    with pytest.raises(ValueError, match=r"cell: .* Leaky\(\) have changed"):
        derive(net)
