"""A `Network`, a stream and a primitive of a cell with widths and dense layers."""

import copy
import pickle

import numba
import numpy as np
import pytest

import rnnprims as rp
from rnnprims import cells
from rnnprims.conf.desc import interface_of, programs_of
from tests.support.general_cells import (
    DelayLine,
    DenseLstm,
    Forecaster,
    Leaky,
    RandomGraph,
    Spiking,
    WorldModel,
    Written,
    joined,
    listed,
)

LENGTHS = np.array([2, 5, 1])


def network_of(cell, dtype="float32", **options):
    return rp.Network(cell, cell.input_size, cell.hidden_size, dtype=dtype, seed=0, **options)


def inputs_of(desc, steps=5):
    """x and the side inputs."""
    rng = np.random.default_rng(0)
    named = zip(programs_of(desc)[0].side_inputs, interface_of(desc).side_input_sizes, strict=True)
    x, *sides = (
        rng.standard_normal((steps, 3, *[width][:width])).astype(desc.dtype)
        for width in (desc.input_size, *interface_of(desc).side_input_sizes)
    )
    return x, {name: side for (name, _), side in zip(named, sides, strict=True)}


def flat(result):
    return [*listed(result[0]), *listed(result[1])]


def assert_equal(found, expected, tolerance=0):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


def error_of(narrow, net, x, sides):
    found, exact = (np.concatenate(listed(each(x, **sides)[0]), 2) for each in (narrow, net))
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


NARROWED = {
    "int8": (lambda net: net.quantize(), 0.02),
    "int8 throughout": (
        lambda net: net._with_model(net._model.with_dtypes("float32", "int8")),
        0.02,
    ),
    "int16": (lambda net: net.quantize(dtype="int16"), 3e-4),
    "bfloat16": (lambda net: net.astype("bfloat16"), 0.01),
    "float16": (lambda net: net.astype("float16"), 0.002),
}


@pytest.mark.parametrize("name", NARROWED)
@pytest.mark.parametrize("cell", [WorldModel(), DelayLine(), Leaky()], ids=repr)
def test_narrow_weights_stay_close_and_are_stored_whole(cell, name, tmp_path):
    net, (narrowed, tolerance) = network_of(cell), NARROWED[name]
    narrow, (x, sides) = narrowed(net), inputs_of(net.desc)
    error = error_of(narrow, net, x, sides)
    assert error == 0 if isinstance(cell, Leaky) else 0 < error < tolerance
    narrow.save(tmp_path / "net")
    for other in rp.load(tmp_path / "net", cell), pickle.loads(pickle.dumps(narrow)):
        assert other.desc.input_weights_dtype == narrow.desc.input_weights_dtype
        assert_equal(flat(other(x, **sides)), flat(narrow(x, **sides)))


@pytest.mark.parametrize("seed", range(4))
def test_wide_random_cells_stay_close_in_narrow_weights(seed):
    cell = RandomGraph(seed, widths=(1, 16, 33, 130, 300))
    state = joined([np.full((1, 1, width), 0.5) for width in cell.states.values()])
    net = network_of(cell, initial_state=state)
    x, sides = inputs_of(net.desc, 12)
    for narrowed, tolerance in NARROWED.values():
        assert error_of(narrowed(net), net, x, sides) < tolerance


def test_the_rows_that_meet_x_are_kept_wider():
    net, scales = network_of(WorldModel()), np.float32([1, 1e4, 1, 1, 1e-2])
    (x, sides), (weights,) = inputs_of(net.desc), net.weights
    encoder = weights["encoder"] / np.r_[scales, np.ones(9)][:, None, None]
    net.weights = [weights | {"encoder": encoder}]
    narrow = net.quantize()
    assert narrow.desc.input_weights_dtype == "float32"
    assert error_of(narrow, net, x * scales, sides) < 0.02
    assert error_of(NARROWED["int8 throughout"][0](net), net, x * scales, sides) > 0.05
    assert network_of(WorldModel()).quantize().desc.input_weights_dtype == "int16"
    with pytest.raises(ValueError, match="input_weights_dtype"):
        rp.RnnDesc(Leaky(), 5, 7, weights_dtype="int8", input_weights_dtype="int16")


@pytest.mark.parametrize("tolerance", [0.05, 1e-3, 0])
def test_a_sample_bounds_the_error_of_all_outputs(tolerance):
    net = network_of(WorldModel())
    x, sides = inputs_of(net.desc)
    narrow = net.quantize({"x": x, **sides}, tolerance)
    assert error_of(narrow, net, x, sides) <= tolerance
    assert (narrow.desc.weights_dtype == ("int8",)) == (tolerance == 0.05)


def test_rounded_products_stay_close():
    net, rounding = (network_of(WorldModel(), fpmath=fpmath) for fpmath in ("strict", "bf16"))
    x, sides = inputs_of(net.desc)
    assert error_of(rounding, net, x, sides) < 0.01
    found, exact = (
        n.vjp(x, **sides)[1]((np.ones((5, 3, 25)), None, None)) for n in (rounding, net)
    )
    assert_equal(found.weights[0].values(), exact.weights[0].values(), 0.3)


@pytest.mark.parametrize("cell", [WorldModel(), Forecaster(), DelayLine()], ids=repr)
def test_a_stream_gives_the_bits_of_a_call(cell):
    net = network_of(cell)
    (x, sides), stream = inputs_of(net.desc), net.stream(3)
    y, state = net(x, lengths=[5, 5, 3], **sides)

    def feed(time, **options):
        found = stream.step(x[time], **{k: v[time] for k, v in sides.items()}, **options)
        assert_equal(listed(found), [value[time] for value in listed(y)])
        return found

    feed(slice(2))
    out = joined([np.empty_like(value[0]) for value in listed(y)])
    assert all(a is b for a, b in zip(listed(feed(2, out=out)), listed(out), strict=True))
    stream = copy.deepcopy(stream)
    feed(slice(3, 5), active=[True, True, False])
    assert_equal(listed(stream.state), listed(state))


def test_a_bare_frame_has_bare_side_inputs_and_outputs():
    net = network_of(WorldModel())
    x, sides = inputs_of(net.desc)
    found = net.stream().step(x[0, 1], **{name: side[0, 1] for name, side in sides.items()})
    assert_equal(found, [y[0, 1] for y in net(x, **sides)[0]])


class Readout(Written):
    states = {"v": 9, "trace": 3}  # noqa: RUF012

    def body(self, step, f):
        v, trace = step.states
        v = 0.5 * v + f.tanh(step.dense(f.cat(trace, step.x), 9, "input"))
        step.output(step.dense(v, 5, "readout"))
        return v, f.split(v, 3)[1]


def test_compiled_code_steps_a_stream():
    @numba.njit
    def run(stream, x, y):
        for time in range(len(x)):
            y[time] = stream.step(x[time])

    net = network_of(Readout())
    (x, _), stream, y = inputs_of(net.desc), net.stream(3), np.empty((5, 3, 5), "float32")
    run(stream, x, y)
    assert_equal([y, *stream.state], flat(net(x)))
    with pytest.raises(TypeError, match="without side outputs"):
        network_of(DelayLine()).stream(3)._numba_type_  # noqa: B018


@pytest.mark.parametrize("direction", ["r2l", "bi_sum"])
def test_layers_and_directions_are_single_networks_joined(direction):
    net = network_of(Readout(), num_layers=2, direction=direction)
    (x, _), weights = inputs_of(net.desc), iter(net.weights)
    y, sides = x, ["l2r", "r2l"][direction == "r2l" :]
    for _ in range(2):
        ones = [rp.Network(Readout(), 5, 7, direction=d, weights=[next(weights)]) for d in sides]
        y = sum(one(y, lengths=LENGTHS)[0] for one in ones)
    assert_equal([net(x, lengths=LENGTHS)[0]], [y], 1e-6)


@pytest.mark.parametrize("cell", [WorldModel(), Readout()], ids=repr)
def test_every_form_of_input_gives_the_same(cell):
    net, flipped = (network_of(cell, batch_first=first) for first in (False, True))
    (x, sides), lengths = inputs_of(net.desc), np.array([5, 2, 1])
    (y, *rest), is_on = flat(net(x, lengths=lengths, **sides)), np.arange(5)[:, None] < lengths
    count = len(interface_of(net.desc).output_sizes)

    def passes(net, x, **options):
        result, pullback = net.vjp(x, **options, **sides)
        found = pullback(result[0], result[1])
        gradients = [*found.state, *found.side_inputs.values(), *found.weights[0].values()]
        assert_equal(flat(net(x, **options, **sides)), flat(result), 1e-6)
        return [flat(result)[0], found.x], [*flat(result)[1:], *gradients]

    sequences, others = passes(net, x, lengths=lengths)
    for found, arrange in (
        (passes(flipped, x.swapaxes(0, 1), lengths=lengths), lambda v: v.swapaxes(0, 1)),
        (passes(net, x[is_on], batch_sizes=is_on.sum(1)), lambda v: v[is_on]),
        (passes(net, x, mask=is_on), lambda v: v),
    ):
        assert_equal([*found[0], *found[1]], [*map(arrange, sequences), *others], 1e-4)
    single = net(x[:, 0], **{name: side[:, 0] for name, side in sides.items()})
    assert_equal(flat(single), [value[:, 0] for value in (y, *rest)])
    nothing, state = net(x, lengths=lengths, return_sequence=False, **sides)
    assert nothing is None
    assert_equal(state, rest[count - 1 :])
    out = [np.full_like(value, np.nan) for value in (y, *rest)[:count]]
    net(x, lengths=lengths, out=joined(out), **sides)
    assert_equal(out, (y, *rest)[:count])


@pytest.mark.parametrize("cell", [WorldModel(), Spiking()], ids=repr)
def test_primitives_serve_any_call_within_their_capacity(cell):
    net = network_of(cell)
    x, sides = inputs_of(net.desc)
    (y, state), pullback = net.vjp(x, lengths=LENGTHS, **sides)
    expected = pullback(y, state)
    pd = rp.PrimitiveDesc(rp.RnnDesc(cell, 5, 7, steps=9, batch=4), "forward_training")
    forward, backward = rp.Primitive(pd), rp.Primitive(pd.backward())
    packed = pickle.loads(pickle.dumps(rp.reorder(net.weights, pd.weights_layout)))
    result = forward(packed, x, lengths=LENGTHS, **sides)
    assert_equal(flat((result.y, result.state)), flat((y, state)))
    data = backward(packed, x, result, y, state, wrt="data")
    assert_equal(
        [data.x, *data.state, *data.side_inputs.values()],
        [expected.x, *expected.state, *expected.side_inputs.values()],
    )
    weights = backward(packed, x, result, gates=data.gates, wrt="weights").weights
    assert_equal(weights[0].values(), expected.weights[0].values(), 1e-4)
    backward(packed, x, result, y, state, accumulate=True, out=weights)
    assert_equal(weights[0].values(), [2 * w for w in expected.weights[0].values()], 1e-4)


class Sum(cells.Cell):
    def equations(self, step):
        return step.h + step.x


def test_a_cell_may_have_no_weights(tmp_path):
    rp.Network(Sum(), 5, 5).quantize().save(tmp_path / "net")
    net = rp.load(tmp_path / "net", Sum()).astype("float32")
    x, _ = inputs_of(net.desc)
    (y, _), pullback = net.vjp(x)
    assert_equal([y, pullback(x).x], [x.cumsum(0), x[::-1].cumsum(0)[::-1]])


def test_what_cannot_hold_a_general_cell_says_so():
    net = network_of(DenseLstm())
    with pytest.raises(TypeError, match="cell: expected Rnn, Lstm or Gru"):
        rp.to_flat(net.desc, net.weights, "torch")
    for cell, option, value in (
        (DenseLstm(), "num_layers", 2),
        (DelayLine(), "direction", "bi_sum"),
        (DelayLine(), "flip_output", True),
        (Sum(), "skip_input", True),
    ):
        with pytest.raises(ValueError, match=f"^{option}: expected"):
            rp.Network(cell, 5, 5 if option == "skip_input" else 7, **{option: value})
    assert "DenseLstm" in repr(net) + str(rp.PrimitiveDesc(net.desc))
