"""Folding gives what ONNX Runtime gives."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import rnnprims as rp
from rnnprims.onnx import folding
from rnnprims.onnx.graph import walk
from rnnprims.onnx.model import ModelFile
from tests.support.onnx_models import make_model, run_in_onnx_runtime

A = np.arange(-11, 13, dtype=np.float32).reshape(2, 3, 4) / 3
ROW = np.float32([1, -2, 3, 5])
CODES = np.arange(-60, 60, 5, dtype=np.int8).reshape(A.shape)

# operator, inputs, attributes, opset, outputs
CASES = [
    ("Add", [A, ROW]),
    ("Cast", [A], {"to": TensorProto.FLOAT16}),
    ("Cast", [A], {"to": TensorProto.INT64}),
    ("CastLike", [CODES, ROW]),
    ("Concat", [A, A[:, :1], -A], {"axis": -2}),
    ("Constant", [], {"value": numpy_helper.from_array(A)}),
    ("Constant", [], {"value_ints": [1, 2]}),
    ("Constant", [], {"value_float": 0.0}),
    ("ConstantOfShape", [[2, 3]]),
    ("ConstantOfShape", [[2, 0]], {"value": numpy_helper.from_array(np.int32([7]))}),
    ("DequantizeLinear", [CODES, np.float32(0.5)]),
    ("DequantizeLinear", [CODES, ROW[1:], np.int8([100, -100, 1])]),
    ("DequantizeLinear", [CODES.view(np.uint8), ROW, np.uint8([1, 2, 3, 255])], {"axis": -1}),
    ("DequantizeLinear", [CODES, ROW[:1], np.int8([3])], {}, 10),
    ("DequantizeLinear", [np.int32(CODES) << 20, ROW[:1]], {}, 13),
    ("DequantizeLinear", [CODES, A[..., :2]], {"axis": 2, "block_size": 2}, 21),
    ("Div", [A, ROW]),
    ("Div", [[7, -7, 7, -7], [2, 2, -2, -2]]),
    ("Equal", [[1, 2], [[1], [2]]]),
    ("Expand", [A[:, :1], [5, 1, 3, 1]]),
    ("Flatten", [A]),
    ("Flatten", [A], {"axis": -1}),
    ("Gather", [A, [[-1, 0], [2, 2]]], {"axis": 1}),
    ("Gather", [[4, 5], 1]),
    ("Identity", [A]),
    ("MatMul", [CODES.astype(np.float32), ROW]),
    ("Mul", [A, ROW]),
    ("Neg", [A]),
    ("Pad", [A, [0, 1, 0, 0, 0, 2]]),
    ("QuantizeLinear", [A, np.float32(0.02), np.int8(3)], {}, 13),
    ("Range", [1, 9, 3]),
    ("ReduceL2", [ROW], {"axes": [0]}),
    ("Reshape", [A, [0, -1, 2]]),
    ("Reshape", [A[:0], [5, 0]], {"allowzero": 1}),
    ("Shape", [A]),
    ("Shape", [A], {"start": 1, "end": -1}),
    ("Slice", [A], {"starts": [1, -2], "ends": [9, -1], "axes": [2, 1]}, 9),
    ("Slice", [A, [1], [2**63 - 1]]),
    ("Slice", [A, [-1], [-(2**63)], [-1], [-2]]),
    ("Slice", [A, [-9], [-99], [2], [-1]]),
    ("Split", [A], {"axis": 2, "split": [1, 3]}, 11, 2),
    ("Split", [A, [2, 0, 1]], {"axis": 1}, 13, 3),
    ("Split", [A], {"axis": 1, "num_outputs": 2}, 18, 2),
    ("Squeeze", [A[:1, :1]]),
    ("Squeeze", [A[:1, :1]], {"axes": [1]}, 11),
    ("Squeeze", [A[:1, :1], [-3]]),
    ("Sub", [ROW, A]),
    ("Tile", [A, [1, 2, 3]]),
    ("Transpose", [A]),
    ("Transpose", [A], {"perm": [1, 2, 0]}),
    ("Unsqueeze", [A], {"axes": [0, 4]}, 9),
    ("Unsqueeze", [A, [-1, 1]]),
    ("Where", [A > 0, A, ROW]),
]


def check(operator, inputs, attributes=(), opset=17, count=1):
    stored = {f"in{index}": array for index, array in enumerate(inputs)}
    outputs = [f"out{index}" for index in range(count)]
    node = helper.make_node(operator, stored, outputs, **dict(attributes))
    readers = [helper.make_node("Identity", [name], [f"{name}!"]) for name in outputs]
    proto = make_model([node, *readers], None, stored, [f"{n}!" for n in outputs], opset)
    folder = folding.Folder(ModelFile(proto))
    _, *nodes = walk(proto.graph)
    for reader, expected in zip(nodes, run_in_onnx_runtime(proto, {}), strict=True):
        np.testing.assert_array_equal(folder.evaluate(reader.inputs[0]), expected, strict=True)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_operator(case):
    check(*case)


def import_w(operator, inputs, attributes=(), opset=23):
    """The input weights of an RNN whose W, of shape (1, 1, 4), is the operator's output."""
    stored = {f"in{index}": array for index, array in enumerate(inputs)}
    nodes = [
        helper.make_node(operator, stored, ["W"], **dict(attributes)),
        helper.make_node("RNN", ["X", "W", "R"], ["Y"]),
    ]
    stored["R"] = np.ones((1, 1, 1), np.float32)
    model = make_model(nodes, {"X": ROW}, stored, opset=opset)
    return rp.from_onnx(model).weights[0]["layer"].ravel()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4"])
def test_narrow_weights_give_their_values_and_not_their_bits(dtype):
    narrow = ROW.reshape(1, 1, 4).astype(getattr(ml_dtypes, dtype))
    assert (import_w("Cast", [narrow], {"to": TensorProto.FLOAT}) == ROW).all()
    if dtype != "bfloat16":
        assert (import_w("DequantizeLinear", [narrow, np.float32(0.5)]) == ROW / 2).all()


@pytest.mark.parametrize(
    ("scale", "output"), [(np.float16(0.1), np.float32), (np.float32(0.1), np.float16)]
)
def test_dequantizing_gives_the_type_in_output_dtype(scale, output):
    codes = np.int8([[[127, -101, 7, 33]]])
    attributes = {"output_dtype": helper.np_dtype_to_tensor_dtype(np.dtype(output))}
    expected = (codes.ravel() * np.float32(scale)).astype(output)
    assert (import_w("DequantizeLinear", [codes, scale], attributes) == expected).all()


@pytest.mark.parametrize(
    ("operator", "cause"),
    [
        ("RandomNormalLike", "random or too slow"),
        ("Det", "random or too slow"),
        ("NonZero", "size is known beforehand"),
        ("Invented", "operator of ONNX's opset 23"),
    ],
)
def test_what_cannot_be_folded_within_the_limits_is_refused_by_name(operator, cause):
    with pytest.raises(ValueError, match=f"W: {operator} 'W': .*{cause}"):
        import_w(operator, [A])
