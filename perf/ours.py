"""rnnprims as a contender, through its everyday API."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

import rnnprims as rp
from perf.problem import Problem
from perf.shapes import Shape
from perf.timing import Contender

NAME = "rnnprims"


@contextmanager
def setting(threads: int) -> Iterator[None]:
    before = rp.get_num_threads()
    rp.set_num_threads(threads)
    try:
        yield
    finally:
        rp.set_num_threads(before)


def direction(shape: Shape) -> str:
    return "bi_concat" if shape.bidirectional else "l2r"


def cell(shape: Shape) -> rp.cells.Cell:
    return getattr(rp.cells, shape.cell.capitalize())()


def network(problem: Problem, user_cell: rp.cells.Cell | None = None, **options: Any) -> Any:
    shape = problem.shape
    return rp.Network(
        user_cell or cell(shape),
        shape.input_size,
        shape.hidden_size,
        shape.layers,
        direction=direction(shape),
        weights=problem.weights,
        **options,
    )


def inference(net: Any, problem: Problem, threads: int) -> Contender:
    state = problem.states[0] if len(problem.states) == 1 else problem.states or None
    call = partial(net, problem.x, state, problem.lengths)
    return Contender(call, _read, partial(setting, threads))


def _read(result: Any) -> list[np.ndarray]:
    y, state = result
    return [y, *(state if isinstance(state, tuple) else [state])]
