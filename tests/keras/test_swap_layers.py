"""Swapped layers agree with Keras's own. A process has one backend, so the others get their own."""

import importlib.util
import os
import zipfile

import numpy as np
import pytest

from rnnprims.keras import restore_layers, swap_layers
from tests.support import examples, isolation

os.environ["KERAS_BACKEND"] = BACKEND = os.environ.get("RNNPRIMS_TEST_KERAS", "torch")
keras = importlib.import_module("keras")
layers = keras.layers

pytestmark = pytest.mark.filterwarnings(
    "ignore:__array__ implementation:DeprecationWarning",
    "ignore:Layer .* was passed an input with a mask",
    "error:.*left as it is",
)
N, T, C, H = 4, 6, 3, 5
RNG = np.random.default_rng(0)
X = RNG.normal(size=(2 * N, T, C)).astype(np.float32)


@pytest.fixture
def calls(monkeypatch):
    """Grows with each pass of ours that is run or traced."""
    backend, found = importlib.import_module(f"rnnprims.keras.on_{BACKEND}"), []
    run = backend.run
    monkeypatch.setattr(backend, "run", lambda *args: found.append(1) or run(*args))
    return found


def assert_same(found, expected):
    for ours, theirs in zip(*map(keras.tree.flatten, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-4)


def check_training(build, inputs, calls):
    """Equal seeds give equal weights, and equal masks of dropout."""
    results = []
    for prepare in (restore_layers, swap_layers):
        keras.utils.set_random_seed(0)
        model = build()
        model.compile(keras.optimizers.SGD(0.1), "mse")
        targets = [np.ones((2 * N, *y.shape[1:]), np.float32) for y in model.outputs]
        assert not calls
        assert prepare(model) is model
        model.fit(inputs, targets, batch_size=N, epochs=2, shuffle=False, verbose=0)
        results.append((model.get_weights(), model.predict(inputs, batch_size=N, verbose=0)))
    assert len(calls) >= 2
    assert_same(*results)


def test_nested_and_bidirectional_layers_train(calls):
    def build():
        both = layers.Bidirectional(layers.LSTM(H, return_sequences=True, dropout=0.3))
        return keras.Sequential(
            [
                keras.Input((T,), dtype="int32"),
                layers.Embedding(5, C, mask_zero=True),
                keras.Sequential([both, layers.GRU(H)]),
            ]
        )

    check_training(build, RNG.integers(3, size=(2 * N, T)), calls)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RNNPRIMS_TEST_SEEDS", 2))))
def test_random_options(seed, calls, monkeypatch):
    def on_copies(self, sequences, initial_state, *args, loop=layers.RNN.inner_loop, **options):
        states = keras.tree.map_structure(lambda state: state.clone(), initial_state)
        return loop(self, sequences, states, *args, **options)

    if BACKEND == "torch":  # where Keras 3.8's own loop cannot train a stateful layer
        monkeypatch.setattr(layers.RNN, "inner_loop", on_copies)
    rng = np.random.default_rng(seed)
    kind = [layers.GRU, layers.SimpleRNN, layers.LSTM][seed % 3]
    flags = "return_sequences", "go_backwards", "stateful", "use_bias", "zero_output_for_mask"
    options = {name: bool(rng.integers(2)) for name in flags}
    options |= {name: rng.choice([0, 0.3]) for name in ("dropout", "recurrent_dropout")}
    options["activation"] = str(rng.choice(["tanh", "relu", "softsign", "elu"]))
    if kind is not layers.SimpleRNN:
        options["recurrent_activation"] = str(rng.choice(["sigmoid", "hard_sigmoid"]))
    if kind is layers.GRU:
        options["reset_after"] = seed % 2 == 1
    is_masked, gaps = seed % 4 < 3, rng.random((2 * N, T, 1)) < 0.3

    def build():
        x = keras.Input((T, C), batch_size=N)
        count = 0 if options["stateful"] else 1 + (kind is layers.LSTM)
        state = [layers.Dense(H)(x[:, 1]) for _ in range(count)] or None
        layer = kind(H, return_state=True, **options)
        return keras.Model(x, list(layer(layers.Masking()(x) if is_masked else x, state)))

    check_training(build, X * ~gaps, calls)


def small_model():
    return keras.Sequential([keras.Input((T, C)), layers.Bidirectional(layers.LSTM(H))])


def test_a_saved_model_is_keras_own_and_a_swap_can_be_undone(tmp_path, calls):
    model = small_model()
    expected, config = model.predict(X, verbose=0), model.get_config()
    assert_same(swap_layers(swap_layers(model)).predict(X, verbose=0), expected)
    assert len(calls) >= 2 and model.get_config() == config
    model.save(path := tmp_path / "model.keras")
    with zipfile.ZipFile(path) as archive:
        assert not [name for name in archive.namelist() if b"rnnprims" in archive.read(name)]
    calls.clear()
    assert_same(keras.saving.load_model(path).predict(X, verbose=0), expected)
    assert_same(restore_layers(model).predict(X, verbose=0), expected)
    assert not calls


@pytest.mark.filterwarnings("ignore")
def test_an_export_needs_nothing_of_ours(tmp_path):
    model = swap_layers(small_model())
    expected = model.predict(X, verbose=0)
    if BACKEND == "torch":
        import torch

        program = torch.export.export(model, (x := torch.from_numpy(X),))
        assert "rnnprims" not in program.graph_module.code
        return assert_same(program.module()(x).detach().numpy(), expected)
    tf = pytest.importorskip("tensorflow")
    model.export(tmp_path, verbose=False)
    graph = (tmp_path / "saved_model.pb").read_bytes()
    assert b"PyFunc" not in graph and b"rnnprims_forward" not in graph
    loaded = tf.saved_model.load(tmp_path)
    assert_same(loaded.serve(X).numpy(), expected)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="needs that backend")
def test_tensorflows_compiler_and_tape():
    import tensorflow as tf

    def gradient(model, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        return tape.gradient(y, x)

    model, x = small_model(), tf.constant(X)
    expected = model(x).numpy(), gradient(model, x).numpy()
    compiled = tf.function(swap_layers(model), jit_compile=True)
    assert_same((compiled(x).numpy(), gradient(model, x).numpy()), expected)
    with tf.GradientTape() as tape:
        penalty = gradient(model, x) ** 2
    with pytest.raises(NotImplementedError, match="only a first derivative"):
        tape.gradient(penalty, model.trainable_weights)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: layers.LSTM(H, activation=lambda x: x), "we lack its activation, <lambda>"),
        (lambda: layers.GRU(H, dtype="mixed_bfloat16"), "its dtype policy is mixed_bfloat16"),
        (
            lambda: layers.RNN(layers.GRUCell(H), dtype="mixed_bfloat16"),
            "its dtype policy is float32 and mixed_bfloat16",
        ),
        (
            lambda: layers.RNN(layers.GRUCell(H, activity_regularizer="l2")),
            "its cell has an activity_regularizer",
        ),
        (lambda: layers.SimpleRNN(H, unroll=True), "it asks for unroll=True"),
        (lambda: layers.ConvLSTM1D(H, 1), "its cell is a ConvLSTMCell"),
    ],
)
def test_a_layer_that_we_cannot_run_is_reported(make, reason):
    layer = make()
    with pytest.warns(UserWarning, match=f"{layer.name}: left as it is, since {reason}"):
        swap_layers(layer)
    assert "inner_loop" not in vars(layer)


def test_an_activation_that_is_changed_after_the_swap_counts():
    def tanh(x):
        return 2 * keras.ops.tanh(x)

    layer = swap_layers(layers.SimpleRNN(H))
    layer.cell.activation = tanh
    with pytest.warns(UserWarning, match="we lack its activation, tanh"):
        found = layer(X)
    assert_same(*map(keras.ops.convert_to_numpy, (found, restore_layers(layer)(X))))


def test_what_has_nothing_to_swap_is_reported():
    with pytest.raises(TypeError, match="model: expected a Keras 3 model or layer"):
        swap_layers([layers.LSTM(H)])
    with pytest.warns(UserWarning, match="no recurrent layer"):
        swap_layers(layers.Dense(H))


@pytest.mark.skipif(BACKEND != "torch", reason="it is the one that starts the others")
@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_on_another_backend(backend, monkeypatch):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"needs {backend}")
    monkeypatch.setenv("RNNPRIMS_TEST_KERAS", backend)
    assert " passed" in isolation.finish(isolation.start("-m", "pytest", "-q", __file__))


@pytest.mark.skipif(BACKEND != "torch", reason="one backend will do")
def test_the_example_follows_keras_curve():
    ours, theirs = examples.load("keras_tagger").main(["--epochs", "2", "--sentences", "32"])
    assert ours == pytest.approx(theirs, abs=2e-4)
