"""The ready cells, and seeded random ones that mix means, heads, input-only gates and dropout."""

import random

import numpy as np
import torch

import rnnprims as rp
from rnnprims.cells import (
    Cell,
    LayerNormGru,
    LayerNormLstm,
    MinGru,
    SLstm,
    Sru,
    cos,
    erf,
    layer_norm,
    log,
    mean,
    sigmoid,
    sin,
    tanh,
)  # fmt: skip
from tests.support import problems
from tests.support.problems import leaves, tree_map
from tests.support.torch_loop import run_loop

READY_CELLS = [
    LayerNormLstm(),
    LayerNormLstm(zoneout=0.2, recurrent_dropout=0.3, eps=1e-3),
    LayerNormGru(zoneout=0.1),
    SLstm(heads=3),
    MinGru(positive=True),
    Sru(highway_scale=1.5),
    Sru(project_input=True),
]


class RandomCell(Cell):
    gates = ("a", "b", "c")
    states = ("h", "memory")

    def __init__(self, seed):
        self.seed, pick = seed, random.Random(seed).choice
        self.input_only = pick([(), ("b",), ("a", "c"), self.gates])
        self.heads = 1 if self.input_only == self.gates else pick([1, 2, 3])
        self.reads_x = pick([False, True])

    def __repr__(self):
        return f"RandomCell({self.seed})"

    def equations(self, step):
        pick, (h, memory) = random.Random(-self.seed).choice, step.states
        gain, offset = step.vectors("gain", 1, init=1)[0], step.vectors("offset", 1)[0]
        changes = [
            lambda a, b: sin(a) * b,
            lambda a, b: cos(a) + erf(b),
            lambda a, b: log(1 + a * a) - sigmoid(b),
            lambda a, b: tanh(a - mean(a, b)),
            lambda a, b: tanh(a) * sigmoid(mean(b * b)),
            lambda a, b: gain * layer_norm(a, b, eps=0.1)[0] + offset,
            lambda a, b: step.dropout(tanh(a), 0.3, per_step=pick([False, True])) + tanh(b),
        ]
        values = [h, memory, step.x] if self.reads_x else [h, memory]

        def mixed():
            return pick(changes)(values[-1], pick(values))

        values += step.inputs(*self.input_only) if self.input_only else ()
        left = [gate for gate in self.gates if gate not in self.input_only]
        while left:
            count, operand = pick([1, len(left)]), h if pick([False, True]) else mixed()
            if pick([False, True]):
                values += step.sums(operand, *left[:count], heads=self.heads)
            else:
                sums = step.split_sums(operand, *left[:count], biased=left[:1], heads=self.heads)
                values += layer_norm(*sums[0], eps=0.1) + sums[1]
            left = left[count:]
        values += [tanh(sum(values[2:])), mixed()]
        return tanh(mixed() + values[-2]), 0.5 * (mixed() if step.training else values[-1])


class ResidualProjection(Cell):
    """Each of its three stages has a mean, and they differ in width."""

    gates = ("a", "b")
    states = ("h", "memory")
    input_only = ("a",)
    reads_x, size = True, 21

    def equations(self, step):
        (a,), (b,) = step.inputs("a"), step.sums(step.dropout(step.h, 0.2) - mean(step.x), "b")
        memory = sigmoid(a) * step.states[1] + layer_norm(b)[0]
        return layer_norm(step.project(tanh(memory), self.size) + step.x)[0], memory


MIXED_CELLS = [*map(RandomCell, range(8)), ResidualProjection()]


def research_problem(cell, seed, dtype="float64", engine="cpu", sizes=(5, 7, 11, 16, 23, 37)):
    """A few steps and rows. `sizes` are those of a head to choose from."""
    rng, pick = np.random.default_rng(seed), random.Random(seed).choice
    hidden = pick(sizes) * getattr(cell, "heads", 1)
    reads_x = getattr(cell, "reads_x", isinstance(cell, Sru) and not cell.project_input)
    width = getattr(cell, "size", hidden) if reads_x else pick([3, 19, hidden])
    direction, bias = pick(["l2r", "r2l", "bi_sum", "bi_concat"]), pick([True, True, False])
    net = rp.Network(
        cell, width, hidden, pick([1, 2]), direction=direction, bias=bias,
        merge="last_layer" if reads_x else pick(["each_layer", "last_layer"]), dtype=dtype,
        skip_input=bias and width == hidden and pick([False, True]), seed=seed, engine=engine,
    )  # fmt: skip
    net.weights = tree_map(lambda w: w + 0.05 * rng.standard_normal(w.shape), net.weights)
    (steps, batch), count = pick([(1, 2), (4, 1), (5, 7), (3, 14)]), len(net.weights)
    states = tuple(
        rng.uniform(0.1, 1, (count, batch, n)).astype(dtype) for n in net.desc.state_sizes
    )
    return problems.Problem(
        net,
        rng.standard_normal((steps, batch, width)).astype(dtype),
        pick([None, states if len(states) > 1 else states[0]]),
        pick([None, rng.integers(0, steps + 1, batch)]),
        seed=seed,
        rng=rng,
    )


def loop_results(problem, training):
    """The outputs of a PyTorch loop, and in training `problems.gradients` of it."""
    desc, (steps, batch) = problem.net.desc, problem.sizes
    zeros = [np.zeros((len(problem.net.weights), batch, width)) for width in desc.state_sizes]
    given = problem.x, leaves(problem.state) or zeros, problem.net.weights
    x, states, weights = tensors = tree_map(
        lambda a: torch.tensor(a, dtype=torch.float64, requires_grad=True), given
    )
    lengths = torch.tensor([steps] * batch if problem.lengths is None else problem.lengths)
    outputs = leaves(
        run_loop(desc, weights, x, states, lengths, problem.seed if training else None)
    )
    values = [output.detach().numpy() for output in outputs]
    if not training:
        return values
    rng = np.random.default_rng(problem.seed)
    loss = sum((y * torch.tensor(rng.standard_normal(y.shape))).sum() for y in outputs)
    gradients = torch.autograd.grad(loss, leaves(tensors), materialize_grads=True)
    return values, [gradient.numpy() for gradient in gradients]
