"""`fpmath="bf16"`. On a CPU without the instruction, plain IR stands in for it."""

import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest

import rnnprims as rp
from tests.cpu.codegen.test_narrow_kernels import Product
from tests.support import problems
from tests.support.problems import assert_close, assert_same_bits, gradients, random_problem
from tests.support.schedules import SPLITS, forced_split, renewed


@pytest.fixture(params=["avx512_amx", "avx512_bf16", "neon_bf16"])
def has_products(request, monkeypatch):
    monkeypatch.setenv("RNNPRIMS_ISA", request.param)


def rounded(array):
    return np.float64(np.float32(array).astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize(
    ("rows", "width", "hidden"), [(1, 1, 1), (7, 35, 17), (8, 300, 50), (511, 33, 5), (8500, 3, 18)]
)
def test_all_three_gemms_multiply_rounded_factors(rows, width, hidden, has_products):
    net = rp.Network(Product(), width, hidden, bias=False, seed=0, fpmath="bf16")
    rng, w = np.random.default_rng(0), rounded(net.weights[0]["layer"][:, 0])
    x, dy = rng.standard_normal((rows, width)), rng.standard_normal((rows, hidden))
    (y, _), pullback = net.vjp(x)
    found = pullback(dy)
    assert_close(
        (net(x)[0], y, found.x, found.weights[0]["layer"][:, 0]),
        (rounded(x) @ w, rounded(x) @ w, rounded(dy) @ w.T, rounded(x).T @ rounded(dy)),
        2e-6,
    )


def test_rounding_is_to_nearest_even_and_keeps_nan_and_infinity(has_products):
    bits = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | np.uint32([1, 0x8000, 0xFFFF])
    x = bits.view(np.float32).reshape(1, -1, 1)
    x = x[:, ~(np.abs(x[0, :, 0]) < 1e-37)]  # denormals are flushed
    weights = [{"layer": [[[1]]], "iter": [[[0]]]}]
    net = rp.Network(Product(), 1, 1, bias=False, weights=weights, fpmath="bf16")
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(net(x)[0], rounded(x))


@pytest.mark.parametrize("cell", problems.CELLS, ids=repr)
def test_every_cell_stays_near_float32_forward_and_backward(cell, monkeypatch):
    for seed, name in itertools.product(range(4), ("avx512_amx", "avx512_bf16")):
        monkeypatch.setenv("RNNPRIMS_ISA", name)
        strict = random_problem(seed, cells=[cell])
        narrow = random_problem(seed, cells=[cell], fpmath="bf16")
        assert_close(narrow.run(), strict.expected(), 0.02, narrow)
        found, expected = (
            np.concatenate([a.ravel() for a in problems.leaves(gradients(each))])
            for each in (narrow, strict)
        )
        # By norm: where a clip or a corner falls the other way, one element differs by far.
        assert 0 < np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected), narrow


def test_a_row_keeps_its_bits_in_any_split_batch_or_stream(has_products):
    net = rp.LSTM(35, 100, 2, proj_size=19, seed=0, fpmath="bf16")
    x = np.random.default_rng(0).standard_normal((9, 41, 35), np.float32)
    problem = problems.Problem(net, x)
    (y, _), data_gradients, stream = net(x), gradients(problem)[:2], net.stream(1)
    assert_same_bits(np.stack([stream.step(frame[4:5]) for frame in x]), y[:, 4:5])
    assert_same_bits(net.astype("bfloat16")(x)[0], y)
    for split in SPLITS:
        with forced_split(*split):
            again = renewed(problem)
            assert_same_bits((again.run()[0], gradients(again)[:2]), (y, data_gradients), split)


@pytest.mark.parametrize(
    ("name", "fpmath", "dtype", "said"),
    [
        ("avx512_bf16", "bf16", "float32", "bf16, bfloat16 products"),
        ("avx512_bf16", "tf32", "float32", "tf32, but no product is narrowed"),
        ("avx512_bf16", "bf16", "float64", "bf16, but no product is narrowed"),
        ("avx2", "bf16", "float32", "bf16, but no product is narrowed"),
    ],
)
def test_the_descriptor_says_what_runs(name, fpmath, dtype, said, monkeypatch):
    monkeypatch.setenv("RNNPRIMS_ISA", name)
    net, strict = (rp.LSTM(5, 7, dtype=dtype, seed=0, fpmath=f) for f in (fpmath, "strict"))
    assert f"fpmath   {said}" in str(rp.PrimitiveDesc(net.desc))
    x = np.full((2, 1, 5), 1 / 3)
    assert np.array_equal(net(x)[0], strict(x)[0]) == ("no product" in said)


def test_it_is_saved_and_pickled_and_a_wrong_value_is_named(tmp_path):
    net = rp.GRU(3, 4, fpmath="bf16")
    net.save(tmp_path / "net.npz")
    assert rp.load(tmp_path / "net.npz").desc == pickle.loads(pickle.dumps(net)).desc == net.desc
    with pytest.raises(ValueError, match=r"^fpmath: expected one of strict, tf32, bf16"):
        rp.GRU(3, 4, fpmath="bfloat16")
