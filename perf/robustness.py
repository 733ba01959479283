"""Costs that should not jump: longer and wider input, denormal numbers, and a busy machine."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from perf import compare, memory, ours, report
from perf.options import Options, progress
from perf.problem import Problem, draw
from perf.report import Bar, Report, Row, Table, show
from perf.shapes import Shape
from perf.timing import Contender, check_agreement

_FACTOR = 10
_SCALED = ("T", "N")
_GRADIENT_STEPS = 1000
# Under load a sample must span many of the scheduler's time slices, or it would miss the stalls.
_LOADED_SAMPLE_SECONDS = 0.2
_SPIN = "import os\nprint(flush=True)\nwhile os.getppid() == {parent}: sum(range(100_000))"


def measure(options: Options) -> Report:
    scaling, denormal, loaded = [], [], []
    for shape in progress(options.shapes, "robustness"):
        problem = draw(shape)
        net = ours.network(problem)
        scaling += _scaling(net, shape, options)
        denormal += _denormals(net, problem, options)
        loaded += _under_load(net, problem, options)

    key = show(str, "shape", "threads")
    growth = [f"{what}, {_FACTOR} {axis}" for what in ("time", "memory") for axis in _SCALED]
    cases = ["denormal input", "decaying state", "vanishing gradient"]
    tables = [
        Table(
            f"Growth with {_FACTOR} times the steps or rows",
            key | show(report.ratio, *growth) | show(report.size, "memory") | show(str, "at T"),
            scaling,
        ),
        Table("Time over that of ordinary data", key | show(report.ratio, *cases), denormal),
        Table(
            f"Beside {2 * report.cores()} busy processes; the cost is over one thread's time",
            key | show(report.seconds, ours.NAME) | show(report.ratio, "cost of threads"),
            loaded,
        ),
    ]
    bars = [
        *_bars(scaling, growth, "linear growth", _FACTOR),
        *_bars(denormal, cases, "ordinary data"),
        *_bars(loaded, ["cost of threads"], "1 thread, loaded"),
    ]
    return Report(
        "Hard cases: the expected cost over the measured one", tables, bars, has_mean=False
    )


def _bars(rows: list[Row], keys: list[str], rival: str, fair_cost: float = 1) -> list[Bar]:
    return [
        Bar(report.thread_count(row["threads"]), key, row["shape"], fair_cost / row[key], rival)
        for key in keys
        for row in rows
        if key in row
    ]


def _tried(contender: Contender) -> Contender:
    """These have no rival to agree with. A first call still compiles them off the clock."""
    if not all(np.isfinite(array).all() for array in contender.outputs()):
        raise FloatingPointError("outputs: expected finite values, found others")
    return contender


def _scaling(net: Any, shape: Shape, options: Options) -> list[Row]:
    problems = {name: draw(s) for name, s in _scaled(shape).items()}  # with the same weights
    rows = compare.race_rows(
        shape,
        options,
        lambda threads: {n: _tried(ours.inference(net, p, threads)) for n, p in problems.items()},
    )
    # Memory starts from input so long that the output alone is far above the resolution.
    step_bytes = 4 * shape.batch * shape.hidden_size
    long = replace(shape, steps=max(shape.steps, 10 * memory.RESOLUTION // step_bytes))
    for row in rows:
        row |= {f"time, {_FACTOR} {axis}": row[axis] / row["base"] for axis in _SCALED}
        if memory.AVAILABLE:
            growth = partial(memory.peak_growth, partial(_drawn_network, row["threads"]))
            peaks = {name: growth(scaled, [__name__]) for name, scaled in _scaled(long).items()}
            row |= {"memory": peaks["base"], "at T": long.steps}
            row |= {f"memory, {_FACTOR} {axis}": peaks[axis] / peaks["base"] for axis in _SCALED}
    return rows


def _scaled(shape: Shape) -> dict[str, Shape]:
    return {
        "base": shape,
        "T": replace(shape, steps=_FACTOR * shape.steps),
        "N": replace(shape, batch=_FACTOR * shape.batch),
    }


def _drawn_network(threads: int, shape: Shape) -> Contender:
    problem = draw(shape)
    return ours.inference(ours.network(problem), problem, threads)


def _denormals(net: Any, problem: Problem, options: Options) -> list[Row]:
    """Each hard case races the same call of the same network on ordinary data."""
    shape = problem.shape
    # With no bias and no input, a state shrinks by about half at each step.
    unbiased = ours.network(
        replace(problem, weights=[w | {"bias": 0 * w["bias"]} for w in problem.weights])
    )
    ordinary = replace(problem, states=draw(replace(shape, steps=1)).states)
    faint = tuple(state * np.float32(1e-33) for state in ordinary.states)
    decaying = replace(ordinary, x=np.zeros_like(problem.x), states=faint)
    denormal = replace(problem, x=problem.x * np.float32(1e-39))

    long = draw(replace(shape, steps=_GRADIENT_STEPS, batch=min(shape.batch, 4), ragged=False))
    (y, _), pullback = net.vjp(long.x)
    dy = np.random.default_rng(0).standard_normal(y.shape, np.float32)
    last_step_only = np.concatenate([np.zeros_like(dy[:-1]), dy[-1:]])

    def enter(threads: int) -> dict[str, Contender]:
        forward, setting = partial(ours.inference, threads=threads), partial(ours.setting, threads)
        cases = {
            "denormal input": [forward(net, p) for p in (problem, denormal)],
            "decaying state": [forward(unbiased, p) for p in (ordinary, decaying)],
            "vanishing gradient": [
                Contender(partial(pullback, gradient), lambda grads: [grads.x], setting)
                for gradient in (dy, last_step_only)
            ],
        }
        return {
            f"{case}, {data}": _tried(contender)
            for case, pair in cases.items()
            for data, contender in zip(("easy", "hard"), pair, strict=True)
        }

    rows = compare.race_rows(shape, options, enter)
    for row in rows:
        cases = [key.removesuffix(", hard") for key in row if key.endswith(", hard")]
        row |= {case: row[f"{case}, hard"] / row[f"{case}, easy"] for case in cases}
    return rows


def _under_load(net: Any, problem: Problem, options: Options) -> list[Row]:
    schedule = replace(
        options.schedule, turn_seconds=_LOADED_SAMPLE_SECONDS, sample_seconds=_LOADED_SAMPLE_SECONDS
    )
    options = replace(options, threads=sorted({1, *options.threads}), schedule=schedule)
    expected = ours.inference(net, problem, 1).outputs()

    def enter(threads: int) -> dict[str, Contender]:
        contender = ours.inference(net, problem, threads)
        check_agreement(f"{problem.shape.name} under load", contender.outputs(), expected, 0)
        return {ours.NAME: contender}

    with busy_processes(2 * report.cores()):
        alone, *threaded = rows = compare.race_rows(problem.shape, options, enter)
    for row in threaded:
        row["cost of threads"] = row[ours.NAME] / alone[ours.NAME]
    return rows


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    """Processes that spin until the block ends, or until this process is gone."""
    command = [sys.executable, "-Ic", _SPIN.format(parent=os.getpid())]
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            assert process.stdout is not None
            process.stdout.readline()
        yield
