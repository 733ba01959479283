"""The driver says whether a whole ONNX model would get faster."""

import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.support import onnx_models

pytestmark = onnx_models.needs_session

DTYPES = {"": 1e-6, ", bfloat16": 1e-2, ", float16": 1e-3, ", int8": 2e-2, ", int16": 5e-4}
X, LENGTHS = np.ones((7, 3, 8)), np.array([7, 2, 5])


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """Writes model.onnx: a batch-major input, and an LSTM or a GRU as a flag chooses."""
    monkeypatch.chdir(tmp_path)
    rng, branches, stored = np.random.default_rng(0), {}, {}
    for operator, branch in (("LSTM", "then_branch"), ("GRU", "else_branch")):
        tensors = onnx_models.random_tensors(operator, rng)
        stored |= (weights := {f"{operator}.{key}": tensors[key] for key in "WRB"})
        node = helper.make_node(operator, ["X", *weights, "lengths"], [operator], hidden_size=5)
        branches[branch] = onnx_models.make_graph([node])
    nodes = [
        helper.make_node("Transpose", ["x"], ["X"], perm=[1, 0, 2]),
        helper.make_node("If", ["flag"], ["Y"], **branches),
    ]
    model = onnx_models.make_model(nodes, None, stored)
    model.graph.input.extend(
        helper.make_tensor_value_info(*entry)
        for entry in (
            ("x", TensorProto.FLOAT, ["batch", None, 8]),
            ("lengths", TensorProto.INT32, ["batch"]),
            ("flag", TensorProto.BOOL, []),
        )
    )
    onnx.save(model, "model.onnx")
    return model


def test_it_makes_inputs_up_says_so_and_compares_each_dtype(driver):
    status, output, errors = driver("model.onnx", "--seconds", 0, "--threads", 1)
    assert (status, errors) == (0, [])
    assert output.startswith("0: GRU 'GRU' in If.else_branch\n1: LSTM 'LSTM' in If.then_branch\n")
    assert "inputs   made up" in output and "x: float32 (1, 100, 8)" in output
    assert "node 0   C=8 H=5 l2r: not run on these inputs" in output
    assert re.search(r"node 1   T=100 N=1 C=8 H=5 l2r: \d+% of the time", output)
    assert re.search(r"on 1 thread.*\nONNX Runtime +[\d.]+ ms\n", output)
    for dtype, bound in DTYPES.items():
        (error,) = re.findall(rf"rnnprims{dtype} +[\d.]+ ms +[\d.]+x +(\S+)", output)
        assert 0 < float(error) < bound


def test_it_takes_inputs_from_a_file_and_casts_them(driver):
    np.savez("inputs.npz", x=X.swapaxes(0, 1), lengths=LENGTHS, flag=False)
    status, output, errors = driver("model.onnx", "--input", "inputs.npz", "--seconds", 0)
    assert (status, errors) == (0, [])
    assert "inputs   inputs.npz" in output and "made up" not in output
    assert "node 0   T=7 N=3 C=8 H=5" in output and "node 1   C=8 H=5 l2r: not run" in output


def test_it_says_why_a_node_stays_with_onnx_runtime(driver, model):
    model.graph.input.append(helper.make_tensor_value_info("LSTM.B", TensorProto.FLOAT, [1, 40]))
    onnx.save(model, "model.onnx")
    _, output, errors = driver("model.onnx", "--seconds", 0)
    assert re.search(r"node 1 +\d+% of the time; stays with ONNX Runtime: B: expected", output)
    assert errors == []


def test_it_says_when_no_inputs_that_it_makes_up_will_run(driver, model):
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 9
    onnx.save(model, "model.onnx")
    status, output, (warning,) = driver("model.onnx", "--seconds", 0)
    assert (status, output.count("\n")) == (0, 2)
    assert (
        "no guess at 'x' (?, ?, 9), 'lengths' (?) would run (give them with --input X.npz)"
        in warning
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X}, "expected arrays named ['x', 'lengths', 'flag'], found ['x']"),
        ({"x": X[0], "lengths": LENGTHS, "flag": True}, "Invalid rank for input: x"),
        ({"x": X, "lengths": X[:, 0, 0], "flag": True}, "tensor(int32)"),
        ({"x": np.array([None])}, "expected arrays in .npz format"),
    ],
)
def test_wrong_inputs_are_refused_by_their_files_name(refusal, arrays, message):
    np.savez("wrong.npz", **arrays)
    line = refusal("model.onnx", "--input", "wrong.npz")
    assert "error: wrong.npz: " in line and message in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--input absent.npz", "absent.npz"),
        ("--input damaged.npz", "damaged.npz: expected arrays in .npz format"),
        ("--input damaged.npz --node 0", "--node"),
        ("--output y.npy", "--output"),
        ("--dtype float32", "--dtype"),
    ],
)
def test_bad_files_and_options_give_one_line(refusal, tmp_path, arguments, message):
    (tmp_path / "damaged.npz").write_bytes(b"PK\3\4")
    assert message in refusal("model.onnx", *arguments.split())
