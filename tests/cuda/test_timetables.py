"""`resets` and `mask` give the CPU engine's results, with each family of kernels."""

import dataclasses

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.cells import Gru, LayerNormGru, Lstm, Rnn, Sru
from tests.cuda.parity import check_inference, check_training, gradients_of, narrowed, small_problem
from tests.support.pieces import run_in_pieces
from tests.support.problems import assert_close

pytestmark = pytest.mark.usefixtures("gpu")

# By row: resets at the first step, in the middle and at a skipped last step, and a row that never
# runs. Sorting by length changes their order.
RESETS = np.array([[1, 0, 0, 0], [0, 0, 1, 0], [0, 1, 0, 1], [0, 1, 0, 0]], bool).T
MASK = np.array([[1, 0, 1, 0], [1, 1, 1, 1], [0, 1, 1, 0], [0, 0, 0, 0]], bool).T


def flagged(cell, hidden=3, layers=1, ragged=False, **options):
    problem = small_problem(cell, hidden, layers, steps=4, batch=4, ragged=ragged, **options)
    problem.x[~MASK] = np.nan
    return problem, {"resets": RESETS, "mask": MASK}


@pytest.mark.in_turns
@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (Lstm(proj_size=2), {"direction": "bi_concat"}),
        (Gru(attention=True), {"direction": "r2l", "skip_input": True, "ragged": True}),
        (Rnn(), {"layers": 2, "direction": "bi_sum", "dropout": 0.4}),
    ],
    ids=repr,
)
def test_training(cell, options, family):
    problem, flags = flagged(cell, **options)
    check_training(problem, **flags)


@pytest.mark.parametrize(
    "cell", [LayerNormGru(recurrent_dropout=0.3, zoneout=0.2), Sru()], ids=repr
)
def test_postgemms_by_rows(cell):
    problem, flags = flagged(cell, direction="bi_sum", dtype="float64")
    check_training(problem, **flags)


@pytest.mark.smoke
def test_a_stack_in_chunks_of_time_equals_its_pieces(family, monkeypatch):
    monkeypatch.setattr("rnnprims.conf.blocking.chunk_rows", lambda desc, *_: 2 * desc.batch)
    problem, flags = flagged(Lstm(), 2, 2, direction="bi_concat", merge="last_layer")
    found = dataclasses.replace(problem, net=problem.net.to("cuda")).run(**flags)
    assert_close(found, run_in_pieces(problem, **flags), 1e-5)


@pytest.mark.parametrize("name", ["resets", "mask"])
def test_either_alone_with_narrow_weights(name):
    problem = small_problem(Rnn(), 3, 2, steps=4, batch=4)
    flags = {name: {"resets": RESETS, "mask": MASK}[name]}
    check_inference(narrowed(problem, ["int8", "float16"]), **flags)


def test_packed_rows():
    net, sizes = rp.GRU(3, 2, direction="bi_concat", seed=0), [4, 4, 3, 2]
    x, dy = (np.random.default_rng(0).standard_normal((13, width)) for width in (3, 4))
    results = []
    for engine in ("cuda", "cpu"):
        outputs, pullback = net.to(engine).vjp(x, batch_sizes=sizes, resets=RESETS, mask=MASK)
        results.append((outputs, gradients_of(pullback(dy))))
    assert_close(*results, 1e-5)


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (2, 0)])
def test_empty_input(steps, batch):
    problem = small_problem(Lstm(), steps=steps, batch=batch, ragged=False)
    check_training(problem, resets=np.ones((steps, batch), bool))
