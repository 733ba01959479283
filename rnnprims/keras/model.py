"""Finds a recurrent layer in a Keras model, or in a model's config."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from rnnprims.runtime import options

_RECURRENT_CLASSES = ("SimpleRNN", "LSTM", "GRU", "RNN", "Bidirectional")


def choose_layer(model: Any, wanted: object) -> Any:
    """The recurrent layer with this name or position. A layer stands for a model of itself."""
    if not isinstance(wanted, str | None):
        wanted = options.integer("layer", wanted, 0)
    if wanted is None and _option(model, "layers") is None:
        return model
    every = list({id(layer): layer for layer in _layers(model)}.values())  # some may be shared
    if not (found := list(filter(_is_recurrent, every))):
        raise ValueError("model: expected a recurrent layer, found none")
    names, labels = [_option(e, "name") for e in found], [_describe(e) for e in found]
    chosen = found[options.position("layer", wanted, names, labels)]
    for layer in every:
        if _option(layer, "mask_zero") or _class_name(layer) == "Masking":
            raise ValueError(
                f"model: expected no mask, since a network cannot make that of {_describe(layer)}. "
                f"Pass the layer {_option(chosen, 'name')!r} alone, or its config, and give each "
                "call `mask=`, which is (T, N): the transpose of Keras's"
            )
    return chosen


def _layers(entry: Any) -> Iterator[Any]:
    """The layers in order, with those in nested models and in wrappers such as TimeDistributed."""
    yield entry
    if not _is_recurrent(entry):
        for inner in _option(entry, "layers") or filter(None, [_option(entry, "layer")]):
            yield from _layers(inner)


def _is_recurrent(layer: Any) -> bool:
    """Classes that we cannot import count too, so that none is passed over in silence."""
    telling = (_option(layer, key) is not None for key in ("go_backwards", "merge_mode"))
    return _class_name(layer) in _RECURRENT_CLASSES or any(telling)


def _option(entry: Any, key: str) -> Any:
    """A layer's attribute, or the same entry of its config."""
    if not isinstance(entry, Mapping):
        return getattr(entry, key, None)
    config = entry.get("config")
    return (config if isinstance(config, Mapping) else entry).get(key)


def _class_name(layer: Any) -> str:
    return layer.get("class_name", "layer") if isinstance(layer, Mapping) else type(layer).__name__


def _describe(layer: Any) -> str:
    return f"{_class_name(layer)} {_option(layer, 'name')!r}"
