"""Small ONNX models, and ONNX Runtime to run them."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from rnnprims.hosts.onnx_runtime.library import is_supported

needs_session = pytest.mark.skipif(not is_supported(), reason="our ONNX operator cannot load here")

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")


def random_tensors(operator, rng, steps=3, batch=2, width=8, hidden=5, directions=1):
    """Every input that the operator can take, in float32."""
    rows = GATES[operator] * hidden
    shapes = {
        "X": (steps, batch, width),
        "W": (directions, rows, width),
        "R": (directions, rows, hidden),
        "B": (directions, 2 * rows),
        "initial_h": (directions, batch, hidden),
    }
    if operator == "LSTM":
        shapes |= {"initial_c": shapes["initial_h"], "P": (directions, 3 * hidden)}
    scales = {"X": 1, "W": width**-0.5, "R": hidden**-0.5}
    return {
        name: (rng.uniform(-1, 1, shape) * scales.get(name, 0.5)).astype(np.float32)
        for name, shape in shapes.items()
    } | {"sequence_lens": rng.integers(0, steps + 1, batch, np.int32)}


def make_node(operator, present, name="rnn", **attributes):
    """A node with every output, whose inputs are named as in the specification."""
    inputs = [key if key in present else "" for key in INPUTS[: 8 if operator == "LSTM" else 6]]
    outputs = ["Y", "Y_h", "Y_c"][: 3 if operator == "LSTM" else 2]
    return helper.make_node(operator, inputs, outputs, name, **attributes)


def make_graph(nodes, fed=None, stored=None, outputs=None):
    """`fed` arrays give the graph's inputs their types; `stored` ones become initializers."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in (fed or {}).items()
    ]
    outputs = outputs or [name for name in nodes[-1].output if name]
    return helper.make_graph(
        nodes,
        "graph",
        inputs,
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(a), name) for name, a in (stored or {}).items()],
    )


def make_model(nodes, fed=None, stored=None, outputs=None, opset=14):
    graph = make_graph(nodes, fed, stored, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def split(tensors, fed=("X", "sequence_lens", "initial_h", "initial_c")):
    """The tensors that are fed to a model, and those that are stored in it."""
    return (
        {name: array for name, array in tensors.items() if name in fed},
        {name: array for name, array in tensors.items() if name not in fed},
    )


def session_options(threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    return options


def run_in_onnx_runtime(model, feeds):
    options = session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    data = model if isinstance(model, bytes) else model.SerializeToString()
    return onnxruntime.InferenceSession(data, options).run(None, feeds)


def in_our_terms(outputs):
    """A time-major node's Y, Y_h and perhaps Y_c as a network's (y, state)."""
    y, *states = outputs
    return np.concatenate(y.swapaxes(0, 1), axis=2), tuple(states) if states[1:] else states[0]
