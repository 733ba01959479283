"""Finds and loads oneDNN 3, and sets its thread count.

RNNPRIMS_ONEDNN names the library's file. Without it, the loader's usual search is used.
conda-forge's build may need a newer C++ library than the system's, which Python has loaded by then.
In that case, set LD_PRELOAD to the libstdc++.so.6 that lies beside it.
"""

import ctypes
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_uint
from dataclasses import dataclass
from functools import cache
from typing import Any

VARIABLE = "RNNPRIMS_ONEDNN"
_FILE = {"darwin": "libdnnl.3.dylib"}.get(sys.platform, "libdnnl.so.3")
_OPENMP_RUNTIME = 2


class _Version(ctypes.Structure):
    _fields_ = (
        ("numbers", c_int * 3),
        ("hash", c_char_p),
        ("cpu_runtime", c_uint),
        ("gpu_runtime", c_uint),
    )


@dataclass(frozen=True)
class Library:
    functions: ctypes.CDLL
    version: str
    openmp: ctypes.CDLL  # where oneDNN's own calls to OpenMP go


def find() -> Library | None:
    """None if there is no usable one. A warning says why, unless it is simply not installed."""
    named = os.environ.get(VARIABLE)
    try:
        return _load(named or _FILE)
    except OSError as error:
        if named or not str(error).startswith((f"{_FILE}: cannot open", "dlopen")):
            advice = ". Set LD_PRELOAD to its own libstdc++.so.6" * ("libstdc++" in str(error))
            warnings.warn(f"oneDNN is left out: {error}{advice}", stacklevel=2)
        return None


def require() -> Library:
    return _load(os.environ.get(VARIABLE) or _FILE)


@contextmanager
def setting(threads: int) -> Iterator[None]:
    """A primitive is planned for the count at its creation, so this covers that as well."""
    openmp = require().openmp
    before = openmp.omp_get_max_threads()
    openmp.omp_set_num_threads(threads)
    try:
        yield
    finally:
        openmp.omp_set_num_threads(before)


@cache
def _load(file: str) -> Library:
    functions: Any = ctypes.CDLL(file)
    if not hasattr(functions, "dnnl_version"):
        raise OSError(f"{file}: expected oneDNN, found no dnnl_version in it")
    functions.dnnl_version.restype = POINTER(_Version)
    found = functions.dnnl_version().contents
    version = ".".join(map(str, found.numbers))
    if found.numbers[0] != 3:
        raise OSError(f"{file}: expected oneDNN 3, found {version}")
    if found.cpu_runtime != _OPENMP_RUNTIME:
        raise OSError(f"{file}: expected a build for OpenMP, whose thread count can be set")
    # Linux binds oneDNN to a runtime that is already global, such as PyTorch's, before its own.
    process = ctypes.CDLL(None)
    is_global = sys.platform == "linux" and hasattr(process, "omp_set_num_threads")
    return Library(functions, version, process if is_global else functions)
