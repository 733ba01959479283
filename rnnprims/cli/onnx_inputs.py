"""Inputs for a whole ONNX model: read from a .npz file, or made up from their declared types."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx

from rnnprims.cli.onnx_profile import Feeds, NodeCost
from rnnprims.onnx.model import blaming, numpy_dtype
from rnnprims.runtime import memory

_Axis: TypeAlias = str | tuple[str, int]  # by its own name, or else by its input and position

_LENGTHS = (100, 256, 512)  # the longer ones are what models of audio frames take
_MOST = 8  # open axes, and inputs that may be lengths
_MOST_WIDTHS = 2
_MOST_FAILURES = 5000
_MANY_STEPS = 12  # what is left of 100 after a model has subsampled it
_WAY_OUT = "give them with --input X.npz"


class _Guess(NamedTuple):
    sizes: dict[_Axis, int]  # other open axes are 1
    values: dict[
        str, int
    ]  # of inputs. Other integers and single numbers are 1, and the rest random


def read_inputs(path: Path, graph: onnx.GraphProto) -> Feeds:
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


def make_up_inputs(
    graph: onnx.GraphProto,
    widths: Collection[int],
    run: Callable[[Feeds], object],
    observe: Callable[[Iterable[Feeds]], list[dict[int, NodeCost]]],
) -> Feeds:
    """Of the guesses that `run` takes, the one on which `observe` finds the nodes to take the most
    steps. Names mean nothing. `widths` are the sizes that an open axis may have to be."""
    entries, failures = _required(graph), []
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
        seen = [costs.values() for costs in observe(map(made_up, guesses))]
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
        tries = (guess._replace(values=guess.values | {name: size}) for size in sizes)
        if steps[0] < steps[1] or steps[1] < _MANY_STEPS:
            steps, guess = best_of([guess, *filter(runs, tries)])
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
                    _Guess(dict.fromkeys(time, length) | fixed, dict.fromkeys(names, length))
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
    shape = [a if isinstance(a, int) else guess.sizes.get(a, 1) for a in _axes(entry)]
    with blaming(f"input {entry.name!r}", ValueError, MemoryError):
        dtype = numpy_dtype(entry.type.tensor_type.elem_type)
        memory.require("its data", 16 * math.prod(shape))
    if dtype.kind in "biu" or entry.name in guess.values or math.prod(shape) == 1:
        return np.full(shape, guess.values.get(entry.name, 1)).astype(dtype)
    return generator.uniform(-1, 1, shape).astype(dtype)
