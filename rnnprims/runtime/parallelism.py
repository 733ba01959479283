"""How many threads a call may use."""

import contextlib
import ctypes
import os
import threading
import warnings
from collections.abc import Iterator

from rnnprims.conf.target import usable_cores
from rnnprims.runtime import options

__all__: list[str] = []

MAX_THREADS = 256


def _default() -> int:
    # OpenMP allows a list, with one number for each level of nesting.
    setting = os.environ.get("OMP_NUM_THREADS", "")
    first = setting.partition(",")[0].strip()
    if first.isdecimal() and int(first) > 0:
        return min(int(first), usable_cores(), MAX_THREADS)
    if setting:
        warnings.warn(f"OMP_NUM_THREADS: expected a count, found {setting!r}", stacklevel=2)
    return min(usable_cores(), MAX_THREADS)


limit = ctypes.c_int64(_default())  # compiled code reads it too


class _Borrowed(threading.local):
    threads = 0


_borrowed = _Borrowed()


def allowance() -> int:
    """The threads that a call from this thread may use; negative if they are OpenMP's."""
    return -min(_borrowed.threads, limit.value) or limit.value


@contextlib.contextmanager
def borrow_openmp(threads: int) -> Iterator[None]:
    """Within this, calls from this thread use at most `threads` threads, and take them from the
    process's OpenMP runtime if it has one. Its workers spin between a framework's operators, so
    workers of our own would have to fight them for the cores."""
    before, _borrowed.threads = _borrowed.threads, threads
    try:
        yield
    finally:
        _borrowed.threads = before


def set_num_threads(count: int) -> None:
    """Sets the most threads that any later CPU call uses, the calling one included.

    The default is the number of cores that the affinity mask and the container's quota allow,
    or OMP_NUM_THREADS if that is less.
    """
    limit.value = options.integer("count", count, 1, MAX_THREADS)


def get_num_threads() -> int:
    """The most threads that a CPU call uses."""
    return limit.value
