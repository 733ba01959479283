"""Seeded random nodes, with every attribute and optional input, agree with ONNX Runtime."""

import numpy as np
import pytest

import rnnprims as rp
from rnnprims import reference
from rnnprims.onnx import Backend, InferenceSession
from tests.support import onnx_models
from tests.support.gold import assert_close

ROLES = {"RNN": 1, "GRU": 2, "LSTM": 3}
SWITCHES = {"RNN": [], "GRU": ["linear_before_reset"], "LSTM": ["input_forget", "P"]}
# name: how many of alpha and beta it takes
ACTIVATIONS = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0}
ACTIVATIONS |= {"LeakyRelu": 1, "ThresholdedRelu": 1, "Elu": 1}
ACTIVATIONS |= {"Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2}
SIZES = [1, 2, 3, 5, 8, 15, 16, 17, 33]
# Every new set of equations is compiled, so nodes share these. Their numbers and shapes differ.
FAMILIES = 72


def random_equations(family):
    """The operator, two directions' activations, and the switches that shape the cell."""
    rng, operator = np.random.default_rng([0, family]), list(ROLES)[family % 3]
    names = []
    if family >= 12:
        names = [list(ACTIVATIONS)[family % len(ACTIVATIONS)]]
        names += rng.choice(list(ACTIVATIONS), 2 * ROLES[operator] - 1).tolist()
    return operator, names, {switch for switch in ["clip", *SWITCHES[operator]] if rng.integers(2)}


def random_node(seed):
    """An operator, its attributes and its inputs, all time-major."""
    rng = np.random.default_rng([1, seed])
    operator, names, switches = random_equations(seed % FAMILIES)
    direction = str(rng.choice(["forward", "reverse", "bidirectional"]))
    directions = 1 + (direction == "bidirectional")
    batch, width, hidden = map(int, rng.choice(SIZES, 3))
    steps = int(rng.integers(1, 8))
    tensors = onnx_models.random_tensors(operator, rng, steps, batch, width, hidden, directions)
    optional = ["B", "sequence_lens", "initial_h", "initial_c"]
    absent = [name for name in optional if rng.integers(3) == 0] + ["P"] * ("P" not in switches)
    tensors = {name: array for name, array in tensors.items() if name not in absent}

    attributes = {"hidden_size": hidden, "direction": direction}
    attributes |= dict.fromkeys(switches & {"linear_before_reset", "input_forget"}, 1)
    if "clip" in switches:
        attributes["clip"] = rng.uniform(0.2, 1.5)
    if names := names[: directions * ROLES[operator]]:
        attributes["activations"] = names
        for rank, key in enumerate(("activation_alpha", "activation_beta")):
            if count := sum(ACTIVATIONS[name] > rank for name in names):
                attributes[key] = rng.uniform(0.1, 0.9, count).tolist()
    return operator, attributes, tensors


def expected_outputs(operator, attributes, tensors):
    node = onnx_models.make_node(operator, tensors, **attributes)
    return onnx_models.run_in_onnx_runtime(onnx_models.make_model([node], tensors), tensors)


def tolerance(outputs):
    return 1e-5 * max(1, *(np.abs(output).max() for output in outputs))


@pytest.mark.parametrize("seed", range(500))
def test_backend(seed):
    operator, attributes, tensors = random_node(seed)
    expected = expected_outputs(operator, attributes, tensors)
    # ONNX Runtime lacks these two variations, so they are made after it has run.
    rng = np.random.default_rng([2, seed])
    if rng.integers(3) == 0:
        del attributes["hidden_size"]
    if layout := int(rng.integers(2)):
        attributes["layout"] = layout
        for name in tensors.keys() & {"X", "initial_h", "initial_c"}:
            tensors[name] = tensors[name].swapaxes(0, 1)
        expected = [np.moveaxis(output, -2, 0) for output in expected]

    fed, stored = onnx_models.split(tensors, [name for name in tensors if rng.integers(2)])
    node = onnx_models.make_node(operator, tensors, **attributes)
    model = onnx_models.make_model(
        [node], fed, stored, opset=int(rng.integers(14 if layout else 7, 23))
    )
    assert_close(Backend.prepare(model).run(list(fed.values())), expected, tolerance(expected))


@onnx_models.needs_session
@pytest.mark.parametrize("seed", range(1000, 1000 + 2 * FAMILIES))
def test_session(seed):
    operator, attributes, tensors = random_node(seed)
    expected, rng = (
        expected_outputs(operator, attributes, tensors),
        np.random.default_rng([3, seed]),
    )
    given = [name for name in ("sequence_lens", "initial_h", "initial_c") if rng.integers(2)]
    fed, stored = onnx_models.split(tensors, ["X", *given])
    model = onnx_models.make_model(
        [onnx_models.make_node(operator, tensors, **attributes)], fed, stored
    )
    session = InferenceSession(model, onnx_models.session_options())
    assert session.placements[0].reason is None
    assert_close(session.run(None, fed), expected, tolerance(expected))


@pytest.mark.parametrize("seed", range(500, 500 + 2 * FAMILIES))
def test_imported_network_and_the_reference(seed):
    operator, attributes, tensors = random_node(seed)
    if (lengths := tensors.get("sequence_lens")) is not None:
        np.maximum(lengths, 1, out=lengths)  # only the backend zeroes an empty row's state
    outputs = expected_outputs(operator, attributes, tensors)
    fed, stored = onnx_models.split(tensors, ["X", "sequence_lens"])
    node = onnx_models.make_node(operator, tensors, **attributes)
    net = rp.from_onnx(onnx_models.make_model([node], fed, stored))
    expected = onnx_models.in_our_terms(outputs)
    assert_close(net(fed["X"], lengths=lengths), expected, tolerance(outputs))

    state = [tensors.get(f"initial_{name}", 0 * outputs[1]) for name in net.desc.cell.states]
    state = state if operator == "LSTM" else state[0]
    exact = reference.forward(net.desc, net.weights, fed["X"], state, lengths)
    assert_close(exact, expected, tolerance(outputs))
