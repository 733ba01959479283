"""The integer and 16-bit products of every instruction set.

A set that this CPU lacks keeps its tiles, packing and operand bias, with plain IR in place of its
dot-product instruction.
"""

import dataclasses
import math

import ml_dtypes
import numpy as np
import pytest

import rnnprims as rp
from rnnprims.cells import Cell, Gru, Lstm
from rnnprims.conf.desc import INT16_NORM, MAX_INTEGER_K
from tests.support.problems import assert_same_bits
from tests.support.schedules import GEOMETRIES, INTEGER_SETS, SPLITS, forced_split

every_set = pytest.mark.parametrize("name", INTEGER_SETS)


class Product(Cell):
    """y = x W."""

    gates = ("product",)

    def equations(self, step):
        return step.split_sums(step.h)[0][0]


def integer_product(a, b):
    """a @ b, with all scales 1 as long as each row of `a` is as large as b's dtype allows."""
    (rows, depth), columns = a.shape, b.shape[1]
    desc = rp.RnnDesc(Product(), depth, columns, batch=rows, bias=False, weights_dtype=b.dtype)
    stored = {"layer": b[:, None], "iter": np.zeros((columns, 1, columns), b.dtype)}
    stored |= {f"{key}_scale": np.ones((1, columns), np.float32) for key in stored}
    pd = rp.PrimitiveDesc(desc)
    return rp.Primitive(pd)(rp.reorder([stored], pd.weights_layout), np.float32(a)[None]).y[0]


@every_set
def test_integer_products_are_exact_in_every_tile(name, monkeypatch):
    monkeypatch.setenv("RNNPRIMS_ISA", name)
    rng = np.random.default_rng(0)
    # Up to this depth every sum is a float32.
    for rows, depth in zip([*range(1, 8), 13], [1, 2, 3, 5, 18, 67, 1023, 1024], strict=True):
        for columns in (1, 16 * 3 + 1, 16 * 15):
            a = rng.choice([-127, 127, 127, -126, 1, 0], (rows, depth))
            b = rng.choice([-128, -128, 127, -127, 1], (depth, columns)).astype(np.int8)
            a[:, 0], a[0], b[:, 0] = -127, 127, -128
            np.testing.assert_array_equal(integer_product(a, b), a @ b.astype(np.int64))


@every_set
def test_the_longest_sum_does_not_overflow(name, monkeypatch):
    monkeypatch.setenv("RNNPRIMS_ISA", name)
    a = np.tile([[127], [-127]], MAX_INTEGER_K)
    b = np.tile(np.int8([127, -128]), (MAX_INTEGER_K, 1))
    np.testing.assert_array_equal(integer_product(a, b), np.float32(a @ b.astype(np.int64)))
    with pytest.raises(ValueError, match=f"weights_dtype: int8 sums {MAX_INTEGER_K} terms"):
        rp.RnnDesc(Lstm(), MAX_INTEGER_K + 1, 1, weights_dtype="int8")


@every_set
def test_int16_products_are_exact_in_every_tile(name, monkeypatch):
    monkeypatch.setenv("RNNPRIMS_ISA", name)
    rng = np.random.default_rng(0)
    for rows, depth in zip([*range(1, 8), 13], [1, 2, 3, 5, 18, 67, 1023, 1024], strict=True):
        for columns in (1, 16 * 3 + 1, 16 * 15):
            bound = int(32000 / depth**0.5)
            a = rng.integers(-bound, bound, (rows, depth))
            b = rng.integers(-bound, bound, (depth, columns), np.int16)
            a[:, -1], b[-1, 0] = rng.choice([-32767, 32767], rows), -32768
            np.testing.assert_array_equal(integer_product(a, b), np.float32(a @ b.astype(np.int64)))


@every_set
def test_int16_sums_at_the_edge_of_32_bits_equal_int64s(name, monkeypatch):
    """Each row is as long as its scale of 1 allows, and each column is parallel to one row."""
    monkeypatch.setenv("RNNPRIMS_ISA", name)
    rng = np.random.default_rng(0)
    for depth in (2, 3, 64, 1001, MAX_INTEGER_K):
        a = rng.choice([-1, 1], (5, depth)) * math.isqrt((INT16_NORM**2 - 32767**2) // (depth - 1))
        a[:, 0] = 32767
        b = a.T.copy()
        b[1:] = np.sign(b[1:]) * min(math.isqrt((2**31 - 1 - 32767**2) // (depth - 1)), 32767)
        b = np.hstack([b, -b])
        sums = a @ b
        assert 0.98 * 2**31 < sums.max() == -sums.min() < 2**31
        np.testing.assert_array_equal(integer_product(a, np.int16(b)), np.float32(sums))


@every_set
@pytest.mark.parametrize("depth", [2, 3, 1000, 124_700, MAX_INTEGER_K])
def test_int16_rows_that_are_parallel_to_a_column_do_not_overflow(name, depth, monkeypatch):
    """Cauchy-Schwarz is then tight. With equal elements all roundings go one way: the farthest up
    at a depth of about 124,700. The column is the largest that `reorder` takes."""
    monkeypatch.setenv("RNNPRIMS_ISA", name)
    largest = math.isqrt((2**31 - 1) // depth)
    for depth_used in {depth, depth - depth // 200}:
        a = np.outer([1, -1, 1e-20, 1e20], np.arange(depth) < depth_used)
        b = np.tile(np.int16([largest, -largest]), (depth, 1))
        level = INT16_NORM / depth_used**0.5
        sums = np.int64(round(level)) * depth_used * b[0].astype(np.int64)
        assert 0.98 * 2**31 < sums[0] < 2**31
        np.testing.assert_allclose(integer_product(a, b), np.outer(a[:, 0], sums) / level, 1e-4)
    with pytest.raises(ValueError, match=r"\['layer'\]: expected norms below"):
        integer_product(a, np.full((depth, 1), -largest - 1, np.int16))


@every_set
@pytest.mark.parametrize("depth", [2, 255])
def test_the_extreme_static_codes_do_not_saturate(name, depth, monkeypatch):
    """With these activations and biases, an LSTM's c is its candidate's sum."""
    monkeypatch.setenv("RNNPRIMS_ISA", name)
    scheme = rp.Quantization("u8u8u8u8", 1, 0, 1)
    pd = rp.PrimitiveDesc(
        rp.RnnDesc(Lstm(activations="affine"), depth, 2, batch=2, quantization=scheme)
    )
    weights = {key: np.zeros(shape, np.float32) for key, shape in pd.desc.weight_shapes(0).items()}
    weights["layer"][:, 2], weights["bias"][0] = (127, -128), 1
    x = np.tile(np.uint8([[255], [0]]), (1, 1, depth))
    _, c = rp.Primitive(pd)(rp.reorder([weights], pd.weights_layout), x).state
    assert c[0].tolist() == [[255 * 127 * depth, 255 * -128 * depth], [0, 0]]


@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_weight_is_widened_exactly(name, dtype, monkeypatch):
    monkeypatch.setenv("RNNPRIMS_ISA", name)
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float32)
    # All of float16's denormals are here. Those of bfloat16 are float32's, which are flushed.
    values = values[np.isfinite(values) & (np.abs(values) >= np.finfo(np.float32).tiny)]
    matrix = np.resize(values, (257, 1, 256))
    weights = [{"layer": matrix, "iter": np.zeros((256, 1, 256))}]
    net = rp.Network(Product(), 257, 256, bias=False, weights=weights).astype(dtype)
    np.testing.assert_array_equal(net(np.eye(257)[None])[0][0], matrix[:, 0])


def outputs(batch, floats=("float16", "bfloat16")):
    """Of the integer schemes and then of these floats, on the rows `batch` of one input."""
    x = np.random.default_rng(0).standard_normal((5, 29, 67)).astype(np.float32)[:, batch]
    net = rp.Network(Gru(linear_before_reset=False), 67, 201, 2, direction="bi_sum", seed=0)
    scheme = rp.Quantization("u8u8u8u8", 40, 128, 1800)
    pd = rp.PrimitiveDesc(dataclasses.replace(net.desc, steps=5, batch=29, quantization=scheme))
    result = rp.Primitive(pd)(rp.reorder(net.weights, pd.weights_layout), scheme.encode(x))
    nets = [net.quantize(), net.quantize(dtype="int16"), *map(net.astype, floats)]
    return [result.y, result.state, *(array for each in nets for array in each(x))]


@pytest.fixture(scope="module")
def on_this_machine():
    return outputs(slice(None))


@every_set
def test_bits_depend_on_no_instruction_set_batch_or_threads(name, on_this_machine, monkeypatch):
    monkeypatch.setenv("RNNPRIMS_ISA", name)
    assert rp.PrimitiveDesc(rp.RnnDesc(Lstm(), 1, 1)).conf.target.name == name
    for threads, batch in ((1, slice(None)), (2, slice(3, 4)), (3, slice(9, 20))):
        rp.set_num_threads(threads)
        found = outputs(batch) if name in GEOMETRIES else outputs(batch, floats=())
        assert_same_bits(found, [array[:, batch] for array in on_this_machine[: len(found)]])


@pytest.mark.parametrize("split", SPLITS, ids=str)
def test_bits_depend_on_no_split_of_the_work(split, on_this_machine):
    with forced_split(*split):
        assert_same_bits(outputs(slice(None)), on_this_machine)
