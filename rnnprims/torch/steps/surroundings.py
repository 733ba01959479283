"""What a step does to the Python objects in its `reach` is seen, and can be undone."""

import array
import ctypes
import functools
import operator
import sys
import threading
import time
import types
from collections.abc import Callable, Container
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from rnnprims.torch import context
from rnnprims.torch.steps.reach import (
    GLOBAL_GENERATORS,
    MISSING,
    Reach,
    is_transparent,
    item_of,
    items_of,
    kind_of,
)
from rnnprims.torch.steps.refusal import Line, is_users, users_lines

Result = TypeVar("Result")
_IDLE_SECONDS = 0.1
_GENERATORS = "the global generator of random numbers"
_VALUES = int, float, complex, str, bytes, np.generic, torch.device  # equal ones are the same


class Change(NamedTuple):
    """If `owner` is None, it was not just one item that got another value. A change `is_sure` to be
    the step's if its code shows a way to make it, it holds the step's tensors, or no other thread
    runs."""

    name: str
    owner: Any = None
    key: Any = None
    old: Any = None
    new: Any = None
    is_sure: bool = True
    place: object = None  # tells it from others of its name


def _memory(value: Any) -> Any:
    """The object's own bytes, where iterators and generators of random numbers have their
    state. Reading them takes a tenth of the time of `getstate`."""
    size = type(value).__basicsize__ - object.__basicsize__
    return (ctypes.c_char * size).from_address(id(value) + object.__basicsize__)


_global_memory = functools.lru_cache(3)(_memory)
_numpys_generator = np.random.get_bit_generator  # type: ignore[attr-defined]


def _global_generators() -> list[bytes]:
    every = *GLOBAL_GENERATORS, _numpys_generator()
    return [_global_memory(each).raw for each in every]


def _state_of(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return value.flags.writeable and value.tobytes()
    if isinstance(value, array.array | bytearray):
        return bytes(value)
    if isinstance(value, types.GeneratorType) and (frame := value.gi_frame):
        return frame.f_lasti, *map(id, frame.f_locals.values())
    return _memory(value).raw, _memory(getattr(value, "_bit_generator", value)).raw


class Surroundings:
    """As they are now. A dict is read and written as its built-in class would."""

    def __init__(self, step: Any) -> None:
        self.reach = Reach(step)
        self._step, self._is_alone = step, threading.active_count() == 1
        self._blamed = set[object]()
        self.made: Container[int] = ()  # the ids of the tensors that the step has made since
        self._variables, self._lists, self._states = list[Any](), list[Any](), list[object]()
        self._generators, self._later = _global_generators(), list[Surroundings]()
        self._memories, self._calls_compiled, self._others_draw = list[bytes](), False, False
        self._note()

    def _note(self) -> None:
        """What the reach has gained."""
        reach = self.reach
        self._variables += [(*v, item_of(*v[:2])) for v in reach.variables[len(self._variables) :]]
        self._lists += [(each, [*each]) for each in reach.sequences[len(self._lists) :]]
        self._states += map(_state_of, reach.opaque[len(self._states) :])
        self._memories += (_memory(each).raw for each in reach.compiled[len(self._memories) :])

    @property
    def is_blind(self) -> bool:
        """Whether the step may have used state that cannot be read: it has called a built-in
        function, changed a compiled object's bytes, or can call such an object, which no hook sees.
        So too if it can draw from a generator that other threads draw from."""
        if self._calls_compiled or any(later.is_blind for later in self._later):
            return True
        if self._others_draw and "random" in self.reach.names:
            return True
        return any(
            (callable(each) and not isinstance(each, types.BuiltinFunctionType))
            or _memory(each).raw != old
            for each, old in zip(self.reach.compiled, self._memories, strict=True)
        )

    def again(self) -> "Surroundings":
        """As they are by now. To restore these also restores those."""
        self._later.append(later := Surroundings(self._step))
        later._others_draw = self._others_draw
        return later

    def watch(self, run: Callable[[], Result]) -> Result:
        """Runs the step. What a waiting function can name is noted just before that starts."""
        reach = self.reach
        if not (reach.waiting or reach.compiled):
            return run()

        def notice(frame: types.FrameType, event: str, argument: Any) -> None:
            if event == "c_call":
                self._calls_compiled |= bool(reach.compiled) and not is_transparent(argument)
            elif id(frame.f_code) in reach.waiting:
                try:
                    reach.admit(frame.f_code)
                finally:
                    self._note()

        context.hidden_from_compiler(notice)
        # Only the profiler's hook sees built-in functions, but it is slower. Another's hook stays,
        # unless both are in use.
        is_profiled = not sys.getprofile() and bool(reach.compiled or sys.gettrace())
        hook: Callable[[Any], None] = sys.setprofile if is_profiled else sys.settrace
        previous = None if is_profiled else sys.gettrace()
        hook(notice)
        try:
            return sys.call_tracing(run, ())  # which also works at a debugger's prompt
        finally:
            hook(previous)
            self._calls_compiled |= bool(reach.compiled) and not is_profiled

    def _is_sure(self, place: object, owner: Any, key: Any, home: str | None, new: Any) -> bool:
        if self._is_alone or place in self._blamed or self.reach.may_write(owner, key, home):
            return True
        tensors = (each for each in tree_leaves(new) if isinstance(each, torch.Tensor))
        return any(id(each) in self.made or each.is_meta for each in tensors)

    def _change(self, owner: Any, key: Any, home: str | None, old: Any, new: Any) -> Change:
        name = "a list" if isinstance(owner, list) else str(key)
        place = id(owner) if home is None else (id(owner), key)
        return Change(
            name, owner, key, old, new, self._is_sure(place, owner, key, home, new), place
        )

    def _refilling(self, container: Any) -> Change:
        items = items_of(container) if isinstance(container, dict) else [*container]
        is_sure = self._is_sure(id(container), container, None, None, items)
        return Change(f"a {type(container).__name__}", is_sure=is_sure, place=id(container))

    def changes(self) -> list[Change]:
        found = [
            self._change(owner, name, home, old, new)
            for owner, name, home, old in self._variables
            if (new := item_of(owner, name)) is not old
        ]
        for owner, now, old, home in self.reach.namespaces:
            values = dict.values(now) if isinstance(now, dict) else now.values()
            if len(values) != len(old) or not all(map(operator.is_, [*values], old.values())):
                new = items_of(now)
                pairs = ((key, old.get(key, MISSING), new.get(key, MISSING)) for key in old | new)
                found += [self._change(owner, k, home, a, b) for k, a, b in pairs if a is not b]
        for now, items in self._changed_lists():
            if isinstance(now, list) and len(now) == len(items):
                changed = enumerate(zip(items, now, strict=True))
                found += [self._change(now, i, None, a, b) for i, (a, b) in changed if a is not b]
            else:
                found.append(self._refilling(now))
        if self._has_advanced():
            found.append(Change("an iterator, an array or a generator of random numbers"))
        if not self._others_draw and _global_generators() != self._generators:
            found.append(Change(_GENERATORS, is_sure=self._is_alone, place=_GENERATORS))
        return [each for each in found if each.owner is None or not _is_no_state(each)]

    def _has_advanced(self) -> bool:
        return [*map(_state_of, self.reach.opaque)] != self._states

    def without_others(self, changes: list[Change]) -> list[Change]:
        """Leaves out those that also come while the step does not run. The rest are then sure."""
        others, doubted = set[object](), {change.place for change in changes if not change.is_sure}
        idle, end = Surroundings(self._step) if doubted else self, time.monotonic() + _IDLE_SECONDS
        while doubted - others and time.monotonic() < end:
            time.sleep(_IDLE_SECONDS / 50)
            others.update(change.place for change in idle.changes())
        self._others_draw |= _GENERATORS in others
        own = [change for change in changes if change.is_sure or change.place not in others]
        self._blamed.update(change.place for change in own)
        return own

    def has_lasting_changes(self) -> bool:
        """After `restore`: whether any that remain may be the step's."""
        is_hidden = self.reach.hides_writes
        return any(c.is_sure or (is_hidden and c.place != _GENERATORS) for c in self.changes())

    def _changed_lists(self) -> list[tuple[Any, list[Any]]]:
        """With sets, deques, and dicts that were empty."""
        found: list[Any] = [(now, []) for now in filter(None, self.reach.empty)]
        for now, items in self._lists:
            if len(now) != len(items) or not all(map(operator.is_, [*now], items)):
                found.append((now, items))
        return found

    def restore(self) -> None:
        """What is not sure stays, and so do arrays, iterators with what they hold, and generators
        of random numbers."""
        while self._later:
            self._later.pop().restore()
        private = self.reach.private if self._has_advanced() else ()
        for change in self.changes():
            if change.owner is not None and change.is_sure and id(change.owner) not in private:
                assign(change.owner, change.key, change.old)
        for now, items in self._changed_lists():
            if self._refilling(now).is_sure and id(now) not in private:
                (base := kind_of(type(now)).base).clear(now)
                (base.update if isinstance(now, set | dict) else base.extend)(now, items)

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


def _is_no_state(change: Change) -> bool:
    """To undo an import would break the next one."""
    is_import = change.old is MISSING and isinstance(change.new, types.ModuleType)
    return (
        is_import or change.name == "__warningregistry__" or _is_same_value(change.old, change.new)
    )


def _is_same_value(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple | list):
        return len(old) == len(new) and all(map(_is_same_value, old, new))
    return old is new or (isinstance(old, _VALUES) and bool(old == new))


def assign(owner: Any, key: Any, value: object) -> None:
    if isinstance(owner, dict | list):
        base = kind_of(type(owner)).base
        base.__delitem__(owner, key) if value is MISSING else base.__setitem__(owner, key, value)
    else:
        key = "cell_contents" if isinstance(owner, types.CellType) else key
        delattr(owner, key) if value is MISSING else setattr(owner, key, value)
