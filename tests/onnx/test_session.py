"""Whole models through `InferenceSession` give ONNX Runtime's results."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import rnnprims as rp
from rnnprims.onnx import InferenceSession, recurrent_nodes
from tests.support import isolation
from tests.support.onnx_models import (
    make_graph,
    make_model,
    make_node,
    needs_session,
    random_tensors,
    run_in_onnx_runtime,
    session_options,
    split,
)

pytestmark = needs_session

DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}


def problem(operator="LSTM", direction="forward", without=(), **sizes):
    """A node, the arrays that it is fed, and those that are stored."""
    rng = np.random.default_rng(0)
    tensors = random_tensors(operator, rng, directions=DIRECTIONS[direction], **sizes)
    tensors = {name: array for name, array in tensors.items() if name not in ("P", *without)}
    return make_node(operator, tensors, hidden_size=5, direction=direction), *split(tensors)


def assert_all_close(found, expected, tolerance=1e-6):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 0, tolerance, strict=True)


def check(model, fed, taken=(True,), reference=None):
    session = InferenceSession(model, session_options())
    assert tuple(place.desc is not None for place in session.placements) == taken
    assert_all_close(session.run(None, fed), run_in_onnx_runtime(reference or model, fed))
    return session


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("operator", ["LSTM", "GRU", "RNN"])
def test_any_optional_inputs_may_be_left_out(operator, direction):
    optional = ["sequence_lens", "initial_h", "initial_c"][: 2 + (operator == "LSTM")]
    for count in range(len(optional) + 1):
        for without in itertools.combinations(optional, count):
            node, fed, stored = problem(operator, direction, without, steps=4, batch=4)
            if "sequence_lens" in fed:
                fed["sequence_lens"][:] = 2, 0, 4, 3
            check(make_model([node], fed, stored), fed)


@pytest.mark.parametrize("outputs", [["Y"], ["", "Y_h"], ["", "", "Y_c"], ["Y", "", "Y_c"]])
def test_any_outputs_may_be_left_out_or_unread(outputs):
    node, fed, stored = problem(direction="bidirectional")
    whole = make_model([node], fed, stored, list(filter(None, outputs)))
    check(whole, fed)
    node.output[:] = outputs
    check(make_model([node], fed, stored), fed, reference=whole)


@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
def test_the_batch_first_layout_which_onnx_runtime_lacks(direction):
    node, fed, stored = problem(direction=direction, steps=4, batch=3)
    y, *states = run_in_onnx_runtime(make_model([node], fed, stored), fed)
    node.attribute.append(helper.make_attribute("layout", 1))
    fed = {name: a.swapaxes(0, 1).copy() if a.ndim == 3 else a for name, a in fed.items()}
    found = InferenceSession(make_model([node], fed, stored)).run(None, fed)
    assert_all_close(found, [y.transpose(2, 0, 1, 3), *(s.swapaxes(0, 1) for s in states)])


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
def test_empty_input_gives_empty_output_and_states_of_zeros(steps, batch):
    node, fed, stored = problem(
        "LSTM", "bidirectional", ["sequence_lens"], steps=steps, batch=batch
    )
    found = InferenceSession(make_model([node], fed, stored)).run(None, fed)
    zeros = np.zeros((steps, 2, batch, 5), np.float32), *np.zeros((2, 2, batch, 5), np.float32)
    assert_all_close(found, zeros, 0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 5e-4), (np.float64, 0)])
def test_a_model_in_another_float_type(dtype, tolerance):
    node, *parts = problem("GRU", "bidirectional", ["sequence_lens"])
    fed, stored = ({name: a.astype(dtype) for name, a in part.items()} for part in parts)
    model = make_model([node], fed, stored)
    y, h = rp.from_onnx(model)(fed["X"], fed["initial_h"])
    expected = y.reshape(3, 2, 2, 5).swapaxes(1, 2).astype(dtype), h.astype(dtype)
    assert_all_close(InferenceSession(model).run(None, fed), expected, tolerance)
    assert_all_close(InferenceSession(model, dtype="float16").run(None, fed), expected, 2e-3)


@pytest.mark.parametrize("dtype", ["int8", "int16", "float16", "bfloat16"])
def test_a_dtype_gives_the_bits_of_the_network_in_that_dtype(dtype):
    node, fed, stored = problem(without=["sequence_lens"])
    model = make_model([node], fed, stored)
    session = InferenceSession(model, dtype=dtype)
    assert str(session.placements[0]) == f"LSTM 'rnn' on rnnprims, in {dtype}"
    net = rp.from_onnx(model)
    net = net.quantize(dtype=dtype) if dtype.startswith("int") else net.astype(dtype)
    y, state = net(fed["X"], (fed["initial_h"], fed["initial_c"]))
    assert_all_close(session.run(None, fed), [y[:, None], *state], 0)


def test_a_bfloat16_node_runs_between_casts():
    node, fed, stored = problem("GRU", without=["sequence_lens", "initial_h"])
    stored = {name: array.astype(ml_dtypes.bfloat16) for name, array in stored.items()}
    before = helper.make_node("Cast", ["x"], ["X"], to=TensorProto.BFLOAT16)
    after = helper.make_node("Cast", ["Y_h"], ["h"], to=TensorProto.FLOAT)
    x = fed["X"].astype(ml_dtypes.bfloat16).astype(np.float32)
    model = make_model([before, node, after], {"x": x}, stored, opset=22)
    h = rp.from_onnx(model)(x)[1]
    assert_all_close(InferenceSession(model).run(None, {"x": x}), [h], 2**-9)


def test_weights_beyond_the_range_of_the_dtype_stay_with_onnx_runtime():
    node, fed, stored = problem()
    stored["W"][0, 0, 0] = 1e6
    model = make_model([node], fed, stored)
    with pytest.warns(UserWarning, match="dtype: float16 does not apply to LSTM 'rnn'"):
        session = InferenceSession(model, session_options(), dtype="float16")
    assert_all_close(session.run(None, fed), run_in_onnx_runtime(model, fed))


def test_nodes_in_branches_loops_and_functions_are_taken():
    node, fed, stored = problem("GRU", "bidirectional", ["sequence_lens"])
    weights = list(stored)

    def gru(state, output):
        copy = helper.make_node("GRU", ["X", *weights, "", state], ["", output], output)
        copy.attribute.extend(node.attribute)
        return copy

    flags = {"turn": np.array(0), "go": np.array(True)}
    steps = [helper.make_node("Identity", ["go"], ["again"]), gru("carried", "looped")]
    body = make_graph(steps, flags | {"carried": fed["initial_h"]}, None, ["again", "looped"])
    for scalar in body.input[:2]:
        scalar.type.tensor_type.shape.SetInParent()
    loop = helper.make_node("Loop", ["three", "", "initial_h"], ["thrice"], body=body)
    call = helper.make_node("Layer", ["X", *weights, "initial_h"], ["once"], domain="local")
    branches = {"then_branch": make_graph([loop]), "else_branch": make_graph([call])}
    fed["flag"], stored["three"] = np.array(True), np.array(3)
    model = make_model([helper.make_node("If", ["flag"], ["h"], **branches)], fed, stored)
    nodes, opsets = [gru("initial_h", "final")], model.opset_import
    model.functions.append(
        helper.make_function("local", "Layer", call.input, ["final"], nodes, opsets)
    )
    model.opset_import.add(domain="local", version=1)

    before = model.SerializeToString()
    for flag in (True, False):
        session = check(model, fed | {"flag": np.array(flag)}, (True, True))
    assert [place.node for place in session.placements] == recurrent_nodes(model)
    assert model.SerializeToString() == before


def test_weights_that_a_run_gives_or_may_replace_stay_with_onnx_runtime():
    node, fed, stored = problem()
    fed["R"] = -stored["R"]
    for kept, cause in ((stored, "may replace"), ({k: stored[k] for k in "WB"}, "gives")):
        model = make_model([node], fed, kept)
        model.graph.input[-1].CopyFrom(helper.make_tensor_value_info("R", 1, fed["R"].shape))
        (place,) = check(model, fed, (False,)).placements
        assert str(place).startswith("LSTM 'rnn' on ONNX Runtime: R: expected constants")
        assert cause in place.reason
        with pytest.warns(UserWarning, match="dtype: int8 does not apply to LSTM 'rnn' on ONNX"):
            InferenceSession(model, session_options(), dtype="int8")


def test_an_old_model_that_lists_its_initializers_as_inputs():
    node, fed, stored = problem()
    model = make_model([node], fed, stored, opset=7)
    model.graph.input.extend(
        helper.make_tensor_value_info(k, 1, a.shape) for k, a in stored.items()
    )
    model.ir_version = 3
    assert [entry.name for entry in check(model, fed).get_inputs()] == list(fed)


def test_a_node_in_a_function_of_another_opset_stays_with_onnx_runtime():
    node, fed, stored = problem()
    names, opsets = [*fed, *stored], [helper.make_opsetid("", 15)]
    model = make_model([helper.make_node("Layer", names, ["Y"], domain="local")], fed, stored)
    model.functions.append(helper.make_function("local", "Layer", names, ["Y"], [node], opsets))
    model.opset_import.add(domain="local", version=1)
    assert "another opset" in check(model, fed, (False,)).placements[0].reason


def test_weights_that_another_node_reads_stay_in_the_model():
    node, fed, stored = problem()
    negate = helper.make_node("Neg", ["negated"], ["W"])
    stored["negated"] = -stored.pop("W")
    check(make_model([negate, node], fed, stored, ["Y", "W", "R"]), fed)


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_outputs_are_described_as_onnx_runtime_describes_them(direction):
    node, fed, stored = problem(direction=direction)
    model = make_model([node], fed, stored)
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("X", 1, ["T", 2, 8]))
    ours, theirs = InferenceSession(model), onnxruntime.InferenceSession(model.SerializeToString())
    assert list(map(str, ours.get_outputs())) == list(map(str, theirs.get_outputs()))


@pytest.mark.parametrize("case", ["plain", pytest.param("linked", marks=pytest.mark.posix)])
def test_external_data_is_found_beside_the_model(tmp_path, case):
    node, fed, stored = problem()
    nodes = [node, helper.make_node("Mul", ["Y", "gain"], ["scaled"])]
    model = make_model(nodes, fed, stored | {"gain": np.arange(5, dtype=np.float32)})
    expected, path = run_in_onnx_runtime(model, fed), tmp_path / "blobs" / "model.onnx"
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    if case == "linked":  # as in Hugging Face's cache
        (tmp_path / "snapshot").mkdir()
        (tmp_path / "snapshot" / "data").symlink_to(
            path.with_name("data").rename(path.with_name("0"))
        )
        (tmp_path / "snapshot" / path.name).symlink_to(path)
        path = tmp_path / "snapshot" / path.name
    session = InferenceSession(path)
    assert session.placements[0].desc
    assert_all_close(session.run(None, fed), expected)


def test_shapes_that_an_edit_of_the_inputs_left_stale_are_not_trusted():
    node, fed, stored = problem(without=["sequence_lens", "initial_h", "initial_c"])
    nodes = [
        helper.make_node("Neg", ["x"], ["X"]),
        node,
        helper.make_node("Shape", ["Y"], ["sizes"]),
    ]
    model = make_model(nodes, fed := {"x": fed["X"]}, stored)
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", 1, [3, 1, 8]))
    model = onnx.shape_inference.infer_shapes(model)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 2
    assert check(model, fed).run(None, fed)[0].tolist() == [3, 1, 2, 5]


@pytest.mark.parametrize(
    ("name", "stale", "declared"),
    [("X", [3, 1, 8], [3, 2, 8]), ("Y", [3, 5], [3, 2, 8]), ("Y", [9, 1, 1, 5], ["T", 2, 8])],
)
def test_stale_shapes_of_the_graphs_outputs_are_not_trusted(name, stale, declared):
    node, fed, stored = problem(without=["sequence_lens", "initial_h", "initial_c"])
    before, after = helper.make_node("Neg", ["x"], ["X"]), helper.make_node("Shape", ["Y"], ["s"])
    model = make_model([before, node, after], fed := {"x": fed["X"]}, stored)
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", 1, declared))
    model.graph.output.append(helper.make_tensor_value_info(name, 1, stale))
    assert check(model, fed).run(None, fed)[0].tolist() == [3, 1, 2, 5]


def test_no_shape_follows_from_an_initializer_that_a_run_replaces():
    node, fed, stored = problem(without=["sequence_lens", "initial_h", "initial_c"])
    before = helper.make_node("Reshape", ["x", "sizes"], ["X"])
    fed, stored["sizes"] = {"x": fed["X"], "sizes": np.array([2, 3, 8])}, np.array([3, 2, 8])
    model = make_model([before, node, helper.make_node("Shape", ["Y"], ["s"])], fed, stored)
    model.graph.input[1].CopyFrom(helper.make_tensor_value_info("sizes", TensorProto.INT64, [3]))
    session = check(model, fed)
    assert session.run(None, fed)[0].tolist() == [2, 1, 3, 5]
    assert session.run(None, {"x": fed["x"]})[0].tolist() == [3, 1, 2, 5]


def test_one_set_of_options_serves_many_sessions_and_the_other_ways_to_run():
    node, fed, stored = problem()
    model, options = make_model([node], fed, stored).SerializeToString(), session_options()
    _, session = InferenceSession(model, options), InferenceSession(model, options)
    expected = onnxruntime.InferenceSession(model, options).run(None, fed)
    session.set_providers(["CPUExecutionProvider"])  # which loads the model again
    binding = session.io_binding()
    for name, array in fed.items():
        binding.bind_cpu_input(name, array)
    for name in node.output:
        binding.bind_output(name)
    session.run_with_iobinding(binding)
    assert_all_close(binding.copy_outputs_to_cpu(), expected)


def test_a_dtype_for_a_model_with_no_recurrent_node_gives_a_warning():
    model = make_model([helper.make_node("Neg", ["X"], ["Y"])], {"X": np.ones(1, np.float32)})
    with pytest.warns(UserWarning, match="dtype: .* no RNN, LSTM or GRU node"):
        assert InferenceSession(model, dtype=np.int8).placements == ()


def test_bad_arguments_are_refused_by_name():
    node, fed, stored = problem(without=["sequence_lens", "initial_h", "initial_c"])
    model = make_model([node], fed, stored)
    for arguments, message in (
        ({"model": 3}, "model: expected a path"),
        ({"model": b"nonsense"}, "model: expected an ONNX model"),
        ({"dtype": "int4"}, "dtype: expected one of"),
        ({"sess_options": {}}, "sess_options: expected an onnxruntime.SessionOptions"),
        ({"sample": fed}, "sample: expected a dtype of int8 or int16"),
        ({"sample": fed, "dtype": "float16"}, "sample: expected a dtype of int8 or int16"),
        ({"sample": fed["X"], "dtype": "int8"}, "sample: expected a dict"),
        ({"sample": {}, "dtype": "int8"}, "sample: .*missing"),
        ({"sample": {"X": fed["X"][:0]}, "dtype": "int8"}, "sample: .*reach a recurrent node"),
        ({"sample": fed | {"X": fed["X"] * np.nan}, "dtype": "int8"}, "sample: .*finite"),
    ):
        with pytest.raises((TypeError, ValueError), match=f"^{message}"):
            InferenceSession(**{"model": model} | arguments)


def test_input_of_another_type_than_the_weights_is_refused():
    node, fed, stored = problem()
    model = make_model([node], fed, stored)
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.INT8
    with pytest.raises(Exception, match=r"tensor\(int8\)"):
        InferenceSession(model, session_options())


def test_only_the_session_needs_onnx_runtime():
    code = """if True:
        import sys
        sys.modules["onnxruntime"] = None
        from rnnprims.onnx import Backend
        try:
            from rnnprims.onnx import InferenceSession
        except ImportError as error:
            print(error)
    """
    assert "needs the onnx extra" in isolation.finish(isolation.start("-c", code))
