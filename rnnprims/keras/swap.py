"""Replaces the loop of Keras's recurrent layers. That is set on the instance, so a layer's class,
its config and its files stay Keras's own."""

import functools
import importlib
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

from rnnprims.keras.importer import ACTIVATIONS
from rnnprims.runtime import arrays, extras

KerasModel = TypeVar("KerasModel")

_BACKENDS = ("jax", "tensorflow", "torch")


def swap_layers(model: KerasModel) -> KerasModel:
    """Makes each `LSTM`, `GRU` and `SimpleRNN` of a Keras 3 model run on our CPU kernels, also
    within `Bidirectional`, other wrappers and nested models. Works in place, and returns the model.

    A recurrent layer that we cannot run exactly stays as it is, with a warning that says why.

    Args:
        model: a model or a layer, on the JAX, PyTorch or TensorFlow backend.
    """
    keras = _keras(model)
    if (name := keras.backend.backend()) not in _BACKENDS:
        raise ValueError(f"model: expected one of the backends {_BACKENDS}, found {name!r}")
    obstacle = functools.partial(_obstacle, keras)
    loop = importlib.import_module("rnnprims.keras.loop")
    backend = importlib.import_module(f"rnnprims.keras.on_{name}")
    layers = [layer for layer in _layers(model) if isinstance(layer, keras.layers.RNN)]
    if not layers:
        warnings.warn("model: it has no recurrent layer, so nothing is swapped", stacklevel=2)
    for layer in layers:
        if reason := obstacle(layer):
            warnings.warn(f"{layer.name}: left as it is, since {reason}", stacklevel=2)
        else:
            vars(layer)["inner_loop"] = loop.FusedLoop(layer, backend, obstacle)
    return _retraced(keras, model)


def restore_layers(model: KerasModel) -> KerasModel:
    """Undoes `swap_layers`, in place, and returns the model."""
    keras = _keras(model)
    for layer in filter(_is_swapped, _layers(model)):
        del vars(layer)["inner_loop"]
    return _retraced(keras, model)


def _keras(model: object) -> Any:
    try:
        import keras
    except ImportError as error:
        raise ModuleNotFoundError(extras.missing("model", "keras", error)) from error
    if not isinstance(model, keras.layers.Layer):
        raise TypeError(f"model: expected a Keras 3 model or layer, found {arrays.describe(model)}")
    return keras


def _layers(model: Any) -> Iterator[Any]:
    return iter(model._flatten_layers())  # `layers` would not look into a layer of the user's


def _is_swapped(layer: Any) -> bool:
    return type(vars(layer).get("inner_loop")).__module__ == "rnnprims.keras.loop"


def _retraced(keras: Any, model: KerasModel) -> KerasModel:
    """A model keeps the functions that it has traced."""
    for each in _layers(model):
        if isinstance(each, keras.Model):
            each.train_function = each.test_function = each.predict_function = None
    return model


def _obstacle(keras: Any, layer: Any) -> str | None:
    cell, layers = layer.cell, keras.layers
    if type(cell) not in (layers.LSTMCell, layers.GRUCell, layers.SimpleRNNCell):
        return f"its cell is a {type(cell).__name__}"
    loops = [kind.inner_loop for kind in (layers.RNN, layers.LSTM, layers.GRU)]
    if not (_is_swapped(layer) or getattr(layer.inner_loop, "__func__", None) in loops):
        return "it has an inner_loop of its own"
    # The cell's weights are read in the layer's scope, which casts them.
    policies = {layer.dtype_policy.name, cell.dtype_policy.name}
    if policies not in ({"float32"}, {"float64"}):
        return f"its dtype policy is {' and '.join(sorted(policies))}"
    if cell.activity_regularizer is not None:
        return "its cell has an activity_regularizer"
    if layer.unroll or getattr(layer, "use_cudnn", None) is True:
        return f"it asks for {'unroll' if layer.unroll else 'use_cudnn'}=True"
    if max(cell.dropout, cell.recurrent_dropout) >= 1:
        return "its dropout is 1"
    for function in (cell.activation, getattr(cell, "recurrent_activation", cell.activation)):
        name = getattr(function, "__name__", type(function).__name__)
        if name not in ACTIVATIONS or keras.activations.get(name) is not function:
            return f"we lack its activation, {name}"
    return None
