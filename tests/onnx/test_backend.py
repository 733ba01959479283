"""The backend against ONNX's own cases, MIGraphX's figures and ONNX Runtime."""

import importlib

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx.backend.test.case import node as node_cases

from rnnprims.onnx import Backend
from tests.support import gold
from tests.support.gold import assert_close
from tests.support.onnx_models import (
    make_model,
    make_node,
    random_tensors,
    run_in_onnx_runtime,
    split,
)


def conformance_cases():
    # Importing a module registers its cases. The public collector would build every operator's.
    for name in ("rnn", "lstm", "gru"):
        importlib.import_module(f"{node_cases.__name__}.{name}")
    return list(node_cases._NodeTestCases)


@pytest.fixture
def lstm():
    """An LSTM node with every input, and those inputs."""
    tensors = random_tensors("LSTM", np.random.default_rng(0))
    return make_node("LSTM", tensors, hidden_size=5), tensors


def test_no_conformance_case_is_lost():
    assert len(conformance_cases()) >= 18


@pytest.mark.parametrize("case", conformance_cases(), ids=lambda case: case.name)
def test_conformance(case):
    assert Backend.is_compatible(case.model)
    ((inputs, outputs),) = case.data_sets
    for found, expected in zip(Backend.prepare(case.model).run(inputs), outputs, strict=True):
        np.testing.assert_allclose(found, expected, case.rtol, case.atol, strict=True)


@pytest.mark.parametrize("case", gold.migraphx(), ids=str)
def test_migraphx_nodes_with_their_short_and_long_activation_lists(case):
    source = case.source
    feeds = {name: np.float32(value) for name, value in source["inputs"].items()}
    found = Backend.run_node(make_node(source["op"], feeds, **source["attributes"]), feeds)
    for name, expected in source["outputs"].items():
        assert_close(found[name], np.array(expected), case.tolerance)


def test_a_peephole_lstm_with_bias_and_both_initial_states():
    tensors = random_tensors("LSTM", np.random.default_rng(1), steps=3, batch=2, width=8, hidden=5)
    del tensors["sequence_lens"]
    fed, stored = split(tensors)
    model = make_model([make_node("LSTM", tensors, hidden_size=5)], fed, stored)
    assert_close(Backend.run_model(model, fed), run_in_onnx_runtime(model, fed), 1e-6)


def test_one_node_reads_another_nodes_output():
    tensors = random_tensors("GRU", np.random.default_rng(2))
    fed, stored = split(tensors, fed=["X"])
    nodes = [
        helper.make_node("GRU", ["X", "W", "R"], ["", "code"], hidden_size=5),
        helper.make_node("GRU", ["X", "W", "R", "B", "", "code"], ["Y"], hidden_size=5),
    ]
    model = make_model(nodes, fed, stored, outputs=["Y", "code"])
    assert_close(Backend.prepare(model).run(fed["X"]), run_in_onnx_runtime(model, fed), 1e-6)


def test_an_input_replaces_its_initializer_for_one_run(lstm):
    node, tensors = lstm
    fed, stored = split(tensors)
    model = make_model([node], fed | {"R": stored["R"]}, stored)
    prepared = Backend.prepare(model)
    for feeds in (fed | {"R": -stored["R"]}, fed):
        assert_close(prepared.run(feeds), run_in_onnx_runtime(model, feeds), 1e-6)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float16, 2**-11), (ml_dtypes.bfloat16, 2**-8), (np.float64, 1e-6)]
)
def test_outputs_have_the_type_of_x(lstm, dtype, tolerance):
    node, tensors = lstm
    narrow = {k: v.astype(dtype) if v.dtype.kind == "f" else v for k, v in tensors.items()}
    wide = {name: array.astype(tensors[name].dtype) for name, array in narrow.items()}
    found = Backend.run_model(make_model([node], narrow, opset=22), narrow)
    assert {array.dtype for array in found} == {np.dtype(dtype)}
    expected = run_in_onnx_runtime(make_model([node], wide), wide)
    assert_close([array.astype(np.float32) for array in found], expected, tolerance)


def test_no_steps_leave_a_state_of_zeros():
    tensors = random_tensors("GRU", np.random.default_rng(3), steps=0)
    del tensors["sequence_lens"]
    found = Backend.run_node(make_node("GRU", tensors), tensors)
    assert_close(found, [np.zeros((0, 1, 2, 5)), np.zeros((1, 2, 5))], 0)


def test_other_operators_are_refused_by_name(lstm):
    node, tensors = lstm
    others = [
        helper.make_node("Relu", ["Y"], ["Z"]),
        helper.make_node("GRU", [], ["V"], domain="a"),
    ]
    model = make_model([node, *others], tensors)
    assert not Backend.is_compatible(model)
    with pytest.raises(ValueError, match=r"found Relu, a\.GRU"):
        Backend.prepare(model)


def test_other_devices_and_options_are_refused(lstm):
    model = make_model([lstm[0]], lstm[1])
    assert not Backend.supports_device("CUDA")
    with pytest.raises(ValueError, match="device: expected one of CPU; found 'CUDA'"):
        Backend.prepare(model, "CUDA")
    with pytest.raises(TypeError, match="threads: "):
        Backend.prepare(model, threads=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": np.ones((3, 8), np.float32)}, "X: expected 3 axes"),
        ({"X": np.ones((3, 2, 8))}, "X: expected 3 axes of float32, found float64"),
        ({"X": np.ones((3, 2, 7), np.float32)}, r"X: expected shape \(3, 2, 8\)"),
        ({"initial_c": np.ones((1, 1, 5), np.float32)}, r"initial_c: expected shape \(1, 2, 5\)"),
        ({"P": np.ones((1, 15), int)}, "P: expected float16 or"),
        ({"sequence_lens": np.int32([1, 4])}, "lengths: expected"),
        ({"Z": np.ones(1)}, "inputs: expected"),
    ],
)
def test_bad_inputs_are_named(lstm, change, message):
    node, tensors = lstm
    with pytest.raises(ValueError, match=message):
        Backend.prepare(make_model([node], tensors)).run(tensors | change)
