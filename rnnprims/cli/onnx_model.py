"""Answers whether an ONNX model would get faster: it times the session beside ONNX Runtime's."""

import contextlib
import functools
import itertools
import math
import statistics
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnxruntime

from rnnprims.cli.onnx_profile import Feeds, NodeCost, Runs, node_costs, profile
from rnnprims.cli.trial import time_calls
from rnnprims.conf.desc import NARROW_DTYPES
from rnnprims.onnx.attention import OPERATOR
from rnnprims.onnx.model import ModelFile, blaming, numpy_dtype
from rnnprims.onnx.placement import NodePlacement
from rnnprims.onnx.session import PROVIDERS, InferenceSession
from rnnprims.runtime import memory
from rnnprims.runtime.parallelism import get_num_threads

_PLAIN, _AS_STORED = "ONNX Runtime", "rnnprims"
_ROUNDS = 3  # the sessions take turns, so that a drift in the machine's speed favours none
_Axis: TypeAlias = str | tuple[str, int]  # by its own name, or else by its input and position
# The sizes of some open axes and the values of some inputs. Other open axes, integers and single
# numbers are 1.
_Guess: TypeAlias = tuple[dict[_Axis, int], dict[str, int]]
_LENGTHS = (100, 256, 512)  # the longer ones are what models of audio frames take
_MOST = 8  # open axes, and inputs that may be lengths
_MOST_WIDTHS = 2
_MOST_FAILURES = 5000
_MANY_STEPS = 12  # what is left of 100 after a model has subsampled it
_WAY_OUT = "give them with --input X.npz"


def compare(model: Path, source: Path | None, seconds: float) -> None:
    """`source` is a .npz file of inputs. Each session is timed for about `seconds`."""
    graph = ModelFile(model).graph
    with blaming(str(model), Exception):  # ONNX Runtime's errors have no base of their own
        plain = onnxruntime.InferenceSession(model, _options(), PROVIDERS)
        ours = InferenceSession(model, _options())

    def run(session: onnxruntime.InferenceSession, feeds: Feeds) -> Sequence[Any]:
        with blaming(str(source or model), Exception):
            return session.run(None, feeds)

    def observe(inputs: Iterable[Feeds]) -> Runs:
        with blaming(str(model), Exception):
            return profile(model, inputs, _options())

    if source is None:
        descs = [place.desc for place in ours.placements if place.desc]
        stored = {tensor.name: tensor.dims[:2] for tensor in graph.initializer if tensor.dims[1:]}
        first = next((stored[i] for node in graph.node for i in node.input if i in stored), ())
        widths = [*first, *(w for desc in descs for w in (desc.input_size, desc.hidden_size))]
        widths = [width for width in dict.fromkeys(widths) if width > 1][:5]
        feeds = _make_up_inputs(graph, widths, functools.partial(run, plain), observe)
    else:
        feeds = _read_inputs(source, graph)
    expected = run(plain, feeds)
    with blaming(str(model), Exception):
        costs = node_costs(model, feeds, _options())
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
    times: dict[str, list[float]] = {name: [] for name in sessions}
    for name, session in [*sessions.items()] * _ROUNDS:
        times[name] += time_calls(functools.partial(session.run, None, feeds), seconds / _ROUNDS)
    medians = {name: statistics.median(each) for name, each in times.items()}
    print(f"{f'on {get_num_threads()} thread(s)':20}{'time':>13}{'speed':>9}{'error':>10}")
    for name, time in medians.items():
        versus = f"{medians[_PLAIN] / time:8.2f}x{errors[name]:10.1e}" if name != _PLAIN else ""
        print(f"{name:20}{1e3 * time:10.4g} ms{versus}")


def _options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    options.log_severity_level = 4  # what it would log as an error, it also raises
    return options


def _describe(placement: NodePlacement, cost: NodeCost | None) -> str:
    share = f"{cost.share:.0%} of the time" if cost else "not run on these inputs"
    if placement.node.operator == OPERATOR:  # which the profile does not cover
        return str(placement)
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


def _read_inputs(path: Path, graph: onnx.GraphProto) -> Feeds:
    """Arrays are cast to the model's types where their kind allows, as float64 is to float32."""
    with path.open("rb") as file, blaming(f"{path}: expected arrays in .npz format", Exception):
        feeds = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
    required, types = [entry.name for entry in _required(graph)], {i.name: i for i in graph.input}
    if not set(required) <= feeds.keys() <= types.keys():
        raise ValueError(f"{path}: expected arrays named {required}, found {list(feeds)}")
    for name, array in feeds.items():
        with contextlib.suppress(TypeError, ValueError):  # ONNX Runtime will name the right type
            dtype = numpy_dtype(types[name].type.tensor_type.elem_type)
            feeds[name] = np.asarray(array).astype(dtype, casting="same_kind")
    return feeds


def _make_up_inputs(
    graph: onnx.GraphProto,
    widths: Collection[int],
    run: Callable[[Feeds], object],
    observe: Callable[[Iterable[Feeds]], Runs],
) -> Feeds:
    """Of the guesses that `run` takes, the one on which `observe` finds the nodes to take the most
    steps. Names mean nothing. `widths` are the sizes that an open axis may have to be."""
    entries, failures = _required(graph), list[ValueError]()
    for entry in entries:
        if not entry.type.tensor_type.HasField("shape"):
            raise ValueError(f"expected inputs with shapes, found {entry.name!r} ({_WAY_OUT})")
    rows = [entry.name for entry in entries if _is_one_for_each_row(entry)][:_MOST]

    def made_up(guess: _Guess) -> Feeds:
        generator = np.random.default_rng(0)
        return {entry.name: _made_up(entry, guess, generator) for entry in entries}

    def runs(guess: _Guess) -> bool:
        if len(failures) < _MOST_FAILURES:
            try:
                run(made_up(guess))
                return True
            except ValueError as error:
                failures.append(error)
        return False

    def best_of(guesses: list[_Guess]) -> tuple[tuple[int, int], _Guess]:
        """With the steps that ran, and those that x had. Of equals, the first."""
        seen = [costs.values() for _, costs in observe(map(made_up, guesses))]
        steps = [(sum(n.longest for n in nodes), sum(n.steps for n in nodes)) for nodes in seen]
        return max(zip(steps, guesses, strict=True), key=lambda pair: pair[0])

    kept: list[_Guess] = []
    for count in range(_MOST_WIDTHS + 1):
        for tries in _guesses(entries, widths, count, rows):
            kept += itertools.islice(filter(runs, tries), 1)
        if kept:
            steps, guess = best_of(kept)
            if count or steps[1] >= _MANY_STEPS:  # or else the long axis may be a width
                break
    if not kept:
        unsure = [
            f"{e.name!r} ({', '.join('?' if _open([a]) else str(a) for a in _axes(e))})"
            for e in [entry for entry in entries if _open(_axes(entry))] or entries
        ]
        raise ValueError(f"no guess at {', '.join(unsure)} would run ({_WAY_OUT}): {failures[0]}")
    for name in rows:  # it may hold lengths, which are then the size of some axis
        sizes = sorted({size for array in made_up(guess).values() for size in array.shape} - {1})
        fills = ((guess[0], guess[1] | {name: size}) for size in sizes)
        if steps[0] < steps[1] or steps[1] < _MANY_STEPS:
            steps, guess = best_of([guess, *filter(runs, fills)])
    return made_up(guess)


def _guesses(
    entries: list[onnx.ValueInfoProto], widths: Collection[int], count: int, rows: list[str]
) -> Iterator[list[_Guess]]:
    """For each choice of `count` widths and of the axes that are time, the guesses to try in turn.
    Inputs may each have a name of their own for time, but then have it in the same position."""
    shapes = [_axes(entry) for entry in entries]
    axes = _open([*(a for shape in shapes for a in shape[-1:]), *itertools.chain(*shapes)])
    times: list[Sequence[_Axis]] = [[], *([axis] for axis in axes)]
    for column in map(_open, itertools.zip_longest(*shapes, fillvalue=1)):
        times += [column, *itertools.combinations(column, 2)]
    fills = dict.fromkeys([(), *((name,) for name in rows), tuple(rows)])
    for wide in itertools.combinations(axes, count):
        for sizes in itertools.product(widths, repeat=count):
            fixed = dict(zip(wide, sizes, strict=True))
            for time in dict.fromkeys(tuple(t) for t in times if fixed.keys().isdisjoint(t)):
                yield [
                    (dict.fromkeys(time, length) | fixed, dict.fromkeys(names, length))
                    for length in _LENGTHS[: None if time else 1]
                    for names in fills
                ]


def _open(axes: Iterable[int | _Axis]) -> list[_Axis]:
    return list(dict.fromkeys(axis for axis in axes if not isinstance(axis, int)))[:_MOST]


def _required(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    stored = {tensor.name for tensor in graph.initializer}
    return [entry for entry in graph.input if entry.name not in stored]


def _axes(entry: onnx.ValueInfoProto) -> list[int | _Axis]:
    return [
        dim.dim_value if dim.dim_value > 0 else dim.dim_param or (entry.name, position)
        for position, dim in enumerate(entry.type.tensor_type.shape.dim)
    ]


def _is_one_for_each_row(entry: onnx.ValueInfoProto) -> bool:
    is_flag = entry.type.tensor_type.elem_type == onnx.TensorProto.BOOL
    return not is_flag and all(axis == 1 for axis in _axes(entry)[1:])


def _made_up(
    entry: onnx.ValueInfoProto, guess: _Guess, generator: np.random.Generator
) -> np.ndarray:
    sizes, values = guess
    shape = [a if isinstance(a, int) else sizes.get(a, 1) for a in _axes(entry)]
    with blaming(f"input {entry.name!r}", ValueError, MemoryError):
        dtype = numpy_dtype(entry.type.tensor_type.elem_type)
        memory.require("its data", 16 * math.prod(shape))
    if dtype.kind in "biu" or entry.name in values or math.prod(shape) == 1:
        return np.full(shape, values.get(entry.name, 1)).astype(dtype)
    return generator.uniform(-1, 1, shape).astype(dtype)
