"""What each of JAX's primitives is in a cell's terms."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rnnprims.cells import functions, stop_gradient, where
from rnnprims.cells.expr import Expr
from rnnprims.cells.functions import Rule, choose, flag
from rnnprims.jax.graph import UnfusedError


def _slice(x: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _broadcast(x: np.ndarray, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _pad(x: np.ndarray, value: np.ndarray, padding_config: Any) -> np.ndarray:
    if any(low < 0 or high < 0 or between for low, high, between in padding_config):
        raise UnfusedError("has negative or interior padding")
    return np.pad(x, [each[:2] for each in padding_config], constant_values=value)


# These only move elements, so they run on the tags. Each takes its primitive's parameters.
SAME = ("copy", "name", "sharding_constraint")
MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(SAME, lambda x, **_: x),
    "broadcast_in_dim": _broadcast,
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "squeeze": lambda x, dimensions: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    "tile": lambda x, reps: np.tile(x, reps),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "pad": _pad,
}


def _integer_power(x: Expr, y: int) -> Expr:
    if not 0 < abs(y) <= 16:
        raise UnfusedError(f"has the exponent {y}, where a cell takes 1 to 16 and their negatives")
    return x**y if y > 0 else 1 / x**-y


def _select(which: Expr, *cases: Expr) -> Expr:
    if len(cases) != 2:
        raise UnfusedError("has more than two cases")
    return choose(which, cases[1], cases[0])


def _clamp(low: Expr, x: Expr, high: Expr) -> Expr:
    """At a bound, nothing has a slope."""
    fixed = stop_gradient
    raised = where(x <= low, where(x < low, low, fixed(low)), x)
    return where(raised >= high, where(raised > high, high, fixed(high)), raised)


_ALIKE = (
    "add sub mul div neg pow sqrt rsqrt exp exp2 expm1 log log1p tanh erf erfc sin cos tan asin "
    "acos atan atan2 sinh cosh asinh atanh sign floor ceil lt le gt ge eq ne"
)
_RENAMED = {
    "add_any": "add", "logistic": "sigmoid", "max": "maximum", "min": "minimum", "rem": "fmod",
    "and": "logical_and", "or": "logical_or", "xor": "logical_xor", "not": "logical_not",
    "stop_gradient": "detach",
}  # fmt: skip


def elementwise(dtype: str) -> dict[str, Rule]:
    """Functions of `Expr`, and of the parameters that bear on the result. Where a function has a
    corner, the gradient is JAX's."""
    shared = functions.elementwise(dtype)

    def rounded(x: Expr, rounding_method: Any) -> Expr:
        away = shared["trunc"](x) + shared["trunc"](2 * shared["frac"](x))
        return shared["round"](x) if rounding_method else where(abs(x) < math.inf, away, x)

    return {
        **{name: shared[name] for name in _ALIKE.split()},
        **{name: shared[other] for name, other in _RENAMED.items()},
        "abs": lambda x: where(x < 0, -x, x + 0),
        "square": lambda x: x * x,
        "is_finite": lambda x: flag(abs(x) < math.inf),
        "convert_element_type": lambda x, new_dtype: (
            functions.truth(x) if new_dtype == np.bool_ else x
        ),
        "integer_pow": _integer_power, "select_n": _select, "clamp": _clamp, "round": rounded,
    }  # fmt: skip


PARAMETERS = ("new_dtype", "y", "rounding_method")  # those that the rules above take
