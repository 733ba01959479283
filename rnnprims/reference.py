"""The built-in cells in float64 NumPy: slow, plain, and the oracle for every engine.

Nothing here is shared with the rest of the package. A descriptor and its cell are read as plain
attributes, and every equation is written out again, so that a mistake cannot hide in both.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit

Array: TypeAlias = NDArray[np.float64]
States: TypeAlias = tuple[Array, ...]

_ACTIVATIONS: dict[str, Callable[[Array, float, float], Array]] = {
    "relu": lambda x, a, b: np.maximum(x, 0),
    "tanh": lambda x, a, b: np.tanh(x),
    "sigmoid": lambda x, a, b: expit(x),
    "affine": lambda x, a, b: a * x + b,
    "leaky_relu": lambda x, a, b: np.where(x < 0, a * x, x),
    "thresholded_relu": lambda x, a, b: np.where(x <= a, 0.0, x),
    "scaled_tanh": lambda x, a, b: a * np.tanh(b * x),
    "hard_sigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "elu": lambda x, a, b: np.where(x < 0, a * np.expm1(x), x),
    "softsign": lambda x, a, b: np.where(np.isinf(x), np.sign(x), x / (1 + np.abs(x))),
    "softplus": lambda x, a, b: np.logaddexp(x, 0),
}


_STEPS = {
    "Rnn": "rnn",
    "Lstm": "lstm",
    "Gru": "gru",
    "LayerNormLstm": "layer_norm_lstm",
    "LayerNormGru": "layer_norm_gru",
    "SLstm": "slstm",
    "MinGru": "min_gru",
    "Sru": "sru",
}


def _clipped(x: Array, bound: float | None) -> Array:
    return np.clip(x, -bound, bound) if bound else x


def _normalised(values: Array, eps: float) -> Array:
    """Of (gates, rows, H), over each row's gates and units."""
    centred = values - values.mean((0, 2), keepdims=True)
    return centred / np.sqrt(centred.var((0, 2), keepdims=True) + eps)


class _Unit:
    """One direction of one layer.

    Each step method takes `inputs`, which is x W + bias as (gates, rows, H), the rows' attention
    as (rows, 1), and their states. It returns their new states. `x` holds the rows' input.
    """

    def __init__(self, cell: Any, weights: Mapping[str, ArrayLike], second: bool) -> None:
        self.cell = cell
        self.second, self.gates = second, len(cell.gates)
        self.weights = {name: np.asarray(value, np.float64) for name, value in weights.items()}
        self.bias = self.weights.get("bias", np.zeros((self.gates + 1, 1)))
        self.step = getattr(self, _STEPS[type(cell).__name__])

    def product(self, operand: Array, name: str) -> Array:
        return np.tensordot(operand, self.weights[name], 1).transpose(1, 0, 2)

    def activate(self, role: int, x: Array) -> Array:
        activation = self.cell.roles(self.second)[role]
        return _ACTIVATIONS[activation.name](x, activation.alpha, activation.beta)

    def gate(self, role: int, total: Array) -> Array:
        return self.activate(role, _clipped(total, self.cell.clip))

    def rnn(self, inputs: Array, attention: Array, states: States) -> States:
        return (self.gate(0, (inputs + self.product(states[0], "iter"))[0]),)

    def lstm(self, inputs: Array, attention: Array, states: States) -> States:
        h, c = states
        i, f, candidate, o = inputs + self.product(h, "iter")
        if self.cell.peephole:
            i = i + self.weights["peephole"][0] * c
            f = f + self.weights["peephole"][1] * c
        i = self.gate(0, i)
        f = 1 - i if self.cell.coupled else self.gate(0, f)
        c = _clipped(f * c + i * self.gate(1, candidate), self.cell.cell_clip)
        if self.cell.peephole:
            o = o + self.weights["peephole"][2] * c
        h = self.gate(0, o) * self.activate(2, c)
        return (h @ self.weights["projection"] if self.cell.proj_size else h), c

    def gru(self, inputs: Array, attention: Array, states: States) -> States:
        (h,) = states
        recurrent = self.product(h, "iter")
        update, reset = self.gate(0, inputs[:2] + recurrent[:2])
        if self.cell.linear_before_reset:
            memory = reset * (recurrent[2] + self.bias[3])
        else:
            memory = (reset * h) @ self.weights["iter"][:, 2]
        if self.cell.attention:
            update = update * (1 - attention)
        return (update * h + (1 - update) * self.gate(1, inputs[2] + memory),)

    def gained(self, name: str, values: Array, gates: slice = slice(None)) -> Array:
        return self.weights[name][gates, None] * _normalised(values[gates], self.cell.eps)

    def zoned_out(self, old: States, new: States) -> States:
        rate = self.cell.zoneout
        return tuple(rate * a + (1 - rate) * b for a, b in zip(old, new, strict=True))

    def layer_norm_lstm(self, inputs: Array, attention: Array, states: States) -> States:
        h, c = states
        sums = self.gained("input_gain", inputs) + self.weights["shift"][:, None]
        i, f, candidate, o = sums + self.gained("recurrent_gain", self.product(h, "iter"))
        c = expit(f) * c + expit(i) * np.tanh(candidate)
        h = expit(o) * np.tanh(self.gained("cell_gain", c[None])[0] + self.weights["cell_shift"])
        return self.zoned_out(states, (h, c))

    def layer_norm_gru(self, inputs: Array, attention: Array, states: States) -> States:
        (h,), shift = states, self.weights["shift"][:, None]
        recurrent, gates, last = self.product(h, "iter"), slice(2), slice(2, 3)
        sums = self.gained("input_gain", inputs, gates) + shift[:2]
        update, reset = expit(sums + self.gained("recurrent_gain", recurrent, gates))
        memory = reset * (self.gained("recurrent_gain", recurrent, last)[0] + shift[3])
        candidate = np.tanh(self.gained("input_gain", inputs, last)[0] + shift[2] + memory)
        return self.zoned_out(states, ((1 - update) * h + update * candidate,))

    def slstm(self, inputs: Array, attention: Array, states: States) -> States:
        (h, c, n, m), blocks = states, self.weights["iter"]
        heads = self.cell.heads, len(blocks)
        by_head = h.reshape(-1, *heads), blocks.reshape(len(blocks), 4, *heads)
        i, f, candidate, o = inputs + np.einsum("rak,kgau->grau", *by_head).reshape(inputs.shape)
        log_f = -np.logaddexp(0, -f)
        new_m = np.where(n > 0, np.maximum(log_f + m, i), i)
        i, f = np.exp(i - new_m), np.exp(np.minimum(log_f + m - new_m, 0))
        c, n = f * c + i * np.tanh(candidate), f * n + i
        return expit(o) * c / n, c, n, new_m

    def min_gru(self, inputs: Array, attention: Array, states: States) -> States:
        update, candidate = expit(inputs[0]), inputs[1]
        if self.cell.positive:
            candidate = np.where(candidate >= 0, candidate + 0.5, expit(candidate))
        return ((1 - update) * states[0] + update * candidate,)

    def sru(self, inputs: Array, attention: Array, states: States) -> States:
        forget, reset = expit(inputs[1:3] + self.weights["peephole"][:, None] * states[1])
        c = forget * states[1] + (1 - forget) * inputs[0]
        highway = inputs[3] if self.cell.project_input else self.x
        return reset * c + (1 - reset) * self.cell.highway_scale * highway, c

    def run(
        self, x: Array, states: States, lengths: NDArray, attention: Array, backwards: bool
    ) -> Array:
        """The (T, N, width) output for x. Each (N, width) state is advanced in place."""
        y = np.zeros((len(x), *states[0].shape))
        for t in reversed(range(len(x))) if backwards else range(len(x)):
            rows = t < lengths
            self.x: Array = x[t, rows]
            inputs = self.product(self.x, "layer") if "layer" in self.weights else self.x
            inputs = inputs + self.bias[: self.gates, None]
            new = self.step(inputs, attention[t, rows, None], tuple(s[rows] for s in states))
            for state, value in zip(states, new, strict=True):
                state[rows] = value
            y[t, rows] = new[0]
        return y


def forward(
    desc: Any,
    weights: Sequence[Mapping[str, ArrayLike]],
    x: ArrayLike,
    state: ArrayLike | Sequence[ArrayLike] | None = None,
    lengths: ArrayLike | None = None,
    attention: ArrayLike | None = None,
    masks: Sequence[ArrayLike] | None = None,
) -> tuple[Array, Array | States]:
    """y and the final state of the network that `desc` describes. Cells are as in inference.

    Args:
        weights: plain weights, one dict per layer and direction.
        x: (T, N, C), or (N, T, C) if the descriptor is batch-first, as y then is.
        state: h, or a tuple such as (h, c); each (layers * directions, N, width). Zeros by default.
        lengths: (N,), the real steps of each row.
        attention: (T, N), for AUGRU.
        masks: dropout, as one (T, N, width) multiplier between each two layers. It covers the
            joined output under merge="each_layer", and otherwise both directions side by side.
    """
    kind = type(desc.cell).__name__
    if kind not in _STEPS:
        raise TypeError(f"cell: expected a built-in cell, found {kind}")
    data = np.asarray(x, np.float64)
    if desc.batch_first:
        data = data.swapaxes(0, 1)
    steps, batch, _ = data.shape
    ends = np.full(batch, steps) if lengths is None else np.asarray(lengths)
    scores = np.zeros((steps, batch)) if attention is None else np.asarray(attention, np.float64)
    states = _initial_states(desc, state, (len(weights), batch))
    directions = 2 if desc.direction in ("bi_concat", "bi_sum") else 1

    sources = [data] * directions
    for layer in range(desc.num_layers):
        outputs = []
        for side, source in enumerate(sources):
            index = layer * directions + side
            unit = _Unit(desc.cell, weights[index], second=side == 1)
            backwards = side == 1 or desc.direction == "r2l"
            with np.errstate(all="ignore"):
                own_states = tuple(s[index] for s in states)
                outputs.append(unit.run(source, own_states, ends, scores, backwards))
        last = layer == desc.num_layers - 1
        joined = last or desc.merge == "each_layer"
        summed = joined and desc.direction == "bi_sum"
        data = outputs[0] + outputs[1] if summed else np.concatenate(outputs, axis=2)
        if masks is not None and not last:
            data = data * np.asarray(masks[layer], np.float64)
        sources = [data] * directions if joined else np.split(data, directions, axis=2)

    y = data.swapaxes(0, 1) if desc.batch_first else data
    return y, states if len(states) > 1 else states[0]


def _initial_states(desc: Any, state: Any, rows: tuple[int, int]) -> States:
    """Copies of the given states, or zeros."""
    widths = [desc.hidden_size] * len(desc.cell.states)
    widths[0] = getattr(desc.cell, "proj_size", None) or desc.hidden_size
    if state is None:
        return tuple(np.zeros((*rows, width)) for width in widths)
    return tuple(np.array(part, np.float64) for part in (state if len(widths) > 1 else [state]))
