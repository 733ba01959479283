"""Cells with widths and dense layers agree with loops in PyTorch, and are lowered well."""

import numpy as np
import pytest

import rnnprims as rp
from rnnprims import cells
from rnnprims.conf.desc import programs_of
from tests.support import general_cells
from tests.support.general_cells import NAMED, RandomGraph, assert_agrees_with_the_loop
from tests.support.schedules import forced_split


def network(cell, **options):
    return rp.Network(cell, cell.input_size, cell.hidden_size, seed=1, **options)


@pytest.mark.parametrize("kind", NAMED)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-4)])
def test_values_and_gradients_are_the_loops(kind, dtype, tolerance):
    cell = kind()
    assert_agrees_with_the_loop(network(cell, dtype=dtype), cell, tolerance=tolerance)
    backwards = network(cell, dtype=dtype, direction="r2l")
    assert_agrees_with_the_loop(backwards, cell, 9, 13, ragged=True, tolerance=tolerance)


@pytest.mark.parametrize("seed", range(10))
def test_so_are_those_of_random_graphs(seed):
    cell = RandomGraph(seed)
    net = network(cell, dtype="float64")
    assert_agrees_with_the_loop(net, cell, 3 + seed % 5, 1 + seed, ragged=seed % 2)


@pytest.mark.parametrize("kind", NAMED)
@pytest.mark.parametrize("split", [{"groups": 2}, {"team": 2}, {"team": 3}])
def test_threads_may_share_rows_or_units(kind, split):
    cell = kind()
    with forced_split(**split):
        assert_agrees_with_the_loop(network(cell, dtype="float64"), cell, 70, 6, ragged=True)


@pytest.mark.parametrize("kind", NAMED)
def test_a_row_has_the_same_bits_in_any_batch(kind):
    net, rng = network(kind()), np.random.default_rng(0)
    widths = {"action": (3,), "noise": (6,), "pace": ()}
    names = programs_of(net.desc)[0].side_inputs
    sides = {name: rng.standard_normal((6, 11, *widths[name])) for name in names}
    x = rng.standard_normal((6, 11, 5))
    together, _ = net(x, **sides)
    alone, _ = net(x[:, 4:5], **{name: side[:, 4:5] for name, side in sides.items()})
    for a, b in zip(*map(general_cells.listed, (together, alone)), strict=True):
        np.testing.assert_array_equal(a[:, 4:5], b)


def test_an_lstm_of_dense_layers_is_lowered_to_the_stock_ones_stage():
    (program,) = programs_of(network(general_cells.DenseLstm()).desc)
    (stage,) = program.stages
    gates = program.parts[stage.target]
    assert (stage.operand, gates.kind, gates.slots) == (None, "input", 4)
    assert all(gates.bias_origins)
    assert program.interface.y_is_h


def test_a_product_on_x_is_hoisted_out_of_a_cat():
    (program,) = programs_of(network(general_cells.WorldModel()).desc)
    assert [origin.name for part in program.parts for origin in part.of_x] == ["encoder"]
    assert program.find_part("x") is None


@pytest.mark.parametrize(
    ("width", "is_mixed", "what"),
    [(100_000, False, "cuts"), (600, False, "pieces of states"), (300, True, "products")],
)
def test_a_state_cut_into_too_many_pieces_is_refused(width, is_mixed, what):
    class Shift(cells.Cell):
        def equations(self, step):
            _, kept = cells.split(step.h, (1, width - 1))
            line = cells.cat(kept, step.x)
            return line + step.dense(step.h, width, "mix") if is_mixed else line

    with pytest.raises(cells.TraceError, match=rf"at most \d+ {what}"):
        rp.Network(Shift(), 1, width)


def test_a_mask_made_from_a_number_stays_the_same_when_a_cell_turns_general():
    class Zoneout(cells.Cell):
        gates = ("total",)

        def __init__(self, is_general):
            self.is_general = is_general

        def equations(self, step):
            h = cells.where(step.dropout(1, 0.5) > 0, cells.tanh(*step.sums(step.h)), step.h)
            if self.is_general:
                step.output(h)
            return h

    gated, x = rp.Network(Zoneout(False), 3, 9, seed=0), np.ones((4, 2, 3))
    general = rp.Network(Zoneout(True), 3, 9, weights=gated.weights)
    np.testing.assert_allclose(*(net.vjp(x, seed=1)[0][0] for net in (gated, general)), atol=1e-6)
