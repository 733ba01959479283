"""Answers whether an ONNX model would get faster: it times the session beside ONNX Runtime's."""

import functools
import math
import statistics
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from rnnprims.cli.onnx_inputs import make_up_inputs, read_inputs
from rnnprims.cli.onnx_profile import Feeds, NodeCost, profile, profile_each
from rnnprims.cli.speed import time_calls
from rnnprims.conf.desc import NARROW_DTYPES
from rnnprims.onnx.model import ModelFile, blaming
from rnnprims.onnx.placement import NodePlacement
from rnnprims.onnx.session import PROVIDERS, InferenceSession
from rnnprims.runtime.parallelism import get_num_threads

_PLAIN, _AS_STORED = "ONNX Runtime", "rnnprims"
_ROUNDS = 3  # the sessions take turns, so that a drift in the machine's speed favours none


def compare(model: Path, source: Path | None, seconds: float) -> None:
    """`source` is a .npz file of inputs. Each session is timed for about `seconds`."""
    graph = ModelFile(model).graph
    with blaming(str(model), Exception):  # ONNX Runtime's errors have no base of their own
        plain = onnxruntime.InferenceSession(model, _options(), PROVIDERS)
        ours = InferenceSession(model, _options())

    def run(session: onnxruntime.InferenceSession, feeds: Feeds) -> Sequence[Any]:
        with blaming(str(source or model), Exception):
            return session.run(None, feeds)

    def observe(inputs: Iterable[Feeds]) -> list[dict[int, NodeCost]]:
        with blaming(str(model), Exception):
            return [costs for _, costs in profile_each(model, inputs, _options())]

    if source is None:
        descs = [place.desc for place in ours.placements if place.desc]
        widths = dict.fromkeys(w for desc in descs for w in (desc.input_size, desc.hidden_size))
        feeds = make_up_inputs(graph, list(widths)[:4], functools.partial(run, plain), observe)
    else:
        feeds = read_inputs(source, graph)
    expected = run(plain, feeds)
    with blaming(str(model), Exception):
        costs = profile(model, feeds, _options())
    print(f"inputs   {source or 'made up (give real ones with --input X.npz)'}")
    for name, array in feeds.items():
        is_filled = source is None and array.size and (array == array.flat[0]).all()
        filling = f", all {array.flat[0]}" if is_filled else ""
        print(f"         {name}: {array.dtype} {array.shape}{filling}")
    for position, placement in enumerate(ours.placements):
        print(f"node {position:<3} {_describe(placement, costs.get(position))}", flush=True)

    sessions = {_PLAIN: plain, _AS_STORED: ours}
    for dtype in NARROW_DTYPES if any(place.desc for place in ours.placements) else ():
        with blaming(str(model), Exception), warnings.catch_warnings(action="ignore"):
            narrow = InferenceSession(model, _options(), dtype=dtype)
        sessions[f"{_AS_STORED}, {dtype}"] = narrow
        for was, now in zip(ours.placements, narrow.placements, strict=True):
            if now.reason != was.reason:
                warnings.warn(f"in {dtype}, {now}", stacklevel=1)
    errors = {name: _error(run(session, feeds), expected) for name, session in sessions.items()}
    times = _race(sessions, feeds, seconds)
    print(f"{f'on {get_num_threads()} thread(s)':20}{'time':>13}{'speed':>9}{'error':>10}")
    for name, time in times.items():
        versus = f"{times[_PLAIN] / time:8.2f}x{errors[name]:10.1e}" if name != _PLAIN else ""
        print(f"{name:20}{1e3 * time:10.4g} ms{versus}")


def _options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    options.log_severity_level = 4  # what it would log as an error, it also raises
    return options


def _describe(placement: NodePlacement, cost: NodeCost | None) -> str:
    share = f"{cost.share:.0%} of the time" if cost else "not run on these inputs"
    if (desc := placement.desc) is None:
        return f"{share}; stays with ONNX Runtime: {placement.reason}"
    sizes = f"C={desc.input_size} H={desc.hidden_size} {desc.direction}"
    if cost:
        sizes = f"T={cost.steps} N={cost.batch} {sizes}"
        sizes += f", lengths up to {cost.longest}" * (cost.longest < cost.steps)
    return f"{sizes}: {share}"


def _error(found: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest relative error, by norm, of an output that is an array of numbers."""
    errors = [0.0]
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(theirs, np.ndarray) and theirs.dtype.kind in "biuf":
            if ours.shape != theirs.shape:
                return math.inf
            exact = theirs.astype(np.float64)
            differs = (ours != exact) & ~(np.isnan(ours) & np.isnan(exact))
            size = np.linalg.norm(exact[np.isfinite(exact)]) or 1
            errors.append(float(np.linalg.norm(ours[differs] - exact[differs]) / size))
    return float(np.max(errors))


def _race(
    sessions: Mapping[str, onnxruntime.InferenceSession], feeds: Feeds, seconds: float
) -> dict[str, float]:
    """The median time of a run."""
    times: dict[str, list[float]] = {name: [] for name in sessions}
    for _ in range(_ROUNDS):
        for name, session in sessions.items():
            run = functools.partial(session.run, None, feeds)
            times[name] += time_calls(run, seconds / _ROUNDS)
    return {name: statistics.median(each) for name, each in times.items()}
