"""How many threads a call may use."""

import os
import warnings

import numpy as np
import threadpoolctl

from rnnprims.runtime import options
from rnnprims.runtime.system import usable_cores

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


LIMIT = np.array([_default()], np.int64)  # compiled code reads it at every call


def set_num_threads(count: int) -> None:
    """Sets the most threads that any later CPU call uses, the calling one included.

    The default is the number of cores that the affinity mask and the container's quota allow,
    or OMP_NUM_THREADS if that is less. `threadpoolctl.threadpool_limits` also sets it.
    """
    LIMIT[0] = options.integer("count", count, 1, MAX_THREADS)


def get_num_threads() -> int:
    """The most threads that a CPU call uses."""
    return int(LIMIT[0])


class _ThreadpoolControl(threadpoolctl.LibController):
    """Lets `threadpoolctl.threadpool_limits` set the count. That finds a pool by a loaded shared
    library. We have none, so NumPy's stands in."""

    user_api = internal_api = "rnnprims"
    filename_prefixes, check_symbols = ("_multiarray_umath",), ("PyInit__multiarray_umath",)

    def get_num_threads(self) -> int:
        return get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        set_num_threads(min(max(num_threads, 1), MAX_THREADS))

    def get_version(self) -> None:
        return None


threadpoolctl.register(_ThreadpoolControl)
