"""Guards the work of first use, which is importing and compiling, from forks and from signals.

That work holds locks of the import system, Numba and LLVM. A child that was forked in the middle
of it would wait for them forever, so a fork waits for the work to end. The lock also lets caches
of kernels be filled once: a plan must not point into a table that a racing thread has replaced.
"""

import _thread
import contextlib
import functools
import logging  # noqa: F401  (see the end of the file)
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, cast

from rnnprims.runtime import system

_P = ParamSpec("_P")
_R = TypeVar("_R")

_preparation = _thread.RLock()  # gevent replaces that of `threading` with one for greenlets


def prepares(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Runs `function` under the lock."""

    @functools.wraps(function)
    def locked(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        with _preparation:
            return function(*arguments, **keywords)

    return locked


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds the lock, and puts off signal handlers such as Ctrl-C's until the block ends.

    It is for every import on first use, and for each run of Numba's compiler. An exception in the
    middle of either leaves modules half made, for the host too.
    """
    with contextlib.ExitStack() as delivery, _preparation, contextlib.ExitStack() as restoring:
        with contextlib.suppress(ValueError):  # handlers run on the main thread alone
            for number in signal.valid_signals():
                if callable(handler := signal.getsignal(number)):
                    put_off = functools.partial(cast(Any, delivery.callback), handler)
                    system.swap_signal_handler(number, put_off)
                    restoring.callback(system.swap_signal_handler, number, handler)
        yield


def hold_across_forks(take: Callable[[contextlib.ExitStack], None]) -> None:
    """Before each fork, `take` puts locks on a stack. Both processes then release those."""
    held = contextlib.ExitStack()
    after = dict.fromkeys(("after_in_parent", "after_in_child"), lambda: held.pop_all().close())
    system.at_fork(before=functools.partial(take, held), **after)


# The hook that was registered last runs first. That must be ours: `logging`'s takes a lock which
# Numba needs to finish compiling.
@hold_across_forks
def _wait_for_compilers(held: contextlib.ExitStack) -> None:
    held.enter_context(_preparation)
    # Another thread may be compiling its own functions.
    module = sys.modules.get("numba.core.compiler_lock")
    if compiler_lock := getattr(module, "global_compiler_lock", None):
        held.enter_context(compiler_lock)
