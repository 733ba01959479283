"""A bad model gives a ValueError that names the file and the cause, and nothing worse."""

import re
import tracemalloc
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import rnnprims as rp
from rnnprims.onnx import Backend
from rnnprims.onnx.model import MAX_FILE_BYTES, MAX_NESTING, MAX_NODES
from tests.support.onnx_models import make_graph, make_model, make_node, random_tensors, split

TENSORS = random_tensors("GRU", np.random.default_rng(0), width=2, hidden=1)
FED, STORED = split(TENSORS)
GRU = make_node("GRU", TENSORS, hidden_size=1, activations=["Sigmoid", "Tanh"])


@pytest.fixture
def path(tmp_path):
    (tmp_path / "folder").mkdir()
    return tmp_path / "folder" / "bad.onnx"


def refused(path, model, cause, load=rp.from_onnx):
    if model is not None:
        path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}: .*{cause}"):
        load(path)


def nested(depth):
    nodes = [GRU]
    for _ in range(depth):
        branches = {"then_branch": make_graph(nodes), "else_branch": make_graph([], outputs=["X"])}
        nodes = [helper.make_node("If", ["X"], ["Y"], **branches)]
    return make_model(nodes, FED, STORED)


def with_computed_w(nodes, **constants):
    return make_model([*nodes, GRU], FED, split(STORED, ["W"])[1] | constants)


def with_external_w(**entries):
    model = make_model([GRU], FED, STORED)
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == "W")
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


both_entrances = pytest.mark.parametrize("load", [rp.from_onnx, Backend.prepare])


@both_entrances
def test_every_truncation(path, load):
    data = make_model([GRU], FED, STORED).SerializeToString()
    for size in range(len(data)):
        refused(path, data[:size], "truncated", load)


@pytest.mark.parametrize("data", [b"PK\x03\x04" + bytes(60), b"\x93NUMPY\x01\x00", b'{"a": 1}'])
def test_files_of_other_formats(path, data):
    refused(path, data, "expected an ONNX model")


def test_onnx_runtimes_own_format_is_named(path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path := path.with_suffix(".ort"))
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.InferenceSession(make_model([GRU], FED, STORED).SerializeToString(), options)
    refused(path, None, r"ONNX Runtime's own \.ort format")


def test_a_folder_and_a_missing_file(path):
    refused(path.parent, None, "something other than a file")
    with pytest.raises(FileNotFoundError, match=r"bad\.onnx"):
        rp.from_onnx(path)


@both_entrances
def test_versions_that_are_too_old_or_too_new(path, load):
    refused(path, make_model([GRU], FED, STORED, opset=6), "opset 7 to .*found 6", load)
    refused(path, make_model([GRU], FED, STORED, opset=999), "found 999, which is newer", load)
    model = make_model([GRU], FED, STORED)
    model.ir_version = onnx.IR_VERSION + 1
    refused(path, model, "IR version .* newer", load)


@both_entrances
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"W": np.ones((1, 4, 2), np.float32)},
            r"W: expected shape \(1, 3, 2\), found \(1, 4, 2\)",
        ),
        ({"W": np.ones((2, 3, 2), np.float32)}, "W: expected shape"),
        ({"W": np.ones((3, 2), np.float32)}, "W: expected 3 axes"),
        ({"R": np.ones((1, 6, 2), np.float32)}, "hidden_size: expected 2 as in R, found 1"),
        ({"B": np.ones((1, 3), np.float32)}, r"B: expected shape \(1, 6\)"),
        ({"R": np.ones((1, 3, 1), np.int8)}, "R: expected float16 or"),
        ({"R": np.ones((1, 3, 1), np.complex64)}, "tensor 'R': .* found COMPLEX64"),
    ],
)
def test_tensors_that_contradict_each_other(path, load, change, cause):
    refused(path, make_model([GRU], FED, STORED | change), f"GRU 'rnn': .*{cause}", load)


@both_entrances
@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"direction": "sideways"}, "direction: expected one of"),
        ({"direction": 1}, "direction: expected type STRING, found INT"),
        ({"activations": ["Erf"]}, "activation: .* found 'Erf'"),
        ({"activations": ["Gelu"]}, "activations: .* found 'gelu'"),
        ({"input_forget": 1}, "attribute: .* found 'input_forget'"),
        ({"layout": 2}, "layout: expected 0 to 1"),
        ({"clip": -1.0}, "clip: expected"),
    ],
)
def test_bad_attributes(path, load, attributes, cause):
    refused(path, make_model([make_node("GRU", TENSORS, **attributes)], FED, STORED), cause, load)


def test_bit_patterns_from_an_outdated_onnx_are_not_taken_for_values(path, monkeypatch):
    bits = np.ones((1, 3, 2), np.dtype((np.uint16, [("bfloat16", "<u2")])))
    monkeypatch.setattr(onnx.numpy_helper, "to_array", lambda tensor: bits)
    refused(path, make_model([GRU], FED, STORED), "expected an onnx that reads its type")


def test_a_graph_without_a_recurrent_node(path):
    refused(path, make_model([helper.make_node("Relu", ["X"], ["Y"])], FED), "found none")


def test_a_cycle(path):
    nodes = [helper.make_node("Neg", ["W"], ["V"]), helper.make_node("Neg", ["V"], ["W"])]
    refused(path, with_computed_w(nodes), "expected no cycle, found one through node")


def test_the_limit_on_nesting(path):
    assert rp.from_onnx(nested(MAX_NESTING)).desc.input_size == 2
    refused(path, nested(MAX_NESTING + 1), "nested at most 16 deep")


def test_the_limit_on_nodes(path):
    empty_nodes = onnx.ModelProto(graph=onnx.GraphProto.FromString(b"\x0a\x00" * MAX_NODES))
    model = make_model([GRU], FED, STORED)
    model.MergeFrom(empty_nodes)
    refused(path, model, "at most 200000 nodes, found 200001")


@pytest.mark.parametrize(
    ("depth", "calls", "cause"), [(12, 4, "at most 200000 nodes"), (0, 1, "nested at most 16 deep")]
)
def test_functions_count_once_for_each_call(path, depth, calls, cause):
    """The last function is empty, unless it is also the first: then it calls itself."""
    model = make_model([GRU], FED, STORED)
    model.graph.node.append(helper.make_node("f0", ["X"], ["Z"], domain="local"))
    for level in range(depth or 1):
        call = helper.make_node(f"f{depth and level + 1}", ["x"], ["y"], domain="local")
        body = [call] * calls
        model.functions.append(helper.make_function("local", f"f{level}", "x", "y", body, []))
    refused(path, model, cause)


def test_the_limit_on_the_size_of_a_file(path):
    with path.open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)  # sparse
    refused(path, None, "expected at most 2147483647 bytes")


def test_a_long_chain_of_operators_is_within_the_limits():
    names = [*map(str, range(3000)), "W"]
    nodes = [helper.make_node("Neg", [names[i]], [names[i + 1]]) for i in range(3000)]
    net = rp.from_onnx(with_computed_w(nodes, **{"0": STORED["W"]}))
    assert (net.weights[0]["layer"][..., 0] == STORED["W"][0].T).all()


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("ConstantOfShape", ["huge"], {}),
        ("Expand", ["one", "huge"], {}),
        ("Tile", ["one", "huge"], {}),
        ("Add", ["row", "column"], {}),
        ("Gather", ["row", "indices"], {}),
        ("MatMul", ["column", "row"], {}),
        ("Range", ["zero", "many", "step"], {}),
        ("Concat", ["row"] * 20_000, {"axis": 0}),
    ],
)
def test_constants_that_would_fill_memory_are_refused_before_they_are_made(
    path, operator, inputs, attributes
):
    row = np.zeros((1, 2**15), np.float32)
    constants = {"huge": [2**15, 2**15], "one": row[:, :1], "row": row, "column": row.T}
    constants |= {"zero": 0, "many": 2**30, "step": 1}
    node = helper.make_node(operator, inputs, ["W"], **attributes)
    model = with_computed_w([node], **constants, indices=np.zeros(2**15, np.int32))
    tracemalloc.start()
    try:
        refused(path, model, "constants of at most 2147483648 bytes")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@both_entrances
def test_external_data_outside_the_folder(path, load):
    outside = path.parent.parent / "folder.bin"
    outside.write_bytes(STORED["W"].tobytes())
    (path.parent / "link").symlink_to(outside)
    for location in ("../folder.bin", outside, "link"):
        refused(path, with_external_w(location=location), "inside the model's folder", load)


@both_entrances
def test_a_linked_model_may_read_from_the_folder_that_it_links_into_and_no_other(path, load):
    blobs, other = path.parent.parent / "blobs", path.parent.parent / "blobs2"
    for folder in (blobs, other):
        folder.mkdir()
        (folder / "2").write_bytes(STORED["W"].tobytes())
        (path.parent / folder.name).symlink_to(folder / "2")
    path.symlink_to(blobs / "1")
    refused(path, with_external_w(location="blobs2"), "inside the model's folder", load)
    path.write_bytes(with_external_w(location="blobs").SerializeToString())
    load(path)
    assert (rp.from_onnx(path).weights[0]["layer"][..., 0] == STORED["W"][0].T).all()


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "missing"}, "'missing', found no such file"),
        ({}, "found no such file"),
        ({"location": "data", "offset": 4}, "expected 24 bytes at offset 4 of 'data', found 20"),
        ({"location": "data", "offset": -4}, "expected 24 bytes at offset -4"),
        ({"location": "data", "length": 8}, "expected 24 bytes .* found 8"),
    ],
)
def test_external_data_that_is_missing_or_short(path, entries, cause):
    (path.parent / "data").write_bytes(STORED["W"].tobytes())
    refused(path, with_external_w(**entries), cause)


def test_external_data_is_not_sought_in_the_working_directory(path, monkeypatch):
    (path.parent / "data").write_bytes(STORED["W"].tobytes())
    monkeypatch.chdir(path.parent)
    with pytest.raises(ValueError, match="pass the model's path"):
        rp.from_onnx(with_external_w(location="data"))


def mutation_seeds():
    nodes = [
        helper.make_node("Constant", [], ["axes"], value_ints=[0]),
        helper.make_node("Slice", ["rows", "axes", "end"], ["top"]),
        helper.make_node("Split", ["top"], ["a", "b"], axis=1),
        helper.make_node("Concat", ["b", "a"], ["joined"], axis=1),
        helper.make_node("Cast", ["joined"], ["cast"], to=TensorProto.FLOAT),
        helper.make_node("Unsqueeze", ["cast", "axes"], ["W"]),
    ]
    folded = with_computed_w(nodes, rows=np.ones((4, 2), np.float16), end=[3])
    nodes = [
        helper.make_node("Relu", ["X"], ["active"]),
        helper.make_node("Shape", ["active"], ["shape"]),
        helper.make_node("Gather", ["shape", "one"], ["batch"]),
        helper.make_node("Concat", ["one", "batch", "one"], ["repeats"], axis=0),
        helper.make_node("Tile", ["start", "repeats"], ["tiled"]),
        helper.make_node("Slice", ["tiled", "zero", "batch", "one"], ["initial_h"]),
    ]
    constants = {"zero": [0], "one": [1], "start": np.ones((1, 1, 1), np.float32)}
    learned = make_model([*nodes, GRU], split(FED, ["initial_h"])[1], STORED | constants)
    called = make_model([helper.make_node("f", GRU.input, ["Y"], domain="local")], FED, STORED)
    called.functions.append(
        helper.make_function("local", "f", GRU.input, ["Y"], [GRU], called.opset_import)
    )
    return [
        pytest.param(learned, rp.from_onnx, id="learned"),
        pytest.param(called, rp.from_onnx, id="called"),
        pytest.param(folded, rp.from_onnx, id="folded"),
        pytest.param(nested(2), rp.from_onnx, id="nested"),
        pytest.param(with_external_w(location="data", offset=0), rp.from_onnx, id="external"),
        pytest.param(make_model([GRU], FED, STORED), Backend.prepare, id="backend"),
    ]


@pytest.mark.parametrize(("model", "load"), mutation_seeds())
def test_seeded_mutations_load_or_raise_value_error(path, model, load):
    (path.parent / "data").write_bytes(STORED["W"].tobytes())
    data, rng, outcomes = model.SerializeToString(), np.random.default_rng(0), set()
    for _ in range(800):
        mutant = bytearray(data)
        for place in rng.integers(len(data), size=rng.integers(1, 3)):
            mutant[place] ^= 1 << rng.integers(8) if rng.integers(2) else rng.integers(256)
        path.write_bytes(mutant)
        try:
            with warnings.catch_warnings(action="ignore"):
                load(path)
            outcomes.add("loaded")
        except ValueError as error:
            assert str(error).startswith(f"{path}: ")
            outcomes.add("refused")
    assert outcomes == {"loaded", "refused"}
