"""Checks and conversions of array arguments. Each error names the argument."""

from typing import Any

import numpy as np

from rnnprims.runtime import memory


def convert(name: str, value: Any, dtype: np.dtype, shape: Any = None) -> np.ndarray:
    """Any real numbers as an array of `dtype`, copied only if they are not one already."""
    if shape is not None:
        return check(name, convert(name, value, dtype), dtype, shape)
    if type(value) is np.ndarray and value.dtype == dtype:
        return value
    array = as_array(name, value)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise TypeError(f"{name}: expected real numbers, found {array.dtype}")
    memory.require(name, array.size * dtype.itemsize)
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False)


def as_array(name: str, value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):  # np.ma would be an import
        raise TypeError(f"{name}: expected a plain array, found a masked one")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name}: expected a rectangular array: {error}") from None
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name}: expected an array, found {describe(value)}: {error}") from None


def describe(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return type(value).__name__


def check(name: str, value: Any, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """`value`, which must be exactly such an array, in any memory order."""
    if type(value) is not np.ndarray:
        if not isinstance(value, np.ndarray):
            raise TypeError(f"{name}: expected a NumPy array, found {describe(value)}")
        value = as_array(name, value)
    if value.dtype != dtype:
        raise TypeError(f"{name}: expected dtype {dtype}, found {value.dtype}")
    if value.shape != shape:
        raise ValueError(f"{name}: expected shape {shape}, found {value.shape}")
    return value


def integers(name: str, value: Any, low: int, high: int) -> np.ndarray:
    """A new int64 array of whole numbers within [low, high]."""
    array = as_array(name, value)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name}: expected integers, found {array.dtype}")
    memory.require(name, array.size * 8)
    is_float = array.dtype.kind == "f"
    # A copy, so that what is checked is what is used, whatever other threads do. A narrow float
    # would round the bounds.
    array = array.astype(np.promote_types(array.dtype, float) if is_float else array.dtype)
    wrong = ~((array >= low) & (array <= high))
    if is_float:
        wrong |= array != np.floor(array)
    if wrong.any():
        raise ValueError(f"{name}: expected integers from {low} to {high}, found {array[wrong][0]}")
    return array.astype(np.int64, copy=False)
