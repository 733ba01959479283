"""The Python objects that a step can reach, by the names in its code.

A function that is reached *waits* until a step first runs it, so the search stays out of the rest
of a framework. An attribute is followed once some code that has run has its name. Where code may
compute names, as with `getattr`, so is each attribute that strings can help to name. Code that
takes all of an object's attributes, as with `vars`, *opens* the objects of its own *home*: an
installed package, or else the user's files. PyTorch's and NumPy's code is not followed.
"""

import array
import collections
import contextlib
import dis
import functools
import gc
import inspect
import os
import random
import re
import sys
import sysconfig
import types
import weakref
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

import numpy as np
import torch

from rnnprims.torch import context
from rnnprims.torch.steps.refusal import Refusal

MISSING = object()
# NumPy's keeps a spare normal beside its bit generator.
GLOBAL_GENERATORS = random.random.__self__, np.random.random.__self__  # type: ignore[attr-defined]
_MOST_ITEMS = 1_000_000
_ITEM = 64  # bytes of an array that count as one
_LONGEST_NAME = 100
_USERS = "<user>"
_LIBRARY = "<library>"  # the home of PyTorch's own layers, which are always open
_SHUT = "<shut>"  # that of installed modules, globals and cells, which never are
_LIBRARIES = "torch", "numpy", "rnnprims", "logging", "threading", "abc", "typing", "enum", "sys"
_HEAP_TYPE = 1 << 9  # of a class's flags
_STANDARD = sysconfig.get_path("stdlib")
_BY_NAME = {"getattr", "setattr", "attrgetter", "methodcaller"}
_BY_NAME |= {"__getattr__", "__getattribute__", "__setattr__"}
_OPENERS = {"vars", "globals", "eval", "exec"}
_SETTERS = {"setattr", "delattr", "setitem", "__setattr__", "__setitem__"}
_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop"}
_MUTATORS |= {"popleft", "popitem", "remove", "clear", "discard", "rotate", "sort", "reverse"}
# Compiled modules that keep no state but in the objects that the search reads.
_TRANSPARENT = "builtins math cmath operator itertools functools collections types re sre warnings"
_TRANSPARENT += " weakref thread bisect heapq struct decimal json abc typing"
_SELF_SEEDING = {"default_rng", "RandomState", "Random"}  # from the operating system
# A TorchScript graph sets an attribute, or takes one that is a list or a dict.
_SCRIPT_STATE = re.compile(r"prim::SetAttr|(\[\]|Dict\(.*\)) = prim::GetAttr")
_SPECIAL = "call getattr setattr getitem setitem missing iter next enter exit get set wrapped len"
_SPECIAL += " bool float add radd iadd mul rmul matmul"
# The attributes that Python and PyTorch use, where the step names none.
_IMPLIED = {"forward", *vars(torch.nn.Module()), *(f"__{name}__" for name in _SPECIAL.split())}
_IMPLIED |= {"_name_", "_value_"}  # of an Enum
_IMPLIED.remove("_modules")  # a submodule counts as an attribute
_OF_ALL_MODULES = "children", "modules", "named_children", "named_modules", "get_submodule"
_BOUND = "__self__", "__func__", "fget", "fset", "func", "args", "keywords"
_CONTAINERS = collections.OrderedDict, dict, list, set, collections.deque

_ROLES: dict[str, Any] = {
    "string": str,
    "": (int, float, types.NoneType),
    "tensor": torch.Tensor,
    "container": (*_CONTAINERS, tuple),
    "module": types.ModuleType,
    "function": types.FunctionType,
    "bound": (
        types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, functools.partial,
        types.WrapperDescriptorType, property, staticmethod, classmethod,
    ),
    "script": torch.ScriptMethod,
    "weak": (weakref.ref, *weakref.ProxyTypes),
    "class": type,
    "opaque": (
        np.ndarray, array.array, bytearray, np.random.Generator, np.random.RandomState,
        random.Random, Iterator,
    ),
}  # fmt: skip


@functools.lru_cache(4096)
def _home_of(module: object) -> str:
    if (package := str(module).partition(".")[0]) in _LIBRARIES:
        return _LIBRARY
    file = str(getattr(sys.modules.get(str(module)), "__dict__", {}).get("__file__"))
    is_installed = "-packages" in file or file.startswith(_STANDARD)
    return package if is_installed and package != "__main__" else _USERS


class _Kind(NamedTuple):
    """What a class is to the search. It must not keep the class alive, and with it a parametrised
    module."""

    role: str
    home: str
    base: Any  # of a container: the built-in class, whose methods alone are called
    slots: tuple[str, ...]
    bases: tuple[int, ...]  # the places in its MRO of those that are no library's
    overrides: Set[str]  # the methods that a base of PyTorch's, other than `Module`, may call
    is_compiled: bool  # so its objects may have state that cannot be read


_kinds: dict[int, _Kind] = {}  # by the id of the class


def kind_of(kind: type) -> _Kind:
    if id(kind) not in _kinds:
        _kinds[id(kind)] = _new_kind(kind)
        weakref.finalize(kind, _kinds.pop, id(kind), None)
    return _kinds[id(kind)]


def _is_theirs(kind: type) -> bool:
    """A class of the user's may claim to be of `builtins`, if `exec` has made it."""
    is_built_in = kind.__module__ == "builtins" and not kind.__flags__ & _HEAP_TYPE
    return is_built_in or _home_of(kind.__module__) == _LIBRARY


@functools.lru_cache(4096)
def _is_transparent(module: str) -> bool:
    return module.lstrip("_") in _TRANSPARENT.split() or _home_of(module) == _LIBRARY


def is_transparent(builtin: Any) -> bool:
    """Of a built-in function or method."""
    return _is_transparent(builtin.__module__ or _module_of_method(builtin))


def _module_of_method(method: Any) -> str:
    owner = method.__self__
    bases = (owner if isinstance(owner, type) else type(owner)).__mro__
    return next(
        (base.__module__ for base in bases[::-1] if method.__name__ in vars(base)), "builtins"
    )


def _is_compiled(kind: type) -> bool:
    makes_itself = getattr(vars(kind).get("__new__"), "__self__", None) is kind
    is_of_python = kind.__flags__ & _HEAP_TYPE and not makes_itself
    return not (is_of_python or _is_transparent(kind.__module__))


def _new_kind(kind: type) -> _Kind:
    role = next((role for role, kinds in _ROLES.items() if issubclass(kind, kinds)), "object")
    ours = [base for base in kind.__mro__ if not _is_theirs(base)]
    torchs = [base for base in kind.__mro__ if str(base.__module__).split(".")[0] == "torch"]
    layers = [base for base in torchs if base is not torch.nn.Module]
    if role == "object" and not (ours or issubclass(kind, torch.nn.Module)):
        role = "library" if torchs else ""
    slots = (
        name
        for base in ours
        for name, each in vars(base).items()
        if isinstance(each, types.MemberDescriptorType) and "__slots__" in vars(base)
    )
    return _Kind(
        role, _home_of(ours[0].__module__) if ours else _LIBRARY if layers else _USERS,
        next((base for base in (*_CONTAINERS, tuple) if issubclass(kind, base)), None), (*slots,),
        tuple(map(kind.__mro__.index, ours)),
        {name for base in layers for name in vars(base) if not name.startswith("__")},
        role != "tensor" and not _is_theirs(kind) and any(map(_is_compiled, ours)),
    )  # fmt: skip


class _Code(NamedTuple):
    names: set[str]
    stored: set[str]
    mutated: set[str]  # of containers
    strings: set[str]
    of_globals: set[str]
    imported: set[str]
    asked: set[str]  # the first word of each `getattr`'s object

    @property
    def opens(self) -> bool:
        return "__dict__" in self.names or not _OPENERS.isdisjoint(self.of_globals)


_have_run = weakref.WeakKeyDictionary[types.CodeType, _Code]()


def _code_of(code: types.CodeType) -> _Code:
    """With the functions within it."""
    found, steps = _Code(*(set() for _ in _Code._fields)), [*dis.get_instructions(code)]
    found.names.update({*code.co_names} - {"__init__", "__new__"})
    for index, each in enumerate(steps):
        action, _, target = each.opname.partition("_")
        if action in ("STORE", "DELETE") and target in ("ATTR", "GLOBAL", "DEREF"):
            found.stored.add(each.argval)
        elif action in ("STORE", "DELETE") and target == "SUBSCR":  # with a simple key
            found.mutated.add(str(steps[index - 2].argval))
            if (key := steps[index - 1]).opname == "LOAD_CONST" and type(key.argval) is str:
                found.stored.add(key.argval)
        elif target in ("ATTR", "METHOD") and each.argval in _MUTATORS:
            found.mutated.add(str(steps[index - 1].argval))
        if target == "GLOBAL":
            found.of_globals.add(each.argval)
            if each.argval == "getattr":
                found.asked.add(str(steps[index + 1].argval))
        if each.opname == "IMPORT_NAME":
            found.imported.update((each.argval, each.argval.partition(".")[0]))
    for constant in code.co_consts:
        for item in constant if isinstance(constant, tuple) else [constant]:
            # A name, a pattern such as "cell%d", or a list of names.
            if isinstance(item, str) and (" " not in item or "split" in code.co_names):
                found.strings.update(re.findall(r"(?<![%\w])\w+", item))
        if isinstance(constant, types.CodeType):
            for ours, inner in zip(found, _code_of(constant), strict=True):
                ours |= inner
    if "setattr" in found.names:
        found.stored.update(found.strings)
    if "globals" in found.of_globals:
        found.of_globals.update(found.strings)
    return found


@functools.lru_cache(4096)
def _words_of(name: str) -> list[str]:
    return re.findall("[^\\W\\d_]+", name.lower())


def item_of(owner: Any, name: str) -> Any:
    """Of a cell, a dict of globals, or an object with slots."""
    if type(owner) is types.CellType:
        with contextlib.suppress(ValueError):
            return owner.cell_contents
        return MISSING
    return owner.get(name, MISSING) if type(owner) is dict else getattr(owner, name, MISSING)


def items_of(mapping: Any) -> dict[Any, Any]:
    """A copy, for which no method of a subclass is called."""
    is_subclass = type(mapping) is not dict and isinstance(mapping, dict)
    return dict(dict.items(mapping)) if is_subclass else mapping.copy()


class Reach:
    """Making one walks from the step.

    Attributes:
        names: all that the code has.
        namespaces: of objects, classes and modules, and dicts. Each is its owner, its items, a copy
            of those, and its home, which a dict lacks.
        variables: cells, globals and slots. Each is its owner, its name and its home.
        sequences: lists, sets and deques, unless they are among the `empty` containers.
        opaque: arrays, iterators and generators of random numbers.
        waiting: functions, by the id of their code.
        compiled: objects whose state cannot all be read. Some are built-in functions.
        private: the ids of what iterators hold, which must stay in step with them.
        hides_writes: the code has a way to write other than to assign to a name.
    """

    def __init__(self, step: Any) -> None:
        self.names, self._stored, self._strings = {*_IMPLIED}, {"training"}, set[str]()
        self.namespaces: list[tuple[Any, Any, dict[Any, Any], str | None]] = []
        self.variables: list[tuple[Any, str, str]] = []
        self.sequences, self.empty, self.opaque = list[Any](), list[Any](), list[Any]()
        self._open, self._classes, self._seen = {_LIBRARY}, set[type](), dict[int, Any]()
        self.compiled, self.private, self._mutated = list[Any](), set[int](), set[str]()
        self._computes_names = False
        self._ends: tuple[str, ...] = ()  # with which those names may start or end
        self._words: set[str] = set()  # of all strings. Those names may be made of them
        self._held: list[tuple[dict[Any, Any], str, bool]] = []  # attributes that wait for names
        self.waiting, self.hides_writes = dict[int, list[Any]](), False
        self._pending, self._room = [step, *filter(None, context.GLOBAL_HOOKS)], _MOST_ITEMS
        self._walk()

    def admit(self, code: types.CodeType) -> None:
        """Goes on from the functions that have waited with this code."""
        _have_run[code] = _code_of(code)
        for function in (functions := self.waiting.pop(id(code))):
            del self._seen[id(function)]
        self._pending += functions
        self._walk()

    def _walk(self) -> None:
        while self._pending:
            known = {*self.names}
            self._follow_pending()
            self._release(known)

    def may_write(self, owner: Any, key: object, home: str | None) -> bool:
        """Whether the code shows a way to write this attribute or, with no `home`, this item."""
        if key in self._stored or ("setattr" in self.names and self._may_compute(key)):
            return True
        if home is not None:
            return home == _LIBRARY
        named = [items.get(name) for _, _, items, _ in self.namespaces for name in self._mutated]
        named += (
            item_of(place, name) for place, name, _ in self.variables if name in self._mutated
        )
        return any(each is owner for each in named)

    def _may_compute(self, name: object) -> bool:
        if type(name) is not str or name.startswith("__"):
            return False
        is_spelt = self._words.issuperset(_words_of(name))
        return is_spelt or name.startswith(self._ends) or name.endswith(self._ends)

    def _follow_pending(self) -> None:
        for value in self._pending:  # which grows
            if not (kind := _kinds.get(id(type(value))) or kind_of(type(value))).role:
                continue
            if kind.base is type(value) and not value:  # as most of a module's are
                self.empty.append(value)
            elif id(value) not in self._seen:
                self._seen[id(value)] = value
                if kind.is_compiled:
                    self.compiled.append(value)
                getattr(self, f"_follow_{kind.role}")(value, kind)
        self._room -= len(self._pending)
        self._pending = []

    def _release(self, known: Set[str]) -> None:
        """What the code that was just reached has named or opened."""
        if self._computes_names:
            self.names |= self._strings
            self._words.update(*map(_words_of, self._strings))
            self._strings.clear()
        new, held, self._held = self.names - known, self._held, []
        for items, home, opens in held:
            if self._computes_names and home != _SHUT:
                computed = {*filter(self._may_compute, items.keys() - self.names)}
                self._pending += map(items.get, computed)
                items = {key: each for key, each in items.items() if key not in computed}
            self._offer(items, home, new, opens)

    def _follow_string(self, value: str, _: _Kind) -> None:
        if len(value) <= _LONGEST_NAME:
            self._strings.add(value)

    def _offer(self, items: dict[Any, Any], home: str, names: Set[str], opens: bool = True) -> None:
        if opens and home in self._open:
            self._pending += items.values()
        else:
            self._pending += map(items.get, items.keys() & names)
            self._held.append((items, home, opens))

    def _watch(self, owner: Any, mapping: Any, home: str | None) -> dict[Any, Any]:
        self._spend(len(mapping), owner)
        self.namespaces.append((owner, mapping, items := items_of(mapping), home))
        return items

    def _spend(self, items: int, value: Any) -> None:
        if len(self._pending) + items > self._room:
            raise Refusal(
                f"can reach over {_MOST_ITEMS:,} of Python's objects, here in a "
                f"{type(value).__name__}, which are too many to search for state outside the carry",
                "Hold such data in tensors, or let the step close over only what it uses",
            )

    def _follow_object(self, value: Any, kind: _Kind) -> None:
        self._follow_bases(type(value), kind)
        if kind.slots:
            self.variables += ((value, name, kind.home) for name in kind.slots)
            self._offer({n: getattr(value, n, None) for n in kind.slots}, kind.home, self.names)
        if not isinstance(own := getattr(value, "__dict__", None), dict):
            return
        self._offer(items := self._watch(own, own, kind.home), kind.home, self.names)
        if kind.home not in self._open and isinstance(modules := items.get("_modules"), dict):
            named = self._watch(modules, modules, kind.home)
            self._offer(named | dict.fromkeys(_OF_ALL_MODULES, modules), kind.home, self.names)
            if kind.overrides:  # PyTorch's own code may call these
                self._pending += modules, *filter(callable, items.values())

    def _follow_bases(self, value: type, kind: _Kind) -> None:
        for base in map(value.__mro__.__getitem__, kind.bases):
            if base not in self._classes:
                self._classes.add(base)
                items = self._watch(base, vars(base), home := _home_of(base.__module__))
                self._offer(items, home, self.names, opens=False)
            self._pending += map(vars(base).get, vars(base).keys() & kind.overrides)

    def _follow_class(self, value: type, _: _Kind) -> None:
        """The step may make one."""
        self._follow_bases(value, kind := kind_of(value))
        for base in map(value.__mro__.__getitem__, kind.bases):
            self._pending += map(vars(base).get, ("__new__", "__init__"))

    def _follow_library(self, value: Any, _: _Kind) -> None:
        """One of PyTorch's that is no module, such as a schedule."""
        if isinstance(own := getattr(value, "__dict__", None), dict):
            self._watch(own, own, _LIBRARY)

    def _follow_tensor(self, value: Any, kind: _Kind) -> None:
        if value.__dict__:
            self._follow_object(value, kind._replace(home=_USERS, bases=()))

    def _follow_container(self, value: Any, kind: _Kind) -> None:
        if isinstance(value, dict):
            self._pending += self._watch(value, value, None).values()
        else:
            self._spend(len(value), value)
            self._pending += value if type(value) is kind.base else kind.base.__iter__(value)
            self.sequences += [value] * (kind.base is not tuple)
        if type(value) is not kind.base:
            self._follow_object(value, kind)

    def _follow_opaque(self, value: Any, kind: _Kind) -> None:
        if any(value is each for each in GLOBAL_GENERATORS):  # which are always watched
            self.names.add("random")
            return
        self.opaque.append(value)
        if isinstance(value, np.ndarray):
            self._room -= value.nbytes // _ITEM * value.flags.writeable
            self._spend(0, value)
        elif hasattr(value, "__dict__") or kind.slots:
            self._follow_object(value, kind)
        else:  # an iterator may draw on others
            self._pending += (held := gc.get_referents(value))
            self.private.update(map(id, held))

    def _follow_bound(self, value: Any, _: _Kind) -> None:
        self._pending += (getattr(value, name, None) for name in _BOUND)
        if isinstance(value, types.BuiltinFunctionType) and not is_transparent(value):
            self.compiled.append(value)
        if isinstance(value, types.BuiltinFunctionType | types.WrapperDescriptorType):
            self.hides_writes |= value.__name__ in _SETTERS or value.__name__ in _MUTATORS

    def _follow_script(self, value: Any, _: _Kind) -> None:
        if _SCRIPT_STATE.search(str(value.inlined_graph)):
            self.compiled.append(value)

    def _follow_weak(self, value: Any, _: _Kind) -> None:
        with contextlib.suppress(ReferenceError, AttributeError):
            is_proxy = type(value) in weakref.ProxyTypes
            self._pending.append(value.__reduce_ex__.__self__ if is_proxy else value())

    def _follow_module(self, value: Any, _: _Kind) -> None:
        if (home := _home_of((scope := vars(value)).get("__name__"))) != _LIBRARY:
            items = self._watch(scope, scope, _SHUT)
            self._offer(items, home if home == _USERS else _SHUT, self.names, opens=False)
        elif value is np.random:
            self.names.add("random")

    def _follow_function(self, value: Any, _: _Kind) -> None:
        scope, cells = value.__globals__, value.__closure__ or ()
        if (home := _home_of(scope.get("__name__"))) == _LIBRARY:
            self._pending.append(value.__dict__.get("__wrapped__"))
            return
        if (code := _have_run.get(value.__code__)) is None:
            self.waiting.setdefault(id(value.__code__), []).append(value)
            return
        self.compiled += [open] * ("open" in code.of_globals)
        self.compiled += [os.urandom] * (not _SELF_SEEDING.isdisjoint(code.names))
        self.hides_writes |= bool(code.opens or code.mutated or _SETTERS & code.names)
        self._stored |= code.stored
        self._mutated |= code.mutated
        self._strings |= code.strings
        self.names |= code.names
        if home == _USERS and not all(inspect.ismodule(scope.get(name)) for name in code.asked):
            self.names.update(_OF_ALL_MODULES)  # its names may come from anywhere
        if code.opens:
            self._open.add(home)
        if code.opens or not _BY_NAME.isdisjoint(code.names):
            self._computes_names = True
            self._ends = (*{*self._ends, *filter(_words_of, code.strings)},)
        self._pending += value.__defaults__, value.__kwdefaults__, value.__dict__
        for name, cell in zip(value.__code__.co_freevars, cells, strict=True):
            self.variables.append((cell, name, _SHUT))
            self._pending.append(None if name == "__class__" else item_of(cell, name))
        self.variables += ((scope, name, _SHUT) for name in code.of_globals)
        self._pending += map(scope.get, code.of_globals)
        for name in code.imported:
            for whole in name, f"{scope.get('__package__')}.{name}".rstrip("."):
                self._pending.append(sys.modules.get(whole))
