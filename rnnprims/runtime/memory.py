"""Host buffers."""

import functools
from collections import deque

import numpy as np

from rnnprims.runtime import forks, system

CACHE_LINE = 128  # Apple's. Other CPUs fetch their 64-byte lines in pairs
KEPT_SCRATCH_BYTES = 64 << 20
SURELY_FITS = 64 << 20  # bytes
FEW_BYTES = 1 << 20  # not worth a call's time to save

# Scratchpads that calls have finished with, which are mapped already and likely to be cached.
spare_scratch: deque[np.ndarray] = deque(maxlen=system.usable_cores())
usable_bytes = functools.cache(forks.uninterrupted()(system.usable_memory))


def require(name: str, nbytes: int) -> None:
    """Refuses at once what the system would grant and then kill the process for touching."""
    if nbytes > SURELY_FITS and nbytes > usable_bytes():
        raise MemoryError(
            f"{name}: needs {nbytes:,} bytes, but this process can have {usable_bytes():,}"
        )


def aligned_empty(nbytes: int) -> np.ndarray:
    """Bytes that start on a cache line."""
    buffer = np.empty(nbytes + CACHE_LINE, np.uint8)
    start = -buffer.ctypes.data % CACHE_LINE
    return buffer[start : start + nbytes]


def aligned_zeros(nbytes: int) -> np.ndarray:
    buffer = aligned_empty(nbytes)
    buffer.fill(0)
    return buffer


def new_scratch(nbytes: int) -> np.ndarray:
    """With room to grow, so that calls of rising sizes find most of its pages mapped."""
    return np.empty(max(nbytes, min(2 * nbytes + (1 << 20), KEPT_SCRATCH_BYTES)), np.uint8)
