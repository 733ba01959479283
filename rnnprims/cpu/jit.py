"""All of the CPU engine's dealings with Numba's compiler.

The executors work on raw addresses and 64-bit integers. Arithmetic on data is left to generated
kernels, whose addresses the plan holds, so one compilation serves every cell, dtype and tile.

    @helper    called from compiled code alone
    @task      has a C address, for the thread pool
    @entry     called from Python, without the GIL
"""

import inspect
import pickle
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from numba import types
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from rnnprims.cpu import cache
from rnnprims.cpu.codegen.intrinsics import ADDRESS

__all__: list[str] = []

Function = TypeVar("Function", bound=Callable[..., Any])

# As an entry's argument: an array (its first byte), an address, or None for 0.
Address = Any

_OPTIONS = {"nopython": True, "_nrt": False, "error_model": "numpy", "boundscheck": False}


class _Helper(CPUDispatcher):
    def get_call_template(self, args: tuple, kws: dict) -> Any:
        # Numba would otherwise compile a function again for each constant that is passed to it.
        plain = (types.int64 if kind is ADDRESS else types.unliteral(kind) for kind in args)
        return super().get_call_template(tuple(plain), kws)


def _dispatcher(function: Callable[..., Any], **options: bool) -> CPUDispatcher:
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return _Helper(function, targetoptions=_OPTIONS | wrappers | options)


def helper(function: Function) -> Function:
    """`@njit`, less the wrappers and the reference counting that take most of its time."""
    return _dispatcher(function)


class _DiskCache(NullCache):
    """Numba's own cache misses edits to a callee, trusts damaged files, and needs a writable
    folder. This one has Numba's interface and `cache`'s guarantees."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"

    def load_overload(self, sig: Any, target_context: Any) -> CompileResult | None:
        stored = cache.load(self._name)
        return CompileResult._rebuild(target_context, *pickle.loads(stored)) if stored else None

    def save_overload(self, sig: Any, cres: CompileResult) -> None:
        cache.store(self._name, "", serialize.dumps(cres._reduce()))


def _compile(function: Callable[..., Any], **options: bool) -> CompileResult:
    parameters = inspect.get_annotations(function, eval_str=True)
    del parameters["return"]
    signature = tuple(ADDRESS if kind is Address else types.int64 for kind in parameters.values())
    with global_compiler_lock:
        dispatcher = _dispatcher(function, **options)
        dispatcher._cache = _DiskCache(function)
        dispatcher.compile(signature)
        _keep_alive.append(dispatcher)
        return dispatcher.overloads[signature]


_keep_alive: list[CPUDispatcher] = []


class task:
    """A C function of integers, compiled when its address is first asked for."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @cached_property
    def address(self) -> int:
        compiled = _compile(self.function, no_cfunc_wrapper=False)
        return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name)


class entry:
    """A function for Python to call, compiled when `compiled` is first asked for.

    It has one signature and skips Numba's dispatch on types, so a call costs about 0.2 us. It
    checks nothing: the caller vouches for the size and layout of every array.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        return _compile(self.function, no_cpython_wrapper=False, nogil=True).entry_point
