"""Replaces the loop of Keras's recurrent layers. That is set on the instance, so a layer's class,
its config and its files stay Keras's own."""

import importlib
import warnings
from typing import Any, TypeVar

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
    loop = importlib.import_module("rnnprims.keras.loop")
    backend = importlib.import_module(f"rnnprims.keras.on_{name}")
    layers = [layer for layer in _layers(model) if isinstance(layer, keras.layers.RNN)]
    if not layers:
        warnings.warn("model: it has no recurrent layer, so nothing is swapped", stacklevel=2)
    for layer in layers:
        if reason := loop.obstacle(layer):
            warnings.warn(f"{layer.name}: left as it is, since {reason}", stacklevel=2)
        else:
            vars(layer)["inner_loop"] = loop.FusedLoop(layer, backend)
    return _retraced(keras, model)


def restore_layers(model: KerasModel) -> KerasModel:
    """Undoes `swap_layers`, in place, and returns the model."""
    keras, loop = _keras(model), importlib.import_module("rnnprims.keras.loop")
    for layer in filter(loop.is_swapped, _layers(model)):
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


def _layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())  # `layers` would not look into a layer of the user's


def _retraced(keras: Any, model: KerasModel) -> KerasModel:
    """A model keeps the functions that it has traced."""
    for each in _layers(model):
        if isinstance(each, keras.Model):
            each.train_function = each.test_function = each.predict_function = None
    return model
