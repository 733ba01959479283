"""Threads take turns at state that they change in place, from Python or from compiled code."""

import _thread
import contextlib
import ctypes
import functools
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from rnnprims.runtime import forks

_R = TypeVar("_R")
FREE, PYTHON, COMPILED = range(3)
# What a waiter calls between tries. It lets go of the GIL, which the holder may need to finish.
WAIT = ctypes.CFUNCTYPE(None)(functools.partial(time.sleep, 0))

_all: "weakref.WeakSet[Turns]" = weakref.WeakSet()
_listing = _thread.RLock()


class Turns:
    """Python's threads queue for `lock`. Compiled code cannot, so once that shares the state,
    whoever has the turn also holds `word`. Until then `with lock` is a whole turn."""

    def __init__(self) -> None:
        self.lock = _thread.RLock()
        self.word = np.full(1, FREE, np.int64)
        self.replace: Callable[[int, int], int] | None = None
        with _listing:
            _all.add(self)

    def share(self, compare_and_swap: int) -> None:
        """Takes the address of a C function `(word's address, old, new) -> whether it was old`."""
        function = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 4)(compare_and_swap)
        with self.lock:
            self.replace = functools.partial(function, self.word.ctypes.data)

    def run(self, function: Callable[..., _R], *arguments: Any) -> _R:
        """Calls `function` in a turn. Ctrl-C could come between a context manager's steps, and
        leave the turn taken."""
        with self.lock:
            try:
                self._take_word()
                return function(*arguments)
            finally:
                if self.replace:
                    self.replace(PYTHON, FREE)

    def _take_word(self) -> None:
        # Under the lock, only this thread can have written PYTHON.
        while self.replace and not self.replace(FREE, PYTHON) and self.word[0] != PYTHON:
            WAIT()


# Registered after the hook of `forks`, so that it runs first: a turn may need to compile.
@forks.hold_across_forks
def _wait_for_turns(held: contextlib.ExitStack) -> None:
    """Or the child would have half of a step."""
    held.enter_context(_listing)
    for turns in list(_all):
        held.enter_context(turns.lock)
        if turns.replace:
            held.callback(turns.replace, PYTHON, FREE)
            turns._take_word()
