"""The memory and the time that `InferenceSession` takes to load a model, beside ONNX Runtime's.

Each figure comes from a process of its own, after one session on a tiny model has loaded the code.
Memory is the growth of the resident set, through loading and one run. Needs Linux and glibc.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perf import memory, peers, report
from perf.options import Options, progress
from perf.report import Report, Row, Table, show

_TITLE = "Loading a model, beside plain ONNX Runtime"


class Case(NamedTuple):
    """An embedding of this many words, and then a chain of LSTM nodes."""

    name: str
    words: int
    hidden: int
    nodes: int = 1
    shares_weights: bool = False
    form: str = "file"  # or "external", or "bytes"


CASES = [
    Case("a 293 MB embedding", 286_000, 256),
    Case("the same as external data", 286_000, 256, form="external"),
    Case("the same as bytes", 286_000, 256, form="bytes"),
    Case("50 nodes with one W and R", 8, 512, 50, shares_weights=True),
    Case("4 nodes, H = 1024", 8, 1024, 4),
    Case("one node, H = 1024, as external data", 8, 1024, form="external"),
    Case("a chain of 300 nodes", 8, 8, 300),
    Case("a chain of 3,000 nodes", 8, 8, 3000),
]


def measure(options: Options) -> Report:
    _, missing = peers.load(peers.ONNX_RUNTIME)
    if missing or not memory.AVAILABLE:
        return Report(_TITLE, [], [], missing)
    rows = [compare(case) for case in progress(CASES, "models")]
    columns = show(str, "model") | show(report.size, "peak", "their peak", "held", "their held")
    columns |= show(report.ratio, "peak over theirs") | show(report.seconds, "load", "their load")
    return Report(_TITLE, [Table("Memory and load time", columns, rows)], [], has_mean=False)


def compare(case: Case) -> Row:
    row: Row = {"model": case.name}
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "tiny.onnx"), Path(folder, "model.onnx")
        _write(case._replace(words=8, hidden=8, nodes=1), paths[0])
        _write(case, paths[1])
        for prefix in ("", "their "):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                found = pool.submit(_load, not prefix, *paths, case.form == "bytes").result()
            row |= {prefix + name: figure for name, figure in found.items()}
    return row | {"peak over theirs": row["peak"] / row["their peak"]}


def _write(case: Case, path: Path) -> None:
    import onnx
    from onnx import helper, numpy_helper

    rng, hidden = np.random.default_rng(0), case.hidden
    stored = {"table": rng.random((case.words, hidden), np.float32), "axis": np.array([1])}
    nodes = [helper.make_node("Gather", ["table", "words"], ["x0"])]
    for index in range(case.nodes):
        weights = [f"{name}{0 if case.shares_weights else index}" for name in "WR"]
        for name in weights:
            if name not in stored:
                stored[name] = (rng.random((1, 4 * hidden, hidden), np.float32) - 0.5) / 8
        nodes += (
            helper.make_node("LSTM", [f"x{index}", *weights], [f"y{index}"], hidden_size=hidden),
            helper.make_node("Squeeze", [f"y{index}", "axis"], [f"x{index + 1}"]),
        )
    graph = helper.make_graph(
        nodes,
        "chain",
        [helper.make_tensor_value_info("words", onnx.TensorProto.INT64, ["T", "N"])],
        [helper.make_tensor_value_info(f"x{case.nodes}", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in stored.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    location = f"{path.name}.data"
    onnx.save(model, path, save_as_external_data=case.form == "external", location=location)


def _load(is_ours: bool, tiny: Path, path: Path, as_bytes: bool) -> dict[str, float]:
    if is_ours:
        from rnnprims.onnx import InferenceSession
    else:
        from onnxruntime import InferenceSession  # type: ignore[no-redef]

    feed = {"words": np.zeros((10, 1), np.int64)}
    InferenceSession(tiny).run(None, feed)
    before, start = memory.start_watching(), time.perf_counter()
    session = InferenceSession(path.read_bytes() if as_bytes else path)
    seconds = time.perf_counter() - start
    assert not is_ours or all(place.desc for place in session.placements)
    session.run(None, feed)
    ctypes.CDLL(None).malloc_trim(0)
    peak, held = (memory.status(field) - before for field in ("VmHWM", "VmRSS"))
    return {"peak": peak, "held": held, "load": seconds}
