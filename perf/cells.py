"""Forward plus backward of the ready cells beside PyTorch loops, and what layer normalisation and
resets cost."""

from dataclasses import replace
from functools import partial

import torch

from perf import backward, compare, ours, report, torch_loops
from perf.options import Options, progress
from perf.peers import PYTORCH
from perf.problem import Problem, draw
from perf.report import Report, Table, show
from perf.shapes import Shape
from perf.timing import Contender, check_agreement
from rnnprims.cells import Cell, LayerNormLstm, Lstm
from rnnprims.torch import Recurrent

_GRID = [
    Shape(f"t{steps}n{batch}h{size}", "lstm", 1, steps, batch, size, size)
    for steps, batch, size in (
        (256, 1, 64), (64, 1, 512), (128, 8, 128), (128, 16, 256), (256, 64, 64), (64, 64, 512),
    )
]  # fmt: skip
_PLAIN, _NORMALISED, _RESET = "LSTM", "layer-norm LSTM", "LSTM with resets"
_EPISODE = 50  # steps from one reset to the next, on average
# A layer-norm cell magnifies rounding errors from step to step.
_TOLERANCE = 1e-2


def measure(options: Options) -> Report:
    rows, costs = [], []
    for shape in progress(options.shapes or _GRID, "cells"):
        sizes = shape.steps, shape.batch, shape.hidden_size, shape.hidden_size
        problem = draw(Shape(shape.name, "lstm", 1, *sizes))
        for name in torch_loops.CELLS:
            labelled = replace(problem.shape, name=f"{shape.name}: {name}", cell=name)
            rows += compare.race_rows(labelled, options, partial(_beside_loop, name, problem))
        costs += compare.race_rows(problem.shape, options, partial(_lstms, problem))
    for row in rows:
        compare.rate(row, ours.NAME, [PYTORCH])
    for row in costs:
        row |= {f"{name} over plain": row[name] / row[_PLAIN] for name in (_NORMALISED, _RESET)}

    rows, key = compare.by_threads(rows), show(str, "shape", "threads")
    times = show(report.seconds, ours.NAME, PYTORCH) | show(report.ratio, "ratio")
    groups = {name: lambda row, name=name: row["cell"] == name for name in torch_loops.CELLS}
    shares = show(report.ratio, f"{_NORMALISED} over plain", f"{_RESET} over plain")
    tables = [
        Table("Forward plus backward", key | times, rows),
        compare.summary("Against the loop", rows, groups | {"all": compare.every}),
        Table(
            "Time of an LSTM with more to do",
            key | show(report.seconds, _PLAIN) | shares,
            compare.by_threads(costs),
        ),
    ]
    return Report("Ready cells: speed over a loop in PyTorch", tables, compare.bars(rows))


def _module(cell: Cell, problem: Problem) -> Recurrent:
    torch.manual_seed(0)
    return Recurrent(cell, problem.shape.input_size, problem.shape.hidden_size)


def _beside_loop(name: str, problem: Problem, threads: int) -> dict[str, Contender]:
    cell, steps = torch_loops.CELLS[name]
    module = _module(cell, problem)
    twins = module, torch_loops.Loop(module, steps)
    mine, theirs = (backward.contender(twin, problem, threads) for twin in twins)
    label = f"{problem.shape.name}, {name} against its loop"
    check_agreement(label, mine.outputs(), theirs.outputs(), _TOLERANCE)
    return {ours.NAME: mine, PYTORCH: theirs}


def _lstms(problem: Problem, threads: int) -> dict[str, Contender]:
    plain, normalised = (_module(cell, problem) for cell in (Lstm(), LayerNormLstm()))
    resets = torch.rand(problem.shape.steps, problem.shape.batch) < 1 / _EPISODE
    return {
        _PLAIN: backward.contender(plain, problem, threads),
        _NORMALISED: backward.contender(normalised, problem, threads),
        _RESET: backward.contender(plain, problem, threads, resets=resets),
    }
