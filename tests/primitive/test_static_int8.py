"""oneDNN's static int8 scheme, through the primitive API."""

import dataclasses

import numpy as np
import pytest
from scipy.special import expit

import rnnprims as rp
from rnnprims.cells import Gru, Lstm, Rnn
from rnnprims.conf.desc import DIRECTIONS, MERGES
from rnnprims.conf.static import CONFIGS
from tests.support import gold
from tests.support.problems import assert_same_bits, leaves
from tests.support.static import assert_same_codes, check_gold_case, run
from tests.support.user_cells import LiGru

CLASSIC_GRU = Gru(linear_before_reset=False)
COVERED = [Lstm(), CLASSIC_GRU]


def model_of_onednn(desc, weights, x, state, lengths):
    """The scheme as oneDNN computes it: uint8 codes times int8 codes, summed in integers, with
    the compensation in the bias. Everything else is float64."""
    scheme, hidden, sides = desc.quantization, desc.hidden_size, desc.num_directions
    scale, shift = scheme.data_scale, scheme.data_shift
    factors = np.resize(np.float32(scheme.weights_scales), (len(desc.cell.gates), hidden))

    def encode(values):
        return np.clip(np.rint(values * scale + shift), 0, 255).astype(np.int64)

    def decode(codes):
        return (codes.astype(np.int64) - shift) / scale

    def direction(w, source, h, c, backwards):
        layer, recurrent = (
            np.clip(np.rint(w[key] * factors), -128, 127).astype(np.int64)
            for key in ("layer", "iter")
        )
        unit = 1 / (factors.astype(np.float64) * scale)
        bias = w["bias"] - (layer.sum(axis=0) + recurrent.sum(axis=0)) * shift * unit

        def sums(inputs, operand):
            total = np.tensordot(inputs, layer, 1) + np.tensordot(encode(operand), recurrent, 1)
            return (total * unit + bias).swapaxes(0, 1)

        y = np.zeros((len(source), *h.shape))
        for t in reversed(range(len(source))) if backwards else range(len(source)):
            rows, gates = t < lengths, sums(source[t], h)
            if isinstance(desc.cell, Lstm):
                c[rows] = (expit(gates[1]) * c + expit(gates[0]) * np.tanh(gates[2]))[rows]
                new = expit(gates[3]) * np.tanh(c)
            else:
                update, reset = expit(gates[:2])
                new = update * h + (1 - update) * np.tanh(sums(source[t], reset * h)[2])
            y[t, rows] = h[rows] = decode(encode(new))[rows]
        return y

    h, c = np.zeros((2, len(weights), x.shape[1], hidden))
    if state is not None:
        given = leaves(state)
        h[:] = decode(given[0] if given[0].dtype == np.uint8 else encode(given[0]))
        c[:] = given[-1]
    sources = [x.astype(np.int64)] * sides
    for layer in range(desc.num_layers):
        outputs = [
            direction(weights[i], source, h[i], c[i], i % sides or desc.direction == "r2l")
            for i, source in enumerate(sources, start=layer * sides)
        ]
        y = sum(outputs) if desc.direction == "bi_sum" else np.concatenate(outputs, axis=2)
        sources = [encode(o) for o in ([y] * sides if desc.merge == "each_layer" else outputs)]
    y = encode(y).astype(np.uint8) if scheme.config.endswith("u8") else y
    h = encode(h).astype(np.uint8) if scheme.config.startswith("u8") else h
    return y, (h, c) if isinstance(desc.cell, Lstm) else h


@pytest.mark.parametrize("case", gold.int8_cases(), ids=str)
def test_onednns_own_figures(case):
    check_gold_case(case)


def problem(cell, config, seed=0, shift=101.0, per_channel=True, layers=2, **keywords):
    """A descriptor, its weights, x and a state."""
    rng = np.random.default_rng(seed)
    width, hidden = rng.choice([1, 6, 35]), rng.choice([5, 16, 19])
    net = rp.Network(cell, width, hidden, layers, seed=seed, **keywords)
    # Some of these scales push weights past the largest code.
    scales = rng.uniform(90, 140, (len(cell.gates), hidden) if per_channel else ()) * hidden**0.5
    scheme = rp.Quantization(config, 77.7, shift, scales)
    desc = dataclasses.replace(net.desc, steps=6, batch=5, quantization=scheme)
    h, c = rng.uniform(-2, 2, (2, len(net.weights), 5, hidden)).astype(np.float32)
    h = scheme.encode(h) if scheme.state_dtype == "uint8" else h
    x = rng.integers(0, 256, (6, 5, width), np.uint8)
    return desc, net.weights, x, (h, c) if isinstance(cell, Lstm) else h


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("cell", COVERED, ids=repr)
def test_every_config_and_direction_follows_the_scheme(cell, config, direction):
    for seed in range(4):
        desc, weights, x, state = problem(
            cell, config, seed + 4 * DIRECTIONS.index(direction), (101.0, 63.3)[seed == 1],
            seed != 2, 1 + seed % 3, direction=direction, merge=MERGES[seed % 2],
        )  # fmt: skip
        state = state if seed else None
        for lengths in (np.full(5, 6), np.array([3, 0, 6, 1, 5])):
            expected = model_of_onednn(desc, weights, x, state, lengths)
            assert_same_codes(desc.quantization, run(desc, weights, x, state, lengths), expected)


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("cell", COVERED, ids=repr)
def test_a_missing_state_and_padding_are_real_zero(cell, config):
    desc, weights, x, state = problem(cell, config, direction="bi_concat")
    zeros = [np.full_like(s, 101 if s.dtype == np.uint8 else 0) for s in leaves(state)]
    y, final = run(desc, weights, x, None, lengths := [6, 2, 0, 6, 6])
    assert_same_bits((y, final), run(desc, weights, x, zeros if zeros[1:] else zeros[0], lengths))
    assert (y[2:, 1:3] == (101 if y.dtype == np.uint8 else 0)).all()


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("cell", COVERED, ids=repr)
def test_a_reset_state_and_a_skipped_step_are_real_zero(cell, config):
    desc, weights, x, state = problem(cell, config, direction="bi_concat")
    time = np.arange(6)[:, None].repeat(5, axis=1)
    y, final = run(desc, weights, x, state, resets=time == 2, mask=time != 4)
    assert_same_bits(y[:2], run(desc, weights, x[:2], state)[0])
    assert_same_bits((y[[2, 3, 5]], final), run(desc, weights, x[[2, 3, 5]]))
    assert (y[4] == (101 if y.dtype == np.uint8 else 0)).all()


@pytest.mark.parametrize("config", ["u8u8u8u8", "u8u8u8f32"])
def test_bi_sum_adds_real_values(config):
    desc, weights, x, state = problem(Lstm(), config, shift=128.0, layers=1, direction="bi_sum")
    scheme = desc.quantization
    y, _ = run(desc, weights, x, state)
    both, _ = run(dataclasses.replace(desc, direction="bi_concat"), weights, x, state)
    if y.dtype == np.uint8:
        y, both = scheme.decode(y), scheme.decode(both)
    assert (y > 0.1).any()  # where oneDNN's sum of codes saturates
    gold.assert_close(y, np.add(*np.split(both, 2, axis=2)), 1e-6)


@pytest.mark.parametrize("config", CONFIGS)
def test_other_layouts_of_the_same_call_have_the_same_bits(config):
    desc, weights, x, state = problem(Lstm(), config, direction="bi_sum")
    lengths = np.array([6, 4, 4, 2, 1])
    y, final = run(desc, weights, x, state, lengths)
    real = np.arange(6)[:, None] < lengths
    assert_same_bits(run(desc, weights, x[real], state, batch_sizes=real.sum(1)), (y[real], final))
    swapped = dataclasses.replace(desc, batch_first=True)
    out = np.empty((5, 6, y.shape[2]), y.dtype)
    found = run(swapped, weights, x.swapaxes(0, 1), state, lengths, out=out)
    assert_same_bits(found, (y.swapaxes(0, 1), final))


@pytest.mark.parametrize("cell", [*COVERED, Lstm(peephole=True)], ids=repr)
def test_scales_from_samples_keep_y_close_to_float32(cell):
    net, rng = rp.Network(cell, 24, 40, 2, seed=0), np.random.default_rng(0)
    samples = [rng.uniform(-0.5, high, (20, 4, 24)) for high in (1, 2.5)]
    scheme = rp.Quantization.from_samples(samples, net.weights, "f32u8f32f32")
    for values in (*samples, np.array([-1.0, 1.0])):
        gold.assert_close(scheme.decode(scheme.encode(values)), values, 0.501 / scheme.data_scale)
    assert scheme.decode(scheme.encode(0)) == 0
    assert scheme.encode(-1) <= 1
    assert scheme.encode(samples[1]).max() >= 254
    matrices = np.concatenate([w[key] for w in net.weights for key in ("layer", "iter")])
    largest = np.abs(matrices).max(axis=0).ravel()
    np.testing.assert_allclose(largest * scheme.weights_scales, 127, rtol=1e-6)

    desc = dataclasses.replace(net.desc, steps=20, batch=4, quantization=scheme)
    y, _ = run(desc, net.weights, scheme.encode(samples[1]))
    gold.assert_close(y, net(samples[1])[0], 3 / scheme.data_scale)


@pytest.mark.parametrize("size", [0, 1e-42])
def test_a_dead_unit_gets_a_scale(size):
    weights = [{key: np.full((2, 4, 3), size, np.float32) for key in ("layer", "iter")}]
    assert np.isfinite(rp.Quantization.from_samples([np.ones(2)], weights).weights_scales).all()


def test_codes_round_to_even_and_saturate():
    values = [-np.inf, -9, 0.25, 0.75, 1.25, 1e38]
    assert rp.Quantization("u8u8u8u8", 2, 10, 1).encode(values).tolist() == [0, 0, 10, 12, 12, 255]


@pytest.mark.parametrize("bad", [0, -1.0, np.nan, np.inf, 1e-40, 1e300])
def test_bad_scales_are_refused(bad):
    with pytest.raises(ValueError, match="data_scale: expected"):
        rp.Quantization("u8u8u8u8", bad, 0, 1)
    with pytest.raises(ValueError, match="weights_scales: expected"):
        rp.Quantization("u8u8u8u8", 1, 0, [1, bad])


SCHEME = rp.Quantization("f32u8f32f32", 64, 128, 100)
WEIGHTS = rp.LSTM(2, 2, seed=0).weights
DESC = rp.RnnDesc(Lstm(), 2, 2, quantization=SCHEME)
CODES, NAN = np.zeros((1, 1, 2), np.uint8), np.full((1, 1, 2), np.nan, np.float32)


@pytest.mark.parametrize("cell", [Rnn(), Gru(), Lstm(proj_size=1), LiGru()], ids=repr)
def test_a_cell_that_the_scheme_does_not_cover_is_refused(cell):
    with pytest.raises(ValueError, match="quantization: expected an LSTM without projection"):
        rp.RnnDesc(cell, 2, 2, quantization=SCHEME)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: rp.Quantization("s8s8s8s8", 1, 0, 1), "config: expected one of"),
        (lambda: rp.Quantization("u8u8u8u8", 1, 0, np.ones((8, 4))), r"shape \(G, H\) or flat"),
        (lambda: rp.Quantization("u8u8u8u8", 1, np.nan, 1), "data_shift: expected"),
        (lambda: rp.Quantization.from_samples([], WEIGHTS), "samples: expected at least one"),
        (lambda: rp.Quantization.from_samples([NAN], WEIGHTS), "samples: expected finite"),
        (lambda: rp.Quantization.from_samples([CODES], [{}]), "weights: expected a network's"),
        (lambda: SCHEME.encode(NAN), "values: .* NaN"),
        (lambda: SCHEME.decode([256]), "codes: expected integers from 0 to 255"),
        (
            lambda: rp.RnnDesc(
                Lstm(), 2, 2, quantization=rp.Quantization("u8u8u8u8", 1, 0, [1, 1])
            ),
            "weights_scales: expected 1 or 8, found 2",
        ),
        (lambda: rp.PrimitiveDesc(DESC, "forward_training"), "prop_kind: expected forward_inf"),
        (lambda: run(DESC, WEIGHTS, np.float32(CODES)), "x: expected dtype uint8"),
        (lambda: run(DESC, WEIGHTS, CODES, (CODES, NAN)), r"state\[0\]: expected dtype float32"),
        (lambda: run(DESC, WEIGHTS, CODES, (NAN, np.float32(CODES))), r"state\[0\]: .* NaN"),
        (lambda: run(DESC, WEIGHTS, CODES, (np.float32(CODES), NAN)), r"state\[1\]: .* NaN"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("key", ["layer", "iter", "bias"])
def test_weights_that_are_not_finite_are_refused(key, bad):
    weights = [WEIGHTS[0] | {key: np.full_like(WEIGHTS[0][key], bad)}]
    with pytest.raises(
        ValueError, match=rf"weights\[0\]\['{key}'\]: expected numbers that are fin"
    ):
        run(DESC, weights, CODES)
