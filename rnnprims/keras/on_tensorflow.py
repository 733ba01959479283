"""On TensorFlow, each pass is a `numpy_function` around the engine's entry."""

import functools
import traceback
from typing import Any

import numpy as np
import tensorflow as tf

from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.parameters import ROW_MAJOR
from rnnprims.conf.ports import GROUPS, UNWANTED, Arguments, Convention, join_state, sequence_forms
from rnnprims.engine import Entry
from rnnprims.keras.cell import call_of
from rnnprims.primitive.descriptor import PrimitiveDesc
from rnnprims.primitive.engines import new_entry

_EXPORTERS = ("keras.src.export", "tensorflow.python.saved_model", "tensorflow.lite", "tf2onnx")


def can_run(x: Any) -> bool:
    """Neither XLA nor a saved graph can call Python. An exporter traces the model before it starts
    to save, so only the stack shows it."""
    if tf.config.get_visible_devices("GPU") or tf.__internal__.get_enclosing_xla_context():
        return False
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return tf.executing_eagerly() or not any(name.startswith(_EXPORTERS) for name in modules)


@functools.lru_cache(256)
def _entry(desc: RnnDesc, kind: str) -> Entry:
    return new_entry(PrimitiveDesc(desc, kind).conf, Convention(sequence_forms(desc), ROW_MAJOR))


def _given(desc: RnnDesc, x: Any, *others: Any) -> tuple[Arguments, tuple[Any, ...]]:
    """x and the weights as an entry takes them, and the arrays that follow those."""
    count = len(desc.weight_shapes(0))
    return Arguments(x=x, parameters=others[:count]), others[count:]


def _forward(desc: RnnDesc, saves: bool, *arrays: Any) -> list[Any]:
    """y and the states; and the workspace and the receipt, if it `saves` them."""
    (given, rest), count = _given(desc, *arrays), len(desc.state_sizes)
    receipt = np.zeros(GROUPS + 1, np.int64) if saves else None
    given = given._replace(state=join_state(rest[:count]), side_inputs=rest[count:] or None)
    entry = _entry(desc, "forward_training" if saves else "forward_inference")
    y, states, *workspace = entry(*given._replace(receipt=receipt))
    return [y, *(states if count > 1 else [states]), *workspace, *[receipt] * saves]


def _backward(desc: RnnDesc, *arrays: Any) -> list[Any]:
    """The gradients of x, the weights and the states."""
    given, (workspace, receipt, dy, *dstates) = _given(desc, *arrays)
    given = given._replace(workspace=workspace, receipt=receipt, dside_inputs=UNWANTED)
    dx, dstate, _, dweights = _entry(desc, "backward")(
        *given._replace(dy=dy, dstate_out=join_state(dstates))
    )
    return [dx, *dweights, *(dstate if dstates[1:] else [dstate])]


def _shaped(found: Any, shapes: Any) -> list[Any]:
    return [*map(tf.ensure_shape, found, shapes)]


def _refuse_second_derivative(*slopes: Any) -> None:
    raise NotImplementedError(
        "model: a swapped layer has only a first derivative on TensorFlow. Call restore_layers"
    )


def run(cell: Any, x: Any, states: list[Any], mask: Any, training: bool) -> tuple[Any, list[Any]]:
    desc, x, weights, first, sides = call_of(cell, x, states, mask, training)
    shapes = [(*x.shape[:2], cell.units), *(state.shape for state in first)]

    def forward(saves: bool, inputs: Any) -> list[Any]:
        types = [desc.dtype] * len(shapes) + [tf.uint8, tf.int64] * saves
        return tf.numpy_function(functools.partial(_forward, desc, saves), [*inputs, *sides], types)

    @tf.custom_gradient
    def recurrence(*inputs: Any) -> Any:
        found = forward(training, inputs)

        @tf.custom_gradient
        def backward(*tensors: Any) -> Any:
            saved = (found if training else forward(True, inputs))[len(shapes) :]
            given = [*inputs[: 1 + len(weights)], *saved, *tensors[len(inputs) :]]
            function, types = functools.partial(_backward, desc), [desc.dtype] * len(inputs)
            gradients = tf.numpy_function(function, given, types)
            return _shaped(gradients, (each.shape for each in inputs)), _refuse_second_derivative

        return _shaped(found, shapes), lambda *slopes: backward(*inputs, *slopes)

    y, *last = recurrence(*map(tf.convert_to_tensor, (x, *weights, *first)))
    return y, [state[0] for state in last[: len(states)]]
