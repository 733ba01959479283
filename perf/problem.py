"""Seeded random weights and input for a shape, which every contender shares."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from perf.shapes import GATES, Shape


@dataclass(frozen=True)
class Problem:
    """Data in the layouts of rnnprims; each peer converts it before the clock starts.

    Attributes:
        weights: plain weights, one dict per layer and direction.
        x: (T, N, C).
        states: h, and c for an LSTM, each (layers * directions, N, H). Empty means zeros.
        lengths: (N,) in no particular order, or None if every row is T long.
    """

    shape: Shape
    weights: list[dict[str, np.ndarray]]
    x: np.ndarray
    states: tuple[np.ndarray, ...]
    lengths: np.ndarray | None


def draw(shape: Shape) -> Problem:
    """Normal input, and weights that are uniform within 1 / sqrt(H), as PyTorch starts them."""
    rng = np.random.default_rng(0)
    gates, hidden = GATES[shape.cell], shape.hidden_size

    def uniform(*size: int, bound: float = hidden**-0.5) -> np.ndarray:
        return (rng.random(size, np.float32) - 0.5) * (2 * bound)

    weights = [
        {
            "layer": uniform(width, gates, hidden),
            "iter": uniform(hidden, gates, hidden),
            "bias": uniform(gates + (shape.cell == "gru"), hidden),
        }
        for width in shape.input_sizes
        for _ in range(shape.directions)
    ]
    x = rng.standard_normal((shape.steps, shape.batch, shape.input_size), np.float32)
    states = tuple(
        uniform(len(weights), shape.batch, hidden, bound=1)
        for _ in range(shape.n_states * shape.has_initial_state)
    )
    lengths = rng.permutation(shape.lengths) if shape.ragged else None
    return Problem(shape, weights, x, states, lengths)


def stack_gates(weights: dict[str, np.ndarray], order: Sequence[int]) -> tuple[np.ndarray, ...]:
    """W (G H, C), U (G H, H) and the bias of each (G H,), as ONNX and PyTorch hold them."""
    order = list(order)
    layer, recurrent = (
        np.ascontiguousarray(weights[name][:, order].reshape(len(weights[name]), -1).T)
        for name in ("layer", "iter")
    )
    bias = weights["bias"][order]
    recurrent_bias = np.zeros_like(bias)
    if len(weights["bias"]) > len(order):  # the GRU candidate's own, which is last in both
        recurrent_bias[-1] = weights["bias"][-1]
    return layer, recurrent, bias.ravel(), recurrent_bias.ravel()
