"""Imported layers agree with Keras 3, on its PyTorch backend."""

import importlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import rnnprims as rp
from tests.support.gold import assert_close

os.environ["KERAS_BACKEND"] = "torch"
keras = importlib.import_module("keras")
layers = keras.layers

pytestmark = pytest.mark.filterwarnings(
    "ignore:__array__ implementation:DeprecationWarning",
    "ignore:Layer .* was passed an input with a mask",
    "error:model|reset_after|merge_mode",
)

X = np.random.default_rng(0).normal(size=(3, 6, 4)).astype(np.float32)  # (N, T, C)
EVERYTHING = {"return_sequences": True, "return_state": True}
KINDS = {
    "rnn": lambda **options: layers.SimpleRNN(5, **EVERYTHING | options),
    "lstm": lambda **options: layers.LSTM(5, **EVERYTHING | options),
    "gru": lambda **options: layers.GRU(5, **EVERYTHING | options),
    "classic_gru": lambda **options: layers.GRU(5, reset_after=False, **EVERYTHING | options),
}
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def built(layer):
    """With random weights, since Keras starts most biases at zero."""
    layer.build(X.shape)
    rng = np.random.default_rng(1)
    layer.set_weights([rng.uniform(-0.5, 0.5, array.shape) for array in layer.get_weights()])
    return layer


def run(layer, x=X, **arguments):
    """The layer's results as a network's (y, state)."""
    y, *states = (tensor.detach().numpy() for tensor in layer(x, **arguments))
    directions = 2 if isinstance(layer, layers.Bidirectional) else 1
    states = tuple(np.reshape(states, (directions, -1, *states[0].shape)).swapaxes(0, 1))
    return y, states if len(states) > 1 else states[0]


def check(layer):
    assert_close(rp.from_keras(built(layer))(X), run(layer), 2e-6)


@every_kind
@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("go_backwards", [False, True])
def test_one_direction(make, use_bias, go_backwards):
    check(make(use_bias=use_bias, go_backwards=go_backwards))


@every_kind
@pytest.mark.parametrize(
    ("merge_mode", "use_bias"), [("concat", True), ("sum", False), ("ave", True), ("mul", True)]
)
def test_bidirectional(make, merge_mode, use_bias):
    check(layers.Bidirectional(make(use_bias=use_bias), merge_mode))


def test_outputs_that_are_not_merged_stand_side_by_side_with_a_warning():
    layer = built(layers.Bidirectional(layers.GRU(5, return_sequences=True), None))
    with pytest.warns(UserWarning, match="merge_mode: .* the halves of y") as caught:
        y, _ = rp.from_keras(layer)(X)
    assert caught[-1].filename == __file__
    assert_close(y, np.concatenate([half.detach().numpy() for half in layer(X)], axis=2), 2e-6)


def test_a_backward_layer_with_its_own_activations():
    backward = KINDS["gru"](go_backwards=True, activation="relu")
    check(layers.Bidirectional(KINDS["gru"](), backward_layer=backward))


@pytest.mark.parametrize(
    "name",
    [
        None, "sigmoid", "relu", "elu", "softplus", "softsign", "leaky_relu", "sparse_sigmoid",
        "selu", "silu", "swish", "relu6", "gelu", "mish", "hard_silu", "hard_tanh", "celu",
    ],
)  # fmt: skip
def test_activations(name):
    layer = built(KINDS["rnn"](activation=name))
    net = rp.from_keras(layer)
    assert_close(net(X), run(layer), 2e-6)
    # Inputs that reach every kink.
    np.testing.assert_allclose(net(10 * X[:, :1])[0], run(layer, 10 * X[:, :1])[0], 2e-6, 2e-6)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_each_activation_has_its_own_role(kind):
    check(KINDS[kind](activation="softsign", recurrent_activation="hard_sigmoid"))


@pytest.mark.parametrize("cell", [layers.SimpleRNNCell, layers.LSTMCell, layers.GRUCell])
def test_the_generic_layer_around_a_cell(cell):
    check(layers.RNN(cell(5), go_backwards=True, **EVERYTHING))


@pytest.mark.parametrize("cell", [layers.SimpleRNNCell, layers.LSTMCell, layers.GRUCell])
@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("way", ["forwards", "backwards", "concat", "sum", "mul"])
def test_a_stack_of_like_cells_is_a_deep_network(cell, use_bias, way):
    cells = [cell(5, use_bias=use_bias) for _ in range(3)]
    layer = layers.RNN(cells, go_backwards=way == "backwards", **EVERYTHING)
    layer = built(layers.Bidirectional(layer, way) if way in ("concat", "sum", "mul") else layer)
    y, *states = (tensor.detach().numpy() for tensor in keras.tree.flatten(layer(X)))
    parts = 2 if cell is layers.LSTMCell else 1
    # From (direction, layer, part, N, H) to (part, layer * direction, N, H).
    states = np.reshape(states, (-1, 3, parts, 3, 5)).swapaxes(0, 2).reshape(parts, -1, 3, 5)
    assert_close(rp.from_keras(layer)(X), (y, tuple(states) if parts > 1 else states[0]), 2e-6)


def test_a_model_with_one_recurrent_layer():
    model = built(keras.Sequential([layers.GRU(5, return_sequences=True), layers.Dense(2)]))
    assert_close(rp.from_keras(model)(X)[0], model.layers[0](X).detach().numpy(), 2e-6)


def test_the_layers_of_a_model_or_its_config_are_listed_and_chosen_by_name_or_position():
    first = built(KINDS["gru"](name="first"))
    second = built(layers.Bidirectional(KINDS["lstm"](), name="second"))
    x = keras.Input(X.shape[1:])
    inner = keras.Model(x, second(x)[0])
    model = keras.Model(x, inner(layers.Dense(4)(first(x)[0])))
    for source in (model, model.get_config(), json.loads(model.to_json())):
        for position, layer in enumerate([first, second]):
            weights = None if source is model else layer.get_weights()
            for wanted in (position, layer.name):
                assert_close(rp.from_keras(source, weights, layer=wanted)(X), run(layer), 2e-6)
        for wanted in (None, "third", 2):
            listing = r"layer: .*\n  0: GRU 'first'\n  1: Bidirectional 'second'$"
            with pytest.raises(ValueError, match=listing):
                rp.from_keras(source, layer=wanted)


def test_the_keyword_layer_takes_a_layer_alone_and_is_never_ignored():
    layer = built(KINDS["gru"]())
    assert_close(rp.from_keras(layer=layer)(X), run(layer), 2e-6)
    net = rp.from_keras(layer=layer.get_config(), weights=layer.get_weights())
    assert_close(net(X), run(layer), 2e-6)
    with pytest.raises(ValueError, match="layer: expected one of these"):
        rp.from_keras(layer, layer="other")
    with pytest.raises(TypeError, match="layer: expected"):
        rp.from_keras(layer, layer=1.5)


@pytest.mark.parametrize(
    ("masker", "shape"),
    [(layers.Masking(), (6, 4)), (layers.Embedding(9, 4, mask_zero=True), (6,))],
)
def test_a_model_that_makes_a_mask_is_refused(masker, shape):
    model = keras.Sequential([keras.Input(shape), masker, layers.LSTM(5)])
    for source in (model, model.get_config()):
        with pytest.raises(ValueError, match=r"model: expected no mask, .* alone, .* `mask=`"):
            rp.from_keras(source, model.layers[1].get_weights())


def test_an_initial_state():
    layer = built(layers.Bidirectional(KINDS["lstm"]()))
    h, c = np.random.default_rng(2).normal(size=(2, 2, 3, 5)).astype(np.float32)
    expected = run(layer, initial_state=[h[0], c[0], h[1], c[1]])
    assert_close(rp.from_keras(layer)(X, (h, c)), expected, 2e-6)


def test_going_backwards_flips_the_padding_too():
    layer = built(KINDS["gru"](go_backwards=True, zero_output_for_mask=True))
    x, lengths = X[:, :5], np.array([2, 5, 1])
    y, h = rp.from_keras(layer)(x, lengths=lengths)
    assert y[0].any(axis=1).tolist() == [False, False, False, True, True]
    mask = keras.ops.convert_to_tensor(np.arange(5) < lengths[:, None])
    assert_close((y, h), run(layer, x, mask=mask), 2e-6)


# Padding at the start, gaps, and a row with no step.
MASK = np.array([[0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 1, 0], [0, 0, 0, 0, 0, 0]], bool)


@every_kind
@pytest.mark.parametrize("way", ["forwards", "backwards", "concat", "ave", "mul"])
def test_a_mask_of_any_pattern(make, way):
    layer = make(go_backwards=way == "backwards", zero_output_for_mask=True)
    layer = built(layer if way.endswith("wards") else layers.Bidirectional(layer, way))
    expected = run(layer, mask=keras.ops.convert_to_tensor(MASK))
    assert_close(rp.from_keras(layer)(X, mask=MASK.T), expected, 2e-6)


def test_a_model_on_sequences_that_are_padded_at_the_start():
    ids = keras.utils.pad_sequences([[3, 1], [5, 2, 8, 4], [7]])
    embedding, layer = layers.Embedding(9, 4, mask_zero=True), built(KINDS["lstm"]())
    tokens = keras.Input((4,), dtype="int32")
    model = keras.Model(tokens, layer(embedding(tokens)))
    net = rp.from_keras(layer)
    x = embedding.get_weights()[0][ids]
    assert_close(net(x, mask=ids.T != 0), run(model, ids), 2e-6)


def test_a_float64_layer_gives_a_float64_network():
    assert rp.from_keras(built(KINDS["lstm"](dtype="float64"))).desc.dtype == "float64"


@every_kind
@pytest.mark.parametrize("wrap", [lambda layer: layer, layers.Bidirectional])
def test_configs_with_and_without_a_class_name(make, wrap):
    layer = built(wrap(make()))
    for config in (layer.get_config(), layers.serialize(layer)):
        net = rp.from_keras(json.loads(json.dumps(config)), layer.get_weights())
        assert_close(net(X), run(layer), 2e-6)


def test_a_config_needs_neither_keras_nor_any_extra():
    script = """if True:
        import sys
        sys.modules.update(keras=None, torch=None, onnx=None)  # importing one now fails
        import rnnprims as rp
        config = {"class_name": "SimpleRNN", "config": {"units": 1, "use_bias": False}}
        print(rp.from_keras(config, [[[2.0]], [[3.0]]]).weights[0]["iter"].item())
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3.0\n"


def test_a_keras_2_config_has_its_own_slope_and_layout():
    layer = built(KINDS["rnn"](activation="hard_sigmoid"))
    net = rp.from_keras(layer.get_config() | {"time_major": True}, layer.get_weights())
    assert net.desc.cell.activations == (rp.cells.Activation("hard_sigmoid", 0.2, 0.5),)
    assert not net.desc.batch_first


def as_early_keras_2(layer):
    later = {"reset_after", "zero_output_for_mask", "seed"}
    return {key: value for key, value in layer.get_config().items() if key not in later}


@pytest.mark.parametrize("use_bias", [True, False])
def test_a_gru_from_before_reset_after_is_the_classic_one(use_bias):
    layer = built(KINDS["classic_gru"](use_bias=use_bias))
    config = as_early_keras_2(layer) | {"implementation": 1}
    for source in (config, {"class_name": "GRU", "config": config}):
        assert_close(rp.from_keras(source, layer.get_weights())(X), run(layer), 2e-6)


def test_an_early_simple_rnn_has_the_slope_of_keras_2():
    layer = built(KINDS["rnn"](activation="hard_sigmoid"))
    net = rp.from_keras(as_early_keras_2(layer), layer.get_weights())
    assert net.desc.cell.activations == (rp.cells.Activation("hard_sigmoid", 0.2, 0.5),)


def test_a_short_gru_config_follows_its_bias_or_warns():
    for kind in ("gru", "classic_gru"):
        layer, config = built(KINDS[kind]()), {"class_name": "GRU", "config": {"units": 5}}
        assert_close(rp.from_keras(config, layer.get_weights())(X), run(layer), 2e-6)
    config["config"]["use_bias"] = False
    with pytest.warns(UserWarning, match="reset_after: .* taking True"):
        assert rp.from_keras(config, layer.get_weights()[:2]).desc.cell.linear_before_reset


def test_a_stateful_layer_warns_that_the_caller_carries_the_state():
    layer = built(KINDS["gru"](stateful=True))
    with pytest.warns(UserWarning, match="stateful"):
        net = rp.from_keras(layer)
    run(layer)
    assert_close(net(X, net(X)[1]), run(layer), 2e-6)


def against(backward, **options):
    return layers.Bidirectional(layers.GRU(5, **options), backward_layer=backward)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (layers.Dense(5), "layer: expected one of .* found 'Dense'"),
        (layers.RNN([layers.GRUCell(5), layers.GRUCell(4)]), r"cells\[1\]: expected units to be 5"),
        (layers.RNN([layers.GRUCell(5), layers.LSTMCell(5)]), r"cells\[1\]: expected cell to be"),
        (keras.Sequential([layers.Dense(5)]), "model: expected a recurrent layer, found none"),
        (keras.Sequential([layers.ConvLSTM1D(5, 1)]), "layer: .* found 'ConvLSTM1D'"),
        (layers.LSTM(5, activation="softmax"), "activation: expected one of .* found 'softmax'"),
        (
            layers.GRU(5, recurrent_activation=layers.ReLU(6)),
            "recurrent_activation: expected one of",
        ),
        (layers.Bidirectional(layers.GRU(5)).get_config() | {"merge_mode": "max"}, "merge_mode: "),
        (against(layers.GRU(5), go_backwards=True), "go_backwards: expected False"),
        (against(layers.GRU(4, go_backwards=True)), "backward_layer: expected units to be 5"),
        (against(layers.LSTM(5, go_backwards=True)), "backward_layer: expected cell to be Gru"),
        (layers.LSTM(5), r"weights: expected 3 arrays, found 0 \(is the layer built\?\)"),
        ({"units": 5}, "layer: expected the config of a recurrent layer"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(layer, message):
    with pytest.raises(ValueError, match=message):
        rp.from_keras(layer)


def test_weights_must_fit_the_config():
    layer = built(KINDS["gru"]())
    config, (kernel, recurrent, bias) = layer.get_config(), layer.get_weights()
    with pytest.raises(TypeError, match="weights: expected a list"):
        rp.from_keras(config)
    with pytest.raises(ValueError, match=r"weights\[2\]: expected shape \(2, 15\), found \(15,\)"):
        rp.from_keras(config, [kernel, recurrent, bias[0]])
    with pytest.raises(TypeError, match=r"weights\[1\]: expected real"):
        rp.from_keras(config, [kernel, recurrent * 1j, bias])
