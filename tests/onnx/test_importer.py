"""`from_onnx` on models as exporters really write them."""

import io

import numpy as np
import onnx
import pytest
import torch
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


def test_constant_lengths_are_never_dropped_in_silence():
    node = lstm([*TENSORS, "sequence_lens"])
    with pytest.warns(UserWarning, match="sequence_lens: .* at 3") as caught:
        rp.from_onnx(make_model([node], FED, STORED | {"sequence_lens": np.int32([3, 3])}))
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match=r"sequence_lens: .* constant \[3 1\]"):
        rp.from_onnx(make_model([node], FED, STORED | {"sequence_lens": np.int32([3, 1])}))


def test_weights_that_are_inputs_are_refused():
    with pytest.raises(ValueError, match=r"LSTM 'rnn': R: expected constants.*Backend"):
        rp.from_onnx(make_model([lstm()], *split(TENSORS, ["X", "R"])))


def test_a_state_whose_values_come_from_a_shape_is_refused():
    nodes = [
        helper.make_node("Shape", ["X"], ["shape"], end=1),
        helper.make_node("CastLike", ["shape", "W"], ["steps"]),
        helper.make_node("Mul", ["steps", "initial_c"], ["initial_h"]),
        lstm(),
    ]
    with pytest.raises(ValueError, match="initial_h: expected the same state for any input"):
        rp.from_onnx(make_model(nodes, FED, split(STORED, ["initial_h"])[1], opset=15))


class Stack(torch.nn.Module):
    """Two layers, whose initial state is zeros or is learned and spread over the batch."""

    def __init__(self, spread):
        super().__init__()
        self.gru, self.spread = torch.nn.GRU(8, 5, 2, bidirectional=True), spread
        self.start = torch.nn.Parameter(torch.randn(4, 1, 5))

    def forward(self, x):
        return self.gru(x, self.spread(self.start, x.shape[1]))[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize(
    "spread",
    [lambda h, n: None, lambda h, n: h.expand(-1, n, -1), lambda h, n: h.repeat(1, n, 1)],
    ids=["zeros", "expand", "repeat"],
)
def test_pytorchs_export_with_nothing_folded_and_a_free_batch_size(spread, opset):
    torch.manual_seed(0)
    module, file, x = Stack(spread), io.BytesIO(), torch.randn(4, 7, 8)
    options = {"input_names": ["x"], "dynamic_axes": {"x": [0, 1]}, "opset_version": opset}
    torch.onnx.export(module, (x[:, :2],), file, dynamo=False, do_constant_folding=False, **options)
    y = x.numpy()
    for layer in range(2):
        y, _ = rp.from_onnx(file.getvalue(), layer)(y)
    assert_close(y, module(x).detach().numpy(), 1e-6)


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
