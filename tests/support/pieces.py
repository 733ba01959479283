"""What `resets` and `mask` mean, by plain calls on each piece of each row."""

import itertools
from dataclasses import replace

import numpy as np

from tests.support.problems import leaves, tree_map


def with_flags(problem):
    """Random resets, a mask, or both. x is NaN wherever it is skipped."""
    rng, flags = np.random.default_rng(problem.seed), {}
    if (kind := rng.integers(3)) != 0:
        flags["resets"] = rng.random(problem.sizes) < rng.choice([0.05, 0.3])
    if kind != 1:
        flags["mask"] = mask = rng.random(problem.sizes) < 0.7
        runs = mask.T if problem.net.desc.batch_first else mask
        problem = replace(problem, x=np.where(runs[..., None], problem.x, np.nan))
    return problem, flags


def _pieces(problem, resets=None, mask=None):
    """The row, the times, the arguments, and whether it is the row's first piece and its last."""
    steps, batch = problem.sizes
    for row in range(batch):
        length = steps if problem.lengths is None else problem.lengths[row]
        cuts = [0, *([] if resets is None else np.flatnonzero(resets[:length, row])), length]
        for index, (start, stop) in enumerate(itertools.pairwise(cuts)):
            times = [t for t in range(start, stop) if mask is None or mask[t, row]]
            arguments = {
                "x": _time_major(problem, problem.x)[times, row],
                "state": None if index else tree_map(lambda s, row=row: s[:, row], problem.state),
                "attention": None if problem.attention is None else problem.attention[times, row],
            }
            yield row, times, arguments, index == 0, index == len(cuts) - 2


def _time_major(problem, array):
    return array.swapaxes(0, 1) if problem.net.desc.batch_first else array


def run_in_pieces(problem, **flags):
    y, state = tree_map(np.zeros_like, problem.run())
    for row, times, arguments, _, _ in _pieces(problem, **flags):
        _time_major(problem, y)[times, row], final = problem.net(**arguments)
        for whole, part in zip(leaves(state), leaves(final), strict=True):
            whole[:, row] = part
    return y, state


def gradients_in_pieces(problem, **flags):
    """As `problems.gradients` gives them."""
    rng = np.random.default_rng(problem.seed)
    dy, dstate = tree_map(lambda a: rng.standard_normal(a.shape), problem.run())
    given = problem.x, dstate, problem.attention, problem.net.weights
    dx, dinitial, dattention, dweights = tree_map(np.zeros_like, given)
    for row, times, arguments, is_first, is_last in _pieces(problem, **flags):
        final = tree_map(lambda s, row=row: s[:, row], dstate) if is_last else None
        found = problem.net.vjp(**arguments)[1](_time_major(problem, dy)[times, row], final)
        _time_major(problem, dx)[times, row] = found.x
        dweights = tree_map(np.add, dweights, found.weights)
        if dattention is not None:
            dattention[times, row] = found.attention
        for whole, part in zip(leaves(dinitial), leaves(found.state), strict=True):
            whole[:, row] += is_first * part
    return dx, dinitial, dattention, dweights
