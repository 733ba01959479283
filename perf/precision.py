"""int8 and 16-bit weights: their speed, their error and their size."""

from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any

from perf import compare, ours, peers, report
from perf.options import Options, progress
from perf.problem import Problem, draw
from perf.report import Bar, Report, Row, Table, show
from perf.timing import Contender, check_agreement, fastest_form, relative_error

_NARROW = ("int8", "bfloat16", "float16")
_ORT_INT8 = {"ORT int8": False, "ORT 7-bit": True}  # the value is reduce_range

# Errors are reported. These bounds only tell a rounded network from a different one; ONNX Runtime
# gets a wide one because its 16-bit sums saturate on AVX2.
_OUR_TOLERANCE, _ORT_TOLERANCE = 0.05, 0.5


def measure(options: Options) -> Report:
    present, missing = peers.load(peers.ONNX_RUNTIME)
    rows, errors, sizes = [], [], []
    for shape in progress(options.shapes, "precision"):
        problem = draw(shape)
        net = ours.network(problem)
        nets = {"float32": net, "int8": net.quantize()}
        nets |= {dtype: net.astype(dtype) for dtype in ("bfloat16", "float16")}
        errors.append({"shape": shape.name})
        enter = partial(_contenders, nets, problem, present, errors[-1])
        for row in compare.race_rows(shape, options, enter):
            compare.rate(row, "int8", _ORT_INT8)
            row |= {f"{name} gain": row["float32"] / row[name] for name in _NARROW}
            rows.append(row)
        shares = {name: nets[name].packed_size / net.packed_size for name in _NARROW}
        sizes.append({"shape": shape.name, "float32": net.packed_size, **shares})

    rows = compare.by_threads(rows)
    key = show(str, "shape", "threads")
    times = show(report.seconds, "float32", *_NARROW, *_ORT_INT8)
    gains = show(report.ratio, *(f"{name} gain" for name in _NARROW), "ratio")
    wide = {
        "H >= 256, N = 1": lambda row: row["hidden"] >= 256 and row["batch"] == 1,
        "H >= 256, N >= 32": lambda row: row["hidden"] >= 256 and row["batch"] >= 32,
        "all": compare.every,
    }
    tables = [
        Table(
            "Time of a call; gains are over float32, and the ratio is of int8 over ONNX Runtime's",
            key | times | gains,
            rows,
        ),
        compare.summary("int8 against ONNX Runtime's faster int8", rows, {"LSTM": compare.every}),
        *(compare.summary(f"{n} against float32", rows, wide, f"{n} gain") for n in _NARROW),
        Table("Relative error of y", key | show(report.error, *_NARROW, *_ORT_INT8), errors),
        Table(
            "Packed weights, and the others' share of float32's",
            key | show(report.size, "float32") | show(report.share, *_NARROW),
            sizes,
        ),
    ]
    threads = options.threads[0]
    title = f"Speed of narrow weights on {report.thread_count(threads)}"
    return Report(title, tables, _bars(rows, threads), missing)


def _contenders(
    nets: Mapping[str, Any],
    problem: Problem,
    present: Mapping[str, ModuleType],
    errors: Row,
    threads: int,
) -> dict[str, Contender]:
    """Also notes each one's error against our float32 in `errors`."""
    field = {name: ours.inference(net, problem, threads) for name, net in nets.items()}
    expected, label = field["float32"].outputs(), f"{problem.shape.name}, float32 against"
    for name in _NARROW:
        check_agreement(f"{label} {name}", field[name].outputs(), expected, _OUR_TOLERANCE)
    if present and problem.shape.cell == "lstm":  # it has no other int8 cell
        for name, reduce_range in _ORT_INT8.items():
            forms = present[peers.ONNX_RUNTIME].int8(problem, threads, reduce_range)
            field[name] = fastest_form(f"{label} {name}", forms, expected, _ORT_TOLERANCE)
    errors |= {name: relative_error(c.outputs()[0], expected[0]) for name, c in field.items()}
    return field


def _bars(rows: list[Row], threads: int) -> list[Bar]:
    panels = {"int8 gain": "int8", "bfloat16 gain": "bfloat16", "ratio": "int8 LSTM"}
    return [
        Bar(panel, r["shape"], r["sizes"], r[key], r["fastest"] if key == "ratio" else "float32")
        for key, panel in panels.items()
        for r in rows
        if key in r and r["threads"] == threads
    ]
