"""How many threads a call may use."""

import os
import warnings

from rnnprims import options
from rnnprims.target import usable_cores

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


limit = _default()


def set_num_threads(count: int) -> None:
    """Sets the most threads that any later CPU call uses, the calling one included.

    The default is the number of cores that the affinity mask and the container's quota allow,
    or OMP_NUM_THREADS if that is less.
    """
    global limit
    limit = options.integer("count", count, 1, MAX_THREADS)


def get_num_threads() -> int:
    """The most threads that a CPU call uses."""
    return limit
