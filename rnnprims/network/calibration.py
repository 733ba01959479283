"""Chooses each layer's precision: from the weights, or from the error on sample input."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rnnprims.conf.desc import DTYPE_BYTES, RnnDesc, programs_of
from rnnprims.conf.layout import is_matrix
from rnnprims.network.model import Model
from rnnprims.runtime import pickling

# The dtypes to try in turn. float16 does not follow int16, since it is usually less accurate.
_LADDERS = {"int8": ("int8", "float16", "float32"), "int16": ("int16", "float32")}
_INPUT_LADDER = "float16", "int16", "float32"
# By the network's dtype: the `_unevenness` beyond which x is multiplied in float32. Models that
# read normalised features stay below the first, and those that read raw powers pass it.
_MOST_UNEVEN = {"int16": 1.05, "int8": 100}
_SAMPLE_KEYS = {"x", "state", "lengths", "attention", "batch_sizes", "resets", "mask"}


class LayerReport(NamedTuple):
    """An entry of `Network.report`.

    Attributes:
        layer: its index, from 0.
        error: the relative error of y on the sample, by norm, when this layer alone is quantized.
        weights_dtype: the widest type that was chosen for its matrices. In layer 0 that may be the
            descriptor's `input_weights_dtype`.
    """

    layer: int
    error: float
    weights_dtype: str


pickling.register("layer report", LayerReport)


class SampleError(ValueError):
    """The fault is the sample's, and not the model's."""


def sample_arguments(sample: Any, desc: RnnDesc) -> Mapping[str, Any]:
    """The arguments of a call, from an x or a dict of them."""
    arguments = sample if isinstance(sample, Mapping) else {"x": sample}
    keys = _SAMPLE_KEYS.union(programs_of(desc)[0].side_inputs)
    if "x" not in arguments or set(arguments) - keys:
        raise ValueError(
            f"sample: expected x and others of {sorted(keys)} as keys, found {list(arguments)}"
        )
    return arguments


def _unevenness(weights: dict[str, np.ndarray], desc: RnnDesc) -> float:
    """1 if the weights of all features are of one size. If training has made up for features of
    different sizes, it is how much more harm it does to round a row of them on one scale."""
    squares = np.zeros(desc.input_size)
    for part in programs_of(desc)[0].parts:
        for at in part.layer_origins:
            matrix = weights[at.name][at.columns(part.width or desc.hidden_size)]
            squares += np.square(matrix[at.k : at.k + len(squares)], dtype=np.float64).sum(axis=1)
    squares = squares[(squares > 0) & (squares < np.inf)]
    return math.sqrt(squares.mean() * (1 / squares).mean()) if squares.size else 1


def _sizes(desc: RnnDesc, layer: int) -> tuple[int, int]:
    """The elements of its matrices that multiply its input, and the others."""
    shapes, program = desc.weight_shapes(layer), programs_of(desc)[0]
    origins = [(at, p.width or desc.hidden_size) for p in program.parts for at in p.layer_origins]
    inputs = desc.layer_input_size(layer) * sum(n for at, n in set(origins) if at.name in shapes)
    return inputs, sum(math.prod(s) for name, s in shapes.items() if is_matrix(name, s)) - inputs


def work_of(desc: RnnDesc) -> int:
    """The elements of one direction's matrices."""
    return sum(sum(_sizes(desc, layer)) for layer in range(desc.num_layers))


def with_default_precision(model: Model, dtype: str, later_work: int = 0) -> Model:
    """`model`, which is in float32, in `dtype` but for the product with x. Every other product
    takes states, whose units are of one size. The features of x need not be.

    `later_work` is that of other models which continue its stack of layers.
    """
    desc, wider = model.desc, None
    if inputs := _sizes(desc, 0)[0]:
        is_cheap = dtype == "int16" and 8 * inputs <= work_of(desc) + later_work
        uneven = max(_unevenness(cell, desc) for cell in model.weights[: desc.num_directions])
        wider = "float32" if is_cheap or uneven > _MOST_UNEVEN[dtype] else "int16"
    return model.with_dtypes("float32", dtype, wider)


def _choices(desc: RnnDesc, layer: int, dtype: str) -> list[tuple[str, str]]:
    """The types of a layer's other matrices and of those for its input, by their bytes."""
    (inputs, others), pairs = _sizes(desc, layer), [(each, each) for each in _LADDERS[dtype]]
    for rest in _LADDERS[dtype] if layer == 0 and inputs else ():
        pairs += [(rest, each) for each in _INPUT_LADDER if DTYPE_BYTES[each] > DTYPE_BYTES[rest]]
    pairs.sort(key=lambda p: DTYPE_BYTES[p[0]] * others + DTYPE_BYTES[p[1]] * inputs)
    return pairs[: pairs.index(("float32", "float32")) + 1]


def choose_precision(
    model: Model, dtype: str, tolerance: float, run: Callable[[Model], np.ndarray]
) -> tuple[Model, tuple[LayerReport, ...]]:
    """Starts from `dtype`, and widens the worst layer until y is within `tolerance`. Each layer
    then goes back to its narrowest choice that keeps y so.

    `model` is in float32, and `run` gives a model's y on the sample.
    """
    layers, exact = range(model.desc.num_layers), np.asarray(run(model), np.float64)
    if not exact.size or not np.isfinite(exact).all():
        raise SampleError("sample: expected input that gives a finite, non-empty output")
    norm = max(float(np.linalg.norm(exact)), np.finfo(np.float64).tiny)
    choices = [_choices(model.desc, layer, dtype) for layer in layers]
    widest = [len(each) - 1 for each in choices]

    def narrowed(ranks: tuple[int, ...] | list[int]) -> Model:
        pairs = [choices[layer][ranks[layer]] for layer in layers]
        return model.with_dtypes("float32", [rest for rest, _ in pairs], pairs[0][1])

    @functools.cache
    def error(*ranks: int) -> float:
        try:
            trial = narrowed(ranks)
        except ValueError:
            if any("float16" in choices[layer][ranks[layer]] for layer in layers):
                return np.inf  # the weights are beyond its range
            raise
        y = run(trial)
        return float(np.linalg.norm(y - exact)) / norm if np.isfinite(y).all() else np.inf

    def error_with(ranks: list[int], layer: int, rank: int) -> float:
        return error(*ranks[:layer], rank, *ranks[layer + 1 :])

    chosen = [0] * len(layers)
    while chosen != widest and error(*chosen) > tolerance:
        narrow = (layer for layer in layers if chosen[layer] < widest[layer])
        chosen[max(narrow, key=lambda layer: error_with(widest, layer, chosen[layer]))] += 1
    for layer in layers:
        fitting = (r for r in range(chosen[layer]) if error_with(chosen, layer, r) <= tolerance)
        chosen[layer] = next(fitting, chosen[layer])
    return narrowed(chosen), tuple(
        LayerReport(layer, error_with(widest, layer, 0), choices[layer][chosen[layer]][1])
        for layer in layers
    )
