"""Integer and 16-bit weights: their speed, their error and their size."""

from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any

from perf import compare, ours, peers, report
from perf.options import Options, progress
from perf.peers.entries import Entries
from perf.problem import Problem, draw
from perf.report import Bar, Report, Row, Table, show
from perf.timing import Contender, check_agreement, relative_error

# Errors are reported. These bounds only tell a rounded network from a different one. The peers'
# int8 is coarser: ONNX Runtime's 16-bit sums saturate on AVX2, and oneDNN's scales are static.
_NARROW = {"int8": 0.05, "int16": 0.002, "bfloat16": 0.05, "float16": 0.05}
_PEER_INT8_TOLERANCE = 0.5

# Every matrix in one type, which shows what `quantize()` pays for its wider product with x.
_UNIFORM = {"int8": "all int8", "int16": "all int16"}

_ORT_INT8 = {"ORT int8": False, "ORT 7-bit": True}  # the value is reduce_range
_ONEDNN_BFLOAT16, _ONEDNN_INT8 = "oneDNN bfloat16", "oneDNN int8"
_NARROW_PEERS = (*_ORT_INT8, _ONEDNN_BFLOAT16, _ONEDNN_INT8)
_NEAREST = {
    "float32": peers.ONEDNN,
    "int8": _ONEDNN_INT8,
    "int16": _ONEDNN_BFLOAT16,
    "bfloat16": _ONEDNN_BFLOAT16,
}
_INT16_RATIO, _INT16_RIVAL = "int16 over float32 peers", "fastest float32 peer"


def measure(options: Options) -> Report:
    present, missing = peers.load(*peers.ALL)
    entries = _entries(present)
    rows, errors, sizes = [], [], []
    for shape in progress(options.shapes, "precision"):
        problem = draw(shape)
        net = ours.network(problem)
        nets = {"float32": net}
        nets |= {dtype: net.quantize(dtype=dtype) for dtype in ("int8", "int16")}
        for dtype, name in _UNIFORM.items():
            nets[name] = net._with_model(net._model.with_dtypes("float32", dtype))
        nets["bfloat16"] = ours.network(problem, fpmath="bf16").astype("bfloat16")
        nets["float16"] = net.astype("float16")
        errors.append({"shape": shape.name})
        enter = partial(_contenders, nets, problem, entries, errors[-1])
        rows += map(_rated, compare.race_rows(shape, options, enter))
        shares = {name: nets[name].packed_size / net.packed_size for name in nets}
        sizes.append({"shape": shape.name, **shares, "float32": net.packed_size})

    rows = compare.by_threads(rows)
    key = show(str, "shape")
    tables = [
        *_against_float32(rows),
        *_against_uniform(rows),
        *_against_float32_peers(rows),
        *_against_onednn(rows),
        Table(
            "Relative error of y",
            key | show(report.fine_error, *_NARROW, *_UNIFORM.values(), *_NARROW_PEERS),
            errors,
        ),
        Table(
            "Packed weights, and the others' share of float32's",
            key | show(report.size, "float32") | show(report.share, *_NARROW, *_UNIFORM.values()),
            sizes,
        ),
        entries.absences(options.shapes),
    ]
    threads = options.threads[0]
    title = f"Speed of narrow weights on {report.thread_count(threads)}"
    return Report(title, tables, _bars(rows, threads), missing)


def _entries(present: Mapping[str, ModuleType]) -> Entries:
    entries = Entries(present)
    if ort := present.get(peers.ONNX_RUNTIME):
        for name, reduce_range in _ORT_INT8.items():
            entries.add(name, partial(ort.int8, reduce_range=reduce_range), _PEER_INT8_TOLERANCE)
    if onednn := present.get(peers.ONEDNN):
        entries.add(
            _ONEDNN_BFLOAT16, partial(onednn.inference, dtype="bfloat16"), _NARROW["bfloat16"]
        )
        entries.add(_ONEDNN_INT8, partial(onednn.inference, dtype="int8"), _PEER_INT8_TOLERANCE)
    return entries


def _contenders(
    nets: Mapping[str, Any], problem: Problem, entries: Entries, errors: Row, threads: int
) -> dict[str, Contender]:
    """Also notes each one's error against our float32 in `errors`."""
    field = {name: ours.inference(net, problem, threads) for name, net in nets.items()}
    expected, label = field["float32"].outputs(), f"{problem.shape.name}, float32 against"
    for name, tolerance in (_NARROW | {n: _NARROW[d] for d, n in _UNIFORM.items()}).items():
        check_agreement(f"{label} {name}", field[name].outputs(), expected, tolerance)
    field |= entries.field(problem, threads, "float32", expected)
    errors |= {name: relative_error(c.outputs()[0], expected[0]) for name, c in field.items()}
    return field


def _rated(row: Row) -> Row:
    compare.rate(row, "int8", _ORT_INT8)
    compare.rate(row, "int16", peers.ALL, _INT16_RATIO, _INT16_RIVAL)
    row |= {f"{name} gain": row["float32"] / row[name] for name in _NARROW}
    row |= {f"{dtype} cost": row[dtype] / row[name] for dtype, name in _UNIFORM.items()}
    return row | {
        f"{name} over oneDNN": row[rival] / row[name]
        for name, rival in _NEAREST.items()
        if rival in row
    }


def _against_float32(rows: list[Row]) -> list[Table]:
    times = show(report.seconds, "float32", *_NARROW, *_ORT_INT8)
    gains = show(report.ratio, *(f"{name} gain" for name in _NARROW), "ratio")
    wide = {
        "H >= 256, N = 1": lambda row: row["hidden"] >= 256 and row["batch"] == 1,
        "H >= 256, N >= 32": lambda row: row["hidden"] >= 256 and row["batch"] >= 32,
        "all": compare.every,
    }
    return [
        Table(
            "Time of a call; gains are over float32, and the ratio is of int8 over ONNX Runtime's",
            show(str, "shape", "threads") | times | gains,
            rows,
        ),
        compare.summary("int8 against ONNX Runtime's faster int8", rows, {"LSTM": compare.every}),
        *(compare.summary(f"{n} against float32", rows, wide, f"{n} gain") for n in _NARROW),
    ]


def _against_uniform(rows: list[Row]) -> list[Table]:
    times = show(report.seconds, *(name for pair in _UNIFORM.items() for name in pair))
    costs = show(report.ratio, *(f"{dtype} cost" for dtype in _UNIFORM))
    title = "The cost of the wider product with x: time over that with every matrix in one type"
    return [
        _excerpt(title, times | costs, rows, "int8 cost"),
        *(
            compare.summary(f"Time of {dtype} over {name}", rows, compare.KINDS, f"{dtype} cost")
            for dtype, name in _UNIFORM.items()
        ),
    ]


def _against_float32_peers(rows: list[Row]) -> list[Table]:
    columns = show(report.seconds, "int16", *peers.ALL) | show(report.ratio, _INT16_RATIO)
    groups = {"N >= 16, H >= 100": lambda row: row["batch"] >= 16 and row["hidden"] >= 100}
    title = "int16 against the fastest float32 peer"
    return [
        _excerpt(
            "int16 beside the peers in float32",
            columns | show(str, _INT16_RIVAL),
            rows,
            _INT16_RATIO,
        ),
        compare.summary(title, rows, groups | compare.KINDS, _INT16_RATIO),
    ]


def _against_onednn(rows: list[Row]) -> list[Table]:
    ratios = [f"{name} over oneDNN" for name in _NEAREST]
    columns = show(report.seconds, *_NEAREST.values()) | show(report.ratio, *ratios)
    title = "Beside oneDNN, whose narrow x, y and h are converted off the clock"
    return [
        _excerpt(title, columns, rows, peers.ONEDNN),
        *(
            compare.summary(f"{name} against {rival}", rows, compare.KINDS, key)
            for (name, rival), key in zip(_NEAREST.items(), ratios, strict=True)
        ),
    ]


def _excerpt(title: str, columns: report.Columns, rows: list[Row], needed: str) -> Table:
    """The rows that have `needed`, cut to what is printed. The first table holds them whole."""
    columns = show(str, "shape", "threads") | columns
    cut = [{key: row[key] for key in columns if key in row} for row in rows if needed in row]
    return Table(title, columns, cut)


def _bars(rows: list[Row], threads: int) -> list[Bar]:
    # Each panel's ratio, and the key of its rival where that is not our float32.
    panels = {
        "int8": ("int8 gain", None),
        "int16": (_INT16_RATIO, _INT16_RIVAL),
        "bfloat16": ("bfloat16 gain", None),
        "int8 LSTM": ("ratio", "fastest"),
    }
    return [
        Bar(panel, r["shape"], r["sizes"], r[key], r[rival] if rival else "float32")
        for panel, (key, rival) in panels.items()
        for r in rows
        if key in r and r["threads"] == threads
    ]
