"""Chooses each layer's precision from the error that it causes on sample input."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

__all__: list[str] = []

_LADDER = ("int8", "float16", "float32")


class LayerReport(NamedTuple):
    """`error` is the relative error of y, by norm, when this layer alone is in int8."""

    layer: int
    error: float
    weights_dtype: str


def choose_precision(
    layers: int, tolerance: float, run: Callable[[Sequence[str]], np.ndarray | None]
) -> tuple[LayerReport, ...]:
    """Starts from int8, and moves the worst layer up the ladder until y is within `tolerance`.

    `run` gives y on the sample for these weight dtypes, or None if the weights do not fit them.
    """
    exact = np.asarray(run(["float32"] * layers), np.float64)
    if not exact.size or not np.isfinite(exact).all():
        raise ValueError("sample: expected input that gives a finite, non-empty output")
    norm = max(float(np.linalg.norm(exact)), np.finfo(np.float64).tiny)

    def error(dtypes: Sequence[str]) -> float:
        y = run(dtypes)
        return np.inf if y is None or not np.isfinite(y).all() else np.linalg.norm(y - exact) / norm

    def alone(layer: int, dtype: str) -> float:
        return float(error([dtype if i == layer else "float32" for i in range(layers)]))

    chosen = ["int8"] * layers
    in_int8 = [alone(layer, "int8") for layer in range(layers)]
    errors = list(in_int8)
    while max(errors) > tolerance or error(chosen) > tolerance:
        narrow = [layer for layer in range(layers) if chosen[layer] != _LADDER[-1]]
        worst = max(narrow, key=errors.__getitem__)
        chosen[worst] = _LADDER[_LADDER.index(chosen[worst]) + 1]
        errors[worst] = alone(worst, chosen[worst])
    return tuple(LayerReport(layer, in_int8[layer], chosen[layer]) for layer in range(layers))
