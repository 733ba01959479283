"""Host buffers."""

import threading

import numpy as np

from rnnprims.conf.target import LINE, usable_memory

__all__: list[str] = []

_USABLE_BYTES = usable_memory()
_KEPT_SCRATCH_BYTES = 64 << 20


def require(name: str, nbytes: int) -> None:
    """Refuses at once what the system would grant and then kill the process for touching."""
    if nbytes > _USABLE_BYTES:
        raise MemoryError(
            f"{name}: needs {nbytes:,} bytes, but this process can have {_USABLE_BYTES:,}"
        )


def _from_a_line(buffer: np.ndarray) -> np.ndarray:
    start = -buffer.ctypes.data % LINE
    return buffer[start : start - LINE]


def aligned_zeros(nbytes: int) -> np.ndarray:
    """Bytes that start on a cache line."""
    return _from_a_line(np.zeros(nbytes + LINE, np.uint8))


def aligned_empty(nbytes: int) -> np.ndarray:
    return _from_a_line(np.empty(nbytes + LINE, np.uint8))


class _Kept(threading.local):
    buffer = np.empty(0, np.uint8)


_kept = _Kept()


def scratch(nbytes: int) -> np.ndarray:
    """At least this many bytes, for one call on this thread. Moderate sizes come from a buffer
    that the thread keeps, which is already mapped and likely to be cached."""
    buffer = _kept.buffer
    if len(buffer) < nbytes:
        buffer = np.empty(nbytes, np.uint8)
        if nbytes <= _KEPT_SCRATCH_BYTES:
            _kept.buffer = buffer
    return buffer
