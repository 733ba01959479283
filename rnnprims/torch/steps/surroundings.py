"""The Python objects that a step can reach. What it does to them is seen, and can be undone."""

import collections
import ctypes
import functools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from rnnprims.torch.steps.refusal import Line, is_users, users_lines

NEAR, FAR = 4_000, 100_000  # objects that are looked at, the nearest first
_LARGE = 1_000  # items, beyond which only a container's length is compared
_LIBRARIES = "torch", "numpy", "rnnprims", "logging", "threading", "abc", "typing", "enum"
_BOUND = "__self__", "__func__", "func", "args", "keywords"
_MISSING = object()


class Change(NamedTuple):
    """If `owner` is None, it was not just one item that got another value."""

    name: str
    owner: Any = None
    key: Any = None
    old: Any = None
    new: Any = None


_ROLES: dict[str, Any] = {
    "": (torch.Tensor, types.ModuleType, str, int, float, types.NoneType),
    "dict": dict,
    "list": (list, set, collections.deque),
    "tuple": tuple,
    "function": types.FunctionType,
    "bound": (types.MethodType, types.BuiltinMethodType, functools.partial),
    "class": type,
    "opaque": (np.ndarray, np.random.Generator, np.random.RandomState, random.Random, Iterator),
}


def _role(kind: Any) -> str:
    for role in (role for role, kinds in _ROLES.items() if issubclass(kind, kinds)):
        return role
    if _is_library(kind.__module__) and not issubclass(kind, torch.nn.Module):
        return ""
    return "opaque" if getattr(kind, "__slots__", None) else "object"


_role_of: Any = functools.lru_cache(1024)(_role)


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return tuple({*code.co_names, *chain.from_iterable(inner)})


def _memory(value: Any) -> Any:
    """The object's own bytes, where iterators, slots and generators of random numbers have their
    state. Reading them takes a tenth of the time of `getstate`."""
    size = type(value).__basicsize__ - object.__basicsize__
    return (ctypes.c_char * size).from_address(id(value) + object.__basicsize__)


_global_memory = functools.lru_cache(2)(_memory)
_PYTHONS_GENERATOR = random.random.__self__  # type: ignore[attr-defined]
_numpys_generator = np.random.get_bit_generator  # type: ignore[attr-defined]


def _state_of(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return value.flat[:_LARGE].tobytes()
    if isinstance(value, types.GeneratorType) and (frame := value.gi_frame):
        return frame.f_lasti, *map(id, frame.f_locals.values())
    return _memory(getattr(value, "_bit_generator", value)).raw


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class Surroundings:
    """As they are now. With a `limit` of `FAR`, they include the user's classes."""

    def __init__(self, step: Any, limit: int) -> None:
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []  # each with its copy
        self._lists: list[tuple[Any, list[Any]]] = []
        self._sized: list[Any] = []
        self._slots: list[tuple[Any, str, Any]] = []  # cells, globals and attributes of classes
        self._opaque: list[Any] = []
        pending, seen = [step], set()
        for value in pending:  # which grows
            if not (role := _role_of(type(value))):
                continue
            if role in ("dict", "list") and not 0 < len(value) < _LARGE:
                self._sized.append(value)
                continue
            if id(value) in seen:
                continue
            seen.add(id(value))
            if len(pending) > limit:
                break
            if role == "object":
                pending += getattr(value, "__dict__", None), type(value) if limit == FAR else None
            elif role == "dict":
                self._dicts.append((value, dict(value)))
                pending += value.values()
            elif role == "list":
                self._lists.append((value, list(value)))
                pending += value
            elif role == "tuple":
                pending += value[:_LARGE]
            elif role == "opaque":
                self._opaque.append(value)
                pending.append(getattr(value, "__dict__", None))
            else:
                pending += self._parts(role, value)
        self._lengths = list(map(len, self._sized))
        self._states = self._opaque_states()

    def _opaque_states(self) -> list[object]:
        shared = _global_memory(_PYTHONS_GENERATOR), _global_memory(_numpys_generator())
        return [shared[0].raw, shared[1].raw, *map(_state_of, self._opaque)]

    def _parts(self, role: str, value: Any) -> list[Any]:
        if role == "bound":
            return [getattr(value, name, None) for name in _BOUND]
        if _is_library(value.__module__):
            return []
        if role == "class":
            slots = [(value, name, each) for name, each in vars(value).items()]
            others = value.__bases__
        else:
            code, scope = value.__code__, value.__globals__
            cells = zip(value.__closure__ or (), code.co_freevars, strict=True)
            slots = [(cell, name, _content(cell)) for cell, name in cells]
            scopes, names = [scope], _names_in(code)
            for scope in scopes:  # and the modules that it names
                for name in filter(scope.__contains__, names):
                    slots.append((scope, name, each := scope[name]))
                    if type(each) is types.ModuleType and scope is scopes[0]:
                        scopes += [vars(each)] * (
                            vars(each) is not scope and not _is_library(each.__name__)
                        )
            others = value.__defaults__, value.__dict__
        self._slots += slots
        return [*others, *[slot[2] for slot in slots]]

    def changes(self) -> list[Change]:
        found = [
            Change(name, owner, name, old, new)
            for owner, name, old in self._slots
            if (new := _item(owner, name)) is not old
        ]
        for now, copy in self._dicts:
            if len(now) != len(copy) or not all(map(operator.is_, now.values(), copy.values())):
                pairs = ((k, copy.get(k, _MISSING), now.get(k, _MISSING)) for k in copy | now)
                found += [
                    Change(str(k), now, k, old, new) for k, old, new in pairs if old is not new
                ]
        for now, items in self._lists:
            if len(now) != len(items):
                found.append(Change(f"a {type(now).__name__}"))
            elif not all(map(operator.is_, now, items)):
                owner = now if isinstance(now, list) else None
                changed = enumerate(zip(items, now, strict=True))
                found += [Change("a list", owner, i, a, b) for i, (a, b) in changed if a is not b]
        if list(map(len, self._sized)) != self._lengths:
            found.append(Change("a list, a set or a dict"))
        if self._opaque_states() != self._states:
            found.append(Change("an iterator, a slot, an array or a generator of random numbers"))
        # Equal numbers and strings need not be one object.
        return [c for c in found if not (type(c.old) in (int, float, str) and _equal(c.old, c.new))]

    def restore(self) -> None:
        """Arrays, iterators and generators of random numbers stay as they are."""
        for change in self.changes():
            if change.owner is not None:
                assign(change.owner, change.key, change.old)
        emptied: list[Any] = [
            (each, []) for each, n in zip(self._sized, self._lengths, strict=True) if not n
        ]
        for now, items in self._lists + emptied:
            if len(now) != len(items):
                now.clear()
                (now.update if isinstance(now, set | dict) else now.extend)(items)

    def culprit(self, run: Callable[[], object], name: str) -> list[Line]:
        """Runs the step line by line, to find the one that makes the change of this name."""
        lines: list[Line] = []
        is_found = False

        def follow(frame: types.FrameType, event: str, argument: object) -> Any:
            nonlocal is_found
            if is_found or not is_users(frame.f_code.co_filename):
                return None
            if not (is_found := any(change.name == name for change in self.changes())):
                lines[:] = users_lines(frame.f_back if event == "return" else frame)
            return follow

        previous = sys.gettrace()
        sys.settrace(follow)
        try:
            run()
        finally:
            sys.settrace(previous)
        return lines


def _equal(old: object, new: object) -> bool:
    return type(old) is type(new) and old == new


def _item(owner: Any, name: str) -> object:
    if type(owner) is types.CellType:
        return _content(owner)
    return (owner if type(owner) is dict else vars(owner)).get(name, _MISSING)


def assign(owner: Any, key: Any, value: object) -> None:
    if isinstance(owner, type | types.CellType):
        name = key if isinstance(owner, type) else "cell_contents"
        delattr(owner, name) if value is _MISSING else setattr(owner, name, value)
    elif value is _MISSING:
        del owner[key]
    else:
        owner[key] = value
