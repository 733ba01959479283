"""Cells with widths and dense layers, each of which can also run as a loop of PyTorch's operators.

A cell's `body(step, f)` takes its functions from `f`, so the loop shares nothing with our lowering.
"""
# ruff: noqa: RUF012

import random
import types

import numpy as np
import torch

from rnnprims import cells


class Written(cells.Cell):
    input_size, hidden_size = 5, 7

    def equations(self, step):
        return self.body(step, cells)


class WorldModel(Written):
    """Dreamer's: an encoder, a GRU with one norm over all its gates, and a head."""

    states = {"h": 19, "z": 6}

    def body(self, step, f):
        h, z = step.states
        e = step.dense(f.cat(step.x, z, step.side_input("action", 3)), 11, "encoder")
        (gain,) = step.vectors("gain", 1, width=57)
        (gates,) = f.layer_norm(step.dense(f.cat(e * f.sigmoid(e), h), 57, "gru", bias=False))
        r, u, c = f.split(gates * gain, 3)
        u = f.sigmoid(u - 1)
        h = u * f.tanh(f.sigmoid(r) * c) + (1 - u) * h
        mean, spread = f.split(step.dense(h, 12, "head"), 2)
        z = mean + f.sigmoid(spread) * step.side_input("noise", 6)
        step.output(f.cat(h, z), mean, f.total(spread))
        return h, z


class Spiking(Written):
    """A step function with a surrogate slope, and a reset that has no gradient."""

    states = {"v": 21, "spikes": 21}

    def body(self, step, f):
        v, spikes = step.states
        (decay,) = step.vectors("decay", 1, width=1)
        current = step.dense(step.x, 21, "input") + step.dense(spikes, 21, "feedback", bias=False)
        v = f.sigmoid(decay) * v + current - f.stop_gradient(spikes) * 0.3
        over = v - 0.2
        spikes = f.custom_gradient(
            f.where(over > 0, 1, 0), (over, lambda g: g / (1 + 4 * over * over))
        )
        step.output(spikes)
        return v, spikes


class Forecaster(Written):
    """It reads its own forecast, of width 1, and uses one layer twice."""

    states = {"h": 9, "forecast": 1}

    def body(self, step, f):
        h, forecast = step.states
        pace = step.side_input("pace")
        e = f.tanh(step.dense(f.cat(forecast, step.x), 9, "read"))
        h = h + pace * f.tanh(step.dense(f.tanh(step.dense(h + e, 9, "field")), 9, "field"))
        forecast = step.dense(h, 1, "write") / (1 + f.mean(h * h))
        step.output(forecast)
        return h, forecast


class DenseLstm(Written):
    states = ("h", "c")

    def body(self, step, f):
        h, c = step.states
        width = 4 * step.hidden_size
        i, g, z, o = f.split(step.dense(step.x, width, "ih") + step.dense(h, width, "hh"), 4)
        c = f.sigmoid(g) * c + f.sigmoid(i) * f.tanh(z)
        return f.sigmoid(o) * f.tanh(c), c


class Leaky(Written):
    """It has no product at all."""

    states = {"v": 5}

    def body(self, step, f):
        (decay,) = step.vectors("decay", 1, width=5)
        return decay * step.h + step.x


class DelayLine(Written):
    states = {"line": 8}

    def body(self, step, f):
        _, kept = f.split(step.h, (2, 6))
        line = f.cat(kept, f.tanh(step.dense(f.cat(step.x, step.h), 2, "tap")))
        step.output(f.total(line), step.x)
        return line


NAMED = WorldModel, Spiking, Forecaster, DenseLstm, Leaky, DelayLine


class RandomGraph(Written):
    def __init__(self, seed, widths=(1, 2, 3, 5, 9, 17), size=12):
        rng, self._how = random.Random(seed), (seed, widths, size)
        self.states = {f"s{index}": rng.choice(widths) for index in range(rng.randint(1, 3))}
        self.input_size = rng.choice(widths)

    def body(self, step, f):
        seed, widths, size = self._how
        rng = random.Random(seed + 1)
        values = [*zip(step.states, self.states.values(), strict=True), (step.x, self.input_size)]
        values.append((step.side_input("side", width := rng.choice(widths)), width))

        def recent():
            return rng.choice(values[-4:] if rng.random() < 0.6 else values)

        def of_width(width):
            if (fit := [v for v, w in values if w == width]) and rng.random() < 0.8:
                return rng.choice(fit[-2:])
            return dense(*recent(), width)

        def dense(value, k, width):
            return step.dense(value, width, f"w{k}_{width}_{rng.randrange(2)}", rng.random() < 0.7)

        for index in range(size):
            (a, width), kind = recent(), rng.randrange(11)
            if kind < 2:
                a = f.tanh(dense(a, width, width := rng.choice(widths)))
            elif kind == 2:
                b, other = recent()
                a, width = f.cat(a, b), width + other
            elif kind == 3 and width > 1:
                sizes = (cut := rng.randrange(1, width)), width - cut
                a, width = rng.choice(list(zip(f.split(a, sizes), sizes, strict=True)))
            elif kind == 4:
                a, width = rng.choice([f.mean, f.total])(f.tanh(a)) * 0.3, 1
            elif kind == 5:
                a = a * step.vectors(f"v{index}", 1, width=rng.choice([1, width]))[0]
            elif kind == 6:
                a = f.where(a > of_width(rng.choice([1, width])), a, 0.5 * f.stop_gradient(a) + a)
            elif kind == 7:
                b = of_width(width)
                a = f.custom_gradient(a * b, (a, lambda g, b=b: g * f.cos(b)), (b, lambda g: -g))
            elif kind == 8 and width > 2:
                (a,) = f.layer_norm(a, eps=0.1)
            elif kind == 9:
                a = dense(a, width, width) + of_width(width)
            else:
                a = a * f.sigmoid(of_width(rng.choice([1, width])))
            values.append((a, width))
        if count := rng.randrange(4):
            step.output(*(recent()[0] for _ in range(count)))
        return [f.tanh(of_width(width)) for width in self.states.values()]


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, rules, *sources):
        ctx.rules = rules
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None, None, *(rule(gradient) for rule in ctx.rules)


TORCH = types.SimpleNamespace(
    **{name: getattr(torch, name) for name in ("tanh", "sigmoid", "cos")},
    where=lambda condition, a, b: torch.where(condition, a, b).double(),
    cat=lambda *values: torch.cat(values, -1),
    split=lambda a, sizes: a.chunk(sizes, -1) if isinstance(sizes, int) else a.split(sizes, -1),
    mean=lambda a: a.mean(-1, keepdim=True),
    total=lambda a: a.sum(-1, keepdim=True),
    layer_norm=lambda a, eps=1e-5: [torch.nn.functional.layer_norm(a, a.shape[-1:], eps=eps)],
    stop_gradient=torch.Tensor.detach,
    custom_gradient=lambda value, *rules: _Custom.apply(
        value.detach(), [rule for _, rule in rules], *(source for source, _ in rules)
    ),
)


class _EagerStep:
    def __init__(self, cell, weights, x, states, sides):
        self.hidden_size, self.x, self.states, self.h = cell.hidden_size, x, states, states[0]
        self._weights, self._sides, self.outputs = weights, sides, None

    def dense(self, operand, width, name, bias=True):
        product = operand @ self._weights[name][:, 0]
        return product + self._weights[f"{name}_bias"] if bias else product

    def vectors(self, name, count, width=None):
        return self._weights[name].expand(len(self.x), -1, -1).unbind(1)

    def side_input(self, name, width=None):
        return self._sides[name] if width else self._sides[name][:, None]

    def output(self, *values):
        self.outputs = values


def loop(cell, weights, x, states, sides, is_on, reverse=False, resets=None):
    """The outputs and the final states, each (1, N, width). `is_on` and `resets` are (T, N)."""
    states, rows = [state[0] for state in states], {}
    for time in range(len(x))[:: -1 if reverse else 1]:
        on = is_on[time, :, None]
        if resets is not None:
            states = [torch.where(resets[time, :, None] & on, 0, state) for state in states]
        step = _EagerStep(cell, weights, x[time], states, {k: v[time] for k, v in sides.items()})
        new = cell.body(step, TORCH)
        new = [new] if isinstance(new, torch.Tensor) else new
        states = [torch.where(on, *pair) for pair in zip(new, states, strict=True)]
        rows[time] = [torch.where(on, value, 0) for value in step.outputs or new[:1]]
    outputs = zip(*(rows[time] for time in range(len(x))), strict=True)
    return list(map(torch.stack, outputs)), [state[None] for state in states]


def listed(value):
    return list(value) if isinstance(value, tuple) else [value]


def joined(values):
    return values[0] if len(values) == 1 else tuple(values)


def assert_agrees_with_the_loop(net, cell, steps=4, batch=3, ragged=False, tolerance=1e-9):
    """In inference, and in training with all gradients."""
    from rnnprims.conf.desc import interface_of, programs_of

    desc, rng = net.desc, np.random.default_rng(0)
    widths = zip(programs_of(desc)[0].side_inputs, interface_of(desc).side_input_sizes, strict=True)

    def normal(*shape):
        return rng.standard_normal(shape).astype(desc.dtype)

    def leaf(array):
        return torch.tensor(array, dtype=torch.float64, requires_grad=True)

    x = normal(steps, batch, desc.input_size)
    states = [normal(1, batch, width) for width in desc.state_sizes]
    sides = {name: normal(steps, batch, *[width][:width]) for name, width in widths}
    lengths = rng.integers(0, steps + 1, batch) if ragged else None
    is_on = np.arange(steps)[:, None] < (np.full(batch, steps) if lengths is None else lengths)
    weights, theirs = (
        dict(zip(d, map(leaf, d.values()), strict=True)) for d in (*net.weights, sides)
    )
    leaves = [leaf(x), *map(leaf, states)]
    outputs, finals = loop(
        cell, weights, leaves[0], leaves[1:], theirs, torch.tensor(is_on), desc.direction == "r2l"
    )
    slopes = [normal(*value.shape) for value in outputs + finals]
    leaves += [*theirs.values(), *weights.values()]
    loss = sum((v * torch.tensor(s)).sum() for v, s in zip(outputs + finals, slopes, strict=True))
    gradients = torch.autograd.grad(loss + 0 * leaves[0].sum(), leaves, materialize_grads=True)

    y, final = net(x, joined(states), lengths, **sides)
    (trained_y, trained_final), pullback = net.vjp(x, joined(states), lengths, **sides)
    found = pullback(joined(slopes[: len(outputs)]), joined(slopes[len(outputs) :]))
    ours = [*listed(y), *listed(final), *listed(trained_y), *listed(trained_final), found.x]
    ours += [*listed(found.state), *found.side_inputs.values(), *found.weights[0].values()]
    names = [f"result {index}" for index in range(len(slopes))] * 2 + ["dx"]
    names += [*desc.cell.states, *sides, *weights]
    for name, a, b in zip(names, ours, [*outputs, *finals] * 2 + [*gradients], strict=True):
        b = b.detach().numpy()
        room = tolerance * max(1, abs(b).max(initial=0))
        np.testing.assert_allclose(a, b, rtol=0, atol=room, err_msg=name)
