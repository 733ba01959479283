"""What the measurements of JAX and Keras share."""

from dataclasses import replace
from functools import partial
from typing import Any

import rnnprims
from perf import compare, report
from perf.options import Options, progress
from perf.report import Report, Table, show
from perf.shapes import Shape

_GRID = [
    Shape(f"t{steps}n{batch}h{size}: {cell}", cell, 1, steps, batch, size, size)
    for cell in ("lstm", "gru")
    for steps, batch in ((250, 1), (70, 28))
    for size in (32, 64, 128, 256)
]
OURS = "rnnprims"


def race_on_all_cores(title: str, rival: str, options: Options, contenders: Any) -> Report:
    """XLA and TensorFlow size their thread pools once, when they start."""
    options, rows = replace(options, threads=[rnnprims.get_num_threads()]), []
    for shape in progress(options.shapes or _GRID, title):
        rows += compare.race_rows(shape, options, partial(contenders, shape))
    for row in rows:
        compare.rate(row, OURS, [rival])
    columns = show(str, "shape") | show(report.seconds, OURS, rival) | show(report.ratio, "ratio")
    groups = {cell: lambda row, cell=cell: row["cell"] == cell for cell in ("lstm", "gru")}
    summary = compare.summary(f"Against {rival}", rows, groups | {"all": compare.every})
    return Report(title, [Table(title, columns, rows), summary], compare.bars(rows))
