"""The Python objects that a step can reach. What it does to them is seen, and can be undone."""

import collections
import ctypes
import dis
import functools
import gc
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator, Set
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
_REFLECTION = {"getattr", "attrgetter", "methodcaller", "vars", "globals", "__dict__"}
_LIBRARIES = "torch", "numpy", "rnnprims", "logging", "threading", "abc", "typing", "enum", "sys"
_BOUND = "__self__", "__func__", "fget", "fset", "func", "args", "keywords"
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
    "": (torch.Tensor, str, int, float, types.NoneType),
    "module": types.ModuleType,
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
def _names_in(code: types.CodeType) -> tuple[set[str], set[str]]:
    """All, and those of globals. Strings count where they may be names, as in `globals()["n"]`."""
    names = {*code.co_names}
    of_globals = {each.argval for each in dis.get_instructions(code) if "GLOBAL" in each.opname}
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            inner = _names_in(each)
            names, of_globals = names | inner[0], of_globals | inner[1]
        elif isinstance(each, str) and not _REFLECTION.isdisjoint(code.co_names):
            names, of_globals = names | {each}, of_globals | {each}
    return names, of_globals


@functools.lru_cache(1024)
def _is_special(name: object) -> bool:
    return str(name).startswith("__") and name not in _IDLE


@functools.lru_cache(1024)
def _users_classes(kind: type) -> list[tuple[type, bool]]:
    """It and its bases, each with whether it extends a library's class other than `Module`."""
    theirs = {base for base in kind.__mro__ if _is_library(base.__module__)}
    ours = [base for base in kind.__mro__[:-1] if base not in theirs]
    return [(base, bool(theirs - {torch.nn.Module})) for base in ours]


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
    """Holds back each attribute until some code that is reached has its name. Code that may compute
    names *opens* all but those of modules."""

    def __init__(self, pending: list[Any], slots: list[_Slot], is_open: bool) -> None:
        self._pending, self._slots, self._is_open = pending, slots, is_open
        self._names, self._modules = {*_IMPLIED}, list[dict[str, Any]]()
        self._held: dict[str, list[Any]] = collections.defaultdict(list)
        self.scopes: dict[int, tuple[dict[str, Any], int]] = {}  # of globals, each with its length

    def offer(self, attributes: Any) -> None:
        for name, value in attributes.items():
            is_named = self._is_open or name in self._names or _is_special(name)
            (self._pending if is_named else self._held[name]).append(value)

    def offer_module(self, scope: dict[str, Any]) -> None:
        self._modules.append(scope)
        self.follow_globals(scope, self._names)

    def follow_globals(self, scope: dict[str, Any], names: Set[str]) -> None:
        self.scopes[id(scope)] = scope, len(scope)
        for name in scope.keys() & names:
            self._slots.append((scope, name, value := scope[name]))
            self._pending.append(value)

    def release(self, names: Set[str]) -> None:
        self._names |= (names := names - self._names)
        self._is_open = self._is_open or not names.isdisjoint(_REFLECTION)
        for name in [*self._held] if self._is_open else self._held.keys() & names:
            self._pending += self._held.pop(name)
        for scope in self._modules:
            self.follow_globals(scope, names)


class Surroundings:
    """As they are now. With a `limit` of `NEAR`, classes lead only to what the code can name. So do
    all objects where they pass the limit, as through a trainer to its data."""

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
        self._dicts: list[tuple[Any, Any, dict[Any, Any]]] = []  # owner, items, and their copy
        self._lists: list[tuple[Any, list[Any]]] = []
        self._empty: list[Any] = []
        self._slots: list[_Slot] = []  # cells and globals
        self._opaque: list[Any] = []
        self._classes: set[type] = set()
        pending, seen, is_by_name = [step], set(), limit == _MOST
        self._named = named = _Attributes(pending, self._slots, is_open=limit == FAR)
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
                self._dicts.append((value, value, dict(value)))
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
                if is_by_name and own is not None:
                    self._dicts.append((own, own, dict(own)))
                    named.offer(own)
                else:
                    pending.append(own)
                pending += self._watch_class(type(value))
            else:
                pending += self._watch_code(role, value)
        return None

    def _watch_code(self, role: str, value: Any) -> list[Any]:
        """Gives what a method, a module, a class or a function leads to."""
        if role == "bound":
            return [getattr(value, name, None) for name in _BOUND]
        if _is_library(value.__name__ if role == "module" else value.__module__):
            return []
        if role == "module":
            self._named.offer_module(vars(value))
            return []
        if role == "class":  # the step may make one
            return [*self._watch_class(value), value.__new__, value.__init__]
        names, of_globals = _names_in(value.__code__)
        self._named.release(names)
        self._named.follow_globals(value.__globals__, of_globals)
        cells = zip(value.__closure__ or (), value.__code__.co_freevars, strict=True)
        self._slots += (slots := [(cell, name, _content(cell)) for cell, name in cells])
        others = value.__defaults__, value.__kwdefaults__, value.__dict__
        return [*others, *[slot[2] for slot in slots]]

    def _watch_class(self, kind: type) -> list[Any]:
        """With its bases. Gives the attributes that a library may call by names of its own."""
        found: list[Any] = []
        for base, extends_library in _users_classes(kind):
            if base not in self._classes:
                self._classes.add(base)
                self._dicts.append((base, vars(base), attributes := vars(base).copy()))
                self._named.offer(attributes)
                if extends_library:
                    found += [each for name, each in attributes.items() if name not in _IDLE]
        return found

    def _opaque_states(self) -> list[object]:
        shared = _global_memory(_PYTHONS_GENERATOR), _global_memory(_numpys_generator())
        return [shared[0].raw, shared[1].raw, *map(_state_of, self._opaque)]

    def changes(self) -> list[Change]:
        found = [
            Change(name, owner, name, old, new)
            for owner, name, old in self._slots
            if (new := _item(owner, name)) is not old
        ]
        for scope, count in self._named.scopes.values():
            for name in [*scope][count:] if len(scope) > count else ():
                if not (_is_special(name) or isinstance(scope[name], types.ModuleType)):
                    found.append(Change(name, scope, name, _MISSING, scope[name]))
        for owner, now, copy in self._dicts:
            if len(now) != len(copy) or not all(map(operator.is_, now.values(), copy.values())):
                pairs = ((k, copy.get(k, _MISSING), now.get(k, _MISSING)) for k in {**copy, **now})
                found += [
                    Change(str(k), owner, k, old, new) for k, old, new in pairs if old is not new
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
    return _content(owner) if type(owner) is types.CellType else owner.get(name, _MISSING)


def assign(owner: Any, key: Any, value: object) -> None:
    if isinstance(owner, type | types.CellType):
        name = key if isinstance(owner, type) else "cell_contents"
        delattr(owner, name) if value is _MISSING else setattr(owner, name, value)
    elif value is _MISSING:
        del owner[key]
    else:
        owner[key] = value
