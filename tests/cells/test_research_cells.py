"""Means, heads, input-only gates and dropout, against the same equations in a PyTorch loop."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.cells import LayerNormLstm, MinGru, SLstm, layer_norm, tanh
from tests.support import problems, schedules
from tests.support.pieces import run_in_pieces, with_flags
from tests.support.problems import assert_close, assert_same_bits
from tests.support.research_cells import MIXED_CELLS, READY_CELLS, loop_results, research_problem

CELLS = READY_CELLS + MIXED_CELLS


@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_outputs_and_gradients_match_a_loop(cell):
    for seed in range(5):
        problem = research_problem(cell, seed)
        assert_close(problem.run(), loop_results(problem, False), 1e-12, problem)
        found = problem.vjp()[0], problems.gradients(problem)
        assert_close(found, loop_results(problem, True), 1e-11, problem)


@pytest.mark.parametrize("cell", READY_CELLS, ids=repr)
def test_float32_matches_the_reference_and_the_loop(cell):
    for seed in range(8, 12):
        problem = research_problem(cell, seed, "float32")
        assert_close(problem.run(), problem.expected(), 2e-5, problem)
        assert_close(problems.gradients(problem), loop_results(problem, True)[1], 1e-4, problem)


@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_a_row_keeps_its_bits_on_any_threads_and_in_pieces(cell):
    for seed, split in enumerate([(1, 1, 3), (2, 2, 2), (1, 1, 2, 1)], start=20):
        problem, flags = with_flags(research_problem(cell, seed))
        expected = run_in_pieces(problem, **flags), problems.gradients(problem, **flags)
        with schedules.forced_split(*split):
            problem = schedules.renewed(problem)
            found = problem.run(**flags), problems.gradients(problem, **flags)
        assert_same_bits((found[0], found[1][:2]), (expected[0], expected[1][:2]), problem)
        assert_close(found[1], expected[1], 1e-12, problem)


@pytest.mark.parametrize(
    ("heads", "size"), [(40, 1), (9, 4), (5, 8), (3, 16), (4, 24), (2, 48), (2, 150), (2, 272)]
)
def test_heads_of_any_size_equal_a_dense_matrix_of_blocks(heads, size):
    net, rng = rp.Network(SLstm(heads=heads), 5, heads * size, seed=0), np.random.default_rng(0)
    (weights,), x = net.weights, rng.standard_normal((6, 9, 5))
    assert weights["iter"].shape == (size, 4, heads * size)
    is_inside = np.kron(np.eye(heads), np.ones((size, size)))[:, None]
    blocks = np.tile(weights["iter"], (heads, 1, 1)) * is_inside
    dense = rp.Network(SLstm(), 5, heads * size, weights=[weights | {"iter": blocks}])
    assert_same_bits(net(x), dense(x))
    # A block of units that two heads share reads the rows of both.
    assert size * heads < 48 or (heads == 2 and size % 16) or net.packed_size < dense.packed_size
    ours, theirs = (problems.gradients(problems.Problem(each, x)) for each in (net, dense))
    theirs[3][0]["iter"] = (theirs[3][0]["iter"] * is_inside).reshape(heads, size, 4, -1).sum(0)
    assert_close(ours, theirs, 1e-5)
    for dtype in ("int8", "int16"):
        # By itself `quantize` would pick the type of the product with x by each one's work.
        pair = (
            each._with_model(each._model.with_dtypes("float32", dtype)) for each in (net, dense)
        )
        assert_close(*(each(x) for each in pair), 1e-6)
    for dtype in ("bfloat16", "float16"):
        assert_same_bits(net.astype(dtype)(x), dense.astype(dtype)(x))


@pytest.mark.parametrize(("pairs", "integers"), [("avx512_bf16", "neon_dot"), ("avx512_amx",) * 2])
def test_heads_with_products_of_pairs_and_of_four_bytes(pairs, integers):
    x = np.random.default_rng(0).standard_normal((3, 6, 5))
    exact = rp.Network(SLstm(heads=3), 5, 168, seed=0)
    net = rp.Network(SLstm(heads=3), 5, 168, seed=0, fpmath="bf16")
    with schedules.geometry(pairs):
        found = problems.gradients(problems.Problem(net, x))
    with schedules.geometry(integers):
        found = found, exact.quantize()(x)
    assert_close(found, (problems.gradients(problems.Problem(exact, x)), exact(x)), 0.03)


@pytest.mark.parametrize("cell", READY_CELLS, ids=repr)
def test_streams_narrow_weights_and_files(cell, tmp_path):
    x = np.random.default_rng(0).standard_normal((6, 3, 21))
    exact = rp.Network(cell, 21, 21, 2, seed=0)
    for net, tolerance in (
        (exact, 0),
        (exact.quantize(dtype="int16"), 2e-3),
        (exact.astype("float16"), 1e-2),
        (exact.astype("bfloat16"), 5e-2),
        (exact.quantize(), 1e-1),
    ):
        stream = net.stream(3)
        assert_same_bits((np.stack([stream.step(frame) for frame in x]), stream.state), net(x))
        assert_close(net(x), exact(x), tolerance)
        net.save(tmp_path / "net.npz")
        loaded = rp.load(tmp_path / "net.npz")
        assert loaded.desc.cell == cell
        assert_same_bits(loaded(x), net(x))
        assert_same_bits(pickle.loads(pickle.dumps(stream)).step(x), stream.step(x))


@pytest.mark.parametrize("dtype", ["int8", "int16", "float16", "bfloat16"])
@pytest.mark.parametrize("cell", READY_CELLS, ids=repr)
def test_narrow_weights_in_any_direction_with_lengths_and_flags(cell, dtype):
    for seed in range(30, 33):
        problem = research_problem(cell, seed, "float32")
        net = problem.net.quantize(dtype=dtype) if "int" in dtype else problem.net.astype(dtype)
        problem = replace(problem, net=net)
        # The reference has the rounded weights, but does not round the rows that integers multiply.
        tolerance = {"int8": 0.1, "int16": 1e-3}.get(dtype, 2e-5)
        assert_close(problem.run(), problem.expected(), tolerance, problem)
        problem, flags = with_flags(problem)
        assert_same_bits(problem.run(**flags), run_in_pieces(problem, **flags), problem)


class NormalisedInReverse(rp.cells.Cell):
    gates = ("total",)

    def equations(self, step):
        h = tanh(*step.sums(step.h))
        return layer_norm(h)[0] if step.reverse else h


def test_one_direction_alone_may_take_means():
    net = rp.Network(
        NormalisedInReverse(), 3, 37, 2, direction="bi_concat", dtype="float64", seed=0
    )
    problem = problems.Problem(net, np.random.default_rng(0).standard_normal((4, 3, 3)))
    with schedules.forced_split(1, 1, 3):
        found = problem.vjp()[0], problems.gradients(problem)
    assert_close(found, loop_results(problem, True), 1e-11)


@pytest.mark.parametrize(("size", "dtype"), [(16, "float32"), (48, "float32"), (8, "float64")])
def test_a_nan_stays_in_a_head_of_whole_blocks(size, dtype):
    net = rp.Network(SLstm(heads=3), 2, 3 * size, dtype=dtype, seed=0)
    state = np.ones((4, 1, 3 * size))
    state[0, 0, size] = np.nan
    y, _ = net(np.ones((4, 2)), tuple(state))
    assert (np.isnan(y) == (np.arange(3 * size) // size == 1)).all()


class _Headed(rp.cells.Cell):
    """It keeps an infinity, where sLSTM makes a NaN of it."""

    gates = ("total",)

    def equations(self, step):
        return step.sums(step.h, heads=8)[0]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["float32", "int8", "int16"])
def test_a_nan_crosses_heads_only_as_in_a_block_diagonal_matmul_and_spoils_no_number(dtype, bad):
    torch = pytest.importorskip("torch")
    net, x = rp.Network(_Headed(), 2, 40, seed=0), np.ones((3, 2, 2))
    net = net if dtype == "float32" else net.quantize(dtype=dtype)
    clean = np.full((1, 2, 40), 0.5)
    state, is_its_head = clean.copy(), np.arange(40) // 5 == 1
    state[0, 0, 7] = bad
    blocks = torch.tensor(net.weights[0]["iter"][:, 0]).split(5, 1)
    theirs = torch.tensor(state[0], dtype=torch.float32) @ torch.block_diag(*blocks)
    passes = [[net(x, s)[0] for s in (state, clean)]]
    if dtype == "float32":  # the same value in a gradient
        pullback = net.vjp(x, clean)[1]
        passes += [[pullback(np.ones((3, 2, 40)), s).state for s in (state, clean)]]
    for found, expected in passes:
        is_finite = np.isfinite(found)
        assert not is_finite[:, 0, is_its_head].any()
        assert is_finite[:, theirs.isfinite().numpy()].all()
        assert np.array_equal(found[is_finite], expected[is_finite])
        assert np.isnan(found[..., ~is_its_head][~is_finite[..., ~is_its_head]]).all()


def test_a_cell_with_no_product_has_no_recurrent_weights():
    assert rp.RnnDesc(MinGru(), 3, 5).weight_shapes(0) == {"layer": (3, 2, 5), "bias": (2, 5)}


def test_vectors_start_from_their_init():
    (weights,) = rp.Network(LayerNormLstm(), 3, 5).weights
    assert (weights["input_gain"] == 1).all() and not weights["shift"].any()
    assert weights["bias"].std() > 0


class Masks(rp.cells.Cell):
    """Its states are its dropout masks."""

    gates = ("unused",)
    states = ("each_step", "again", "each_row")

    def equations(self, step):
        step.inputs()
        return step.dropout(1, 0.25), step.dropout(1, 0.25), step.dropout(1, 0.25, per_step=False)


def test_masks_are_independent_and_only_in_training():
    net, x = rp.Network(Masks(), 1, 500, direction="bi_concat"), np.zeros((8, 10, 1))
    assert (net(x)[0] == 1).all()
    (y, states), _ = net.vjp(x, seed=1)
    assert set(np.unique(y)) == {0, np.float32(4 / 3)}
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.01)
    shorter = net.vjp(x[:3], seed=1)[0][1]
    assert np.array_equal(states[2], shorter[2])
    pairs = [(y[0], y[1]), (y[:, 0], y[:, 1]), (y[..., :500], y[..., 500:]), states[:2], states[1:]]
    for first, second in [*pairs, (y, net.vjp(x, seed=2)[0][0])]:
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.05


def test_slstm_survives_huge_gates():
    net = rp.Network(SLstm(), 2, 20, seed=0)
    (y, _), pullback = net.vjp(1e3 * np.random.default_rng(0).standard_normal((30, 4, 2)))
    assert np.abs(y).max() <= 1 and np.isfinite(pullback(y).x).all()
