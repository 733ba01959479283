"""Checks of options and types. Each returns the clean value, or raises an error that names it."""

import dataclasses
import math
import numbers
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

_OWN_PACKAGES = ("rnnprims", "dataclasses")  # whose frames are not the user's


def instance(name: str, value: object, kind: Any, expected: str) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{name}: expected {expected}, found {type(value).__name__}")
    return value


def integer(name: str, value: object, minimum: int, maximum: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name}: expected an integer, found {value!r}")
    if not minimum <= int(value) <= maximum:
        raise ValueError(f"{name}: expected {minimum} to {maximum}, found {value}")
    return int(value)


def real(name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name}: expected a number, found {value!r}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not (math.isfinite(number) and minimum <= number <= maximum):
        raise ValueError(
            f"{name}: expected a finite number from {minimum} to {maximum}, found {value}"
        )
    return number


def or_off(name: str, value: object, check: Callable[..., float]) -> float | None:
    """A positive `integer` or `real`, or None. None and 0 both mean off."""
    return None if value is None else check(name, value, 0) or None


def flag(name: str, value: object) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name}: expected True or False, found {value!r}")
    return bool(value)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}: expected one of {', '.join(choices)}; found {value!r}")
    return value


def position(name: str, value: object, names: Sequence[object], labels: Sequence[str]) -> int:
    """The index of the one entry that `value` names or numbers. None will do if there is only one.
    The error lists the `labels`."""
    matches = [i for i, entry in enumerate(names) if value is None or value in (i, entry)]
    if len(matches) != 1:
        shared = ", which several share" if matches and value is not None else ""
        listing = "".join(f"\n  {i}: {label}" for i, label in enumerate(labels))
        raise ValueError(
            f"{name}: expected one of these by name or position, found {value!r}{shared}{listing}"
        )
    return matches[0]


def dtype_name(name: str, value: object, choices: Collection[str]) -> str:
    """Accepts a dtype's name, a NumPy dtype or a NumPy scalar type."""
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        value = np.dtype(value).name
    return choice(name, value, choices)


def warn_if_made_by_user(message: str) -> None:
    """Warns at the user's line if the user called a constructor, directly or through ours.

    It is silent for what we rebuild ourselves, as on loading, unpickling or a change of dtype.
    """
    frame: Any = sys._getframe(1)
    level = 2
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _OWN_PACKAGES:
        if frame.f_code.co_name not in ("__init__", "__post_init__"):
            return
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def checked(default: object, check: Callable[..., object], *limits: object) -> Any:
    """A dataclass's field, whose clean value is `check(name, value, *limits)`."""
    return dataclasses.field(default=default, metadata={"check": (check, *limits)})


class Checked:
    """A base for a frozen dataclass with such fields."""

    def __post_init__(self) -> None:
        """A subclass that gives a field another default keeps its check."""
        bases = filter(dataclasses.is_dataclass, type(self).__mro__)
        declared = (field for base in bases for field in dataclasses.fields(base))
        checks = {f.name: f.metadata["check"] for f in declared if "check" in f.metadata}
        for name, (check, *limits) in checks.items():
            object.__setattr__(self, name, check(name, getattr(self, name), *limits))


def settle(frozen: object, **fields: object) -> None:
    """Stores checked values in a frozen dataclass."""
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)
