"""The oracle agrees with other libraries' figures, and means what the options say."""

import numpy as np
import pytest

from rnnprims import RnnDesc, cells, reference
from tests.support import gold
from tests.support.gold import assert_close


def flatten(*values):
    """The arrays within tuples, lists and dicts."""
    for value in values:
        if isinstance(value, np.ndarray):
            yield value
        else:
            yield from flatten(
                *([value[k] for k in sorted(value)] if type(value) is dict else value)
            )


def random_weights(desc, rng):
    return [
        {name: rng.uniform(-1, 1, shape) for name, shape in desc.weight_shapes(layer).items()}
        for layer in range(desc.num_layers)
        for _ in range(desc.num_directions)
    ]


def test_every_gold_case_is_loaded():
    assert [len(load()) for load in (gold.migraphx, gold.miopen, gold.onednn)] == [40, 8, 27]
    assert (len(gold.backward_cases()), len(gold.int8_cases())) == (29, 4)


@pytest.mark.parametrize("case", gold.forward_cases(), ids=str)
def test_forward_matches_gold(case):
    inputs = case.x, case.state, case.lengths, case.attention
    case.check_forward(*reference.forward(case.desc(), case.weights, *inputs))


@pytest.mark.parametrize("case", gold.backward_cases(), ids=str)
def test_slope_along_each_array_matches_gold_gradients(case):
    desc, grads, rng = case.desc(), case.gradients, np.random.default_rng(0)

    def loss(array, change):
        kept = array.copy()
        array += change
        results = reference.forward(desc, case.weights, case.x, case.state, case.lengths)
        array[...] = kept
        return sum(map(np.vdot, flatten(results), flatten(grads.dy, grads.dstate)))

    inputs = flatten(case.x, case.state, case.weights)
    for array, gradient in zip(inputs, flatten(grads.x, grads.state, grads.weights), strict=True):
        direction = rng.uniform(-1, 1, array.shape)
        slope = (loss(array, 1e-6 * direction) - loss(array, -1e-6 * direction)) / 2e-6
        assert slope == pytest.approx(np.vdot(gradient, direction), abs=5e-6)


@pytest.mark.parametrize("direction", ["l2r", "r2l", "bi_concat", "bi_sum"])
def test_a_padded_row_equals_its_solo_run(direction):
    rng = np.random.default_rng(1)
    desc = RnnDesc(cells.Gru(attention=True), 3, 4, 2, direction=direction, batch_first=True)
    weights, lengths = random_weights(desc, rng), [2, 0, 5]
    x, attention = rng.normal(size=(3, 6, 3)), rng.uniform(size=(6, 3))
    h = rng.normal(size=(len(weights), 3, 4))
    for row, length in enumerate(lengths):
        x[row, length:] = attention[length:, row] = np.nan
    y, final = reference.forward(desc, weights, x, h, lengths, attention)
    for row, length in enumerate(lengths):
        solo = x[[row], :length], h[:, [row]], None, attention[:length, [row]]
        expected = reference.forward(desc, weights, *solo)
        assert_close((y[[row], :length], final[:, [row]]), expected, 1e-14)
        assert not y[row, length:].any()


@pytest.mark.parametrize("direction", ["bi_concat", "bi_sum"])
@pytest.mark.parametrize("merge", ["each_layer", "last_layer"])
def test_a_mask_that_is_constant_in_time_scales_the_next_layers_weights(direction, merge):
    rng = np.random.default_rng(2)
    desc = RnnDesc(cells.Lstm(), 3, 4, 2, direction=direction, merge=merge)
    weights, x = random_weights(desc, rng), rng.normal(size=(5, 2, 3))
    scale = rng.uniform(0, 2, desc.output_size if merge == "each_layer" else 8)
    masked = reference.forward(desc, weights, x, masks=[np.tile(scale, (5, 2, 1))])
    shares = [scale, scale] if merge == "each_layer" else np.split(scale, 2)
    for unit, share in zip(weights[2:], shares, strict=True):
        unit["layer"] *= share[:, None, None]
    assert_close(masked, reference.forward(desc, weights, x), 1e-14)


def test_cell_clip_limits_c_before_the_output_sees_it():
    desc = RnnDesc(cells.Lstm(cell_clip=0.5), 1, 1, skip_input=True, bias=False)
    y, (_, c) = reference.forward(desc, [{"iter": np.zeros((1, 4, 1))}], np.full((3, 1, 1), 99.0))
    assert c.item() == 0.5
    assert_close(y, np.full((3, 1, 1), np.tanh(0.5)), 1e-15)
