"""A problem as the leanest ONNX graph, for the peers that read ONNX.

Weights are initializers. Outputs stay as the recurrent nodes give them, so a peer pays for no
transposition of y and no concatenation of states.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from perf.problem import Problem, stack_gates
from perf.shapes import Shape

_GATE_ORDER = {"lstm": (0, 3, 1, 2), "gru": (0, 1, 2), "rnn": (0,)}


def build(problem: Problem) -> tuple[ModelProto, dict[str, np.ndarray]]:
    """The model, with static shapes, and its inputs by name."""
    shape = problem.shape
    feed = {"x0": problem.x}
    if problem.lengths is not None:
        feed["lengths"] = problem.lengths.astype(np.int32)
    attributes: dict[str, Any] = {
        "hidden_size": shape.hidden_size,
        "direction": "bidirectional" if shape.bidirectional else "forward",
    } | ({"linear_before_reset": 1} if shape.cell == "gru" else {})

    constants: dict[str, np.ndarray] = {}
    nodes, finals = [], []
    for layer in range(shape.layers):
        own = slice(layer * shape.directions, (layer + 1) * shape.directions)
        stacked = [stack_gates(w, _GATE_ORDER[shape.cell]) for w in problem.weights[own]]
        w, r, *biases = map(np.stack, zip(*stacked, strict=True))
        weights = {f"w{layer}": w, f"r{layer}": r, f"b{layer}": np.hstack(biases)}
        initial = {f"initial{layer}_{i}": state[own] for i, state in enumerate(problem.states)}
        final = [f"final{layer}_{i}" for i in range(shape.n_states)]
        inputs = [f"x{layer}", *weights, "lengths" * ("lengths" in feed), *initial]
        y = f"y{layer}"
        nodes.append(helper.make_node(shape.cell.upper(), inputs, [y, *final], **attributes))
        constants |= weights
        feed |= initial
        finals += final
        if layer + 1 < shape.layers:  # (T, directions, N, H) to (T, N, directions * H)
            if shape.bidirectional and shape.batch > 1:
                nodes.append(helper.make_node("Transpose", [y], [y + "t"], perm=(0, 2, 1, 3)))
                y += "t"
            constants["joined"] = np.array([shape.steps, shape.batch, -1], np.int64)
            nodes.append(helper.make_node("Reshape", [y, "joined"], [f"x{layer + 1}"]))

    state_shape = (shape.directions, shape.batch, shape.hidden_size)
    outputs = {y: (shape.steps, *state_shape)} | dict.fromkeys(finals, state_shape)
    graph = helper.make_graph(
        nodes,
        shape.name,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feed.items()
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, s) for name, s in outputs.items()],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8), feed


def read(shape: Shape, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """y and the final states in the layouts of rnnprims."""
    y, *finals = outputs
    states = [np.concatenate(finals[i :: shape.n_states]) for i in range(shape.n_states)]
    return [y.transpose(0, 2, 1, 3).reshape(shape.steps, shape.batch, -1), *states]
