"""Float32 inference beside the peers, and against the limits of the hardware."""

from functools import partial
from typing import Any

from perf import compare, limits, ours, peers, report
from perf.options import Options, progress
from perf.peers.entries import Entries
from perf.problem import Problem, draw
from perf.report import Report, Row, Table, show
from perf.shapes import SUITE, Shape
from perf.timing import Contender


def measure(options: Options) -> Report:
    present, missing = peers.load(*peers.ALL)
    entries = Entries(present)
    results: list[tuple[Shape, Row]] = []
    peaks = dict.fromkeys(options.threads, 0.0)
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
            # A shared machine is at its best only now and then, so the peak is sought throughout.
            peaks[threads] = max(peaks[threads], limits.fma_peak(threads))
            row["bandwidth"] = limits.read_bandwidth(shape.working_set, threads)
            results.append((shape, row))
    for shape, row in results:
        row |= _shares(shape, row[ours.NAME], peaks[row["threads"]], row["bandwidth"])

    rows = compare.by_threads([row for _, row in results])
    unnamed = options.shapes[0].name not in SUITE
    columns = (
        show(str, "shape", *["sizes"] * unnamed, "threads")
        | show(report.seconds, ours.NAME, *peers.ALL)
        | show(report.ratio, "ratio")
        | show(str, "fastest")
        | show(report.ratio, "over oneDNN", "over 1 thread")
        | show(report.giga, "FLOP/s")
        | show(report.share, "of limit")
        | show(str, "limit")
    )
    groups = compare.KINDS | {"N <= 4": lambda row: row["batch"] <= 4}
    tables = [
        Table("Time of a call", columns, rows),
        Table(
            "FMA peak",
            {"threads": str, "FLOP/s": report.giga},
            [{"threads": threads, "FLOP/s": peak} for threads, peak in peaks.items()],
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


def _shares(shape: Shape, seconds: float, peak: float, bandwidth: float) -> Row:
    """No call beats the time of its multiply-adds, or that of reading its weights."""
    of_peak = shape.flops / peak / seconds
    of_bandwidth = shape.bytes_read / bandwidth / seconds
    return {
        "FLOP/s": shape.flops / seconds,
        "of FMA peak": of_peak,
        "of bandwidth": of_bandwidth,
        "working set": shape.working_set,
        "of limit": max(of_peak, of_bandwidth),
        "limit": "FMA" if of_peak >= of_bandwidth else f"{report.giga(bandwidth)}B/s",
    }
