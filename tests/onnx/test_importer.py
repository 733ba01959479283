"""`from_onnx` on models as exporters really write them."""

import numpy as np
import onnx
import pytest
from onnx import helper

import rnnprims as rp
from rnnprims.onnx import recurrent_nodes
from tests.support import examples
from tests.support.gold import assert_close
from tests.support.onnx_models import (
    in_our_terms,
    make_graph,
    make_model,
    make_node,
    random_tensors,
    run_in_onnx_runtime,
    split,
)

TENSORS = random_tensors("LSTM", np.random.default_rng(0), directions=2)
del TENSORS["sequence_lens"]
FED, STORED = split(TENSORS, ["X"])
X = FED["X"]


def lstm(present=TENSORS, **attributes):
    return make_node("LSTM", present, hidden_size=5, direction="bidirectional", **attributes)


@pytest.fixture(scope="module")
def expected():
    return in_our_terms(run_in_onnx_runtime(make_model([lstm()], FED, STORED), FED))


def test_a_proto_its_bytes_and_its_path(expected, tmp_path):
    model, path = make_model([lstm()], FED, STORED), tmp_path / "model.onnx"
    onnx.save(model, path)
    for source in (model, model.SerializeToString(), path, str(path)):
        assert_close(rp.from_onnx(source)(X), expected, 1e-6)
    with pytest.raises(TypeError, match="model: expected a path"):
        rp.from_onnx(model.graph)


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data(expected, tmp_path, one_file):
    options = {"all_tensors_to_one_file": one_file, "location": "data", "size_threshold": 0}
    model, path = make_model([lstm()], FED, STORED), tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, **options)
    assert path.stat().st_size < STORED["W"].nbytes
    assert_close(rp.from_onnx(path)(X), expected, 1e-6)


@pytest.mark.parametrize(
    ("stored_as", "dtype", "tolerance"),
    [("float16", "float32", 2e-3), ("float64", "float64", 1e-6)],
)
def test_other_float_types(expected, stored_as, dtype, tolerance):
    net = rp.from_onnx(
        make_model([lstm()], FED, {k: v.astype(stored_as) for k, v in STORED.items()})
    )
    assert net.desc.dtype == dtype
    assert_close(net(X), expected, tolerance)


def test_layout_1_is_batch_first(expected):
    stored = STORED | {name: STORED[name].swapaxes(0, 1) for name in ("initial_h", "initial_c")}
    y, state = rp.from_onnx(make_model([lstm(layout=1)], FED, stored))(X.swapaxes(0, 1))
    assert_close((y.swapaxes(0, 1), state), expected, 1e-6)


def test_a_loop_body_reads_weights_from_the_graph_around_it(expected):
    carried = {"i": np.int64(0), "go": np.True_}
    body = make_graph([lstm()], carried, {"W": STORED["W"]}, outputs=["go", "Y"])
    loop = helper.make_node("Loop", ["count", ""], ["all"], body=body)
    # The body's own W hides the outer one.
    model = make_model([loop], FED, STORED | {"W": -STORED["W"], "count": 2})
    assert [str(node) for node in recurrent_nodes(model)] == ["LSTM 'rnn' in Loop.body"]
    assert_close(rp.from_onnx(model)(X), expected, 1e-6)


def test_several_nodes_are_listed_and_chosen_by_name_or_position():
    stored = {"A": np.ones((1, 1, 1), np.float32), "B": np.ones((1, 3, 1), np.float32)}
    nodes = [
        helper.make_node("RNN", ["X", "A", "A"], ["y1"], "twin"),
        helper.make_node("GRU", ["X", "B", "B"], ["", "h2"]),
        helper.make_node("RNN", ["X", "A", "A"], ["y3"], "twin", direction="reverse"),
    ]
    model = make_model(nodes, FED, stored)
    assert rp.from_onnx(model, "h2").desc.cell == rp.cells.Gru(linear_before_reset=False)
    assert rp.from_onnx(model, 2).desc.direction == "r2l"
    for wanted in (None, "twin", "y1", 3):
        with pytest.raises(ValueError, match=r"node: .*\n  0: RNN 'twin'\n  1: GRU 'h2'\n  2: "):
            rp.from_onnx(model, wanted)


@pytest.mark.parametrize(
    ("steps", "lengths"), [(3, [3, 3]), (3, [3, 1]), (3, [2, 2]), ("T", [3, 3])]
)
def test_constant_lengths_are_dropped_only_if_they_cut_nothing_off(steps, lengths, expected):
    stored = STORED | {"sequence_lens": np.int32(lengths)}
    model = make_model([lstm([*TENSORS, "sequence_lens"])], FED, stored)
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("X", 1, [steps, 2, 8]))
    if lengths == [steps] * 2:
        assert_close(rp.from_onnx(model)(X), expected, 1e-6)
    else:
        with pytest.raises(ValueError, match=r"sequence_lens: .* found the constant \["):
            rp.from_onnx(model)


def test_weights_that_are_inputs_are_refused():
    with pytest.raises(ValueError, match=r"LSTM 'rnn': R: expected constants.*Backend"):
        rp.from_onnx(make_model([lstm()], *split(TENSORS, ["X", "R"])))


def test_nodes_may_stand_in_any_order(expected):
    nodes = [
        lstm(),
        helper.make_node("Neg", ["minus"], ["W"]),
        helper.make_node("Neg", ["plus"], ["minus"]),
    ]
    stored = split(STORED, ["W"])[1] | {"plus": STORED["W"]}
    assert_close(rp.from_onnx(make_model(nodes, FED, stored, ["Y"]))(X), expected, 1e-6)


def with_a_function(outside, opset=14):
    """The function is called with the usual weights, before the nodes that are `outside`."""
    body = lstm()
    call = helper.make_node("layer", body.input, ["inner"], domain="local")
    model = make_model([call, *outside], FED, STORED | {"small": np.ones((1, 1, 1), np.float32)})
    model.opset_import.append(helper.make_opsetid("local", 1))
    inputs, opsets = [name or "unused" for name in body.input], [helper.make_opsetid("", opset)]
    model.functions.append(helper.make_function("local", "layer", inputs, ["Y"], [body], opsets))
    return model


OUTSIDE = helper.make_node("RNN", ["X", "small", "small"], ["outer"], "rnn")


def test_a_node_in_a_function(expected):
    assert_close(rp.from_onnx(with_a_function([]))(X), expected, 1e-6)


def test_nodes_in_functions_are_listed_after_the_others(expected):
    model = with_a_function([OUTSIDE])
    assert [node.operator for node in recurrent_nodes(model)] == ["RNN", "LSTM"]
    for wanted in (1, recurrent_nodes(model)[1].name):
        assert_close(rp.from_onnx(model, wanted)(X), expected, 1e-6)
    with pytest.raises(ValueError, match=r"node: .*\n  0: RNN 'rnn'\n  1: LSTM"):
        rp.from_onnx(model)


def test_a_function_of_another_opset_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="function 'layer' are left out"):
        assert len(recurrent_nodes(with_a_function([OUTSIDE], opset=7))) == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("alpha", [1.0, -0.75])
def test_thresholded_relu_passes_its_threshold(alpha, dtype):
    """The recurrent operators define it as "x if x >= alpha else 0"."""
    stored = {"W": np.ones((2, 1, 1), dtype), "R": np.zeros((2, 1, 1), dtype)}
    attributes = {"activations": ["ThresholdedRelu"] * 2, "activation_alpha": [alpha] * 2}
    node = make_node("RNN", ["X", *stored], direction="bidirectional", **attributes)
    x = np.nextafter(dtype(alpha), dtype([-9, alpha, 9])).reshape(3, 1, 1)
    y, _ = rp.from_onnx(make_model([node], {"X": x}, stored))(x)
    assert (y == np.where(x >= alpha, x, 0)).all()


def lifted(graph, name):
    """The nodes around the one called `name`, up to and including it, and the tensors in scope."""
    for index, node in enumerate(graph.node):
        inner = [lifted(a.g, name) for a in node.attribute if a.HasField("g")]
        if found := ([node], []) if node.name == name else next(filter(None, inner), None):
            return [*graph.node[:index], *found[0]], [*graph.initializer, *found[1]]
    return None


@pytest.mark.parametrize("position", range(4))
def test_the_four_nested_lstms_of_silero_vad(position):
    model = onnx.load_from_string(examples.load("voice_activity").model_file("silero_vad.onnx"))
    listed = recurrent_nodes(model)
    assert [(node.operator, len(node.scope)) for node in listed] == [("LSTM", 2)] * 4

    # ONNX Runtime runs the same node, and the operators that make its weights, out of the Ifs.
    (*before, node), stored = lifted(model.graph, listed[position].name)
    rng = np.random.default_rng(position)
    x, h, c = np.split(rng.uniform(-1, 1, (12, 2, 128)).astype(np.float32), [10, 11])
    fed = {node.input[0]: x, node.input[5]: h, node.input[6]: c}
    nodes, needed = [node], set(node.input) - fed.keys()
    for earlier in reversed(before):
        if needed & set(earlier.output):
            nodes.insert(0, earlier)
            needed |= set(earlier.input)
    assert {"Slice", "Concat", "Unsqueeze"} <= {entry.op_type for entry in nodes}
    alone = make_model(nodes, fed, opset=16)
    alone.graph.initializer.extend(stored)
    expected = in_our_terms(run_in_onnx_runtime(alone, fed))
    assert_close(rp.from_onnx(model, listed[position].name)(x, (h, c)), expected, 1e-5)
