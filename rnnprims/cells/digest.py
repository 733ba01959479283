"""Tells whether a cell has the equations that it had when it was stored.

A digest is what one step computes from fixed made-up values, in float64. Those are named as the
author of a cell names them, so a digest depends on neither our graph nor how the equations are
spelled. Files hold digests: the values, and how results are summed, must never change.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rnnprims.cells import dropout, expr
from rnnprims.cells.program import DRAWS, Place, Program

_SIZES = 2.0 ** np.arange(-10, 11)[:, None]  # of each row's values
_UNITS = 32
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
}


def digest_of(programs: Sequence[Program]) -> list[float]:
    """A number for each size of input."""
    return _summary(programs, 0).tolist()


def has_digest(programs: Sequence[Program], digest: Sequence[float]) -> bool:
    """Where the equations magnify rounding errors, they get that much more room."""
    found, low, high = (_summary(programs, nudge) for nudge in (0, -_NUDGE, _NUDGE))
    room = _TOLERANCE + 100 * (abs(low - found) + abs(high - found))
    return len(digest) == len(found) and bool((abs(found - digest) <= room).all())


def _made_up(name: str, rows: int = len(_SIZES)) -> np.ndarray:
    """(rows, units), from -1 to 1."""
    words = np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * rows * _UNITS), "<i2")
    return (words.reshape(rows, _UNITS) + 0.5) / 2**15


def _finite(values: Any) -> np.ndarray:
    """A made-up state may lie outside a function's domain. That must not spoil the other units."""
    return np.nan_to_num(values + np.zeros((1, _UNITS)), nan=0.5, posinf=1e30, neginf=-1e30)


def _summary(programs: Sequence[Program], nudge: float) -> np.ndarray:
    with np.errstate(all="ignore"):
        terms = [
            np.arcsinh(_finite(state)) * _made_up(f"weight {index} {number}")
            for index, program in enumerate(programs)
            for number, state in enumerate(_new_states(program, nudge))
        ]
    return np.mean(terms, axis=(0, 2))


def _new_states(program: Program, nudge: float) -> list[np.ndarray]:
    """Each function's result is scaled by 1 + `nudge`."""
    written: dict[Place, Any] = {}
    for stage in program.stages:
        if stage.target is not None:
            place = Place("state") if stage.operand is None else Place("gates", stage.operand)
            operand = _finite(written[place] if place in written else _given(program, place))
            for slot, gate in enumerate(program.parts[stage.target].gates or ["projection"]):
                product = operand @ _made_up(f"matrix {gate}", _UNITS) / 4
                place = Place("gates", stage.target, slot)
                written[place] = _given(program, place) + product
        values: dict[expr.Expr, Any] = {}
        for node in expr.walk(value for _, value in stage.forward):
            if node.op == "load":
                place = node.payload
                values[node] = written[place] if place in written else _given(program, place)
            elif node.op == "constant":
                values[node] = node.payload
            else:
                operation = _OPERATIONS.get(node.op) or getattr(np, node.op)
                value = operation(*(values[arg] for arg in node.args))
                values[node] = value * (1 + nudge) if node.op in expr.FUNCTIONS else value
        written |= {place: values[value] for place, value in stage.forward}
    return [written[Place("next_state", index)] for index in range(program.n_states)]


def _given(program: Program, place: Place) -> Any:
    """What a place holds before the step."""
    buffer, number, slot = place
    if buffer == "scalar":
        return program.scalars[number]
    if buffer == "vector":
        return 2 * _made_up("vector {} {}".format(*program.vector_rows[number]))
    if buffer == "side":
        return abs(_made_up(program.side_inputs[program.side_parts.index(number)])[:, :1])
    if buffer in DRAWS:
        return abs(_made_up(f"mask {DRAWS.index(buffer)} {slot}")) * dropout.threshold(1)
    if buffer == "state":
        return _SIZES * _made_up(f"state {number}")
    part = program.parts[number]
    if part.kind == "x":
        return _SIZES * _made_up("x")
    bias = part.biases[slot] if part.biases else None  # an input's row of it stands for x W too
    return 0 if bias is None else _SIZES * _made_up(f"bias {bias}")
