"""User-defined cells, each with its equations a second time in plain NumPy.

`by_hand(w, inputs, states, attention)` is one step of one row. `inputs` is x W + bias, as (G, H).
"""

import numpy as np
from scipy.special import expit

from rnnprims import cells
from rnnprims.cells import Cell, relu, sigmoid, tanh
from tests.support import problems


def _product(operand, w, gate):
    return operand @ w["iter"][:, gate]


class LiGru(Cell):
    gates = ("update", "candidate")

    def equations(self, step):
        update, candidate = step.sums(step.h)
        update = sigmoid(update)
        return update * step.h + (1 - update) * relu(candidate)

    def by_hand(self, w, inputs, states, attention):
        (h,) = states
        z = expit(inputs[0] + _product(h, w, 0))
        return [z * h + (1 - z) * np.maximum(inputs[1] + _product(h, w, 1), 0)]


class MinimalGatedUnit(Cell):
    gates = ("forget", "candidate")

    def equations(self, step):
        forget = sigmoid(*step.sums(step.h, "forget"))
        (candidate,) = step.sums(forget * step.h, "candidate")
        return (1 - forget) * step.h + forget * tanh(candidate)

    def by_hand(self, w, inputs, states, attention):
        (h,) = states
        f = expit(inputs[0] + _product(h, w, 0))
        return [(1 - f) * h + f * np.tanh(inputs[1] + _product(f * h, w, 1))]


class FourStates(Cell):
    """Three products, with the gates out of order, and every function of rnnprims.cells."""

    gates = ("a", "b", "c", "d")
    states = ("h", "memory", "weight", "previous")

    def equations(self, step):
        h, memory, weight, _ = step.states
        (c,) = step.sums(h, "c")
        (x_d, x_a), (h_d, h_a) = step.split_sums(tanh(c) * memory, "d", "a", biased=["a"])
        (b,) = step.sums(cells.clamp(x_a * h_a, -0.3, 0.4) + weight, "b")
        weight = cells.where(b >= c, weight * sigmoid(x_d), cells.log1p(cells.exp(-abs(h_d))))
        memory = memory / (2 + weight**2) - cells.expm1(cells.minimum(b, 0.5))
        return cells.maximum(memory, -0.8) / cells.sqrt(1 + memory**2), memory, weight, h

    def by_hand(self, w, inputs, states, attention):
        h, memory, weight, _ = states
        c = inputs[2] + _product(h, w, 2)
        operand = np.tanh(c) * memory
        h_a = _product(operand, w, 0) + (w["bias"][4] if "bias" in w else 0)
        b = inputs[1] + _product(np.clip(inputs[0] * h_a, -0.3, 0.4) + weight, w, 1)
        soft = np.log1p(np.exp(-np.abs(_product(operand, w, 3))))
        weight = np.where(b >= c, weight * expit(inputs[3]), soft)
        memory = memory / (2 + weight**2) - np.expm1(np.minimum(b, 0.5))
        return [np.maximum(memory, -0.8) / np.sqrt(1 + memory**2), memory, weight, h]


class Projected(Cell):
    """Vectors, a scalar, attention and a projection; and a state that nothing reads."""

    gates = ("keep", "value")
    states = ("h", "c", "unread")
    attention = True  # for problems.random_problem

    def __init__(self, size=6, leak=0.25):
        self.size, self.leak = size, leak

    def equations(self, step):
        h, c, _ = step.states
        (gain,), (peep, offset) = step.vectors("gain", 1), step.vectors("gain_scale", 2)
        keep, value = step.sums(h)
        c = sigmoid(keep + peep * c) * c + step.attention * tanh(value)
        projected = step.project(gain * c + offset, self.size)
        return tanh(projected) + step.scalar(self.leak) * h, c, value

    def by_hand(self, w, inputs, states, attention):
        h, c, _ = states
        keep, value = (inputs[gate] + _product(h, w, gate) for gate in range(2))
        c = expit(keep + w["gain_scale"][0] * c) * c + attention * np.tanh(value)
        projected = (w["gain"][0] * c + w["gain_scale"][1]) @ w["projection"]
        return [np.tanh(projected) + self.leak * h, c, value]


class Leaky(Cell):
    """Two states, and an option that can be changed."""

    gates = ("drive",)
    states = ("h", "charge")

    def __init__(self, rate=0.5):
        self.rate = rate

    def equations(self, step):
        (drive,) = step.sums(step.h)
        charge = step.scalar(self.rate) * step.states[1] + drive
        return tanh(charge), charge

    def by_hand(self, w, inputs, states, attention):
        charge = self.rate * states[1] + inputs[0] + _product(states[0], w, 0)
        return [np.tanh(charge), charge]


USER_CELLS = [LiGru(), MinimalGatedUnit(), Leaky(), Projected(), FourStates()]


class CarriesInReverse(Cell):
    gates = ("sum",)

    def equations(self, step):
        new = tanh(*step.sums(step.h))
        return new + 0.5 * step.h if step.reverse else new


def run_by_hand(desc, weights, x, state, lengths, attention):
    """A network of one of these cells in float64, one row and one step at a time."""
    x = np.asarray(x.swapaxes(0, 1) if desc.batch_first else x, np.float64)
    steps, batch, _ = x.shape
    sides, gates = desc.num_directions, len(desc.cell.gates)
    states = [np.array(s, np.float64) for s in problems.leaves(state)]
    states = states or [np.zeros((len(weights), batch, width)) for width in desc.state_sizes]

    def run(index, source, row):
        w, y = weights[index], np.zeros((steps, desc.state_size))
        times = range(steps if lengths is None else lengths[row])
        for t in reversed(times) if index % sides or desc.direction == "r2l" else times:
            inputs = np.tensordot(source[t], w["layer"], 1) if "layer" in w else [source[t]] * gates
            inputs = np.add(inputs, w["bias"][:gates] if "bias" in w else 0)
            score = None if attention is None else attention[t, row]
            old = [s[index, row].copy() for s in states]
            for s, new in zip(states, desc.cell.by_hand(w, inputs, old, score), strict=True):
                s[index, row] = new
            y[t] = states[0][index, row]
        return y

    rows = []
    for row in range(batch):
        sources = [x[:, row]] * sides
        for layer in range(desc.num_layers):
            outputs = [run(layer * sides + side, sources[side], row) for side in range(sides)]
            joined = sum(outputs) if desc.direction == "bi_sum" else np.hstack(outputs)
            sources = [joined] * sides if desc.merge == "each_layer" else outputs
        rows.append(joined)
    return np.stack(rows, axis=0 if desc.batch_first else 1), states


class UserProblem(problems.Problem):
    def expected(self, training=False, **changed):
        given = {"weights": self.net.weights, "x": self.x, "state": self.state}
        given |= {"lengths": self.lengths, "attention": self.attention} | changed
        return run_by_hand(self.net.desc, **given)


def user_problem(cell, seed, dtype="float32", **fixed):
    """A random problem, cut to a few steps and rows."""
    problem = problems.random_problem(seed, dtype, [cell], dropout=0, **fixed)
    steps, rows = slice(5), slice(7)
    return UserProblem(
        problem.net,
        problem.x[(rows, steps) if problem.net.desc.batch_first else (steps, rows)],
        problems.tree_map(lambda state: state[:, rows], problem.state),
        None if problem.lengths is None else np.minimum(problem.lengths[rows], steps.stop),
        None if problem.attention is None else problem.attention[steps, rows],
        seed,
        problem.rng,
    )


def name_of(cell):
    return type(cell).__name__
