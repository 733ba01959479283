"""How far a primitive's results are from the float64 reference, and how far they may be."""

import math
from typing import Any, NamedTuple

import numpy as np

from rnnprims import reference
from rnnprims.conf.desc import RnnDesc
from rnnprims.primitive.results import Gradients, Result

# The largest errors that pass. In float64, that of a gradient is mostly the finite difference's.
_OUTPUT_LIMITS = {"float32": 1e-5, "float64": 1e-12}
_NARROW_LIMITS = {"bfloat16": 1e-2, "float16": 1e-3, "int8": 3e-2, "int16": 1e-3}
_GRADIENT_LIMITS = {"float32": 1e-4, "float64": 1e-6, "bfloat16": 5e-2}
_INT16_WIDTH = 4096  # beyond it, int16's limit grows as its error does, with the square root
_STEP = 1e-6  # of the finite difference


class Deviation(NamedTuple):
    what: str  # "outputs" or "gradients"
    error: float
    limit: float

    @property
    def passes(self) -> bool:
        return self.error <= self.limit  # false for NaN


def output_error(desc: RnnDesc, arguments: dict[str, Any], result: Result) -> Deviation:
    """The largest difference in y and the states; relative for values above 1, as c may be.

    Narrow weights are compared with the unrounded ones. Their error is by norm, the worse of y's
    and the states', and relative where the norm is above 1.
    """
    expected, found = reference.forward(desc, **arguments), (result.y, result.state)
    if not (desc.weights_dtype or _rounds_factors(desc)):
        exact = _flat(expected)
        largest = np.max(np.abs(_flat(found) - exact) / np.maximum(np.abs(exact), 1))
        return Deviation("outputs", float(largest), _OUTPUT_LIMITS[desc.dtype])
    errors = [
        np.linalg.norm(ours - exact) / np.maximum(np.linalg.norm(exact), 1)
        for ours, exact in zip(map(_flat, found), map(_flat, expected), strict=True)
    ]
    limit = _NARROW_LIMITS[dtype := desc.layer_dtype(0) if desc.weights_dtype else "bfloat16"]
    if dtype == "int16":
        width = max(desc.input_size, desc.hidden_size, desc.output_size)
        limit *= math.ceil(math.sqrt(width / _INT16_WIDTH))
    return Deviation("outputs", float(np.max(errors)), limit)


def gradient_error(
    desc: RnnDesc,
    arguments: dict[str, Any],
    dy: np.ndarray,
    gradients: Gradients,
    generator: np.random.Generator,
) -> Deviation:
    """Compares each gradient with the reference's slope along a random direction.

    Along a standard normal direction, an error shows as about its norm. The worst is returned,
    as a share of the gradient's norm where that is above 1.
    """
    errors = []
    for name, value in arguments.items():
        point, gradient = _flat(value), _flat(getattr(gradients, name))
        direction = generator.standard_normal(point.size)
        above, below = (
            reference.forward(desc, **arguments | {name: _shaped_like(value, end)})[0]
            for end in (point + _STEP * direction, point - _STEP * direction)
        )
        slope = np.vdot(above - below, dy) / (2 * _STEP)
        errors.append(abs(gradient @ direction - slope) / np.maximum(np.linalg.norm(gradient), 1))
    limit = _GRADIENT_LIMITS["bfloat16" if _rounds_factors(desc) else desc.dtype]
    return Deviation("gradients", float(np.max(errors)), limit)


def _rounds_factors(desc: RnnDesc) -> bool:
    return desc.fpmath == "bf16" and desc.dtype == "float32"


def _flat(tree: Any) -> np.ndarray:
    """All numbers in nested tuples, lists and dicts of arrays, in float64."""
    if isinstance(tree, np.ndarray):
        return tree.astype(np.float64).ravel()
    branches = [tree[key] for key in sorted(tree)] if isinstance(tree, dict) else tree
    return np.concatenate([_flat(branch) for branch in branches])


def _shaped_like(tree: Any, values: np.ndarray) -> Any:
    """The inverse of `_flat`."""

    def fill(branch: Any) -> Any:
        nonlocal values
        if isinstance(branch, dict):
            return {key: fill(branch[key]) for key in sorted(branch)}
        if not isinstance(branch, np.ndarray):
            return [fill(twig) for twig in branch]
        taken, values = np.split(values, [branch.size])
        return taken.reshape(branch.shape)

    return fill(tree)
