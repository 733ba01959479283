"""Which precision each node of a session gets, with a sample and without."""

import io

import numpy as np
import pytest
import torch
from onnx import helper

import rnnprims as rp
from rnnprims.onnx import InferenceSession
from tests.support import resemblyzer
from tests.support.onnx_models import (
    make_graph,
    make_model,
    needs_session,
    random_tensors,
    run_in_onnx_runtime,
    session_options,
)

pytestmark = needs_session

WIDTH, HIDDEN = 24, 48
RAW = np.geomspace(1e-3, 30, WIDTH, dtype=np.float32)


def stack(sizes, between="Identity", **attributes):
    """Three layers as exporters write them. The first makes up for features of these sizes."""
    rng, nodes, stored = np.random.default_rng(0), [], {"axis": np.array([1])}
    for layer in range(3):
        tensors = random_tensors("LSTM", rng, width=HIDDEN if layer else WIDTH, hidden=HIDDEN)
        tensors["W"] *= 3 if layer else 3 / sizes
        stored |= {f"{name}{layer}": tensors[name] for name in "WRB"}
        inputs = [f"{name}{layer}" for name in "XWRB"]
        nodes += (
            helper.make_node("LSTM", inputs, [f"Y{layer}"], hidden_size=HIDDEN, **attributes),
            helper.make_node("Squeeze", [f"Y{layer}", "axis"], [f"y{layer}"]),
            helper.make_node(between, [f"y{layer}"], [f"X{layer + 1}"]),
        )
    fed = {"X0": rng.standard_normal((30, 4, WIDTH), np.float32) * sizes}
    return make_model(nodes, fed, stored), fed


def types(session):
    return [(p.desc.layer_dtype(0), p.desc.input_weights_dtype) for p in session.placements]


def error(session, model, fed):
    found, exact = session.run(None, fed)[0], run_in_onnx_runtime(model, fed)[0]
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize(("dtype", "bound"), [("int8", 0.08), ("int16", 0.001)])
@pytest.mark.parametrize("sizes", [RAW, np.float32(1)], ids=["raw", "normalised"])
def test_a_chain_of_nodes_is_quantized_as_the_stack_that_it_is(sizes, dtype, bound):
    model, fed = stack(sizes)
    session, net = InferenceSession(model, dtype=dtype), rp.LSTM(WIDTH, HIDDEN, 3)
    net.weights = [rp.from_onnx(model, layer).weights[0] for layer in range(3)]
    net = net.quantize(dtype=dtype)
    assert net.desc.input_weights_dtype
    assert types(session) == [(dtype, net.desc.input_weights_dtype), (dtype, None), (dtype, None)]
    assert error(session, model, fed) < bound


@pytest.mark.filterwarnings("ignore")  # the exporter's
def test_a_trained_speaker_encoder_that_reads_raw_powers():
    x, file = resemblyzer.mel_powers()[:, ::2].astype(np.float32), io.BytesIO()
    module, example = resemblyzer.torch_lstm(3), (torch.from_numpy(x),)
    torch.onnx.export(module, example, file, input_names=["x"], dynamo=False)
    model, fed = file.getvalue(), {"x": x}
    for dtype, sample, bound in ("int8", None, 0.08), ("int16", None, 0.001), ("int8", fed, 0.03):
        assert error(InferenceSession(model, dtype=dtype, sample=sample), model, fed) < bound


def test_a_node_whose_x_is_computed_from_anothers_output_begins_a_stack():
    assert (
        types(InferenceSession(stack(np.float32(1), "Exp")[0], dtype="int8"))
        == [("int8", "int16")] * 3
    )


@pytest.mark.parametrize("sizes", [RAW, np.float32(1)], ids=["raw", "normalised"])
def test_a_sample_gives_each_node_what_quantize_chooses_for_its_input(sizes, tmp_path):
    (model, fed), options = stack(sizes), session_options()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session, x = InferenceSession(model, options, dtype="int8", sample=fed), fed["X0"]
    for layer, place in enumerate(session.placements):
        net = rp.from_onnx(model, layer)
        assert place.desc == net.quantize(x).desc
        x = net(x)[0]
    assert (types(session)[0] == ("int8", None)) == (sizes is not RAW)
    assert error(session, model, fed) < 0.04
    assert [session.end_profiling()] == list(map(str, tmp_path.iterdir()))


@pytest.mark.parametrize("layout", [0, 1])
def test_a_sample_reaches_into_subgraphs_and_a_node_that_it_misses_gets_the_default(layout):
    rng = np.random.default_rng(0)
    tensors = random_tensors("GRU", rng, 6, 6, WIDTH, HIDDEN)
    stored = {"W": tensors["W"] / RAW, "R": tensors["R"], "tame": tensors["W"], "two": np.array(2)}
    fed = {"X": tensors["X"] * RAW, "h": tensors["initial_h"].swapaxes(0, layout).copy()}
    fed |= {"lengths": np.arange(6, dtype=np.int32), "flag": np.array(True)}

    def gru(weights, state, output):
        inputs = ["X", weights, "R", "", "lengths", state]
        return helper.make_node("GRU", inputs, ["", output], hidden_size=HIDDEN, layout=layout)

    steps = [helper.make_node("Identity", ["go"], ["again"]), gru("W", "carried", "looped")]
    carried = {"turn": np.array(0), "go": np.array(True), "carried": fed["h"]}
    body = make_graph(steps, carried, None, ["again", "looped"])
    for scalar in body.input[:2]:
        scalar.type.tensor_type.shape.SetInParent()
    loop = helper.make_node("Loop", ["two", "", "h"], ["twice"], body=body)
    other = make_graph([gru("tame", "h", "once")])
    choice = helper.make_node(
        "If", ["flag"], ["out"], else_branch=other, then_branch=make_graph([loop])
    )
    model = make_model([choice], fed, stored)
    session = InferenceSession(model, dtype="int8", sample=fed)
    missed, reached = types(session)
    assert missed == ("int8", "int16") and reached != ("int8", None)
    assert reached != types(InferenceSession(model, dtype="int8"))[1]
    (found,), (exact,) = session.run(None, fed), InferenceSession(model).run(None, fed)
    assert np.linalg.norm(found - exact) < 0.02 * np.linalg.norm(exact)
