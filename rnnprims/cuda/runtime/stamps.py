"""Which forward call last filled a workspace. Reading that from device memory would wait for the
stream, so the host keeps it."""

import bisect
import threading
import weakref
from dataclasses import dataclass
from operator import attrgetter


@dataclass
class _Filled:
    start: int
    end: int
    stamp: int | None  # None once a later call has written to any of it


_by_array: dict[int, _Filled] = {}  # by the id of the workspace
_by_address: list[_Filled] = []  # in order, and apart
_lock = threading.Lock()


def note(workspace: object, address: int, nbytes: int, stamp: int) -> None:
    """A call is about to fill this memory, which other array objects may view too."""
    filled = _Filled(address, address + nbytes, stamp)
    with _lock:
        first = bisect.bisect_right(_by_address, filled.start, key=attrgetter("end"))
        stop = bisect.bisect_left(_by_address, filled.end, key=attrgetter("start"))
        for overwritten in _by_address[first:stop]:
            overwritten.stamp = None
        _by_address[first:stop] = [filled] if nbytes else []
        if id(workspace) not in _by_array:
            weakref.finalize(workspace, _by_array.pop, id(workspace), None)
        _by_array[id(workspace)] = filled


def is_intact(workspace: object, stamp: int) -> bool:
    """An array that no forward call was given is a copy of one."""
    return (filled := _by_array.get(id(workspace))) is None or filled.stamp == stamp
