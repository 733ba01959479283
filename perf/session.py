"""Whole ONNX models in `rnnprims.onnx.InferenceSession`, beside plain ONNX Runtime."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from perf import compare, ours, peers, report
from perf.options import Options, progress
from perf.report import Report, Row, Table, show
from perf.timing import FLOAT32_TOLERANCE, Contender, check_agreement, relative_error

if TYPE_CHECKING:
    from perf.whole_models import WholeModel

_TITLE = "Speed of whole models over plain ONNX Runtime"
# Errors are reported. The bounds only tell a rounded network from a different one.
_TOLERANCES = {"float32": FLOAT32_TOLERANCE, "int16": 0.005, "int8": 0.2}


def measure(options: Options) -> Report:
    _, missing = peers.load(peers.ONNX_RUNTIME, peers.PYTORCH)
    if missing:
        return Report(_TITLE, [], [], missing)
    from perf import whole_models

    frames = [row for model in whole_models.published() for row in _race(model, options)]
    recurrent = _race(whole_models.segmentation(), options)
    for shape in progress(options.shapes, "whole models"):
        recurrent += _race(whole_models.exported(shape), options)

    columns = show(str, "shape", "sizes", "threads") | show(report.share, "recurrent share")
    columns |= show(report.seconds, peers.ONNX_RUNTIME, *_TOLERANCES)
    columns |= show(report.ratio, *(f"{dtype} ratio" for dtype in _TOLERANCES))
    columns |= show(report.error, "int16 error", "int8 error")
    groups = {"mostly recurrent": lambda row: row["recurrent share"] > 0.5}
    tables = [
        Table("One frame of a published model", columns, compare.by_threads(frames)),
        Table(
            "Exports from PyTorch, which end in a dense layer",
            columns,
            compare.by_threads(recurrent),
        ),
        *(
            compare.summary(f"Exports in {dtype}", recurrent, groups, f"{dtype} ratio")
            for dtype in _TOLERANCES
        ),
    ]
    return Report(_TITLE, tables, compare.bars(frames + recurrent), has_mean=False)


def _race(model: WholeModel, options: Options) -> list[Row]:
    figures: Row = {"recurrent share": _recurrent_share(model)}
    rows = compare.race_rows(model.shape, options, partial(_contenders, model, figures))
    for row in rows:
        compare.rate(row, "float32", [peers.ONNX_RUNTIME])
        row |= figures | {f"{d} ratio": row[peers.ONNX_RUNTIME] / row[d] for d in _TOLERANCES}
    return rows


def _recurrent_share(model: WholeModel) -> float:
    """Of plain ONNX Runtime's time on one thread."""
    import onnxruntime

    from rnnprims.cli.onnx_profile import node_costs

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    return sum(cost.share for cost in node_costs(model.file, model.feed, settings).values())


def _contenders(model: WholeModel, figures: Row, threads: int) -> dict[str, Contender]:
    """Also notes each dtype's worst error in `figures`."""
    import onnxruntime

    from rnnprims.onnx import InferenceSession

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    sessions = {peers.ONNX_RUNTIME: onnxruntime.InferenceSession(model.file, settings)}
    with ours.setting(threads):
        for dtype in _TOLERANCES:
            narrow = None if dtype == "float32" else dtype
            sessions[dtype] = InferenceSession(model.file, settings, dtype=narrow)
    field = {
        name: Contender(partial(session.run, None, model.feed), list)
        for name, session in sessions.items()
    }
    expected = field[peers.ONNX_RUNTIME].outputs()
    for dtype, tolerance in _TOLERANCES.items():
        found = field[dtype].outputs()
        check_agreement(f"{model.shape.name}, {dtype}", found, expected, tolerance)
        figures[f"{dtype} error"] = max(map(relative_error, found, expected))
    return field
