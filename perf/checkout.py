"""Times one checkout of rnnprims, in a process of its own. It uses only the public API.

That process imports this module before it knows its checkout, so rnnprims is imported late.
"""

import functools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np

from perf.problem import Problem, draw
from perf.shapes import Shape
from perf.timing import Contender, Schedule, race

CALLS = ("network", "network, out=", "primitive", "primitive, all buffers")


def process_for(folder: Path) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _import_from, (folder,))


def outputs(job: str, shape: Shape, threads: int) -> list[np.ndarray]:
    return _contender(job, shape, threads).outputs()


def turn(job: str, shape: Shape, threads: int, seconds: float) -> float:
    """The seconds per call of "inference", of "training", or of one of `CALLS`."""
    return race({job: _contender(job, shape, threads)}, Schedule(1, seconds))[job][0]


def _import_from(folder: Path) -> None:
    sys.path.insert(0, str(folder))
    if not Path(found := import_module("rnnprims").__path__[0]).is_relative_to(folder):
        raise ImportError(f"rnnprims: expected the one in {folder}, found {found}")


@functools.lru_cache(2 * len(CALLS))
def _contender(job: str, shape: Shape, threads: int) -> Contender:
    problem = draw(shape)
    if job != "training":
        return _forward(job, problem, threads)
    from perf import backward
    from perf.peers import pytorch

    module = pytorch.build(problem, import_module("rnnprims.torch"))
    return backward.contender(module, problem, threads)


def _forward(job: str, problem: Problem, threads: int) -> Contender:
    import rnnprims as rp
    from perf import ours

    net = ours.network(problem)
    plain = ours.inference(net, problem, threads)
    if job in ("inference", "network"):
        return plain
    (y, state), x, shape = plain.call(), problem.x, problem.shape
    if job == "network, out=":
        return replace(plain, call=partial(net, x, problem.states, out=y))
    pd = rp.PrimitiveDesc(replace(net.desc, steps=shape.steps, batch=shape.batch))
    call = partial(rp.Primitive(pd), rp.reorder(net.weights, pd.weights_layout), x, problem.states)
    if job == "primitive, all buffers":
        scratchpad = np.empty(pd.scratchpad_size, np.uint8)
        call = partial(call, out=y, state_out=state, scratchpad=scratchpad)
    return replace(plain, call=call, read=lambda result: [result.y, *result.state])
