"""Global and shared memory that check bounds and alignment, and find races."""

import bisect
import ctypes
from collections import defaultdict
from typing import NamedTuple

import numpy as np

POISON = 0xFF  # NaN in every float type
VECTOR = 16
_SEVERAL = -1  # in place of a thread
_SIZES = {np.float32: 4, np.float64: 8, np.int64: 8, np.int32: 4, np.uint16: 2, np.uint8: 1}


class Fault(AssertionError):
    """A kernel did something that is undefined on a GPU."""


class Span:
    """Bytes at an address, which may be read as any type."""

    def __init__(self, start, data):
        self.start, self.end, self.data = start, start + len(data), data
        self.views = {kind: data[: len(data) // n * n].view(kind) for kind, n in _SIZES.items()}

    def elements(self, kind, address, count):
        size = _SIZES[kind]
        if address % (size * count):
            raise Fault(f"misaligned access of {size * count} bytes at {address:#x}")
        if not self.start <= address <= self.end - size * count:
            raise Fault(f"access out of bounds at {address:#x}")
        first = (address - self.start) // size
        return self.views[kind][first : first + count]


class GlobalMemory:
    """Device addresses are the host's own, so another library's CPU array can be mapped too."""

    def __init__(self):
        self._starts, self._spans = [], {}

    def allocate(self, nbytes):
        raw = np.full(nbytes + 512, POISON, np.uint8)
        data = raw[256 + -raw.ctypes.data % 256 :][:nbytes]
        return self._add(Span(data.ctypes.data, data))

    def map(self, address, nbytes):
        data = np.frombuffer((ctypes.c_uint8 * nbytes).from_address(address), np.uint8)
        self._add(Span(address, data))

    def _add(self, span):
        for other in list(self._spans.values()):
            if other.start < span.end and span.start < other.end:  # mapped, and freed since
                self.free(other.start)
        bisect.insort(self._starts, span.start)
        self._spans[span.start] = span
        return span.start

    def free(self, address):
        del self._spans[address]
        self._starts.remove(address)

    def __len__(self):
        return len(self._spans)

    def __contains__(self, address):
        return any(span.start <= address < span.end for span in list(self._spans.values()))

    def span(self, address):
        return self._spans[self._starts[bisect.bisect_right(self._starts, address) - 1]]

    def bytes(self, address, nbytes):
        span = self.span(address)
        if not span.start <= address <= span.end - nbytes:
            raise Fault(f"access of {nbytes} bytes out of bounds at {address:#x}")
        return span.data[address - span.start :][:nbytes]


class Moment(NamedTuple):
    """A thread between two of its block's barriers."""

    block: tuple
    epoch: int  # barriers so far
    thread: int
    known: dict  # for other blocks, the epochs whose accesses a release and an acquire put first

    def is_ordered_with(self, other):
        if self.block == other.block:
            return self.thread == other.thread or self.epoch != other.epoch
        return self.epoch < other.known.get(self.block, 0) or other.epoch < self.known.get(
            other.block, 0
        )


class GlobalAccesses:
    """One launch's. They are judged by the memory model, whatever order they happened to run in."""

    def __init__(self):
        self.reads = []  # (address, bytes, moment)
        self.writes = defaultdict(list)  # by address: (moment, whether it is atomic)

    def check(self):
        for writes in self.writes.values():
            for index, (moment, atomic) in enumerate(writes):
                for earlier, also_atomic in writes[:index]:
                    if not (atomic and also_atomic) and not moment.is_ordered_with(earlier):
                        raise Fault(f"race in global memory: {earlier} and {moment} write")
        written_vectors = {address // VECTOR for address in self.writes}
        for start, nbytes, moment in self.reads:
            if start // VECTOR in written_vectors:
                for address in range(start, start + nbytes, min(nbytes, 4)):
                    for write, _ in self.writes.get(address, ()):
                        if not moment.is_ordered_with(write):
                            raise Fault(
                                f"race in global memory: {moment} reads what {write} writes"
                            )


class SharedMemory(Span):
    """One block's. Between two barriers, no thread may touch what another writes."""

    def __init__(self, nbytes):
        super().__init__(0, np.full(nbytes, POISON, np.uint8))
        self._epoch, self._last_touched, self._in_flight = -1, {}, set()
        self.pass_barrier()

    def expect(self, address, known_epoch):
        """Another block sends a vector, and knows that this one has reached that epoch."""
        self.elements(np.int32, address, 4)
        if address in self._in_flight or self._last_touched.get(address, -1) >= known_epoch:
            raise Fault(f"race in a cluster: {address:#x} may still be in use")
        self._in_flight.add(address)

    def receive(self, address, vector):
        self._in_flight.remove(address)
        self.elements(np.int32, address, 4)[:] = vector

    def pass_barrier(self):
        self._epoch += 1
        # Keyed by an element's address, by a whole vector's, or by that of a vector in any part.
        self._reads, self._writes = ({}, {}, {}), ({}, {}, {})
        self.settled = {}

    def settle(self, kind, address, vector):
        """Once several threads have read a vector, any write is a race, and reads need no note."""
        if self._reads[1][address] == _SEVERAL:
            self.settled[kind, address] = vector

    def note(self, address, nbytes, thread, is_write):
        vector, is_whole = address - address % VECTOR, nbytes == VECTOR
        if vector in self._in_flight:
            raise Fault(f"race in a cluster: {address:#x} may not have come")
        self._last_touched[vector] = self._epoch
        for elements, wholes, parts in (self._writes, self._reads) if is_write else (self._writes,):
            other = parts.get(vector, thread) if is_whole else elements.get(address, thread)
            if other != thread or wholes.get(vector, thread) != thread:
                raise Fault(f"race in shared memory at {address:#x}")
        elements, wholes, parts = self._writes if is_write else self._reads
        for table, key in (
            ((wholes, vector),) if is_whole else ((elements, address), (parts, vector))
        ):
            if table.setdefault(key, thread) != thread:
                table[key] = _SEVERAL
