"""Small problems, and their comparison between the engines."""

from dataclasses import dataclass, replace

import numpy as np

import rnnprims as rp
from rnnprims import cells
from tests.support.problems import TOLERANCE, Problem, assert_close, tree_map


@dataclass(frozen=True)
class Odd(cells.Cell):
    """Three stages, three states, vectors, a scalar, and directions whose equations differ."""

    gates = ("a", "b", "c")
    states = ("h", "fast", "slow")

    def equations(self, step):
        h, fast, slow = step.states
        (decay,) = step.vectors("decay", 1)
        (a,) = step.sums(h, "a")
        (b,), (from_h,) = step.split_sums(cells.tanh(a) * slow, "b", biased=["b"])
        (c,) = step.sums(cells.sigmoid(b + from_h) * fast, "c")
        new = cells.tanh(c + a) / (2 + abs(from_h))
        new = new + step.scalar(0.25) * (h * h if step.reverse else h)
        return new, decay * fast + new, cells.sqrt(slow * slow + b * b + 1) - 1


@dataclass(frozen=True)
class Timed(cells.Cell):
    """Two stages, which read one side input each and both read a third."""

    gates = ("a", "b")

    def equations(self, step):
        elapsed, weight, both = map(step.side_input, ("elapsed", "weight", "both"))
        (a,) = step.sums(step.h, "a")
        (b,) = step.sums(cells.tanh(a * both) * weight, "b")
        return step.h * cells.sigmoid(elapsed) + cells.tanh(b - both)


def small_problem(cell, hidden=5, layers=1, *, width=3, steps=3, batch=3, ragged=True, **keywords):
    """With initial states. If it is ragged, one row is empty and the padding is NaN."""
    rng = np.random.default_rng(hidden)
    net = rp.Network(cell, width, hidden, layers, seed=hidden, **keywords)
    desc = net.desc

    def draw(*shape):
        return rng.uniform(-1, 1, shape).astype(desc.dtype)

    x = draw(*((batch, steps) if desc.batch_first else (steps, batch)), width)
    states = tuple(draw(layers * desc.num_directions, batch, size) for size in desc.state_sizes)
    problem = Problem(net, x, states if len(states) > 1 else states[0], seed=2**62 + 7, rng=rng)
    if ragged:
        problem.lengths = np.resize([steps - 1, 0, steps, 1], batch)
        x[~problem.is_real] = np.nan
    if getattr(cell, "attention", False):
        problem.attention = draw(steps, batch)
    return problem


def on_cuda(problem):
    return replace(problem, net=problem.net.to("cuda"))


def check_inference(problem, **flags):
    y, state = on_cuda(problem).run(**flags)
    assert_close((y, state), problem.run(**flags), TOLERANCE[problem.net.desc.dtype], problem)
    assert not y[~problem.is_real].any()


def gradients_of(grads):
    return grads.x, grads.state, grads.weights, grads.attention


def check_training(problem, **flags):
    tolerance = TOLERANCE[problem.net.desc.dtype]
    (expected, on_cpu), (found, on_gpu) = problem.vjp(**flags), on_cuda(problem).vjp(**flags)
    assert_close(found, expected, tolerance, problem)
    dy, dstate = tree_map(lambda a: problem.rng.standard_normal(a.shape), expected)
    dy[~problem.is_real] = np.nan
    grads = on_gpu(dy, dstate)
    assert_close(gradients_of(grads), gradients_of(on_cpu(dy, dstate)), tolerance, problem)
    assert not grads.x[~problem.is_real].any()


def narrowed(problem, *dtypes):
    """With this `weights_dtype`, and then `input_weights_dtype`."""
    net = problem.net
    return replace(problem, net=net._with_model(net._model.with_dtypes("float32", *dtypes)))
