"""The lock under which an engine is imported and its kernels are compiled or loaded.

That work holds locks of the import system, Numba and LLVM. A child that was forked in the middle
of it would wait for them forever, so a fork waits for the work to end. The lock also lets caches
of kernels be filled once: a plan must not point into a table that a racing thread has replaced.
"""

import functools
import logging  # noqa: F401  (see the end of the file)
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")

_preparation = threading.RLock()
_held: list[Any] = []


def prepares(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Runs `function` under the lock."""

    @functools.wraps(function)
    def locked(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        with _preparation:
            return function(*arguments, **keywords)

    return locked


def _before_fork() -> None:
    _preparation.acquire()
    _held.append(_preparation)
    # Another thread may be compiling its own functions.
    module = sys.modules.get("numba.core.compiler_lock")
    if compiler_lock := getattr(module, "global_compiler_lock", None):
        compiler_lock.acquire()
        _held.append(compiler_lock)


def _after_fork() -> None:
    locks, _held[:] = _held[::-1], []
    for lock in locks:
        lock.release()


# The hook that was registered last runs first. That must be ours: `logging`'s takes a lock which
# Numba needs to finish compiling.
os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
