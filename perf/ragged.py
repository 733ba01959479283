"""Traffic in which every call has a shape of its own, and streams in which most rows are idle."""

import io
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import torch

import rnnprims as rp
from perf import compare, ours, peers, report
from perf.options import Options
from perf.peers import pytorch
from perf.report import Report, Row, Table, show
from perf.timing import Contender, check_agreement, medians, race, wait_until_idle
from rnnprims.onnx import InferenceSession
from rnnprims.torch import LSTM

_SHAPES, _MOST_STEPS, _MOST_ROWS = 1000, 100, 12
_HIDDEN_SIZES = 32, 64, 128
_OURS = "network", "module", "session"
_ROWS, _ACTIVE = 2000, 4

Call = Callable[[Any], Any]


def measure(options: Options) -> Report:
    traffic, firsts, idle = [], [], []
    for hidden, threads in itertools.product(_HIDDEN_SIZES, options.threads):
        key = {"shape": f"LSTM H={hidden}", "threads": threads}
        with _setting(threads):
            row = key | _traffic(hidden, threads, options.schedule.rounds)
            firsts.append(key | _first_calls(hidden, threads))
            idle.append(key | _idle_rows(hidden, options))
        fastest = min(row[peers.PYTORCH], row[peers.ONNX_RUNTIME])
        traffic.append(row | {f"{name} ratio": fastest / row[name] for name in _OURS})
    keys, ratios = show(str, "shape", "threads"), (f"{name} ratio" for name in _OURS)
    times = show(report.seconds, *_OURS, peers.PYTORCH, peers.ONNX_RUNTIME)
    parts = show(report.seconds, "of all", "alone", "zeroing y") | show(report.ratio, "cost")
    tables = [
        (f"{_SHAPES:,} shapes, each once", times | show(report.ratio, *ratios), traffic),
        ("A shape's first call over its second", show(report.ratio, *_OURS, "stream"), firsts),
        (f"A step of {_ACTIVE} rows of {_ROWS:,}; cost is without the zeroing", parts, idle),
    ]
    return Report(
        "Ragged traffic",
        [Table(title, keys | columns, compare.by_threads(rows)) for title, columns, rows in tables],
        [],
    )


@contextmanager
def _setting(threads: int) -> Iterator[None]:
    with ours.setting(threads), pytorch.setting(threads, inference=True):
        yield


def _inputs(width: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    shapes = [*itertools.product(range(1, _MOST_STEPS + 1), range(1, _MOST_ROWS + 1))]
    chosen = rng.permutation(shapes)[:_SHAPES]
    return [rng.standard_normal((*shape, width), np.float32) for shape in chosen]


def _contenders(hidden: int, threads: int) -> dict[str, Call]:
    """New ones, each of which has run a single shape that is not among the inputs. All give y."""
    torch.manual_seed(0)
    file, settings = io.BytesIO(), onnxruntime.SessionOptions()
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
        stock, module = torch.nn.LSTM(hidden, hidden), LSTM(hidden, hidden)
        module.load_state_dict(stock.state_dict())
        x, axes = torch.randn(_MOST_STEPS + 1, 1, hidden), {"x": {0: "T", 1: "N"}}
        torch.onnx.export(stock, (x,), file, input_names=["x"], dynamic_axes=axes, dynamo=False)
    settings.intra_op_num_threads, net = threads, rp.from_torch(stock)
    plain, session = (
        k(file.getvalue(), settings) for k in (onnxruntime.InferenceSession, InferenceSession)
    )
    field: dict[str, Call] = {
        "network": lambda x: net(x)[0],
        "module": lambda x: module(torch.from_numpy(x))[0],
        "session": lambda x: session.run(None, {"x": x})[0],
        peers.PYTORCH: lambda x: stock(torch.from_numpy(x))[0],
        peers.ONNX_RUNTIME: lambda x: plain.run(None, {"x": x})[0],
    }
    expected = field[peers.PYTORCH](x.numpy()).numpy()
    for name, call in field.items():
        check_agreement(f"H={hidden}, {name}", [np.asarray(call(x.numpy()))], [expected])
    return field


def _traffic(hidden: int, threads: int, rounds: int) -> Row:
    inputs, seconds = _inputs(hidden), dict[str, list[float]]()
    for index in range(rounds):
        for name, call in list(_contenders(hidden, threads).items())[:: (-1) ** index]:
            wait_until_idle()
            started = time.perf_counter()
            for x in inputs:
                call(x)
            seconds.setdefault(name, []).append(time.perf_counter() - started)
    return {**medians(seconds)}


def _first_calls(hidden: int, threads: int) -> Row:
    """The median over the shapes. A stream's chunks differ in T alone."""
    field, inputs, row = _contenders(hidden, threads), _inputs(hidden), {}
    chunks = {len(x): np.ascontiguousarray(x[:, :1]) for x in inputs}
    field["stream"] = rp.LSTM(hidden, hidden).stream().step
    for name in (*_OURS, "stream"):
        wait_until_idle()
        calls = (
            partial(field[name], x.copy())
            for x in (chunks.values() if name == "stream" else inputs)
        )
        row[name] = statistics.median(_seconds(call) / _seconds(call) for call in calls)
    return row


def _seconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _idle_rows(hidden: int, options: Options) -> Row:
    net, rng = rp.LSTM(hidden, hidden, seed=0), np.random.default_rng(0)
    x, active = rng.standard_normal((_ROWS, hidden), np.float32), np.zeros(_ROWS, bool)
    active[rng.choice(_ROWS, _ACTIVE, replace=False)], y = True, np.empty_like(x)
    calls = {
        "of all": partial(net.stream(_ROWS).step, x, y, active=active),
        "alone": partial(net.stream(_ACTIVE).step, x[active], y[active]),
        "zeroing y": partial(y.view(np.uint8).fill, 0),
    }
    check_agreement("idle rows", [calls["of all"]()[active]], [calls["alone"]()])
    row = medians(
        race({name: Contender(call, list) for name, call in calls.items()}, options.schedule)
    )
    return row | {"cost": (row["of all"] - row["zeroing y"]) / row["alone"]}
