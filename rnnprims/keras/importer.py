"""A network from a Keras layer, or from its config and weights."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from rnnprims.cells import Activation, Gru, Lstm, Rnn
from rnnprims.cells.standard import StandardCell
from rnnprims.conf.desc import RnnDesc
from rnnprims.keras.model import choose_layer
from rnnprims.network.layers import Network, network_of
from rnnprims.network.model import stored_model
from rnnprims.network.output import ALL_STEPS
from rnnprims.runtime import arrays, options
from rnnprims.weights import conventions

ACTIVATIONS = {
    **{name: Activation(name) for name in ("tanh", "sigmoid", "relu", "elu")},
    **{name: Activation(name) for name in ("softplus", "softsign", "selu", "gelu", "mish")},
    **{name: Activation(name) for name in ("silu", "hard_swish", "hard_tanh")},
    "swish": Activation("silu"),
    "hard_silu": Activation("hard_swish"),
    "celu": Activation("elu"),
    "relu6": Activation("hard_tanh", 0, 6),
    "linear": Activation("affine", 1, 0),
    "leaky_relu": Activation("leaky_relu", 0.2),
    "hard_sigmoid": Activation("hard_sigmoid", 1 / 6, 0.5),
    "sparse_sigmoid": Activation("hard_sigmoid", 0.5, 0.5),
}
_KERAS_2_ACTIVATIONS = ACTIVATIONS | {"hard_sigmoid": Activation("hard_sigmoid", 0.2, 0.5)}
_KERAS_2_KEYS = {"time_major", "implementation"}
# merge_mode: (direction, merge_output)
_MERGE_MODES = {
    "concat": ("bi_concat", None),
    "sum": ("bi_sum", None),
    "ave": ("bi_concat", "mean"),
    "mul": ("bi_concat", "product"),
}
# A bare get_config() does not name its class. The first of these keys that it has, does.
_TELLING_KEYS = {
    "layer": "Bidirectional",
    "cell": "RNN",
    "reset_after": "GRU",
    "unit_forget_bias": "LSTM",
    "recurrent_activation": "GRU",
    "recurrent_initializer": "SimpleRNN",
}


class _Direction(NamedTuple):
    """The options of a one-way layer that bear on its results."""

    cell: StandardCell
    units: int
    num_layers: int
    use_bias: bool
    go_backwards: bool
    time_major: bool
    stateful: bool


class KerasLayer(Protocol):
    """A layer or a model, of any version of Keras."""

    def get_config(self) -> Mapping[str, object]: ...

    def get_weights(self) -> Sequence[ArrayLike]: ...


def from_keras(
    model: KerasLayer | Mapping[str, object] | None = None,
    weights: Sequence[ArrayLike] | None = None,
    *,
    layer: str | int | KerasLayer | Mapping[str, object] | None = None,
) -> Network:
    """A batch-first network from a Keras SimpleRNN, LSTM, GRU or RNN, or a Bidirectional of one.

    x is (N, T, C) and y is (N, T, width), as in Keras. Each state is (L * D, N, H). A call always
    returns both.

    Keras's options:
        reset_after: `linear_before_reset`. Without the key, the bias's shape decides. With no bias
            either, a config that Keras wrote means False, and any other True, with a warning.
        cell: a list gives a layer for each. They must agree in class, units, activations and
            `use_bias`.
        go_backwards: `direction="r2l"` and `flip_output="all_steps"`.
        merge_mode: "bi_concat" or "bi_sum"; for "ave" and "mul", a `merge_output`. None is taken as
            "concat", with a warning.
        backward_layer: may differ from the forward layer in its activations alone.
        activation: tanh, sigmoid, relu, relu6, leaky_relu, elu, celu, selu, gelu, silu, hard_silu,
            mish, hard_tanh, softplus, softsign, sparse_sigmoid, linear or hard_sigmoid. The last
            has the slope 1/6, or 0.2 in a config of Keras 2: one with `time_major` or
            `implementation`, or with initializers but no `zero_output_for_mask`.
        stateful: gives a warning. Pass each call's state to the next.
        dropout, recurrent_dropout: left behind, as are regularizers and constraints.

    Args:
        model: a built layer or a whole model, or the config of either: `get_config()`, or a dict
            of "class_name" and "config" as in a saved model.
        weights: the list that the layer's `get_weights()` returns. Needed with a config.
        layer: a name, or a position among the model's recurrent layers. It may be left out if
            there is only one. Without `model`, it is the layer itself or its config.
    """
    chosen = choose_layer(layer, None) if model is None else choose_layer(model, layer)
    if not isinstance(chosen, Mapping):
        if not (hasattr(chosen, "get_config") and hasattr(chosen, "get_weights")):
            raise TypeError(
                f"model: expected a Keras model, layer or config, found {type(chosen).__name__}"
            )
        weights = chosen.get_weights() if weights is None else weights
        chosen = {"class_name": type(chosen).__name__, "config": chosen.get_config()}
    kind, config = _class_and_config("layer", chosen)
    if kind == "Bidirectional":
        first, second = _both_directions(config, weights)
        cell = replace(first.cell, reverse_activations=second.cell.activations)
        (direction, merge_output), count = _merging(config.get("merge_mode", "concat")), 2
    else:
        first = _direction(kind, config, weights)
        cell, direction, count = first.cell, "r2l" if first.go_backwards else "l2r", 1
        merge_output = None
    parameters = _parameters(first, count, weights)
    if first.stateful:
        warnings.warn(
            "stateful: a network keeps no state between calls; pass each call's state to the next",
            stacklevel=2,
        )
    desc = RnnDesc(
        cell,
        parameters[0].shape[1],
        first.units,
        first.num_layers,
        direction=direction,
        merge="last_layer" if count == 2 and first.num_layers > 1 else "each_layer",
        bias=first.use_bias,
        batch_first=not first.time_major,
        dtype=parameters[0].dtype.name,
    )
    stored = stored_model(desc, conventions.KERAS.plain_weights(desc, parameters))
    return network_of(stored, None, ALL_STEPS if first.go_backwards else False, merge_output)


def _class_and_config(name: str, entry: object) -> tuple[str, Mapping[str, Any]]:
    if isinstance(entry, Mapping):
        if "class_name" in entry and isinstance(entry.get("config"), Mapping):
            return str(entry["class_name"]), entry["config"]
        for key, kind in _TELLING_KEYS.items():
            if key in entry:
                return kind, entry
    found = f"the keys {list(entry)}" if isinstance(entry, Mapping) else repr(entry)
    raise ValueError(f"{name}: expected the config of a recurrent layer, found {found}")


def _merging(mode: object) -> tuple[str, str | None]:
    if mode is None:
        warnings.warn("merge_mode: the two outputs of None are the halves of y", stacklevel=3)
        mode = "concat"
    return _MERGE_MODES[options.choice("merge_mode", mode, _MERGE_MODES)]


def _direction(kind: str, config: Mapping[str, Any], weights: Any) -> _Direction:
    if kind == "RNN":
        kind, cell_config = _class_and_config("cell", config.get("cell"))
        kind, config = kind.removesuffix("Cell"), {**config, **cell_config}
    if kind == "StackedRNNCells":
        return _stack(config, weights)
    options.choice("layer", kind, ("SimpleRNN", "LSTM", "GRU"))
    # Keras 3 writes zero_output_for_mask for every layer, and early Keras 2 for none.
    early = "recurrent_initializer" in config and "zero_output_for_mask" not in config
    known = _KERAS_2_ACTIVATIONS if early or _KERAS_2_KEYS & config.keys() else ACTIVATIONS

    def activation(key: str, default: str) -> Activation:
        return known[options.choice(key, config.get(key, default) or "linear", known)]

    def flag(key: str, default: bool = False) -> bool:
        return options.flag(key, config.get(key, default))

    main, gate = activation("activation", "tanh"), activation("recurrent_activation", "sigmoid")
    cell: StandardCell
    if kind == "LSTM":
        cell = Lstm(activations=(gate, main, main))
    elif kind == "GRU":
        cell = Gru(activations=(gate, main), linear_before_reset=_reset_after(config, weights))
    else:
        cell = Rnn(activations=main)
    units = options.integer("units", config.get("units"), 1)
    flags = flag("use_bias", True), flag("go_backwards"), flag("time_major"), flag("stateful")
    return _Direction(cell, units, 1, *flags)


def _reset_after(config: Mapping[str, Any], weights: Any) -> bool:
    """Early Keras 2 had only the classic GRU, and no such key. The bias tells, if there is one."""
    if "reset_after" in config:
        return options.flag("reset_after", config["reset_after"])
    if config.get("use_bias", True):
        return not isinstance(weights, list | tuple) or any(np.ndim(b) == 2 for b in weights[2:3])
    if config.keys() & {"recurrent_initializer", "implementation"}:  # Keras wrote this config
        return False
    warnings.warn("reset_after: neither the config nor a bias tells; taking True", stacklevel=4)
    return True


def _stack(config: Mapping[str, Any], weights: Any) -> _Direction:
    """The layers of a network share their cell and their width."""
    if not (isinstance(cells := config.get("cells"), list | tuple) and cells):
        raise ValueError(f"cells: expected a list of configs, found {cells!r}")
    layers = [_direction("RNN", {**config, "cells": None, "cell": e}, weights) for e in cells]
    for index, layer in enumerate(layers):
        _check_alike(f"cells[{index}]", layer, layers[0])
    return layers[0]._replace(num_layers=len(layers))


def _check_alike(name: str, layer: _Direction, first: _Direction) -> None:
    for key, expected in first._asdict().items():
        if (found := getattr(layer, key)) != expected:
            raise ValueError(f"{name}: expected {key} to be {expected}, found {found}")


def _both_directions(config: Mapping[str, Any], weights: Any) -> tuple[_Direction, _Direction]:
    first = _direction(*_class_and_config("layer", config.get("layer")), weights)
    if first.go_backwards:
        raise ValueError(
            "go_backwards: expected False in a Bidirectional's first layer, found True"
        )
    mirror = first._replace(go_backwards=True)
    if config.get("backward_layer") is None:
        return first, mirror
    second = _direction(*_class_and_config("backward_layer", config["backward_layer"]), weights)
    if type(second.cell) is type(first.cell):
        mirror = mirror._replace(cell=replace(first.cell, activations=second.cell.activations))
    _check_alike("backward_layer", second, mirror)
    return first, second


def _parameters(layer: _Direction, directions: int, weights: Any) -> list[np.ndarray]:
    """Each direction lists, layer by layer, a kernel, a recurrent kernel and perhaps a bias."""
    options.instance("weights", weights, list | tuple, "a list of arrays")
    each, depth = 2 + layer.use_bias, layer.num_layers
    if len(weights) != (count := each * depth * directions):
        hint = " (give those of the one layer)" if len(weights) > count else ""
        hint = hint if weights else " (is the layer built?)"
        raise ValueError(f"weights: expected {count} arrays, found {len(weights)}{hint}")
    dtype = np.dtype("float64" if getattr(weights[0], "dtype", None) == "float64" else "float32")
    given = [arrays.convert(f"weights[{i}]", array, dtype) for i, array in enumerate(weights)]
    columns = len(layer.cell.gates) * layer.units
    two_biases = isinstance(layer.cell, Gru) and layer.cell.linear_before_reset
    others = [(layer.units, columns), (2, columns) if two_biases else (columns,)][: each - 1]
    widths = [len(np.atleast_2d(given[0]))] + [layer.units] * (depth - 1)
    shapes = [shape for width in widths for shape in [(width, columns), *others]]
    for index, array in enumerate(given):
        arrays.check(f"weights[{index}]", array, dtype, shapes[index % len(shapes)])
    parameters: list[np.ndarray] = []
    for index, side in np.ndindex(depth, directions):
        kernel, recurrent, *bias = given[(side * depth + index) * each :][:each]
        parameters += kernel.T, recurrent.T
        if bias:
            parameters += [*bias[0]] if two_biases else [bias[0], np.zeros_like(bias[0])]
    return parameters
