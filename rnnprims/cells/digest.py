"""Tells whether a cell has the equations that it had when it was stored.

A digest is what one step computes from fixed made-up values, in float64. Those are named as the
author of a cell names them, so a digest depends on neither our graph nor how the equations are
spelled. Files hold digests: the values, and how results are summed, must never change.

Gradients leave their mark on the odd rows. There, a stopped value is that of the row before, and a
custom gradient adds its rule times what its input has gained since that row.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rnnprims.cells import dropout, expr
from rnnprims.cells.evaluation import run_phases, run_stages
from rnnprims.cells.matrix import Phase, is_given
from rnnprims.cells.program import DRAWS, Interface, Origin, Place, Program

_SIZES = 2.0 ** np.arange(-10, 11)[:, None]  # of each row's values
_UNITS = 32  # of a program that has no widths of its own
_EVEN_ROWS = np.arange(len(_SIZES)) // 2 * 2
_TOLERANCE = 1e-6  # so a constant may have been rounded to float32
_NUDGE = 2.0**-48  # more than two platforms' functions differ by

# Those that NumPy has under another name, or not at all.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
    "mean": lambda x: _finite(x).mean(axis=1, keepdims=True),
    "total": lambda x, units: _OPERATIONS["mean"](x) * units,
    "stop": lambda x: (x + 0 * _SIZES)[_EVEN_ROWS],
    "incoming": lambda *_: _SIZES * _made_up("gradient", units=1),
    "custom": lambda x, source, rule, _: x + _finite(rule * (source - _OPERATIONS["stop"](source))),
}


def digest_of(programs: Sequence[Program]) -> list[float]:
    """A number for each size of input."""
    return _summary(programs, 0).tolist()


def has_digest(programs: Sequence[Program], digest: Sequence[float]) -> bool:
    """Where the equations magnify rounding errors, they get that much more room."""
    found, low, high = (_summary(programs, nudge) for nudge in (0, -_NUDGE, _NUDGE))
    room = _TOLERANCE + 100 * (abs(low - found) + abs(high - found))
    return len(digest) == len(found) and bool((abs(found - digest) <= room).all())


def _made_up(name: str, rows: int = len(_SIZES), units: int = _UNITS) -> np.ndarray:
    """(rows, units), from -1 to 1."""
    words = np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * rows * units), "<i2")
    return (words.reshape(rows, units) + 0.5) / 2**15


def _columns(program: Program, name: str, first: int = 0, count: int = 0) -> np.ndarray:
    """Of a made-up value. In a general program, they do not depend on where it is cut."""
    if not program.interface:
        return _made_up(name)
    return _made_up(name, first + count, len(_SIZES))[first:].T


def _finite(values: Any) -> np.ndarray:
    """A made-up state may lie outside a function's domain. That must not spoil the other units."""
    return np.nan_to_num(values + 0 * _SIZES, nan=0.5, posinf=1e30, neginf=-1e30)


def _summary(programs: Sequence[Program], nudge: float) -> np.ndarray:
    terms = []
    for index, program in enumerate(programs):
        with np.errstate(all="ignore"):
            results = _phased(program, nudge) if program.phases else _step(program, nudge, {})
        for number, result in enumerate(results[: None if program.interface else -1]):
            value = np.arcsinh(_finite(result))
            weight = _made_up(f"weight {index} {number}", units=value.shape[1])
            terms.append((value * weight).mean(axis=1))
    return np.mean(terms, axis=0)


def _step(program: Program, nudge: float, known: dict[str, np.ndarray]) -> list[np.ndarray]:
    """The new states and the outputs. `known` has states and inputs that are not made up here."""
    given, products = partial(_given, program, known), partial(_products, program)
    results = run_stages(program, given, products, partial(_compute, program, nudge))
    return [np.concatenate(pieces, 1) for pieces in results]


def _phased(program: Any, nudge: float) -> list[np.ndarray]:
    def run(phase: Phase, x: Any, old: list[Any], inputs: list[Any]) -> list[Any]:
        if phase.sizes:
            return [x, *_shaped_step(program, nudge, phase, old + inputs)]
        known = dict[Any, Any](zip(phase.inputs, inputs, strict=True))
        known |= {f"state {k}": state for k, state in enumerate(old)}
        results = _step(phase.program, nudge, known)
        return results[phase.program.n_states :] + results[: len(old)]

    widths = program.interface.state_sizes
    states = [_SIZES * _columns(program, f"state {k}", 0, n) for k, n in enumerate(widths)]
    y, sides, states = run_phases(program.phases, None, states, lambda name: None, run)
    return [*states, y, *sides]


def _shaped_step(program: Program, nudge: float, phase: Phase, given: list[Any]) -> list[Any]:
    """The outputs and the new states. Every value has all of the phase's elements, flat."""
    whole, matrix, nodes = (len(_SIZES), *phase.sizes), phase.program, dict[expr.Expr, Any]()

    def shape_of(axes: str) -> list[int]:
        return [-1, *(n if a in axes else 1 for a, n in zip("giu", phase.sizes, strict=True))]

    def spread(value: Any) -> np.ndarray:
        return np.broadcast_to(value, whole).reshape(len(_SIZES), -1)

    for node in expr.walk([*matrix.new, *matrix.results]):
        if is_given(node):
            value, shape = given[k := node.payload.number], shape_of(matrix.given[k].axes)
            if value is None:
                origin: Any = phase.inputs[k - len(phase.states)]
                value = _vector(program, origin, math.prod(shape[1:]))
            nodes[node] = spread(value.reshape(shape))
        elif node.op == "inner_sum":
            nodes[node] = spread(_finite(nodes[node.args[0]]).reshape(whole).sum(2, keepdims=True))
        elif node.op == "load":
            nodes[node] = program.scalars[node.payload.number]
        else:
            nodes[node] = _compute(program, nudge, None, node, nodes)
    full = [(nodes[v] + spread(0)).reshape(whole) for v in (*matrix.results, *matrix.new)]
    cuts = [(slice(None), *map(slice, shape_of(axes)[1:])) for axes, _ in matrix.returned]
    return [value[cut].reshape(len(_SIZES), -1) for value, cut in zip(full, cuts, strict=True)]


def _compute(program: Program, nudge: float, stage: Any, node: expr.Expr, nodes: dict) -> Any:
    """Each function's result is scaled by 1 + `nudge`."""
    args = [nodes[arg] for arg in node.args]
    if node.op == "constant":
        return node.payload
    if node.op == "spread":
        return args[0] + np.zeros((len(_SIZES), stage.width or _UNITS))
    if node.op == "load":
        column, site = divmod(node.payload.slot, dropout.MOST_SITES)
        name = f"mask {DRAWS.index(node.payload.buffer)} {site}"
        return abs(_columns(program, name, column, stage.width)) * dropout.threshold(1)
    value = (_OPERATIONS.get(node.op) or getattr(np, node.op))(*args)
    return value * (1 + nudge) if node.op in expr.FUNCTIONS else value


def _products(program: Program, index: int, operand: np.ndarray) -> list[np.ndarray]:
    stage, operand = program.stages[index], _finite(operand)
    if program.interface:
        return [_product(program.interface, operand, o, stage.width) for o in stage.origins]
    gates = program.parts[program.width_part(stage)].gates or ["projection"]
    return [operand @ _made_up(f"matrix {gate}", _UNITS) / 4 for gate in gates]


def _product(interface: Interface, operand: np.ndarray, origin: Origin, width: int) -> np.ndarray:
    """Each row of the matrix is the one before it, shifted. So it takes few numbers."""
    (name, gate, k, unit), depth = origin, operand.shape[1]
    numbers = _made_up(f"matrix {name} {gate}", 1, k + unit + depth + width - 1)[0, k + unit :]
    matrix = np.lib.stride_tricks.sliding_window_view(numbers, width).copy()
    return operand @ matrix / math.sqrt(dict(interface.weights)[name][0])


def _vector(program: Program, origin: Origin, width: int) -> np.ndarray:
    return 2 * _columns(program, f"vector {origin.name} {origin.gate}", origin.unit, width)


def _given(program: Program, known: dict[str, np.ndarray], place: Place) -> Any:
    """What a place holds before the step."""
    (buffer, number, slot), interface = place, program.interface
    if buffer == "scalar":
        return program.scalars[number]
    if buffer == "vector":
        width = program.parts[program.vector_places[number][0]].width
        return _vector(program, program.vector_rows[number], width)
    if buffer == "state":
        array, *run = interface.states[number][:3] if interface else [number]
        if (name := f"state {array}") in known:
            return known[name][:, run[0] : sum(run)]
        return _SIZES * _columns(program, name, *run)
    part = program.parts[number]
    if part.kind in ("x", "side"):
        if interface:
            array, *run = next(link[:3] for link in interface.inputs if link.place == number)
        else:
            array, run = part.kind == "side" and 1 + program.side_parts.index(number), []
        if known.get(name := ("x", *program.side_inputs)[array]) is not None:
            return known[name][:, run[0] : sum(run)]
        values = _columns(program, name, *run)
        return abs(values) if array else _SIZES * values
    bias = part.bias_origins[slot] if part.bias_origins else None
    if not interface:  # an input's row of the bias stands for x W too
        return bias and _SIZES * _made_up(f"bias {bias.gate}")
    start = _vector(program, bias, part.width) if bias else 0
    if part.of_x:
        x = _SIZES * _columns(program, "x", 0, interface.input_size)
        return start + _product(interface, x, part.of_x[slot], part.width)
    return start
