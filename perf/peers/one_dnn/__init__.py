"""oneDNN's own RNN primitives, called through ctypes.

Primitives, weights, scratchpads and inputs are made ready before the clock starts. A call runs the
primitives and returns fresh arrays. Narrow data stays narrow: converting it is not timed.
"""

from collections.abc import Callable, Mapping, Sequence
from ctypes import c_void_p
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np

from perf.peers import Unsupported
from perf.peers.one_dnn import c_api, formats, library
from perf.peers.one_dnn.c_api import Role
from perf.problem import Problem
from perf.shapes import Shape
from perf.timing import Contender

_CELLS = {"lstm": "LSTM", "gru": "linear-before-reset GRU", "rnn": "vanilla RNN"}
_FORMATS = {
    "float32": formats.Float32(),
    "bfloat16": formats.Bfloat16(),
    "int8": formats.StaticInt8(),
}
_LINE_BYTES = 64
_MOST_COPIED_BYTES = 65536  # a smaller y is copied sooner than the primitive is given a new one


def inference(problem: Problem, threads: int, dtype: str = "float32") -> list[Contender]:
    """`dtype` is float32, bfloat16 or int8."""
    shape = problem.shape
    if shape.ragged and (shape.bidirectional or shape.cell == "lstm"):
        spoiled = "the reverse direction" if shape.bidirectional else "the final c"
        raise Unsupported(f"it takes no lengths, and padding changes {spoiled}")
    numbers = _FORMATS[dtype]
    problem = numbers.fit(problem)
    # Plain weights go to other kernels, which may win on small shapes. int8 has none for them.
    packings = (True,) if dtype == "int8" else (True, False)
    forms = []
    with library.setting(threads):
        for stacks, packed in product(_stackings(shape), packings):
            try:
                forms.append(_form(problem, threads, numbers, stacks, packed))
            except c_api.Unimplemented:
                continue
    if not forms:
        raise Unsupported(f"it has no {dtype} {_CELLS[shape.cell]} for this CPU")
    return forms


def _stackings(shape: Shape) -> list[list[range]]:
    """The ways to share the layers out among primitives.

    The layers of one primitive have inputs of one width, and its directions meet only at the top.
    """
    apart = [range(layer, layer + 1) for layer in range(shape.layers)]
    first = int(shape.input_size != shape.hidden_size)
    if shape.bidirectional or shape.ragged or shape.layers - first < 2:
        return [apart]
    return [apart, [*apart[:first], range(first, shape.layers)]]


def _form(
    problem: Problem, threads: int, numbers: formats.Float32, stacks: list[range], packed: bool
) -> Contender:
    shape = problem.shape
    rows = shape.layers * shape.directions, shape.batch, shape.hidden_size
    finals = [_empty(rows, dtype) for dtype in (numbers.data, np.float32)[: shape.n_states]]
    initials = [*map(numbers.encode, problem.states[:1]), *problem.states[1:]]
    sizes = shape.steps, shape.batch, shape.directions * shape.hidden_size
    sequences = [_aligned(numbers.encode(problem.x))]
    runs, kernels = [], []
    for stack in stacks:
        cells = slice(stack.start * shape.directions, stack.stop * shape.directions)
        sequences.append(_empty(sizes, numbers.data))
        data = {Role.X: sequences[-2], Role.Y: sequences[-1]}
        data |= zip((Role.H, Role.C), (_aligned(state[cells]) for state in initials), strict=False)
        data |= zip((Role.FINAL_H, Role.FINAL_C), (state[cells] for state in finals), strict=False)
        plan, memories = _primitive(shape, problem.weights[cells], data, numbers, packed)
        runs.append(c_api.bind(plan, memories))
        kernels.append(c_api.implementation(plan))

    def read(result: Sequence[np.ndarray]) -> list[np.ndarray]:
        y, h, *c = result
        if problem.lengths is None:
            return [numbers.decode(y), numbers.decode(h), *c]
        return _unpad([numbers.decode(s) for s in (*sequences[1:-1], y)], problem.lengths)

    call = _caller(runs, sequences[-1], c_api.mover(memories[Role.Y]), finals)
    words = ["packed" if packed else "plain", *dict.fromkeys(kernels)]
    words += ["stacked"] * (len(stacks) < shape.layers) + ["padded"] * shape.ragged
    return Contender(call, read, partial(library.setting, threads), ", ".join(words))


def _primitive(
    shape: Shape,
    weights: Sequence[Mapping[str, np.ndarray]],
    data: Mapping[Role, np.ndarray],
    numbers: formats.Float32,
    packed: bool,
) -> tuple[c_api.Handle, dict[Role, c_api.Handle]]:
    """The plan and the arguments for some layers. Our order of gates is oneDNN's."""

    def stacked(name: str) -> np.ndarray:
        cells = np.stack([cell[name] for cell in weights])
        return cells.reshape(-1, shape.directions, *cells.shape[1:])

    prepared, settings = numbers.prepare(stacked("layer"), stacked("iter"))
    matrices = dict(zip((Role.LAYER, Role.ITER), prepared, strict=True))
    arrays = {Role.BIAS: _aligned(stacked("bias"))}
    for role, array in data.items():
        is_state = role not in (Role.X, Role.Y)
        arrays[role] = array.reshape(-1, shape.directions, *array.shape[1:]) if is_state else array
    layouts = {role: c_api.describe(a.shape, a.dtype) for role, a in arrays.items()}
    layouts |= {r: c_api.describe(m.shape, numbers.weights, packed) for r, m in matrices.items()}
    plan = c_api.plan_rnn(shape.cell, shape.bidirectional, layouts, settings)
    memories = {role: c_api.wrap(array) for role, array in arrays.items()}
    memories |= {role: c_api.reorder(m, plan, role, settings) for role, m in matrices.items()}
    return plan, memories


def _caller(
    runs: Sequence[Callable[[], int]],
    y: np.ndarray,
    move_y: Callable[[c_void_p], int],
    finals: Sequence[np.ndarray],
) -> Callable[[], list[np.ndarray]]:
    outputs = [y, *finals]

    def copied() -> list[np.ndarray]:
        for run in runs:
            run()
        return [output.copy() for output in outputs]

    def in_place() -> list[np.ndarray]:
        fresh = _empty(y.shape, y.dtype)
        move_y(c_void_p(fresh.ctypes.data))
        for run in runs:
            run()
        return [fresh, *(final.copy() for final in finals)]

    return copied if y.nbytes <= _MOST_COPIED_BYTES else in_place


def _unpad(ys: Sequence[np.ndarray], lengths: np.ndarray) -> list[np.ndarray]:
    """y with zeros past each row's end, and the final h, from the y of every layer."""
    is_real = np.arange(len(ys[-1]))[:, None, None] < lengths[:, None]
    return [ys[-1] * is_real, np.stack([y[lengths - 1, np.arange(len(lengths))] for y in ys])]


def _empty(sizes: Sequence[int], dtype: Any) -> np.ndarray:
    """An array that starts on a cache line, as oneDNN's own memory does."""
    space = np.empty(prod(sizes) * np.dtype(dtype).itemsize + _LINE_BYTES, np.uint8)
    return np.ndarray(sizes, dtype, space, -space.ctypes.data % _LINE_BYTES)


def _aligned(array: np.ndarray) -> np.ndarray:
    copy = _empty(array.shape, array.dtype)
    copy[...] = array
    return copy
