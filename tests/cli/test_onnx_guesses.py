"""Made-up inputs follow from what reaches the node, whatever the model calls them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node, make_tensor_value_info

from tests.support import onnx_models

pytestmark = onnx_models.needs_session

FLOAT, INT32, INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64
TIME_FIRST = make_node("Transpose", ["x"], ["X"], perm=[1, 0, 2])
X = ("x", FLOAT, ["unk__1", "unk__2", 8])


def to_lengths(name):
    return make_node("Cast", [name], ["lengths"], to=INT32)


@pytest.fixture
def report(driver, files):
    def run(inputs, before, node_inputs=(), options=(), **stored):
        tensors = onnx_models.random_tensors("GRU", np.random.default_rng(0))
        stored |= {key: tensors[key] for key in "WRB"}
        node = make_node("GRU", [*"XWRB", *node_inputs], ["Y"], hidden_size=5)
        model = onnx_models.make_model([*before, node], None, stored)
        model.graph.input.extend(make_tensor_value_info(*entry) for entry in inputs)
        onnx.save(model, "model.onnx")
        status, output, errors = driver("model.onnx", "--seconds=0", *options)
        assert (status, errors) == (0, [])
        return output

    return run


@pytest.mark.parametrize(
    ("shape", "order", "guess"),
    [
        (["unk__1", "unk__2", 8], [1, 0, 2], (1, 100, 8)),
        (["batch", "time", 8], [0, 1, 2], (100, 1, 8)),
        (["a", "b", "width"], [1, 0, 2], (1, 100, 8)),
        ([None, None, None], [2, 0, 1], (1, 8, 100)),
    ],
)
def test_the_long_axis_is_the_nodes_time_and_an_open_width_is_its_own(report, shape, order, guess):
    output = report([("x", FLOAT, shape)], [make_node("Transpose", ["x"], ["X"], perm=order)])
    assert f"x: float32 {guess}\n" in output and "T=100 N=1 C=8 H=5 l2r:" in output


@pytest.mark.parametrize("kind", [INT64, FLOAT])
@pytest.mark.parametrize(("time", "steps"), [("unk__2", 100), (30, 30)])
def test_lengths_are_found_by_where_they_go(report, kind, time, steps):
    inputs = [("x", FLOAT, ["n", time, 8]), ("silence", INT64, [1]), ("frames", kind, ["n"])]
    before = [
        make_node("Gather", ["table", "silence"], ["offset"]),
        make_node("Add", ["x", "offset"], ["sum"]),
        make_node("Transpose", ["sum"], ["X"], perm=[1, 0, 2]),
        to_lengths("frames"),
    ]
    output = report(inputs, before, ["lengths"], table=np.ones((2, 8), np.float32))
    assert f"(1,), all {steps}" in output.partition("frames:")[2]
    assert "silence: int64 (1,), all 1\n" in output
    assert f"T={steps} N=1 C=8 H=5 l2r:" in output


def test_a_mask_and_a_state_with_axes_of_their_own(report):
    inputs = [X, ("mask", INT64, ["unk__3", "unk__4"]), ("h", FLOAT, [1, "unk__5", "unk__6"])]
    before = [TIME_FIRST, make_node("ReduceSum", ["mask", "axis"], ["count"], keepdims=0)]
    output = report(inputs, [*before, to_lengths("count")], ["lengths", "h"], axis=np.array([1]))
    assert "mask: int64 (1, 100), all 1\n" in output and "h: float32 (1, 1, 5)" in output
    assert "T=100 N=1 C=8 H=5 l2r:" in output


def test_rows_that_are_all_shorter_than_x_are_reported(report):
    np.savez("inputs.npz", x=np.ones((2, 50, 8)), lengths=[3, 7])
    inputs = [X, ("lengths", INT32, ["unk__1"])]
    output = report(inputs, [TIME_FIRST], ["lengths"], ["--input=inputs.npz"])
    assert "T=50 N=2 C=8 H=5 l2r, lengths up to 7:" in output


def test_an_open_width_before_a_projection_is_that_of_its_matrix(report):
    before = [make_node("MatMul", ["x", "M"], ["X"])]
    output = report([("x", FLOAT, [None] * 3)], before, M=np.ones((13, 8), np.float32))
    assert "x: float32 (100, 1, 13)" in output
