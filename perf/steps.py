"""Forward plus backward of `scan`, capture included, beside the plain loop and the same loop over
`torch.compile` of the step; an LSTM as a step beside our own; and the first call of a new step."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from perf import backward, compare, report
from perf.options import Options, progress
from perf.report import Report, Table, show
from perf.shapes import Shape
from perf.timing import Contender, check_agreement
from perf.users_steps import LOOPS, Loop, plain_loop
from rnnprims.torch import LSTM, scan

_GRID = [
    Shape(f"t{steps}n{batch}h{size}", "lstm", 1, steps, batch, size, size)
    for steps, batch in ((200, 1), (64, 24))
    for size in (12, 64, 256)
]
_SCAN, _LOOP, _COMPILED, _OWN = "scan", "loop", "torch.compile", "our LSTM"
_COMPILED_WIDTH = 64  # and one thread: torch.compile takes many seconds for each shape
_CHECKED_STEPS = 8  # later, a rounding error may have moved a spike


def measure(options: Options) -> Report:
    rows, missing = [], []
    for name in LOOPS:
        try:
            for shape in progress(options.shapes or _GRID, name):
                labelled = replace(shape, name=f"{shape.name}: {name}", cell=name)
                rows += compare.race_rows(labelled, options, partial(_contenders, labelled))
        except ModuleNotFoundError as error:
            missing.append(str(error.name))
    for row in rows:
        compare.rate(row, _SCAN, [_LOOP])
        compare.rate(row, _SCAN, [_COMPILED], "over compiled", "compiled")
        if _OWN in row:
            row["time over ours"] = row[_SCAN] / row[_OWN]

    rows, key = compare.by_threads(rows), show(str, "shape", "threads")
    times = show(report.seconds, _SCAN, _LOOP, _COMPILED) | show(
        report.ratio, "ratio", "over compiled"
    )
    groups = {name: lambda row, name=name: row["cell"] == name for name in LOOPS}
    groups["all"] = compare.every
    own = show(report.seconds, _SCAN, _OWN) | show(report.ratio, "time over ours")
    names = list(dict.fromkeys(row["cell"] for row in rows))
    tables = [
        Table("Forward plus backward", key | times, rows),
        compare.summary("Against the loop", rows, groups),
        compare.summary("Against torch.compile of the step", rows, groups, "over compiled"),
        Table("An LSTM as a step", key | own, [row for row in rows if _OWN in row]),
        Table(
            "The first forward plus backward in a process, at (64, 24) and width 64",
            show(str, "step") | show(report.seconds, "new", "from disk"),
            _first_calls(names),
        ),
    ]
    return Report("Steps: speed over the plain loop", tables, compare.bars(rows), missing)


def _made(name: str, steps: int, batch: int, width: int) -> Loop:
    torch.manual_seed(0)
    return LOOPS[name](steps, batch, width)


def _contender(run: Any, loop: Loop, threads: int) -> Contender:
    """Gives the ys, and the gradients of the first of xs and of each parameter."""
    leaves = [tree_leaves(loop.xs)[0].requires_grad_(), *loop.module.parameters()]
    slopes: list[torch.Tensor] = []

    def call() -> list[torch.Tensor]:
        ys = tree_leaves(run(loop.step, loop.init, loop.xs)[1])
        if not slopes:
            generator = torch.Generator().manual_seed(0)
            slopes.extend(torch.randn(y.shape, generator=generator) for y in ys)
        return [*ys, *torch.autograd.grad(ys, leaves, slopes)]

    return Contender(call, backward.arrays, partial(backward.setting, threads))


def _contenders(shape: Shape, threads: int) -> dict[str, Contender]:
    sizes = shape.batch, shape.hidden_size
    short, loop = (_made(shape.cell, steps, *sizes) for steps in (_CHECKED_STEPS, shape.steps))
    found = (_contender(run, short, threads).outputs() for run in (scan, plain_loop))
    check_agreement(f"{shape.name} against its loop", *found, backward.GRADIENT_TOLERANCE)
    field = {_SCAN: _contender(scan, loop, threads), _LOOP: _contender(plain_loop, loop, threads)}
    if shape.cell == "lstm":
        own = loop._replace(module=LSTM(shape.hidden_size, shape.hidden_size))
        field[_OWN] = _contender(lambda _, __, xs: own.module(xs)[::-1], own, threads)
    is_compiled = threads == 1 and shape.hidden_size == _COMPILED_WIDTH
    if is_compiled and not os.environ.get("TORCH_COMPILE_DISABLE"):
        torch.compiler.reset()  # or earlier shapes would use up its recompilations
        compiled = loop._replace(step=torch.compile(loop.step, dynamic=False))
        field[_COMPILED] = _contender(plain_loop, compiled, threads)
    for contender in field.values():
        contender.outputs()  # compiles
    return field


def _first_calls(names: list[str]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as cache:
        command, environment = (
            [sys.executable, "-m", "perf.steps", *names],
            {"RNNPRIMS_CACHE_DIR": cache},
        )
        new, again = (
            json.loads(
                subprocess.check_output(command, cwd=report.ROOT, env=os.environ | environment)
            )
            for _ in range(2)
        )
    return [{"step": name, "new": new[name], "from disk": again[name]} for name in names]


def _time_first_calls(names: list[str]) -> dict[str, float]:
    """Our own LSTM goes first, with the executors and kernels that all cells share."""
    LSTM(64, 64)(torch.ones(64, 24, 64, requires_grad=True))[0].sum().backward()
    seconds = {}
    for name in names:
        contender = _contender(scan, _made(name, 64, 24, 64), 1)
        start = time.perf_counter()
        contender.outputs()
        seconds[name] = time.perf_counter() - start
    return seconds


if __name__ == "__main__":
    print(json.dumps(_time_first_calls(sys.argv[1:])))
