"""The CUDA engine computes what the CPU engine computes, with each family of kernels."""

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.cells import Gru, Lstm, Rnn
from rnnprims.conf import blocking
from rnnprims.conf import rnn as shared_conf
from rnnprims.cuda import conf, tiling
from tests.cuda.parity import (
    Odd,
    check_inference,
    check_training,
    gradients_of,
    on_cuda,
    small_problem,
)
from tests.support import tails
from tests.support.problems import CELLS, assert_close, assert_same_bits, leaves, tree_map
from tests.support.user_cells import CarriesInReverse

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.in_turns
@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_every_cell(cell, family):
    check_training(small_problem(cell))


def test_three_stages_and_states_with_equations_for_each_direction(family):
    check_training(small_problem(Odd(), direction="bi_concat"))


STACKS = [
    {"direction": "r2l", "batch_first": True, "bias": False},
    {"direction": "bi_concat", "dropout": 0.4},
    {"direction": "bi_sum", "dropout": 0.4, "skip_input": True, "ragged": False},
    {"direction": "bi_concat", "merge": "last_layer", "skip_input": True, "dtype": "float64"},
    {"direction": "bi_sum", "merge": "last_layer", "dropout": 0.4},
]


@pytest.mark.in_turns
@pytest.mark.parametrize("options", STACKS, ids=str)
def test_stacks_directions_and_dropout(options, family):
    problem = small_problem(Rnn(), 3, 3 if "bias" in options else 2, **options)
    check_inference(problem)
    check_training(problem)


def test_float64_with_two_stages_and_several_blocks_of_units(family):
    check_training(small_problem(Gru(linear_before_reset=False), 9, width=9, dtype="float64"))


@pytest.mark.smoke
def test_widths_beyond_one_line_that_leave_the_callers_rows_unaligned(family):
    check_training(small_problem(Lstm(peephole=True), 18, width=19, steps=2))


def test_each_direction_has_its_own_activations_and_scalars(family):
    slopes = [rp.cells.Activation("leaky_relu", alpha) for alpha in (0.1, 0.6)]
    for reverse in (slopes[1], "softsign"):
        cell = Rnn(activations=slopes[0], reverse_activations=reverse)
        check_inference(small_problem(cell, direction="bi_concat"))


def test_equations_that_read_h_in_one_direction_alone_have_the_right_slope():
    problem = small_problem(
        CarriesInReverse(), 2, direction="bi_sum", ragged=False, dtype="float64"
    )
    (y, _), pullback = on_cuda(problem).vjp()
    up, down = (problem.net(problem.x + step, problem.state)[0].sum() for step in (1e-6, -1e-6))
    assert pullback(np.ones_like(y)).x.sum() == pytest.approx((up - down) / 2e-6, rel=1e-6)


def test_attention_and_a_skipped_input_over_layers_and_directions():
    cell = Gru(attention=True, linear_before_reset=False)
    check_training(small_problem(cell, 3, 2, direction="bi_sum", skip_input=True))


@pytest.mark.parametrize("batch", [1, 41])
def test_one_row_and_many_tiles_of_rows(batch, family):
    check_training(small_problem(Rnn(), 4, steps=2, batch=batch, ragged=batch > 1))


def test_a_team_that_takes_several_tiles(use_family, monkeypatch):
    use_family("grid")
    monkeypatch.setattr(tiling.PersistentTiling, "groups", lambda *_: 2)
    check_training(small_problem(Rnn(), 4, steps=2, batch=41))


@pytest.mark.parametrize("persistent", ["block", "cluster", "grid"])
def test_weights_that_do_not_all_fit_in_registers(persistent, use_family, monkeypatch):
    use_family(persistent)
    choose = conf.persistent_tiling
    monkeypatch.setattr(
        conf, "persistent_tiling", lambda *a: choose(*a)._replace(register_vectors=1)
    )
    check_training(small_problem(Gru(linear_before_reset=False), 6))


def test_a_warp_of_lanes_for_each_unit(use_family, monkeypatch):
    use_family("step")
    monkeypatch.setattr(conf, "step_tiling", lambda sizes, batch: tiling.StepTiling(2, 32))
    check_training(small_problem(Rnn(), 6, steps=2))


def test_a_product_that_takes_each_lane_several_turns(family):
    check_training(small_problem(Rnn(), 70, steps=2, batch=1, ragged=False))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_large_tiles_and_split_k(dtype, monkeypatch):
    monkeypatch.setattr(conf, "layer_tile", lambda *_: blocking.LARGE)
    for module in (conf, blocking):  # the second sizes the scratchpad
        monkeypatch.setattr(module, "weight_gradient_tile", lambda *_: (blocking.LARGE, 3))
    check_training(small_problem(Rnn(), 4, width=5, steps=5, batch=4, dtype=dtype))


def test_gemms_with_more_lines_than_the_pipeline_has_stages(monkeypatch):
    monkeypatch.setattr(blocking, "_MOST_SPLITS", 1)
    check_training(small_problem(Rnn(), 2, width=44, steps=11, batch=4, dtype="float64"))


@pytest.mark.in_turns
@pytest.mark.smoke
@pytest.mark.parametrize("options", [{}, {"direction": "bi_concat"}, STACKS[4]], ids=str)
def test_inference_in_chunks_of_time(options, family, monkeypatch):
    monkeypatch.setattr("rnnprims.conf.blocking.chunk_rows", lambda desc, *_: 2 * desc.batch)
    check_inference(small_problem(Lstm(), 2, 2, steps=5, **options))


@pytest.mark.smoke
def test_packed_rows(family):
    net, sizes = rp.GRU(3, 4, direction="bi_concat", seed=0), [3, 3, 2, 1]
    x, dy = (np.random.default_rng(0).standard_normal((9, width)) for width in (3, 8))
    results = []
    for engine in ("cuda", "cpu"):
        outputs, pullback = net.to(engine).vjp(x, batch_sizes=sizes)
        results.append((outputs, gradients_of(pullback(dy))))
    assert_close(*results, 1e-5)


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (2, 0)])
def test_empty_input_passes_states_and_gradients_through(steps, batch, family):
    problem = small_problem(Lstm(), steps=steps, batch=batch, ragged=False)
    check_inference(problem)
    check_training(problem)


def test_a_batch_of_no_rows_may_have_any_number_of_steps(gpu):
    net, x = rp.GRU(3, 4, engine="cuda"), np.empty((10**12, 0, 3), np.float32)
    (y, _), pullback = net.vjp(x)
    assert net(x)[0].shape == y.shape == (10**12, 0, 4)
    assert not pullback(y).weights[0]["iter"].any()


def test_large_preactivations_saturate_exactly(family):
    weights = [{"layer": np.ones((1, 1, 2)), "iter": np.zeros((2, 1, 2))}]
    x = np.array([50, 89, 1e4, np.inf, -105, -200, -1e4, -np.inf]).reshape(1, 8, 1)
    for name, low in (("sigmoid", 0), ("tanh", -1)):
        net = rp.RNN(1, 2, activations=name, bias=False, weights=weights, engine="cuda")
        assert (net(x)[0] == np.where(x > 0, 1, low)).all()


def test_a_nan_stays_in_its_row(family):
    problem = on_cuda(small_problem(Lstm(), ragged=False))
    clean, _ = problem.run()
    problem.x[1, 2, 0] = np.nan
    y, _ = problem.run()
    assert np.isnan(y[1:, 2]).all()
    assert_same_bits((y[0], y[:, :2].copy()), (clean[0], clean[:, :2].copy()))


def test_results_do_not_depend_on_the_leading_dimensions(family, monkeypatch):
    good_ld = shared_conf.get_good_ld
    monkeypatch.setattr(shared_conf, "get_good_ld", lambda dim, size: good_ld(dim, size) + 48)
    check_training(small_problem(Lstm(), 3, 2, steps=2))


def test_the_options_of_a_call():
    problem = small_problem(Lstm(), flip_output=True)
    cuda, (y, state) = on_cuda(problem), problem.run()
    out = np.full((*y.shape, 2), np.nan, np.float32)[..., 0]
    assert cuda.run(out=out)[0] is out
    assert_close(out, y, 1e-5)
    nothing, final = cuda.run(return_sequence=False)
    assert nothing is None
    assert_close(final, state, 1e-5)
    assert cuda.net.to("cpu").engine == "cpu"
    assert_close(cuda.net(problem.x[:, 2]), problem.net(problem.x[:, 2]), 1e-5)


def test_the_passes_of_backward_apart_within_capacities_into_strided_arrays():
    problem = small_problem(Gru(), 3, 2)
    desc, weights = rp.RnnDesc(Gru(), 3, 3, 2, steps=4, batch=4), problem.net.weights
    results = []
    for engine in ("cuda", "cpu"):
        pd = rp.PrimitiveDesc(desc, "forward_training", engine)
        flipped = tree_map(lambda a: a[..., ::-1].copy()[..., ::-1], weights)
        packed, backward = rp.reorder(flipped, pd.weights_layout), rp.Primitive(pd.backward())
        result = rp.Primitive(pd)(packed, problem.x, problem.state, problem.lengths)
        data = backward(packed, problem.x, result, np.ones_like(result.y), wrt="data")
        out = tree_map(lambda a: np.ones((*a.shape, 2), a.dtype)[..., 0], weights)
        backward(
            packed, problem.x, result, wrt="weights", gates=data.gates, out=out, accumulate=True
        )
        results.append((data.x, data.state, out))
    assert_close(*results, 1e-5)
    assert all((array != 1).any() for array in leaves(results[0][2]))


def test_more_weights_than_one_launch_packs():
    check_inference(small_problem(Rnn(), 2, 6, steps=1, batch=1, ragged=False))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("check", tails.IN_THE_TAILS)
def test_gates_and_their_slopes_are_accurate_in_both_tails(gpu, check, dtype):
    check(dtype, "cuda")


def test_the_unused_side_of_a_where_adds_nothing_to_a_gradient(gpu):
    tails.check_the_unused_side_of_a_where("float32", "cuda")
