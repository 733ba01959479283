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
layers = importlib.import_module("keras").layers

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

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
@pytest.mark.parametrize(("merge_mode", "use_bias"), [("concat", True), ("sum", False)])
def test_bidirectional(make, merge_mode, use_bias):
    check(layers.Bidirectional(make(use_bias=use_bias), merge_mode))


def test_a_backward_layer_with_its_own_activations():
    backward = KINDS["gru"](go_backwards=True, activation="relu")
    check(layers.Bidirectional(KINDS["gru"](), backward_layer=backward))


@pytest.mark.parametrize(
    "name",
    [None, "sigmoid", "relu", "elu", "softplus", "softsign", "leaky_relu", "sparse_sigmoid"],
)
def test_activations(name):
    check(KINDS["rnn"](activation=name))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_each_activation_has_its_own_role(kind):
    check(KINDS[kind](activation="softsign", recurrent_activation="hard_sigmoid"))


@pytest.mark.parametrize("cell", [layers.SimpleRNNCell, layers.LSTMCell, layers.GRUCell])
def test_the_generic_layer_around_a_cell(cell):
    check(layers.RNN(cell(5), go_backwards=True, **EVERYTHING))


def test_an_initial_state():
    layer = built(layers.Bidirectional(KINDS["lstm"]()))
    h, c = np.random.default_rng(2).normal(size=(2, 2, 3, 5)).astype(np.float32)
    expected = run(layer, initial_state=[h[0], c[0], h[1], c[1]])
    assert_close(rp.from_keras(layer)(X, (h, c)), expected, 2e-6)


def test_going_backwards_flips_each_row_within_its_length():
    layer, lengths = built(KINDS["gru"](go_backwards=True)), [2, 6, 1]
    y, h = rp.from_keras(layer)(X, lengths=lengths)
    for row, length in enumerate(lengths):
        assert_close((y[[row], :length], h[:, [row]]), run(layer, X[[row], :length]), 2e-6)
        assert not y[row, length:].any()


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
        (layers.RNN([layers.GRUCell(5)] * 1), "layer: .* found 'StackedRNNCells'"),
        (layers.LSTM(5, activation="gelu"), "activation: expected one of .* found 'gelu'"),
        (
            layers.GRU(5, recurrent_activation=layers.ReLU(6)),
            "recurrent_activation: expected one of",
        ),
        (layers.Bidirectional(layers.GRU(5), "mul"), "merge_mode: .* found 'mul'"),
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
