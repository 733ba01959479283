"""Small layers beside another checkout, and their share of the hardware's limit."""

import itertools
from dataclasses import replace

import numpy as np

from perf import baseline, compare, limits, report
from perf.options import Options, progress
from perf.report import Report, Row, Table, show
from perf.shapes import Shape


def _shapes() -> list[Shape]:
    """Usual sizes, as in audio effects and forecasters, and as many random ones."""
    rng, shapes = np.random.default_rng(0), []
    for cell, usual in itertools.product(("lstm", "gru"), (True, False)):
        for size in (8, 16, 24, 40) if usual else rng.integers(8, 41, 4).tolist():
            width = 1 if usual else int(rng.integers(1, size + 1))
            shapes.append(Shape("", cell, 1, 1000, 1, width, size))
        for size in (9, 20, 32, 50) if usual else rng.integers(8, 51, 4).tolist():
            batch, width = (64, 8) if usual else rng.integers((8, 1), (200, size + 1)).tolist()
            shapes.append(Shape("", cell, 1, 100, batch, width, size))
    shapes.sort(key=lambda shape: (shape.batch > 1, shape.cell, shape.hidden_size))
    return [replace(shape, name=str(shape)) for shape in dict.fromkeys(shapes)]


def measure(options: Options) -> Report:
    rows: list[Row] = []
    shares = limits.Shares()
    with baseline.both_checkouts(options) as processes:
        for shape in progress(_shapes(), "small"):
            for row in baseline.race(processes, ["inference", "training"], shape, options):
                row["kind"] = "batch" if shape.batch > 1 else "one row"
                compare.rate(row, baseline.OURS, [baseline.THEIRS])
                shares.note(row, shape, row[baseline.OURS], row["job"] == "training")
                rows.append(row)
    shares.fill_in()
    columns = show(str, "job", "shape", "threads") | show(report.seconds, baseline.OURS)
    columns |= show(report.ratio, "ratio") | shares.COLUMNS
    kinds = {
        f"{job}, {kind}": lambda row, key=(job, kind): (row["job"], row["kind"]) == key
        for job, kind in itertools.product(("inference", "training"), ("one row", "batch"))
    }
    table = Table("Time of a call", columns, compare.by_threads(rows))
    return Report("Small layers", [table, compare.summary("Over the baseline", rows, kinds)], [])
