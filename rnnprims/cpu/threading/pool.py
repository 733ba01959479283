"""The worker pool.

`run` offers a task to the workers and runs it on the calling thread too. A task claims its work
from shared counters, so the caller alone can finish it: nobody waits for a worker to arrive, only
for work that was begun. Workers are native threads that never take the GIL. They start when first
wanted, spin briefly after a task, and then sleep on a lock.
"""

import contextlib
import ctypes
import functools
import os
import sys
import time

from rnnprims.cpu.codegen.intrinsics import (
    KERNEL_FLOAT_MODE,
    Record,
    address_of,
    at,
    atomic_add,
    atomic_load,
    atomic_replace,
    atomic_store,
    atomic_swap,
    c_function,
    call,
    local,
    pause,
    swap_float_mode,
    zero_bytes,
)
from rnnprims.cpu.jit import helper, task
from rnnprims.runtime.parallelism import MAX_THREADS

__all__: list[str] = []

_SPIN_NS = 300_000  # how long a worker stays awake for another task
_SPINS_PER_YIELD = 128  # a few microseconds

# Byte offsets in the pool's memory. What different threads write is `SPACING` apart, because
# CPUs fetch lines in pairs.
SPACING = 128
_OWNER = 0  # _Owner
_OFFER = SPACING  # _Offer
_INSIDE = 2 * SPACING  # workers that are running the task, or about to
_SEATS = 3 * SPACING  # a _Seat for each worker
_CPUS = _SEATS + MAX_THREADS * SPACING  # a cpu_set_t, for the owner's use
_OPENMP = _CPUS + SPACING  # _OpenMp
_COUNTERS = _OPENMP + SPACING  # for the task's own use
COUNTERS_PER_THREAD = 3
_POOL_BYTES = _COUNTERS + COUNTERS_PER_THREAD * MAX_THREADS * SPACING

_yield = c_function("sched_yield", returns_int=True)
_clock_gettime = c_function("clock_gettime", returns_int=True)
_new_lock = c_function("PyThread_allocate_lock")
_acquire = c_function("PyThread_acquire_lock", returns_int=True)
_release = c_function("PyThread_release_lock")
_start_thread = c_function("PyThread_start_new_thread")
_current_cpu = c_function("sched_getcpu", returns_int=True)
_get_affinity = c_function("sched_getaffinity", returns_int=True)
_set_affinity = c_function("pthread_setaffinity_np", returns_int=True)
_MONOTONIC = time.CLOCK_MONOTONIC


class Pool(Record):
    memory: int
    worker_main: int
    openmp_main: int


class _Owner(Record):
    busy: int  # 1 while a caller has the pool; the other fields are that caller's
    ticket: int
    workers: int  # started so far
    last_finish_ns: int
    borrowed: int  # this call runs on OpenMP's threads


class _Offer(Record):
    ticket: int  # a new number for each task, and 0 once workers may no longer enter
    threads: int
    function: int
    argument: int


class _Seat(Record):
    asleep: int
    lock: int
    memory: int
    index: int
    thread: int  # its pthread_t


class _OpenMp(Record):
    parallel: int  # GOMP_parallel, or 0 if there is no runtime to borrow from
    thread_number: int  # omp_get_thread_num


class _Timespec(Record):
    seconds: int
    nanoseconds: int


@helper
def now_ns() -> int:
    clock = local(_Timespec)
    _clock_gettime(_MONOTONIC, address_of(clock))
    return clock.seconds * 1_000_000_000 + clock.nanoseconds


@helper
def relax(spins: int) -> int:
    """One turn of a spin loop, which gives up the core now and then. Returns `spins + 1`."""
    pause()
    if spins % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:
        _yield()
    return spins + 1


@task
def _worker_main(seat_address: int) -> None:
    seat = at(_Seat, seat_address, 0)
    offer = at(_Offer, seat.memory + _OFFER, 0)
    swap_float_mode(KERNEL_FLOAT_MODE)
    seen, spins, deadline = 0, 0, now_ns() + _SPIN_NS
    while True:
        ticket = atomic_load(address_of(offer))
        if ticket != 0 and ticket != seen:
            seen = ticket
            if seat.index < offer.threads:
                atomic_add(seat.memory + _INSIDE, 1)
                if atomic_load(address_of(offer)) == ticket and seat.index < offer.threads:
                    call(offer.function, offer.argument, seat.index, seat.memory + _COUNTERS)
                atomic_add(seat.memory + _INSIDE, -1)
                deadline = now_ns() + _SPIN_NS
        spins = relax(spins)
        if spins % _SPINS_PER_YIELD == 0 and now_ns() > deadline:
            # An offer made just before this is missed, which costs that one task a helper.
            atomic_swap(seat_address, 1)
            _acquire(seat.lock, 1)
            deadline = now_ns() + _SPIN_NS


@helper
def _run_here(function: int, argument: int, thread: int, counters: int) -> None:
    """The kernels' floating-point mode lasts for the task alone: a thread that OpenMP creates
    inherits its creator's mode for good."""
    mode = swap_float_mode(KERNEL_FLOAT_MODE)
    call(function, argument, thread, counters)
    swap_float_mode(mode)


@task
def _openmp_main(memory: int) -> None:
    offer = at(_Offer, memory + _OFFER, 0)
    thread = call(at(_OpenMp, memory + _OPENMP, 0).thread_number) & 0xFFFFFFFF
    _run_here(offer.function, offer.argument, thread, memory + _COUNTERS)


@helper
def _keep_away(pool: Pool, thread: int) -> None:
    """Lets a worker run wherever the caller may, except on the caller's core.

    A virtual machine's idle cores look unavailable to Linux, which then wakes the worker on the
    core of its waker and leaves the two to share it for hundreds of milliseconds.
    """
    cpus, here = pool.memory + _CPUS, _current_cpu()
    if 0 <= here < 8 * SPACING and _get_affinity(0, SPACING, cpus) == 0:
        mask = cpus + here // 64 * 8
        atomic_store(mask, atomic_load(mask) & ~(1 << here % 64))
        _set_affinity(thread, SPACING, cpus)  # which refuses an empty set


if sys.platform != "linux":
    _keep_away = helper(lambda pool, thread: None)


@helper
def _wake(pool: Pool, threads: int) -> None:
    owner = at(_Owner, pool.memory + _OWNER, 0)
    for index in range(1, threads):
        address = pool.memory + _SEATS + index * SPACING
        seat = at(_Seat, address, 0)
        if index > owner.workers:
            seat.memory, seat.index = pool.memory, index
            seat.lock = seat.lock or _new_lock()
            if seat.lock == 0:
                return
            _acquire(seat.lock, 0)
            seat.thread = _start_thread(pool.worker_main, address)
            if seat.thread == -1:
                return
            owner.workers = index
            _keep_away(pool, seat.thread)
        elif atomic_load(address) and atomic_swap(address, 0):
            _keep_away(pool, seat.thread)
            _release(seat.lock)


@helper
def _all_awake(pool: Pool, threads: int) -> bool:
    awake = threads - 1 <= at(_Owner, pool.memory + _OWNER, 0).workers
    for index in range(1, threads):
        awake = awake and not atomic_load(pool.memory + _SEATS + index * SPACING)
    return awake


@helper
def reserve(pool: Pool, threads: int, worth_waking: int, borrow: int) -> bool:
    """Tries to get the pool for a call. If it does, `release` must follow.

    A call too short to wait for sleeping workers gets only those that are awake. But one that
    closely follows another wakes them, for the calls that are likely to come.
    """
    if threads == 1 or not atomic_replace(pool.memory + _OWNER, 0, 1):
        return False
    owner = at(_Owner, pool.memory + _OWNER, 0)
    owner.borrowed = borrow and at(_OpenMp, pool.memory + _OPENMP, 0).parallel
    if owner.borrowed or worth_waking or _all_awake(pool, threads):
        return True
    if now_ns() - owner.last_finish_ns < _SPIN_NS // 4:
        _wake(pool, threads)
    release(pool)
    return False


@helper
def release(pool: Pool) -> None:
    at(_Owner, pool.memory + _OWNER, 0).last_finish_ns = now_ns()
    atomic_store(pool.memory + _OWNER, 0)


@helper
def run(pool: Pool, threads: int, function: int, argument: int) -> None:
    """Calls `function(argument, thread, counters)` here as thread 0, and on those of the workers
    1 to `threads - 1` that arrive in time. More than one thread needs the pool reserved.

    `counters` is the address of `COUNTERS_PER_THREAD * threads` zeros, `SPACING` bytes apart,
    or 0 if there is only one thread.
    """
    if threads == 1:
        _run_here(function, argument, 0, 0)
        return
    owner, offer = at(_Owner, pool.memory + _OWNER, 0), at(_Offer, pool.memory + _OFFER, 0)
    for counter in range(COUNTERS_PER_THREAD * threads):
        zero_bytes(pool.memory + _COUNTERS + counter * SPACING, 8)
    offer.threads, offer.function, offer.argument = threads, function, argument
    if owner.borrowed:
        call(owner.borrowed, pool.openmp_main, pool.memory, threads, 0)
        return
    owner.ticket += 1
    atomic_store(address_of(offer), owner.ticket)
    _wake(pool, threads)
    _run_here(function, argument, 0, pool.memory + _COUNTERS)
    atomic_swap(address_of(offer), 0)
    spins = 0
    while atomic_load(pool.memory + _INSIDE):
        spins = relax(spins)


@helper
def next_item(counters: int, previous: int) -> int:
    """Hands out 0, 1, 2, ... once each among a task's threads. `previous` starts at -1."""
    return atomic_add(counters, 1) if counters else previous + 1


def _allocate_pool() -> int:
    """Never freed: workers may still be looking at it while the interpreter shuts down."""
    calloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
    memory = calloc(("PyMem_RawCalloc", ctypes.pythonapi))(_POOL_BYTES + SPACING, 1)
    memory += -memory % SPACING
    # A child has none of the workers. All zeros is a pool that has yet to start them.
    os.register_at_fork(after_in_child=lambda: ctypes.memset(memory, 0, _POOL_BYTES))
    return memory


_MEMORY = _allocate_pool()


def the_pool() -> Pool:
    return Pool(memory=_MEMORY, worker_main=_worker_main.address, openmp_main=_openmp_main.address)


@functools.cache  # so a forked child, in which GNU OpenMP would hang, does not find it again
def find_openmp() -> None:
    """Lets calls borrow from the OpenMP runtime that this process has loaded, if there is one."""
    for name in ("libgomp.so.1", "libiomp5.so", "libomp.so", None):
        with contextlib.suppress(OSError, AttributeError):
            runtime = ctypes.CDLL(name, os.RTLD_NOLOAD)
            functions = (ctypes.c_void_p * 2).from_address(_MEMORY + _OPENMP)
            functions[1] = ctypes.cast(runtime.omp_get_thread_num, ctypes.c_void_p)
            functions[0] = ctypes.cast(runtime.GOMP_parallel, ctypes.c_void_p)
            return
