"""Float32 inference beside the peers, and against the limits of the hardware."""

from functools import partial
from typing import Any

from perf import compare, limits, ours, peers, report
from perf.options import Options, progress
from perf.peers.entries import Entries
from perf.problem import Problem, draw
from perf.report import Report, Row, Table, show
from perf.shapes import SUITE
from perf.timing import Contender


def measure(options: Options) -> Report:
    present, missing = peers.load(*peers.ALL)
    entries = Entries(present)
    results: list[Row] = []
    shares = limits.Shares()
    for shape in progress(options.shapes, "inference"):
        problem = draw(shape)
        enter = partial(_contenders, ours.network(problem), problem, entries)
        rows = compare.race_rows(shape, options, enter)
        for row in rows:
            threads = row["threads"]
            compare.rate(row, ours.NAME, present)
            if peers.ONEDNN in row:
                row["over oneDNN"] = row[peers.ONEDNN] / row[ours.NAME]
            if threads > 1 and 1 in options.threads:
                row["over 1 thread"] = rows[options.threads.index(1)][ours.NAME] / row[ours.NAME]
            shares.note(row, shape, row[ours.NAME])
        results += rows
    shares.fill_in()

    rows = compare.by_threads(results)
    unnamed = options.shapes[0].name not in SUITE
    columns = (
        show(str, "shape", *["sizes"] * unnamed, "threads")
        | show(report.seconds, ours.NAME, *peers.ALL)
        | show(report.ratio, "ratio")
        | show(str, "fastest")
        | show(report.ratio, "over oneDNN", "over 1 thread")
        | shares.COLUMNS
    )
    groups = compare.KINDS | {"N <= 4": lambda row: row["batch"] <= 4}
    tables = [
        Table("Time of a call", columns, rows),
        Table(
            "FMA peak",
            {"threads": str, "FLOP/s": report.giga},
            [{"threads": threads, "FLOP/s": peak} for threads, peak in shares.peaks.items()],
        ),
        compare.summary("Against the fastest peer", rows, groups),
        compare.summary("Against oneDNN", rows, compare.KINDS, "over oneDNN"),
        compare.summary("Against one thread", rows, {"all": compare.every}, "over 1 thread"),
        entries.absences(options.shapes),
    ]
    title = "Float32 inference: speed of rnnprims over the fastest peer"
    return Report(title, tables, compare.bars(rows), missing)


def _contenders(net: Any, problem: Problem, entries: Entries, threads: int) -> dict[str, Contender]:
    field = {ours.NAME: ours.inference(net, problem, threads)}
    return field | entries.field(problem, threads, ours.NAME, field[ours.NAME].outputs())
