"""A cell with an inner axis, and the same as a loop in PyTorch."""

import numpy as np
import torch

from rnnprims import cells
from rnnprims.cells import inner_sum, shaped


class Memory(cells.Cell):
    """A gated delta rule with a normaliser and each kind of broadcast. A flat state smooths its
    input, and another its output."""

    def __init__(self, heads=2, inner=3, units=5):
        self.sizes = heads, inner, units
        self.states = {"S": self.sizes, "smooth": None, "n": (heads, inner, 1), "out": None}

    def equations(self, step):
        (S, smooth, n, out), (heads, inner, units) = step.states, self.sizes
        smooth = 0.5 * smooth + step.x * step.side_input("cue")
        key = shaped(cells.tanh(step.dense(smooth, heads * inner, "key", False)), heads, inner, 1)
        value = shaped(step.dense(step.x, heads * units, "value", False), heads, 1, units)
        keep = shaped(cells.sigmoid(step.dense(step.x, heads, "keep", False)), heads, 1, 1)
        (gain,) = step.vectors("gain", 1, width=units)
        before, after = step.vectors("leak", 2, width=heads * inner * units)
        S = cells.maximum(keep * S * shaped(cells.sigmoid(before - after), *self.sizes), -0.1)
        S, n = S + key * gain * (value - inner_sum(key * S)), keep * n + key
        y = inner_sum(S * key) / (1 + inner_sum(n * n))
        out = step.dense(y, step.hidden_size, "out", False) * cells.total(value) + 0.5 * out
        step.output(out + step.x * cells.total(gain * gain))
        return S, smooth, n, out


class Echo(cells.Cell):
    """With a side output, and a mask that each row keeps if it is `sticky`."""

    states = {"S": (1, 4, 3)}  # noqa: RUF012

    def __init__(self, rate=0.0, sticky=False):
        self.rate, self.sticky = rate, sticky

    def equations(self, step):
        value = step.dropout(step.side_input("value", 3), self.rate, per_step=not self.sticky)
        S = 0.5 * step.h + shaped(cells.tanh(step.dense(step.x, 4, "key")), 1, 4, 1) * value
        step.output(inner_sum(S), value)
        return S


def memory_loop(x, cue, state, weights, sizes=(2, 3, 5), runs=None, resets=None, reverse=False):
    """y and the final states. `runs` and `resets` are (T, N) booleans."""
    (heads, inner, units), finals = sizes, []
    for layer, w in enumerate(weights):
        own, ys = [part[layer] for part in state], {}
        for t in range(len(x))[:: -1 if reverse else 1]:
            if resets is not None:
                own = [torch.where(resets[t, :, None], 0, part) for part in own]
            S, n = own[0].view(-1, *sizes), own[2].view(-1, heads, inner, 1)
            smooth = 0.5 * own[1] + x[t] * cue[t, :, None]
            key = (smooth @ w["key"][:, 0]).tanh().view(-1, heads, inner, 1)
            value = (x[t] @ w["value"][:, 0]).view(-1, heads, 1, units)
            keep = (x[t] @ w["keep"][:, 0]).sigmoid().view(-1, heads, 1, 1)
            S = (keep * S * (w["leak"][0] - w["leak"][1]).sigmoid().view(sizes)).clamp(min=-0.1)
            S, n = S + key * w["gain"] * (value - (key * S).sum(2, keepdim=True)), keep * n + key
            y = ((S * key).sum(2) / (1 + (n * n).sum(2))).flatten(1)
            out = y @ w["out"][:, 0] * value.flatten(1).sum(1, keepdim=True) + 0.5 * own[3]
            goes = torch.tensor(True) if runs is None else runs[t, :, None]
            new = S.flatten(1), smooth, n.flatten(1), out
            own = [torch.where(goes, *pair) for pair in zip(new, own, strict=True)]
            ys[t] = torch.where(goes, out + x[t] * w["gain"].square().sum(), 0)
        x = torch.stack([ys[t] for t in sorted(ys)])
        finals.append(own)
    return x, *map(torch.stack, zip(*finals, strict=True))


def memory_problem(net, steps=5, batch=3):
    """x, the cue, the state, and the gradients of y and of the final state."""
    draw, desc = np.random.default_rng(0).normal, net.desc
    x, dy = draw(size=(2, steps, batch, desc.input_size))
    state, dstate = (
        tuple(draw(size=(desc.num_layers, batch, width)) for width in desc.state_sizes)
        for _ in range(2)
    )
    return x, draw(size=(steps, batch)), state, dy, dstate


def through_vjp(net, x, cue, state, dy, dstate, **rows):
    """The results, and then the gradients of x, the cue, the state and the weights."""
    (y, final), pullback = net.vjp(x, state, cue=cue, **rows)
    found = pullback(dy, dstate)
    weights = (slope for cell in found.weights for slope in cell.values())
    return y, *final, found.x, found.side_inputs["cue"], *found.state, *weights
