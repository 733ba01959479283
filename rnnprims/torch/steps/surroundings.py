"""The Python objects that a step can reach. What it does to them is seen, and can be undone."""

import collections
import ctypes
import functools
import gc
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from rnnprims.torch.steps.refusal import Line, Refusal, is_users, users_lines

# How many items are looked at: at each call, at a recording, and where only names are followed.
NEAR, FAR, _MOST = 4_000, 100_000, 1_000_000
_ITEM = 64  # bytes of an array that count as one
# The attributes that PyTorch uses, and the special ones that a step has no call for.
_IMPLIED = "forward", "backward", "setup_context", *vars(torch.nn.Module())
_IDLE = "__init__", "__new__", "__getstate__", "__setstate__", "__repr__", "__dict__"
_REFLECTION = {"getattr", "attrgetter", "methodcaller", "vars", "__dict__"}
_LIBRARIES = "torch", "numpy", "rnnprims", "logging", "threading", "abc", "typing", "enum"
_BOUND = "__self__", "__func__", "fget", "fset", "func", "args", "keywords"
_CODE = "class", "function", "bound"
_MISSING = object()

_Slot = tuple[Any, str, Any]  # an owner, a name and its value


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
    "bound": (
        types.MethodType,
        types.BuiltinMethodType,
        functools.partial,
        property,
        staticmethod,
        classmethod,
    ),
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
        return value.flags.writeable and value.tobytes()
    if isinstance(value, types.GeneratorType) and (frame := value.gi_frame):
        return frame.f_lasti, *map(id, frame.f_locals.values())
    return _memory(getattr(value, "_bit_generator", value)).raw


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class _Attributes:
    """Holds back each attribute until some code that is reached has its name."""

    def __init__(self, pending: list[Any]) -> None:
        self._pending, self._names, self._is_open = pending, {*_IMPLIED}, False
        self._held: dict[str, list[Any]] = collections.defaultdict(list)

    def offer(self, attributes: Any) -> None:
        for name, value in attributes.items():
            is_special = str(name).startswith("__") and name not in _IDLE
            is_named = self._is_open or is_special or name in self._names
            (self._pending if is_named else self._held[name]).append(value)

    def release(self, names: Any) -> None:
        self._names.update(names)
        self._is_open = not self._names.isdisjoint(_REFLECTION)
        for name in [*self._held] if self._is_open else names:
            self._pending += self._held.pop(name, ())


def _parts(role: str, value: Any, found: list[_Slot], named: _Attributes | None) -> list[Any]:
    """What a class, a function or a method leads to. Its slots are added to `found`."""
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
    found += slots
    if named and role == "class":
        named.offer(vars(value))
        return [*others]
    if named:
        named.release(names)
    return [*others, *[slot[2] for slot in slots]]


@functools.lru_cache(256)
def _variables_of(kind: type) -> dict[tuple[int, str], tuple[Any, str]]:
    """The owner and the name of each attribute of a class that is not code, and of each such global
    or cell of the code that it leads to."""
    pending, seen, slots = [kind], set(), list[_Slot]()
    for value in pending:  # which grows
        if (role := _role_of(type(value))) in _CODE and id(value) not in seen:
            seen.add(id(value))
            pending += _parts(role, value, slots, None)
    return {
        (id(owner), name): (owner, name)
        for owner, name, value in slots
        if _role_of(type(value)) not in _CODE
        and not (str(name).startswith("__") or isinstance(value, types.ModuleType))
    }


class Surroundings:
    """As they are now. With a `limit` of `NEAR`, the user's classes bring only their variables, and
    not all that those reach. Where they pass the limit, as through a trainer to its data, they are
    only what the code can name."""

    def __init__(self, step: Any, limit: int) -> None:
        if self._search(step, limit) and (kind := self._search(step, _MOST)):
            raise Refusal(
                f"can reach over {_MOST:,} of Python's objects, here in a {kind.__name__}, which "
                "are too many to search for state outside the carry",
                "Hold such data in tensors, or let the step close over only what it uses",
            )
        self._states = self._opaque_states()

    def _search(self, step: Any, limit: int) -> type | None:
        """Gives the type of the object at which it passed the limit, if it did."""
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []  # each with its copy
        self._lists: list[tuple[Any, list[Any]]] = []
        self._empty: list[Any] = []
        self._slots: list[_Slot] = []  # cells, globals and attributes of classes
        self._opaque: list[Any] = []
        pending, seen, has_classes, kinds = [step], set(), limit != NEAR, set()
        named = _Attributes(pending) if limit == _MOST else None
        for value in pending:  # which grows
            if not (role := _role_of(type(value))):
                continue
            if (is_sized := role in ("dict", "list", "tuple")) and not value:
                self._empty.append(value)
                continue
            if id(value) in seen:
                continue
            seen.add(id(value))
            if role == "opaque" and isinstance(value, np.ndarray) and value.flags.writeable:
                limit -= value.nbytes // _ITEM
            if len(pending) + (is_sized and len(value)) > limit:
                return type(value)
            if role == "dict":
                self._dicts.append((value, dict(value)))
                pending += value.values()
            elif role == "list":
                self._lists.append((value, list(value)))
                pending += value
            elif role == "tuple":
                pending += value
            elif role in ("object", "opaque"):
                if role == "opaque":
                    self._opaque.append(value)
                    pending += gc.get_referents(value) if hasattr(value, "__slots__") else ()
                own = getattr(value, "__dict__", None)
                if named and own is not None:
                    self._dicts.append((own, dict(own)))
                    named.offer(own)
                pending += None if named else own, type(value) if has_classes else None
                kinds.add(type(value))
            else:
                pending += _parts(role, value, self._slots, named)
        if not has_classes:
            self._watch_variables(kinds, seen)
        return None

    def _watch_variables(self, kinds: set[type], seen: set[int]) -> None:
        """With their lists and dicts, up to `NEAR` items in all, but not the objects in those."""
        variables = {key: each for kind in kinds for key, each in _variables_of(kind).items()}
        slots = [(owner, name, _item(owner, name)) for owner, name in variables.values()]
        self._slots += slots
        pending = [slot[2] for slot in slots]
        for value in pending:  # which grows
            if not (role := _role_of(type(value))) or id(value) in seen:
                continue
            seen.add(id(value))
            if role == "dict" and len(pending) + len(value) <= NEAR:
                self._dicts.append((value, dict(value)))
                pending += value.values()
            elif role == "list" and len(pending) + len(value) <= NEAR:
                self._lists.append((value, list(value)))
                pending += value
            elif role == "opaque" and not isinstance(value, np.ndarray):
                self._opaque.append(value)

    def _opaque_states(self) -> list[object]:
        shared = _global_memory(_PYTHONS_GENERATOR), _global_memory(_numpys_generator())
        return [shared[0].raw, shared[1].raw, *map(_state_of, self._opaque)]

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
        if any(self._empty):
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
        for now, items in self._lists + [(each, []) for each in self._empty]:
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


def _item(owner: Any, name: str) -> Any:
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
