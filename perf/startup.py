"""What comes before a call: compiling or loading the kernels, and scratch memory."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import rnnprims as rp
from perf import ours, report
from perf.options import Options, progress
from perf.report import Bar, Report, Row, Table, show
from perf.shapes import Shape

_NEW_SHAPES = 24
_IMPORTS = "import numpy, llvmlite.binding; print()"
_STEPS = (1, 100, 1_000, 10_000, 100_000)


def measure(options: Options) -> Report:
    starts, scratch = [], []
    for shape in progress(options.shapes, "startup"):
        for threads in options.threads:
            starts.append(_starts(shape, threads, options.schedule.rounds))
        scratch += [_scratch(shape, direction) for direction in ("l2r", "bi_concat")]
    key = show(str, "shape", "threads", "direction")
    times = show(report.seconds, "empty cache", "warm cache", "imports alone")
    counts = show(str, "when empty", "when warm", f"for {_NEW_SHAPES} new shapes")
    tables = [
        Table("From the start of a process to its first result", key | times, starts),
        Table("Compilations", key | counts, starts),
        Table("Inference scratch", key | show(report.size, *(f"T={t}" for t in _STEPS)), scratch),
    ]
    bars = [
        Bar(
            "Warm cache",
            f"{row['shape']}, {report.thread_count(row['threads'])}",
            f"{report.seconds(row['warm cache'])} against {report.seconds(row['empty cache'])}",
            row["empty cache"] / row["warm cache"],
            "empty cache",
        )
        for row in starts
    ]
    return Report("First result: a warm cache over an empty one", tables, bars, has_mean=False)


def _starts(shape: Shape, threads: int, rounds: int) -> Row:
    """One start on an empty cache, which takes seconds, and the median of the warm ones after."""
    sizes = [shape.layers, shape.steps, shape.batch, shape.input_size, shape.hidden_size]
    arguments = [threads, shape.cell.upper(), sizes, ours.direction(shape)]
    with tempfile.TemporaryDirectory() as cache:

        def start(new_shapes: int) -> tuple[float, int, int]:
            command = ["-m", "perf.first_result", json.dumps([*arguments, new_shapes])]
            seconds, rest = first_line(command, cache)
            at_first, later = json.loads(rest)
            return seconds, at_first, later

        empty, when_empty, for_new_shapes = start(_NEW_SHAPES)
        warm, when_warm, _ = zip(*(start(0) for _ in range(rounds)), strict=True)
        floor = [first_line(["-uc", _IMPORTS], cache)[0] for _ in range(rounds)]
    return {
        "shape": shape.name,
        "threads": threads,
        "empty cache": empty,
        "warm cache": statistics.median(warm),
        "imports alone": statistics.median(floor),
        "when empty": when_empty,
        "when warm": max(when_warm),
        f"for {_NEW_SHAPES} new shapes": for_new_shapes,
    }


def first_line(arguments: list[str], cache: str, folder: Path = report.ROOT) -> tuple[float, str]:
    """The seconds until a new Python prints a line, and what it prints after that."""
    command, environment = [sys.executable, *arguments], os.environ | {"RNNPRIMS_CACHE_DIR": cache}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    start = time.perf_counter()
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout is not None
        process.stdout.readline()
        seconds = time.perf_counter() - start
        rest = process.stdout.read()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return seconds, rest


def _scratch(shape: Shape, direction: str) -> Row:
    row: Row = {"shape": shape.name, "direction": direction}
    cell = ours.cell(shape)
    sizes = shape.input_size, shape.hidden_size, shape.layers
    for steps in _STEPS:
        desc = rp.RnnDesc(cell, *sizes, direction=direction, steps=steps, batch=shape.batch)
        row[f"T={steps}"] = rp.PrimitiveDesc(desc).scratchpad_size
    return row
