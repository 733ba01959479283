"""A network from a Keras layer, or from its config and weights. Keras itself is never imported."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rnnprims.cells import Activation, Gru, Lstm, Rnn
from rnnprims.cells.activations import StandardCell
from rnnprims.network.layers import Network
from rnnprims.runtime import arrays, options
from rnnprims.weights import conventions
from rnnprims.weights.plain import PlainWeights

_ACTIVATIONS = {
    **{name: Activation(name) for name in ("tanh", "sigmoid", "relu", "elu")},
    **{name: Activation(name) for name in ("softplus", "softsign")},
    "linear": Activation("affine", 1, 0),
    "leaky_relu": Activation("leaky_relu", 0.2),
    "hard_sigmoid": Activation("hard_sigmoid", 1 / 6, 0.5),
    "sparse_sigmoid": Activation("hard_sigmoid", 0.5, 0.5),
}
_KERAS_2_ACTIVATIONS = _ACTIVATIONS | {"hard_sigmoid": Activation("hard_sigmoid", 0.2, 0.5)}
_KERAS_2_KEYS = {"time_major", "implementation"}
_MERGE_MODES = {"concat": "bi_concat", "sum": "bi_sum"}
# A bare get_config() does not name its class. The first of these keys that it has, does.
_TELLING_KEYS = {
    "layer": "Bidirectional",
    "cell": "RNN",
    "reset_after": "GRU",
    "unit_forget_bias": "LSTM",
    "recurrent_initializer": "SimpleRNN",
}


@dataclass(frozen=True)
class _Direction:
    """The options of a one-way layer that bear on its results."""

    cell: StandardCell
    units: int
    use_bias: bool
    go_backwards: bool
    time_major: bool
    stateful: bool


def from_keras(layer: Any, weights: Sequence[ArrayLike] | None = None) -> Network:
    """A batch-first network from a Keras SimpleRNN, LSTM or GRU, or a Bidirectional of one.

    Args:
        layer: a built layer, or its config: either `layer.get_config()`, or a dict of
            "class_name" and "config" as in a saved model.
        weights: the list that `layer.get_weights()` returns. Needed with a config.
    """
    if not isinstance(layer, Mapping):
        if not (hasattr(layer, "get_config") and hasattr(layer, "get_weights")):
            raise TypeError(
                f"layer: expected a Keras layer or its config, found {type(layer).__name__}"
            )
        weights = layer.get_weights() if weights is None else weights
        layer = {"class_name": type(layer).__name__, "config": layer.get_config()}
    kind, config = _class_and_config("layer", layer)
    if kind == "Bidirectional":
        first, second = _both_directions(config)
        mode = options.choice("merge_mode", config.get("merge_mode", "concat"), _MERGE_MODES)
        cell = replace(first.cell, reverse_activations=second.cell.activations)
        direction, count = _MERGE_MODES[mode], 2
    else:
        first = _direction(kind, config)
        cell, direction, count = first.cell, "r2l" if first.go_backwards else "l2r", 1
    plain = _plain_weights(first, count, weights)
    if first.stateful:
        warnings.warn(
            "stateful: a network keeps no state between calls; pass each call's state to the next",
            stacklevel=2,
        )
    return Network(
        cell,
        len(plain[0]["layer"]),
        first.units,
        direction=direction,
        bias=first.use_bias,
        batch_first=not first.time_major,
        dtype=plain[0]["layer"].dtype.name,
        weights=plain,
        flip_output=first.go_backwards,
    )


def _class_and_config(name: str, entry: object) -> tuple[str, Mapping[str, Any]]:
    if isinstance(entry, Mapping):
        if "class_name" in entry and isinstance(entry.get("config"), Mapping):
            return str(entry["class_name"]), entry["config"]
        for key, kind in _TELLING_KEYS.items():
            if key in entry:
                return kind, entry
    found = f"the keys {list(entry)}" if isinstance(entry, Mapping) else repr(entry)
    raise ValueError(f"{name}: expected the config of a recurrent layer, found {found}")


def _direction(kind: str, config: Mapping[str, Any]) -> _Direction:
    if kind == "RNN":
        kind, cell_config = _class_and_config("cell", config.get("cell"))
        kind, config = kind.removesuffix("Cell"), {**config, **cell_config}
    options.choice("layer", kind, ("SimpleRNN", "LSTM", "GRU"))
    known = _KERAS_2_ACTIVATIONS if _KERAS_2_KEYS & config.keys() else _ACTIVATIONS

    def activation(key: str, default: str) -> Activation:
        return known[options.choice(key, config.get(key, default) or "linear", known)]

    def flag(key: str, default: bool = False) -> bool:
        return options.flag(key, config.get(key, default))

    main, gate = activation("activation", "tanh"), activation("recurrent_activation", "sigmoid")
    cell: StandardCell
    if kind == "LSTM":
        cell = Lstm(activations=(gate, main, main))
    elif kind == "GRU":
        cell = Gru(activations=(gate, main), linear_before_reset=flag("reset_after", True))
    else:
        cell = Rnn(activations=main)
    units = options.integer("units", config.get("units"), 1)
    flags = flag("use_bias", True), flag("go_backwards"), flag("time_major"), flag("stateful")
    return _Direction(cell, units, *flags)


def _both_directions(config: Mapping[str, Any]) -> tuple[_Direction, _Direction]:
    first = _direction(*_class_and_config("layer", config.get("layer")))
    if first.go_backwards:
        raise ValueError(
            "go_backwards: expected False in a Bidirectional's first layer, found True"
        )
    mirror = replace(first, go_backwards=True)
    if config.get("backward_layer") is None:
        return first, mirror
    second = _direction(*_class_and_config("backward_layer", config["backward_layer"]))
    if type(second.cell) is type(first.cell):
        mirror = replace(mirror, cell=replace(first.cell, activations=second.cell.activations))
    for key, expected in vars(mirror).items():
        if (found := getattr(second, key)) != expected:
            raise ValueError(f"backward_layer: expected {key} to be {expected}, found {found}")
    return first, second


def _plain_weights(layer: _Direction, directions: int, weights: Any) -> PlainWeights:
    """Each direction lists a kernel, a recurrent kernel and perhaps a bias."""
    if not isinstance(weights, list | tuple):
        raise TypeError(f"weights: expected a list of arrays, found {type(weights).__name__}")
    each = 2 + layer.use_bias
    if len(weights) != each * directions:
        hint = "" if weights else " (is the layer built?)"
        raise ValueError(
            f"weights: expected {each * directions} arrays, found {len(weights)}{hint}"
        )
    dtype = np.dtype("float64" if getattr(weights[0], "dtype", None) == "float64" else "float32")
    given = [arrays.convert(f"weights[{i}]", array, dtype) for i, array in enumerate(weights)]
    columns = len(layer.cell.gates) * layer.units
    two_biases = isinstance(layer.cell, Gru) and layer.cell.linear_before_reset
    shapes = [
        (len(np.atleast_2d(given[0])), columns),
        (layer.units, columns),
        (2, columns) if two_biases else (columns,),
    ]
    for index, array in enumerate(given):
        arrays.check(f"weights[{index}]", array, dtype, shapes[index % each])
    plain = []
    for start in range(0, len(given), each):
        kernel, recurrent, *bias = given[start : start + each]
        parameters = {"weight_ih": kernel.T, "weight_hh": recurrent.T}
        if bias:
            parameters.update(zip(("bias_ih", "bias_hh"), np.atleast_2d(bias[0]), strict=False))
        plain.append(conventions.KERAS.plain_weights(layer.cell, parameters))
    return plain
