"""A training batch of very unequal lengths runs in groups of rows, each with its own steps."""

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.cells import Gru, Lstm, Rnn
from rnnprims.cuda import row_table
from tests.cuda.emulator.device import H100, DryDevice
from tests.cuda.parity import check_training, gradients_of, on_cuda, small_problem
from tests.support.problems import assert_close


@pytest.fixture
def group_sizes(monkeypatch):
    """Any saving is worth a group. Gives the (steps, rows) of those that have run."""
    seen, table = set(), row_table.SortedRows.table
    monkeypatch.setattr(row_table, "_WORTH_A_GROUP", 0)
    monkeypatch.setattr(
        row_table.SortedRows, "table", lambda r, t: seen.add((t, len(r.order))) or table(r, t)
    )
    return seen


@pytest.mark.in_turns
@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (Lstm(), {"direction": "bi_concat", "batch_first": True}),
        (Gru(attention=True), {"direction": "bi_sum"}),
        (Rnn(), {"direction": "r2l", "dropout": 0.4}),
    ],
    ids=str,
)
def test_groups_give_the_results_of_one_batch(cell, options, family, gpu, group_sizes):
    problem = small_problem(cell, 2, 2, steps=4, batch=6, ragged=False, **options)
    problem.lengths = np.array([0, 1, 3, 0, 1, 0])
    problem.x[~problem.is_real] = np.nan
    check_training(problem)
    assert group_sizes == {(4, 1), (1, 2), (0, 3)}


def test_groups_of_packed_input(gpu, group_sizes):
    problem, sizes = small_problem(Rnn(), 2, 2, batch=4, direction="bi_sum"), [4, 1, 1, 1]
    x, results = problem.rng.standard_normal((7, 3), np.float32), []
    for net in problem.net, on_cuda(problem).net:
        outputs, pullback = net.vjp(x, problem.state, batch_sizes=sizes)
        results.append((outputs, gradients_of(pullback(*outputs))))
    assert_close(*results[::-1], 1e-5)
    assert group_sizes == {(4, 1), (1, 3)}


def test_memory_follows_the_sum_of_the_lengths(use_device, monkeypatch):
    device, sizes = use_device(DryDevice(H100)), []
    allocate = device.allocate
    monkeypatch.setattr(device, "allocate", lambda n, s: sizes.append(n) or allocate(n, s))
    x, batch_sizes = np.zeros((4000 + 2 * 3999, 8), np.float32), [4000] * 2 + [1] * 3998
    (y, _), pullback = rp.LSTM(8, 128, engine="cuda").vjp(x, batch_sizes=batch_sizes)
    pullback(y)
    assert sum(sizes) < 200 << 20  # and T x N rows would take over 50 GB
