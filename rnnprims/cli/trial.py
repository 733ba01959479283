"""Runs a problem on random data through the primitives, times it and checks it."""

import functools
from typing import Any

import numpy as np

from rnnprims import reference
from rnnprims.cli.speed import forward_operations, speed_line
from rnnprims.conf.call import describe_call, join_state
from rnnprims.conf.desc import RnnDesc
from rnnprims.primitive.backward import Gradients
from rnnprims.primitive.base import Primitive
from rnnprims.primitive.descriptor import PrimitiveDesc, reorder
from rnnprims.primitive.forward import Result
from rnnprims.runtime import memory
from rnnprims.weights.plain import random_weights

# The largest errors that pass. In float64, that of a gradient is mostly the finite difference's.
FORWARD_LIMITS = {"float32": 1e-5, "float64": 1e-12}
_GRADIENT_LIMITS = {"float32": 1e-4, "float64": 1e-6}
_STEP = 1e-6


def run_trial(desc: RnnDesc, prop_kind: str, seconds: float) -> None:
    """Prints the plan, the errors and the speed. An error above its limit raises."""
    pd = PrimitiveDesc(desc, "forward_training" if prop_kind == "backward" else prop_kind)
    print(pd.backward() if prop_kind == "backward" else pd, flush=True)
    generator = np.random.default_rng(0)
    inputs = _random_inputs(desc, generator)
    weights = random_weights(desc, seed=0)
    packed = reorder(weights, pd.weights_layout)
    operations = forward_operations(desc, desc.steps * desc.batch)

    timed = functools.partial(Primitive(pd), packed, **inputs)
    result = timed()
    if prop_kind == "backward":
        dy = generator.standard_normal(result.y.shape).astype(desc.dtype)
        timed = functools.partial(Primitive(pd.backward()), packed, inputs["x"], result, dy)
        gradients = timed()
        operations *= 2  # each GEMM has one for the data and one for the weights
    # Time first: the reference wakes BLAS threads, which then spin for a while.
    speed = speed_line(timed, operations, seconds)

    arguments = inputs | {"weights": weights}
    errors = {"outputs": (_output_error(desc, arguments, result), FORWARD_LIMITS[desc.dtype])}
    if prop_kind == "backward":
        error = _gradient_error(desc, arguments, dy, gradients, generator)
        errors["gradients"] = error, _GRADIENT_LIMITS[desc.dtype]
    for what, (error, limit) in errors.items():
        print(f"error    {error:.1e} in the {what}, against float64 (limit {limit:.0e})")
    print(speed)
    for what, (error, limit) in errors.items():
        if not error <= limit:
            raise ArithmeticError(
                f"{what}: expected an error within {limit:.0e}, found {error:.1e}"
            )


def _random_inputs(desc: RnnDesc, generator: np.random.Generator) -> dict[str, Any]:
    call, _ = describe_call(desc, (desc.steps, desc.batch, desc.input_size))
    widths = desc.input_size + desc.output_size + desc.num_layers * sum(desc.state_sizes)
    memory.require("problem", 8 * desc.steps * desc.batch * widths)

    def uniform(low: int, shape: tuple[int, ...]) -> np.ndarray:
        return generator.uniform(low, 1, shape).astype(desc.dtype)

    inputs = {
        "x": uniform(-1, call.x_shape),
        "state": join_state([uniform(-1, shape) for shape in call.state_shapes]),
    }
    if getattr(desc.cell, "attention", False):
        inputs["attention"] = uniform(0, call.attention_shape)
    return inputs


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


def _output_error(desc: RnnDesc, arguments: dict[str, Any], result: Result) -> float:
    """The largest difference in y and the states; relative for values above 1, as c may be."""
    expected = _flat(reference.forward(desc, **arguments))
    difference = _flat([result.y, result.state]) - expected
    return float(np.max(np.abs(difference) / np.maximum(np.abs(expected), 1)))


def _gradient_error(
    desc: RnnDesc,
    arguments: dict[str, Any],
    dy: np.ndarray,
    gradients: Gradients,
    generator: np.random.Generator,
) -> float:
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
    return float(np.max(errors))
