"""Runs a kernel's threads, one greenlet each, in a shuffled order.

`Launch` has a twin of each instruction in `cuda.codegen.ptx`. All blocks of a cooperative launch,
or of a cluster, are alive at once. Shared memory starts as NaN, and an asynchronous copy leaves NaN
until it is waited for.
"""

import contextlib
import functools
import gc
import importlib
import itertools
import math
import operator
import struct
import threading
from collections import defaultdict

import numpy as np

from rnnprims.conf.layout import dtype_of
from rnnprims.cuda.codegen import ptx
from tests.cuda.emulator import tensor_cores
from tests.cuda.emulator.memory import POISON, VECTOR, Fault, GlobalAccesses, Moment, SharedMemory

WARP = 32
_MOST_IDLE_ROUNDS = 1000


@functools.cache
def _greenlet():
    """Imported late, so that the tests load on a machine that has a GPU and no greenlet."""
    return importlib.import_module("greenlet")


@contextlib.contextmanager
def without_gc():
    """For work that makes many small objects, each of which brings a pass over PyTorch's nearer."""
    with contextlib.ExitStack() as undo:
        if gc.isenabled():
            undo.callback(gc.enable)
        gc.disable()
        yield


class _Greenlets(threading.local):
    """A new one costs more than most threads' work, so each runs one `body` after another."""

    def __init__(self):
        self.idle, self.body = [], None

    def take(self):
        return self.idle.pop() if self.idle else _greenlet().greenlet(self._serve)

    def _serve(self):
        own = _greenlet().getcurrent()
        np.seterr(all="ignore")  # for this greenlet alone
        while True:
            self.body()
            self.idle.append(own)
            own.parent.switch()


_greenlets = _Greenlets()


class _Thread:
    def __init__(self, block, index):
        self.block, self.index, self.greenlet = block, index, None
        self.copies, self.groups, self.clock = [], [], 0


class _Block:
    def __init__(self, index, threads, shared_bytes):
        self.index, self.shared = index, SharedMemory(shared_bytes)
        self.threads = [_Thread(self, thread) for thread in range(threads)]
        self.ready, self.at_barrier, self.warps = list(self.threads), [], {}
        self.epoch, self.known, self.acquired = 0, {}, {}
        self.barriers, self.asleep, self.has_ended = {}, [], False

    def pass_barrier(self):
        self.ready += self.at_barrier
        self.at_barrier, self.epoch = [], self.epoch + 1
        self.known = _latest(self.known, self.acquired)
        self.shared.pass_barrier()


class _Barrier:
    """A cluster's. The vectors of a round are stored when it ends."""

    def __init__(self):
        self.round, self.expected, self.vectors, self.released, self.known = 0, None, {}, {}, {}

    def end_if_complete(self, block):
        if self.expected == VECTOR * len(self.vectors):
            for address, vector in self.vectors.items():
                block.shared.receive(address, vector)
            self.round, self.expected, self.vectors = self.round + 1, None, {}
            self.known, block.ready, block.asleep = self.released, block.ready + block.asleep, []


def _latest(first, second):
    return first | {block: max(epoch, first.get(block, 0)) for block, epoch in second.items()}


class Launch:
    def __init__(self, memory, random, kernel, grid):
        self._memory, self._random, self._kernel, self._grid = memory, random, kernel, grid
        self._accesses, self._released, self._words = GlobalAccesses(), {}, {}

    @without_gc()
    def run(self, body):
        kernel, self._scheduler, _greenlets.body = self._kernel, _greenlet().getcurrent(), body
        indices = list(itertools.product(*map(range, self._grid)))
        self._random.shuffle(indices)
        groups = defaultdict(list)
        for x, y, z in indices:
            groups[kernel.cooperative or (x, y // kernel.cluster, z)].append((x, y, z))
        for together in groups.values():
            blocks = [_Block(index, kernel.threads, kernel.shared_bytes) for index in together]
            self._cluster, self._gathered = {b.index[1] % kernel.cluster: b for b in blocks}, 0
            self._run_blocks(blocks)
        self._accesses.check()

    def _run_blocks(self, blocks):
        idle = 0
        while blocks:
            block = self._random.choice(blocks)
            threads, block.ready, self._polled = block.ready, [], False
            self._random.shuffle(threads)
            for thread in threads:
                self._thread, self._block = thread, block
                self._moment = Moment(block.index, block.epoch, thread.index, block.known)
                thread.clock += 1
                if thread.greenlet is None:
                    thread.greenlet = _greenlets.take()
                thread.greenlet.switch()
            idle = idle + 1 if not threads or (self._polled and len(threads) == 1) else 0
            if len(block.at_barrier) == len(block.threads):
                block.pass_barrier()
            elif not (block.ready or block.asleep):
                if block.at_barrier or block.warps:
                    raise Fault(
                        "some threads wait at a barrier or a shuffle that others never reach"
                    )
                blocks.remove(block)
                block.has_ended = True
            if idle > _MOST_IDLE_ROUNDS:
                raise Fault("deadlock: all blocks wait for each other")

    def thread_index(self):
        return self._thread.index

    def block_index(self):
        return self._block.index

    def grid_size(self):
        return self._grid

    def clock(self):
        """Counts this thread's waits: at barriers, shuffles and polls, and for copies."""
        return self._thread.clock

    def _read(self, kind, address, count):
        elements = self._memory.span(address).elements(kind, address, count)
        self._accesses.reads.append((address, elements.nbytes, self._moment))
        return elements

    def _write(self, address, value, atomic=False):
        self._accesses.writes[address].append((self._moment, atomic))
        return self._memory.span(address).elements(type(value), address, 1)

    def load_word(self, address, when=True):
        """No launch reads a word after it has written it."""
        if when and address not in self._words:
            self._words[address] = int(self._read(np.int64, address, 1)[0])
        return self._words[address] if when else 0

    def load(self, real, address, when=True):
        return self._read(real, address, 1)[0] if when else real(0)

    def load_vector(self, real, address, when=True):
        count = 2 if real is np.float64 else 4
        return tuple(self._read(real, address, count)) if when else (real(0),) * count

    def store(self, address, value, when=True):
        if when:
            value = np.int64(value) if isinstance(value, int) else value
            self._write(address, value)[0] = value

    def store_vector(self, address, vector, when=True):
        if when:
            self._memory.span(address).elements(type(vector[0]), address, len(vector))
            for index, value in enumerate(vector):
                self.store(address + index * value.itemsize, value)

    store_pair = store_vector

    def atomic_add(self, address, value, when=True):
        if when:
            self._write(address, value, atomic=True)[0] += value

    def prefetch(self, address, when=True):
        if when:
            self._memory.bytes(address, 1)

    def _shared(self, kind, address, count, is_write):
        elements = self._block.shared.elements(kind, address, count)
        self._block.shared.note(address, elements.nbytes, self._thread.index, is_write)
        return elements

    def load_shared(self, real, address):
        value = self._shared(real, address, 1, False)[0]
        return int(value) if real is np.int64 else value

    def load_shared_vector(self, real, address):
        """As Python's floats, which are quicker. They take the type of the sum that they join."""
        shared = self._block.shared
        vector = shared.settled.get((real, address))
        if vector is None:
            vector = self._shared(real, address, 2 if real is np.float64 else 4, False).tolist()
            shared.settle(real, address, vector)
        return vector

    def store_shared(self, address, value, when=True):
        if when:
            value = np.int64(value) if isinstance(value, int) else value
            self._shared(type(value), address, 1, True)[0] = value

    def store_shared_vector(self, address, vector, when=True):
        if when:
            self._shared(type(vector[0]), address, len(vector), True)[:] = vector

    def start_copy(self, size, target, source, valid, when=True):
        if not when:
            return
        if not 0 <= valid <= size or (valid and source % size):
            raise Fault(f"a copy of {valid} of {size} bytes from {source:#x}")
        data = bytes(size)
        if valid:
            data = self._memory.bytes(source, valid).tobytes() + data[valid:]
            self._accesses.reads.append((source, valid, self._moment))
        self._fill(target, bytes([POISON]) * size)
        self._thread.copies.append((target, data))

    def _fill(self, target, data):
        self._shared(np.float32, target, len(data) // 4, True)
        self._block.shared.data.data[target : target + len(data)] = data

    def commit_copies(self):
        self._thread.groups.append(self._thread.copies)
        self._thread.copies = []

    def wait_for_copies(self, pending):
        self._thread.clock += 1
        while len(self._thread.groups) > pending:
            for copy in self._thread.groups.pop(0):
                self._fill(*copy)

    def sync_threads(self):
        self._block.at_barrier.append(self._thread)
        self._scheduler.switch()

    def arrive(self, counter, when=True):
        if not when:
            return
        self._memory.span(counter).elements(np.int64, counter, 1)[0] += 1
        ours = self._block.known | {self._block.index: self._block.epoch}
        self._released[counter] = _latest(self._released.get(counter, {}), ours)

    def arrivals(self, counter):
        self._block.ready.append(self._thread)
        self._polled = True
        self._scheduler.switch()
        self._block.acquired = _latest(self._block.acquired, self._released.get(counter, {}))
        return int(self._memory.span(counter).elements(np.int64, counter, 1)[0])

    @staticmethod
    def trap(when):
        if when:
            raise Fault("trap")

    @staticmethod
    def spin(is_done, when=True):
        if when and not any(is_done() for _ in range(ptx.MOST_POLLS)):
            raise Fault("trap")

    @staticmethod
    def branch(when, compute, otherwise):
        return compute() if when else otherwise

    def _sleep(self):
        self._block.asleep.append(self._thread)
        self._scheduler.switch()

    def init_barrier(self, barrier, when):
        if when:
            self._shared(np.int64, barrier, 1, True)
            self._block.barriers[barrier] = _Barrier()

    def sync_cluster(self):
        blocks = self._cluster.values()
        self._gathered += 1
        if self._gathered < len(blocks) * self._kernel.threads:
            return self._sleep()
        self._gathered, known = 0, {block.index: block.epoch + 1 for block in blocks}
        for block in blocks:
            block.at_barrier, block.asleep, block.acquired = block.asleep, [], known
            block.at_barrier += [self._thread] * (block is self._block)
            block.pass_barrier()
        return self._scheduler.switch()

    def expect_bytes(self, barrier, count, when):
        if when:
            if (own := self._block.barriers[barrier]).expected is not None:
                raise Fault("race in a cluster: a barrier is told twice what to expect")
            own.expected = count
            own.end_if_complete(self._block)

    def send_vector(self, block, address, barrier, vector, when):
        if not when:
            return
        ours, theirs = self._block, self._cluster[block]
        if theirs.has_ended or theirs.index not in ours.known:
            raise Fault("race in a cluster: the receiver may not be running")
        theirs.shared.expect(address, ours.known[theirs.index])
        counter = theirs.barriers[barrier]
        counter.vectors[address] = vector
        counter.released = _latest(counter.released, ours.known | {ours.index: ours.epoch})
        counter.end_if_complete(theirs)

    def wait_for_bytes(self, barrier, parity):
        block, own = self._block, self._block.barriers[barrier]
        while own.round % 2 == parity:
            self._sleep()
        if any(epoch > block.known.get(other, 0) for other, epoch in own.known.items()):
            block.known = block.acquired = _latest(block.known, own.known)

    def _meet(self, offer):
        """Waits for the warp, and returns what its threads have offered, by their index."""
        block, index = self._block, self._thread.index
        offered = block.warps.setdefault(index // WARP, {})
        offered[index] = offer
        if len(offered) == WARP:
            block.ready += [block.threads[lane] for lane in block.warps.pop(index // WARP)]
        self._scheduler.switch()
        return offered

    def exchange(self, reals, distance):
        index = self._thread.index
        return self._meet(reals)[index ^ distance]

    def mma(self, dtype, fragments):
        index, offered = self._thread.index, self._meet(fragments)
        if "results" not in offered:
            offered["results"] = tensor_cores.mma(dtype, [offered[i] for i in sorted(offered)])
        return list(map(tuple, offered["results"][index % WARP]))

    round_factors = staticmethod(tensor_cores.round_factors)

    def load_half(self, dtype, address, when=True):
        return np.float32(self.load(np.uint16, address, when).view(dtype_of(dtype)))

    @staticmethod
    def to_half(dtype, real):
        return np.array([real]).astype(dtype_of(dtype)).view(np.uint16)[0]

    @staticmethod
    def select(condition, if_true, if_false):
        return if_true if condition else if_false

    @staticmethod
    def fresh(word):
        return word

    @staticmethod
    def small(word):
        if not -(2**31) <= word < 2**31:
            raise Fault(f"{word} in 32 bits")
        return word

    @staticmethod
    def below(index, count):
        if not (-(2**31) <= index < 2**31 and 0 <= count < 2**31):
            raise Fault(f"{index} < {count} in 32 bits")
        return 0 <= index < count

    @staticmethod
    def low(word):
        return word % 2**32

    @staticmethod
    def quotient(dividend, divisor):
        if not (0 <= dividend < 2**32 and 0 < divisor < 2**32):
            raise Fault(f"{dividend} // {divisor} in 32 bits")
        return dividend // divisor

    @staticmethod
    def from_bits(real, word):
        return np.array([word], np.int64).view(real)[0]

    @staticmethod
    def to_real(real, word):
        return real(Launch.small(word))

    @staticmethod
    def fma(first, second, addend):
        if not first * second:  # most of a tile is padding
            return addend
        return type(addend)(np.longdouble(first) * second + addend)

    @staticmethod
    def dot(first, second, total):
        return total + sum(map(operator.mul, first, second))

    @staticmethod
    def maximum(first, second):
        return np.float32(first if first > second or first != first else second)

    @staticmethod
    def convert(kind, number):
        return kind(number if number == number else 0)

    @staticmethod
    @functools.lru_cache(1 << 14)
    def widen(dtype, pair):
        return np.array([pair], np.int32).view(dtype_of(dtype)).astype(np.float32).tolist()

    @staticmethod
    def low_bytes(reals):
        return np.frombuffer(struct.pack("<4f", *reals)[::4], np.int32)[0]

    @staticmethod
    def dot_bytes(first, second, total):
        values = struct.unpack("32b", struct.pack("8i", *first, *second))
        return total + sum(map(operator.mul, values[:16], values[16:]))

    @staticmethod
    def function(name, x):
        return type(x)(math.erf(x)) if name == "erf" else getattr(np, name)(x)

    @staticmethod
    def rounded_product(first, second):
        return first * second

    @staticmethod
    def divide(dividend, divisor):
        return dividend / divisor

    @staticmethod
    def odds_against(x):
        return np.exp(-x)

    @staticmethod
    def logistic(x):
        return 1 / (1 + np.exp(-x))


INSTRUCTIONS = [name for name in vars(Launch) if not name.startswith("_") and name != "run"]
