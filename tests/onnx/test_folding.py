"""Each folded operator gives what ONNX Runtime gives."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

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
    ("Div", [A, ROW]),
    ("Div", [[7, -7, 7, -7], [2, 2, -2, -2]]),
    ("Equal", [[1, 2], [[1], [2]]]),
    ("Expand", [A[:, :1], [5, 1, 3, 1]]),
    ("Flatten", [A]),
    ("Flatten", [A], {"axis": -1}),
    ("Gather", [A, [[-1, 0], [2, 2]]], {"axis": 1}),
    ("Gather", [[4, 5], 1]),
    ("Identity", [A]),
    ("Mul", [A, ROW]),
    ("Neg", [A]),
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


def test_every_operator_has_a_case():
    assert {case[0] for case in CASES} == folding._OPERATORS.keys()


def test_another_operator_is_refused_by_name():
    with pytest.raises(ValueError, match="found Erf at node 'out0'"):
        check("Erf", [A])
