"""`quantize` and `astype`: int8 with scales found at run time, and 16-bit weights."""

import ml_dtypes
import numpy as np
import pytest

import rnnprims as rp
from rnnprims import reference
from tests.support import problems
from tests.support.problems import assert_close, assert_same_bits, leaves, random_problem
from tests.support.user_cells import USER_CELLS, name_of, user_problem

NARROW = ("int8", "int16", "float16", "bfloat16")
X = np.random.default_rng(0).standard_normal((9, 4, 24)).astype(np.float32)


def narrowed(net, dtype):
    return net.quantize(dtype=dtype) if "int" in dtype else net.astype(dtype)


def with_dtypes(net, *dtypes):
    return net._with_model(net._model.with_dtypes("float32", *dtypes))


def precision_of(net):
    return net.desc.input_weights_dtype, *(net.desc.weights_dtype or ())


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def with_rounded_operands(monkeypatch):
    """Makes the reference round each row that meets a matrix, as int8 layers do."""

    class Matrix:
        __array_ufunc__ = None

        def __init__(self, values):
            self.values, self.shape = values, values.shape

        def __getitem__(self, index):
            return Matrix(self.values[index])

        def __rmatmul__(self, rows):
            # In float32, or a clipped value that is half of its row's largest would be a tie.
            rows = np.float32(rows)
            factor = np.float64(127 / np.abs(rows).max(axis=1, keepdims=True, initial=1e-30))
            return np.tensordot(np.rint(rows * factor) / factor, self.values, 1)

    class Unit(reference._Unit):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            for key in {"layer", "iter", "projection"} & set(self.weights):
                self.weights[key] = Matrix(self.weights[key])

        def product(self, operand, name):
            return (operand @ self.weights[name]).swapaxes(0, 1)

    monkeypatch.setattr(reference, "_Unit", Unit)


@pytest.mark.parametrize("cell", problems.CELLS, ids=repr)
def test_int8_is_the_reference_with_rounded_weights_and_rows(cell, monkeypatch):
    with_rounded_operands(monkeypatch)
    exact = []
    for seed in range(8):
        problem = problems.random_problem(seed + 8 * problems.CELLS.index(cell), cells=[cell])
        problem.net = with_dtypes(problem.net, "int8")
        found, expected = problem.run(), problem.expected()
        # A value on the edge between two levels may fall either way, and its row then drifts.
        assert_close(found, expected, 1 / 127, problem)
        exact.append(np.mean(np.abs(found[0] - expected[0]) < 1e-5))
    assert np.median(exact) > 0.99


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_weights_give_the_bits_of_float32_on_the_rounded_values(dtype):
    for seed in range(30):
        problem = problems.random_problem(seed, cells=problems.CELLS + USER_CELLS)
        original, problem.net = problem.net.weights, problem.net.astype(dtype)
        for before, after in zip(original, problem.net.weights, strict=True):
            for key, value in before.items():
                is_matrix = key in ("layer", "iter", "projection")
                assert_same_bits(
                    after[key], np.float32(value.astype(dtype)) if is_matrix else value
                )
        found, problem.net = problem.run(), problem.net.astype("float32")
        assert_same_bits(found, problem.run(), problem)


@pytest.mark.parametrize("cell", USER_CELLS[:-1], ids=name_of)
def test_user_cells_quantize(cell):
    for seed in range(4):
        problem = user_problem(cell, seed)
        expected, problem.net = problem.expected(), problem.net.quantize()
        assert_close(problem.run(), expected, 0.03, problem)


@pytest.mark.parametrize("kind", [rp.RNN, rp.LSTM, rp.GRU])
@pytest.mark.parametrize(("hidden", "layers"), [(64, 1), (256, 3)])
def test_int8_is_within_one_and_a_half_percent_on_pytorchs_initialisation(kind, hidden, layers):
    net = kind(hidden, hidden, layers, seed=0)
    x = np.random.default_rng(0).standard_normal((30, 4, hidden))
    assert 0 < error(net.quantize()(x)[0], net(x)[0]) < 0.015


@pytest.mark.parametrize("cell", problems.CELLS + USER_CELLS[:-1], ids=name_of)
def test_int16_is_close_to_float64_for_every_cell(cell):
    for seed in range(5):
        is_users = cell in USER_CELLS
        problem = user_problem(cell, seed) if is_users else random_problem(seed, cells=[cell])
        expected, problem.net = problem.expected(), problem.net.quantize(dtype="int16")
        assert_close(problem.run(), expected, 5e-4, problem)


def test_int16_scales_each_row_and_streams_with_the_bits_of_one_call():
    net = rp.RNN(24, 32, 2, activations="relu", bias=False, seed=0)
    x, narrow = X * np.float32([1e-25, 1e-3, 1e35, 0])[:, None], net.quantize(dtype=np.int16)
    y, exact, stream = narrow(x)[0], np.float64(net(x)[0]), narrow.stream(4)
    assert all(0 < error(y[:, row], exact[:, row]) < 3e-4 for row in range(3))
    assert not y[:, 3].any()
    assert_same_bits(np.stack([stream.step(frame) for frame in x]), y)


def test_a_sample_moves_a_layer_from_int16_to_float32():
    net, sample, _ = badly_scaled(largest_weight=1e4)
    report = net.quantize(sample, 2e-3, dtype="int16").report
    assert [entry.weights_dtype for entry in report] == ["float32", "int16", "int16"]
    assert report[0].error > 2e-3 > report[1].error > 0


def test_each_column_has_its_own_scale():
    net = rp.GRU(24, 9, seed=0)
    sizes = np.logspace(-20, 20, 27).reshape(3, 9) * (np.arange(9) > 0)
    net.weights = [net.weights[0] | {"layer": net.weights[0]["layer"] * sizes}]
    before, after = (each.weights[0]["layer"] for each in (net, net.quantize()))
    assert (np.abs(after - before) <= np.abs(before).max(axis=0) / 253.9).all()


def test_each_row_has_its_own_scale():
    net = rp.RNN(24, 32, activations="relu", bias=False, seed=0)
    x = X * np.float32([1e-20, 1e-3, 1e20, 0])[:, None]
    y, exact = np.float64(net.quantize()(x)[0]), np.float64(net(x)[0])
    assert all(error(y[:, row], exact[:, row]) < 0.015 for row in range(3))
    assert not y[:, 3].any()


@pytest.mark.parametrize(
    ("dtype", "bad"), [*((d, np.nan) for d in NARROW), ("int8", -np.inf), ("int16", np.inf)]
)
@pytest.mark.parametrize("unit", [0, 17, 22])  # each width of the rounding loop
def test_a_nan_spoils_its_row_and_no_other(dtype, bad, unit):
    net, x = narrowed(rp.LSTM(23, 20, 2, seed=0), dtype), X[..., :23].copy()
    expected, _ = net(x)
    x[3, 1, unit] = bad
    y, state = net(x)
    assert all(np.isnan(part).all() for part in (y[3:, 1], state[0][:, 1], state[1][:, 1]))
    y[3:, 1] = expected[3:, 1]
    assert_same_bits(y, expected)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("key", ["layer", "iter", "bias"])
@pytest.mark.parametrize("dtype", NARROW)
def test_weights_that_are_not_finite_are_refused(dtype, key, bad):
    net = rp.GRU(3, 4, 2, seed=0)
    weights = net.weights
    weights[1][key] = np.full_like(weights[1][key], bad)
    net.weights = weights
    with pytest.raises(
        ValueError, match=rf"weights\[1\]\['{key}'\]: expected numbers that are fin"
    ):
        narrowed(net, dtype)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_arrays_go_in_and_out(dtype):
    net = rp.LSTM(24, 20, seed=0).astype(dtype)
    x, state = X.astype(dtype), tuple(part.astype(dtype) for part in net(X)[1])
    expected = net(np.float32(x), tuple(map(np.float32, state)))
    assert_same_bits(net(x, state), expected)
    out = np.empty((9, 4, 20), dtype)
    y, final = net(x, state, out=out)
    assert y is out
    assert_same_bits((y, final), (expected[0].astype(dtype), expected[1]))


@pytest.mark.parametrize(("dtype", "share"), [("int8", 5 / 16), *((d, 0.5) for d in NARROW[1:])])
def test_packed_weights_shrink(dtype, share):
    net = rp.LSTM(256, 256, 2, seed=0)
    assert share <= narrowed(net, dtype).packed_size / net.packed_size < share + 0.01


@pytest.mark.parametrize("dtype", NARROW)
def test_a_narrow_network_keeps_its_class_options_and_precision(dtype):
    options = {"direction": "r2l", "flip_output": True, "initial_state": np.ones((1, 1, 20))}
    net, other = (rp.GRU(24, 20, seed=seed, dtype="float64", **options) for seed in range(2))
    narrow = narrowed(net, dtype)
    assert (type(narrow), net.desc.weights_dtype) == (rp.GRU, None)
    assert {part.dtype.name for part in leaves(narrow(X))} == {"float32"}
    assert 0 < error(narrow(X)[0], net(X)[0]) < 0.015
    narrow.weights = other.weights
    assert_same_bits(narrow(X), narrowed(other, dtype)(X))
    with pytest.raises(ValueError, match="train in float32"):
        narrow.vjp(X)


def badly_scaled(largest_weight=61.0):
    """Three layers, and input features of sizes from 1e-6 to 5. As training would, the first
    layer makes up for small features with large weights."""
    net, rng = rp.LSTM(24, 48, 3, seed=0), np.random.default_rng(1)
    sizes = np.geomspace(1e-6, 5, 24)
    weights = net.weights
    gains = np.minimum(0.5 / sizes, largest_weight)[:, None, None]
    weights[0]["layer"] = rng.uniform(-1, 1, (24, 4, 48)) * gains
    for cell in weights[1:]:
        cell["layer"] = 3 * cell["layer"]
    net.weights = weights
    return net, *(rng.uniform(-1, 1, (2, 40, 6, 24)) * sizes)


def test_a_sample_keeps_the_badly_scaled_product_out_of_int8():
    net, sample, x = badly_scaled()
    assert net.quantize().report is None
    assert error(with_dtypes(net, "int8")(x)[0], net(x)[0]) > 0.2
    quantized = net.quantize(sample)
    assert precision_of(quantized) == ("float16", "int8", "int8", "int8")
    assert [entry.weights_dtype for entry in quantized.report] == ["float16", "int8", "int8"]
    assert quantized.report[0].error > 0.2 > 0.02 > quantized.report[1].error > 0
    assert error(quantized(x)[0], net(x)[0]) < 0.02
    assert quantized.astype("float32").report is None


def test_weights_beyond_float16_stay_in_float32():
    net, sample, _ = badly_scaled(largest_weight=1e6)
    with pytest.raises(ValueError, match="finite in float16"):
        net.astype("float16")
    assert precision_of(net.quantize(sample)) == ("float32", "int8", "int8", "int8")


@pytest.mark.parametrize("tolerance", [0, 1e-5, 1e-3, 7e-3, 10])
def test_any_tolerance_is_met_on_the_sample(tolerance):
    net, x, _ = badly_scaled()
    x[20:, 0] = np.nan
    sample = {"x": x, "lengths": [20, 40, 0, 7, 40, 40]}
    quantized = net.quantize(sample, tolerance)
    assert error(quantized(**sample)[0], net(**sample)[0]) <= tolerance
    assert (precision_of(quantized) == (None, *["int8"] * 3)) == (tolerance == 10)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("tolerance", [2e-4, 2e-3, 6e-3, 0.02])
def test_no_part_of_a_choice_could_be_narrower(dtype, tolerance):
    net, x, _ = badly_scaled()
    of_input, *layers = precision_of(net.quantize(x, tolerance, dtype=dtype))
    narrower = [(layers, None)] * bool(of_input)
    for index in (index for index, each in enumerate(layers) if each != dtype):
        narrower.append(([*layers[:index], dtype, *layers[index + 1 :]], of_input))
    assert all(error(with_dtypes(net, *d)(x)[0], net(x)[0]) > tolerance for d in narrower)


@pytest.mark.parametrize(
    ("net", "for_int8", "for_int16"),
    [
        (rp.LSTM(40, 64, seed=0), "int16", None),
        (rp.GRU(9, 64, direction="bi_concat", seed=0), "int16", "float32"),
        (rp.LSTM(24, 64, 2, seed=0), "int16", "float32"),
        (rp.LSTM(32, 32, 2, skip_input=True, seed=0), None, None),
    ],
)
def test_with_no_sample_the_product_with_x_is_wider(net, for_int8, for_int16):
    for dtype, wider in (("int8", for_int8), ("int16", for_int16)):
        narrow = net.quantize(dtype=dtype)
        assert precision_of(narrow) == (wider, *[dtype] * net.desc.num_layers)
        assert narrow.astype("float16").desc.input_weights_dtype is None


@pytest.mark.parametrize("kind", [rp.LSTM, rp.GRU])
@pytest.mark.parametrize("decades", [2, 4, 8])
@pytest.mark.parametrize(("dtype", "bound"), [("int8", 0.02), ("int16", 1e-3)])
def test_weights_that_make_up_for_the_sizes_of_features_need_no_sample(kind, decades, dtype, bound):
    """As when a normalisation is folded into them; here in the second direction alone."""
    net, sizes = kind(24, 20, direction="bi_concat", seed=0), np.logspace(0, decades, 24)
    first, second = net.weights
    net.weights = [
        first | {"layer": first["layer"] / sizes[-1]},
        second | {"layer": second["layer"] / sizes[:, None, None]},
    ]
    assert 0 < error(net.quantize(dtype=dtype)(X * sizes)[0], net(X * sizes)[0]) < bound


@pytest.mark.parametrize("of_input", ["int16", "float16", "bfloat16", "float32"])
def test_the_wider_product_is_that_of_its_own_type(of_input):
    """With no recurrent weights, the type of the other matrices cannot matter."""
    cells = [cell for cell in problems.CELLS if not getattr(cell, "proj_size", None)]
    for seed in range(8):
        problem = random_problem(seed, cells=cells)
        net = problem.net
        if net.desc.skip_input:
            continue
        net.weights = [
            {key: value * (key != "iter") for key, value in cell.items()} for cell in net.weights
        ]
        others = ["int8"] * (net.desc.num_layers - 1)
        problem.net = with_dtypes(net, "int8", of_input)
        found, problem.net = problem.run(), with_dtypes(net, [of_input, *others])
        assert_close(found, problem.run(), 0, problem)


@pytest.mark.parametrize(
    "options",
    [{}, {"weights_dtype": "float16"}, {"weights_dtype": "int8", "skip_input": True}],
)
def test_the_product_with_x_can_only_be_wider(options):
    with pytest.raises(ValueError, match=r"^input_weights_dtype: expected one of"):
        rp.RnnDesc(rp.cells.Lstm(), 4, 4, input_weights_dtype="int16", **options)


def test_a_sample_may_have_resets_and_a_mask():
    net, x, _ = badly_scaled()
    mask, resets = np.random.default_rng(0).random((2, 40, 6)) < 0.6
    sample = {"x": np.where(mask[..., None], x, np.nan), "mask": mask, "resets": resets}
    assert 0 < error(net.quantize(sample)(**sample)[0], net(**sample)[0]) <= 0.02


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda net: net.quantize(tolerance=0.1), "tolerance: expected a sample"),
        (lambda net: net.quantize(X, -1), "tolerance: expected a finite"),
        (lambda net: net.quantize({"x": X, "out": X}), "sample: expected x and others"),
        (lambda net: net.quantize(X * np.nan), "sample: expected input that gives a finite"),
        (lambda net: net.quantize(X[:0]), "sample: .* non-empty"),
        (lambda net: net.quantize(X[..., :5]), "x: expected shape"),
        (lambda net: net.quantize(dtype="float16"), "dtype: expected one of int8, int16"),
        (lambda net: net.astype("int8"), "dtype: expected one of"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(rp.GRU(24, 4))
