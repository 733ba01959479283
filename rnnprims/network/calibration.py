"""Chooses each layer's precision from the error that it causes on sample input."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnprims.network.model import Model

# The dtypes to try in turn. float16 does not follow int16, since it is usually less accurate.
_LADDERS = {"int8": ("int8", "float16", "float32"), "int16": ("int16", "float32")}
_SAMPLE_KEYS = {"x", "state", "lengths", "attention", "batch_sizes", "resets", "mask"}


class LayerReport(NamedTuple):
    """An entry of `Network.report`.

    Attributes:
        layer: its index, from 0.
        error: the relative error of y on the sample, by norm, when this layer alone is quantized.
        weights_dtype: the type that was chosen for its matrices.
    """

    layer: int
    error: float
    weights_dtype: str


def sample_arguments(sample: Any) -> Mapping[str, Any]:
    """The arguments of a call, from an x or a dict of them."""
    arguments = sample if isinstance(sample, Mapping) else {"x": sample}
    if "x" not in arguments or set(arguments) - _SAMPLE_KEYS:
        raise ValueError(
            f"sample: expected x and others of {sorted(_SAMPLE_KEYS)} as keys, "
            f"found {list(arguments)}"
        )
    return arguments


def choose_precision(
    model: Model, dtype: str, tolerance: float, run: Callable[[Model], np.ndarray]
) -> tuple[LayerReport, ...]:
    """Starts from `dtype`, and moves the worst layer up the ladder until y is within `tolerance`.

    `model` is in float32, and `run` gives a model's y on the sample.
    """
    layers, exact = model.desc.num_layers, np.asarray(run(model), np.float64)
    if not exact.size or not np.isfinite(exact).all():
        raise ValueError("sample: expected input that gives a finite, non-empty output")
    norm = max(float(np.linalg.norm(exact)), np.finfo(np.float64).tiny)

    def error(dtypes: Sequence[str]) -> float:
        try:
            trial = model.with_dtypes("float32", dtypes)
        except ValueError:
            if "float16" in dtypes:  # the weights are beyond its range
                return np.inf
            raise
        y = run(trial)
        return float(np.linalg.norm(y - exact)) / norm if np.isfinite(y).all() else np.inf

    def alone(layer: int, dtype: str) -> float:
        return error([dtype if i == layer else "float32" for i in range(layers)])

    chosen, ladder = [dtype] * layers, _LADDERS[dtype]
    at_first = [alone(layer, dtype) for layer in range(layers)]
    errors = list(at_first)
    while max(errors) > tolerance or error(chosen) > tolerance:
        narrow = [layer for layer in range(layers) if chosen[layer] != ladder[-1]]
        worst = max(narrow, key=errors.__getitem__)
        chosen[worst] = ladder[ladder.index(chosen[worst]) + 1]
        errors[worst] = alone(worst, chosen[worst])
    return tuple(LayerReport(layer, at_first[layer], chosen[layer]) for layer in range(layers))
