"""All JIT policy on the CPU.

An executor is a Python function marked `@jit`, whose annotations are its C signature. It handles
records, addresses and integers alone. Arithmetic on data is left to generated kernels, which
the plan names, so one compilation serves every cell, dtype and tile.

Numba compiles executors to object files, for any CPU of the architecture. The package's build does
that ahead of time. A process that finds the files, there or in the cache, never imports Numba.
"""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from llvmlite.binding import ModuleRef, llvm_version_info

from rnnprims.jit import intrinsics, native
from rnnprims.runtime import cache, forks

_F = TypeVar("_F", bound=Callable[..., Any])
_METH_FASTCALL = 0x80
_OBJECT_SIZES = object.__basicsize__, tuple.__basicsize__  # all that executors assume of a Python
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def jit(function: _F) -> _F:
    """Lets compiled code call `function`. Python still can, if it uses no intrinsic."""
    intrinsics.EXECUTORS.append(function)
    return function


def _build(*arguments: Any) -> ModuleRef:
    with forks.uninterrupted():
        from rnnprims.jit import compiler

    return compiler.build_module(*arguments)


@forks.prepares
def source(functions: Sequence[Callable[..., Any]], stand_ins: Mapping[Any, Any]) -> str:
    """The IR of these executors and all that they call, by way of the cache."""
    names = list(map(intrinsics.symbol_of, functions))
    key = repr((names, llvm_version_info[0]))
    return cache.fetch(
        "cpu", "ir", key, lambda: str(_build(functions, stand_ins)).encode()
    ).decode()


def load(*functions: Callable[..., Any]) -> list[int]:
    """The C addresses of these executors, which are compiled together with all that they call."""
    names, build = list(map(intrinsics.symbol_of, functions)), functools.partial(_build, functions)
    address = native.load(
        functions[0].__name__, repr((names, _OBJECT_SIZES)), build, is_portable=True
    )
    return list(map(address, names))


@functools.cache
def _method_definition(address: int) -> int:
    fields: Any = b"rnnprims", address, _METH_FASTCALL, None
    definition = (ctypes.c_char_p * 4)(*fields)  # a PyMethodDef
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # it must outlive its functions
    return ctypes.addressof(definition)


def builtin(address: int, closure: tuple[object, ...]) -> Callable[..., Any]:
    """An executor `(closure, arguments, count) -> PyObject *`, as a function of Python's. A call
    costs no more than one to a C extension, and holds the GIL."""
    return _new_builtin(_method_definition(address), id(closure), None)
