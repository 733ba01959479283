"""This checkout beside another one: inference, training, each way to make a call, and start-up."""

import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path

from perf import checkout, compare, report
from perf.options import Options, progress
from perf.report import Report, Row, Table, show
from perf.shapes import SUITE, Shape
from perf.startup import first_line
from perf.timing import check_agreement

OURS, THEIRS = "this checkout", "baseline"
_FIRST_CALL = "import rnnprims as rp; rp.LSTM(64, 64)([[0] * 64] * 100); print(flush=True)"


def _folders(options: Options) -> dict[str, Path]:
    assert options.against is not None
    return {OURS: report.ROOT.resolve(), THEIRS: options.against.resolve()}


@contextmanager
def both_checkouts(options: Options) -> Iterator[dict[str, Executor]]:
    ours, theirs = map(checkout.process_for, _folders(options).values())
    with ours, theirs:
        yield {OURS: ours, THEIRS: theirs}


def measure(options: Options) -> Report:
    rows: list[Row] = []
    with both_checkouts(options) as processes:
        calls = race(processes, checkout.CALLS, SUITE["vad_step"], options)
        for job in ("inference", "training"):
            for shape in progress(options.shapes, job):
                if job == "inference" or shape.steps > 1:
                    rows += race(processes, [job], shape, options)
    plain = {row["threads"]: row[OURS] for row in calls if row["job"] == "network"}
    for row in calls:
        row["over a network call"] = row[OURS] / plain[row["threads"]]
    starts = _starts(_folders(options), options.schedule.rounds)
    for row in (*rows, *calls, *starts):
        compare.rate(row, OURS, [THEIRS])

    columns = show(str, "job", "shape", "threads") | show(report.seconds, OURS, THEIRS)
    columns |= show(report.ratio, "ratio", "over a network call")
    jobs = {job: lambda row, job=job: row["job"] == job for job in ("inference", "training")}
    tables = [
        Table("Time of a call", columns, compare.by_threads(rows)),
        compare.summary("Against the baseline", rows, jobs),
        Table("Each way to make a small call", columns, compare.by_threads(calls)),
        Table("From the start of a process to its first result", columns, starts),
    ]
    return Report("Speed over the baseline", tables, [])


def race(
    processes: Mapping[str, Executor], jobs: Sequence[str], shape: Shape, options: Options
) -> list[Row]:
    """One process runs at a time, and they go first by turns."""
    tasks = [(job, shape, threads) for job in jobs for threads in options.threads]
    for task in tasks:
        found = (process.submit(checkout.outputs, *task).result() for process in processes.values())
        check_agreement(f"{shape.name}, {task[0]} against the baseline", *found)
    times = defaultdict(list)
    for index in range(options.schedule.rounds):
        for task in tasks:
            for name in list(processes)[:: (-1) ** index]:
                turn = processes[name].submit(checkout.turn, *task, options.schedule.turn_seconds)
                times[task, name].append(turn.result())
    return [
        {"job": task[0], "shape": shape.name, "threads": task[2]}
        | {name: statistics.median(times[task, name]) for name in processes}
        for task in tasks
    ]


def _starts(folders: Mapping[str, Path], rounds: int) -> list[Row]:
    """An empty cache takes seconds to fill, so it gets a third of the rounds."""
    times = defaultdict(list)
    for _ in range(-(-rounds // 3)):
        for name, folder in folders.items():
            with tempfile.TemporaryDirectory() as cache:
                for job in ["empty cache"] + 3 * ["warm cache"]:
                    times[job, name].append(first_line(["-c", _FIRST_CALL], cache, folder)[0])
    return [
        {"job": job} | {name: statistics.median(times[job, name]) for name in folders}
        for job in ("empty cache", "warm cache")
    ]
