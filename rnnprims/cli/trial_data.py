"""Seeded random weights and inputs, on which an error above its limit means a fault."""

import math
from typing import Any

import numpy as np

from rnnprims.cells import Rnn
from rnnprims.conf.call import describe_call, join_state
from rnnprims.conf.desc import RnnDesc
from rnnprims.weights.plain import PlainWeights, random_weights


def trial_inputs(desc: RnnDesc, generator: np.random.Generator) -> dict[str, Any]:
    """The keyword arguments of a forward call."""
    rows = (desc.batch, desc.steps) if desc.batch_first else (desc.steps, desc.batch)
    call, _ = describe_call(desc, (*rows, desc.input_size))

    def uniform(low: int, shape: tuple[int, ...]) -> np.ndarray:
        return generator.uniform(low, 1, shape).astype(desc.dtype)

    inputs = {
        "x": uniform(-1, call.x_shape),
        "state": join_state([uniform(-1, shape) for shape in call.state_shapes]),
    }
    if getattr(desc.cell, "attention", False):
        inputs["attention"] = uniform(0, call.attention_shape)
    return inputs


def trial_weights(desc: RnnDesc, prop_kind: str) -> PlainWeights:
    """PyTorch's initialisation, but for two cases in which no fixed limit would fit it."""
    weights = random_weights(desc, seed=0)
    if prop_kind == "backward" and desc.cell == Rnn(activations="relu"):
        return [_away_from_zero(cell) for cell in weights]
    if desc.weights_dtype or desc.fpmath == "bf16":
        return [_with_small_sums(cell, desc.hidden_size) for cell in weights]
    return weights


def _away_from_zero(cell: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """ReLU's slope jumps at 0, where two roundings of a sum would give different gradients. So
    each unit gets a bias of 1 or -1, and matrices too small to outweigh it."""
    small = {key: cell[key] / (16 * np.linalg.norm(cell[key], axis=0)) for key in ("layer", "iter")}
    return small | {"bias": np.copysign(1, cell["bias"])}


def _with_small_sums(cell: dict[str, np.ndarray], hidden_size: int) -> dict[str, np.ndarray]:
    """Rounding errs by a share of each sum. So a matrix with more rows than there are units is
    scaled down, until its sums are no larger than a square one's."""
    scales = {key: math.sqrt(min(hidden_size / len(cell[key]), 1)) for key in ("layer", "iter")}
    return cell | {key: cell[key] * scale for key, scale in scales.items()}
