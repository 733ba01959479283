"""Runs a problem on seeded data, times it, and checks it against the float64 reference."""

import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import rnnprims as rp
from rnnprims import reference
from rnnprims.network.calibration import work_of
from rnnprims.weights.plain import random_weights

# The largest errors that pass, by the type of the products' factors. In float64, that of a gradient
# is mostly the finite difference's.
_LIMITS = {"float32": 1e-5, "float64": 1e-12}
_NARROW_LIMITS = {"bfloat16": 1e-2, "float16": 1e-3, "int8": 3e-2, "int16": 1e-3}
_GRADIENT_LIMITS = {"float32": 1e-4, "float64": 1e-6, "bfloat16": 5e-2}
_INT16_WIDTH = 4096  # beyond it, int16's limit grows as its error does, with the square root
_STEP = 1e-6  # of the finite difference
_MOST_CALLS = 100_000


class Speed(NamedTuple):
    ms: float  # the median
    gflops: float
    line: str


class Deviation(NamedTuple):
    what: str  # "outputs" or "gradients"
    error: float
    limit: float

    @property
    def passes(self) -> bool:
        return self.error <= self.limit  # false for NaN


def run_trial(
    pd: rp.PrimitiveDesc, seconds: float, pads_x: bool, accumulates: bool
) -> tuple[Speed, list[Deviation]]:
    """Prints the plan, the errors and the speed, and returns the last two."""
    print(pd, flush=True)
    desc, is_backward = pd.desc, pd.prop_kind == "backward"
    factors = desc.layer_dtype(0)
    factors = "bfloat16" if (factors, desc.fpmath) == ("float32", "bf16") else factors
    generator = np.random.default_rng(0)
    inputs, weights = _inputs(desc, generator, pads_x), _weights(desc, factors, is_backward)
    packed, arguments = rp.reorder(weights, pd.weights_layout), inputs | {"weights": weights}
    forward = rp.PrimitiveDesc(desc, "forward_training") if is_backward else pd
    timed: Any = functools.partial(rp.Primitive(forward), packed, **inputs)
    result = timed()
    if is_backward:
        dy = generator.standard_normal(result.y.shape).astype(desc.dtype)
        timed = functools.partial(rp.Primitive(pd), packed, inputs["x"], result, dy)
        if accumulates:
            zeros = _map(np.zeros_like, timed().weights)
            timed = functools.partial(timed, accumulate=True, out=zeros)
        found = timed()  # later calls may add to it
        gradients = {name: _map(np.copy, getattr(found, name)) for name in arguments}
    # Time first: the reference wakes BLAS threads, which then spin for a while. Backward has a GEMM
    # for the data and one for the weights.
    speed = measure_speed(timed, desc, desc.steps * desc.batch * (1 + is_backward), seconds)

    deviations = [_output_error(desc, factors, arguments, result)]
    if is_backward:
        error = _gradient_error(desc, arguments, dy, gradients, generator)
        deviations.append(Deviation("gradients", error, _GRADIENT_LIMITS[factors]))
    for what, error, limit in deviations:
        print(f"error    {error:.1e} in the {what}, against float64 (limit {limit:.0e})")
    print(speed.line)
    return speed, deviations


def time_calls(call: Callable[[], object], seconds: float) -> list[float]:
    """Repeats a call that has already run once, for about this long."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or (time.perf_counter() < deadline and len(times) < _MOST_CALLS):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return times


def measure_speed(call: Callable[[], object], desc: rp.RnnDesc, rows: int, seconds: float) -> Speed:
    """Of a call in which this many rows pass through each matrix."""
    times = time_calls(call, seconds)
    median = 1e3 * statistics.median(times)
    rate = 2 * rows * work_of(desc) * desc.num_directions / median / 1e6
    spread = f"median of {len(times):,} call(s); fastest {1e3 * min(times):.4g} ms"
    return Speed(median, rate, f"speed    {median:.4g} ms, {rate:.3g} GFLOP/s ({spread})")


def _inputs(desc: rp.RnnDesc, generator: np.random.Generator, pads_x: bool) -> dict[str, Any]:
    """The keyword arguments of a forward call."""

    def uniform(low: int, *shape: int) -> np.ndarray:
        return generator.uniform(low, 1, shape).astype(desc.dtype)

    rows = (desc.batch, desc.steps) if desc.batch_first else (desc.steps, desc.batch)
    x = uniform(-1, *rows, desc.input_size + pads_x)[..., : desc.input_size]
    cells = desc.num_layers * desc.num_directions
    h, *others = (uniform(-1, cells, desc.batch, width) for width in desc.state_sizes)
    inputs = {"x": x, "state": (h, *others) if others else h}
    if getattr(desc.cell, "attention", False):
        inputs["attention"] = uniform(0, desc.steps, desc.batch)
    return inputs


def _weights(desc: rp.RnnDesc, factors: str, is_backward: bool) -> list[dict[str, np.ndarray]]:
    """PyTorch's initialisation, but for two cases in which no fixed limit would fit it."""
    weights = _map(np.copy, random_weights(desc, seed=0))
    for cell, key in ((cell, key) for cell in weights for key in ("layer", "iter")):
        if is_backward and desc.cell == rp.cells.Rnn(activations="relu"):
            # ReLU's slope jumps at 0, where two roundings of a sum would give different gradients.
            # So each unit gets a bias of 1 or -1, and matrices too small to outweigh it.
            cell[key] /= 16 * np.linalg.norm(cell[key], axis=0)
            cell["bias"] = np.copysign(1, cell["bias"])
        elif factors in _NARROW_LIMITS:
            # Rounding errs by a share of each sum, so none is left larger than a square matrix's.
            cell[key] *= math.sqrt(min(desc.hidden_size / len(cell[key]), 1))
    return weights


def _output_error(
    desc: rp.RnnDesc, factors: str, arguments: dict[str, Any], result: rp.Result
) -> Deviation:
    """The largest difference in y and the states; relative for values above 1, as c may be.

    Narrow factors are compared with the unrounded ones. Their error is by norm, the worse of y's
    and the states', and relative where the norm is above 1.
    """
    size: Any = np.abs if factors in _LIMITS else np.linalg.norm
    pairs = zip((result.y, result.state), reference.forward(desc, **arguments), strict=True)
    errors = [size(_flat(a) - _flat(b)) / np.maximum(size(_flat(b)), 1) for a, b in pairs]
    width = max(desc.input_size, desc.hidden_size, desc.output_size)
    growth = math.ceil(math.sqrt(width / _INT16_WIDTH)) if factors == "int16" else 1
    return Deviation(
        "outputs", np.hstack(errors).max(), (_LIMITS | _NARROW_LIMITS)[factors] * growth
    )


def _gradient_error(
    desc: rp.RnnDesc, arguments: dict[str, Any], dy: np.ndarray, gradients: dict[str, Any],
    generator: np.random.Generator,
) -> float:  # fmt: skip
    """Compares each gradient with the reference's slope along a random direction.

    Along a standard normal direction, an error shows as about its norm. The worst is returned,
    as a share of the gradient's norm where that is above 1.
    """
    errors = []
    for name, value in arguments.items():
        step = _map(lambda array: _STEP * generator.standard_normal(array.shape), value)
        above, below = (
            reference.forward(desc, **arguments | {name: _map(move, value, step)})[0]
            for move in (np.add, np.subtract)
        )
        gradient = _flat(gradients[name])
        error = abs(gradient @ _flat(step) - np.vdot(above - below, dy) / 2) / _STEP
        errors.append(error / np.maximum(np.linalg.norm(gradient), 1))
    return float(np.max(errors))


def _map(function: Callable[..., Any], *trees: Any) -> Any:
    """Applies it to the arrays in the same places of nested tuples, lists and dicts."""
    if isinstance(trees[0], dict):
        return {key: _map(function, *(tree[key] for tree in trees)) for key in sorted(trees[0])}
    if isinstance(trees[0], np.ndarray):
        return function(*trees)
    return [_map(function, *branches) for branches in zip(*trees, strict=True)]


def _flat(tree: Any) -> np.ndarray:
    arrays: list[np.ndarray] = []
    _map(arrays.append, tree)
    return np.concatenate(arrays, axis=None, dtype=np.float64)
