"""The worker pool.

`run` offers a task to the workers and runs it on the calling thread too. A task claims its work
items from shared counters, so the caller alone can finish it: nobody waits for a worker to arrive,
only for work that was begun. Workers are native threads that never take the GIL. They start when
first wanted, spin briefly after a task, and then sleep on a lock.
"""

import ctypes
import functools

import numpy as np

from rnnprims.jit import atomic, intrinsics
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import address_of, at, c_function, call, local, pause, size_of
from rnnprims.runtime import system
from rnnprims.runtime.memory import CACHE_LINE
from rnnprims.runtime.parallelism import MAX_THREADS
from rnnprims.runtime.records import Function, Pointer, Record, Trailing, zeros

_SPIN_NS = 300_000  # how long a worker stays awake for another task
_SPINS_PER_YIELD = 128  # a few microseconds

_yield = c_function(system.C_YIELD, returns_int=True)
_read_clock = c_function(system.C_CLOCK, returns_int=True)
_new_lock = c_function("PyThread_allocate_lock")
_acquire = c_function("PyThread_acquire_lock", returns_int=True)
_release = c_function("PyThread_release_lock")
_start_thread = c_function("PyThread_start_new_thread")
_current_cpu = c_function("sched_getcpu", returns_int=True)
_get_affinity = c_function("sched_getaffinity", returns_int=True)
_set_affinity = c_function("pthread_setaffinity_np", returns_int=True)
_TIME_UTC = 1


class _Line(Record):
    """Has a cache line to itself. An atomic operation on it applies to its first field."""

    alignment = CACHE_LINE


class Counter(_Line):
    value: int


class _OpenMp(_Line):
    parallel: Function  # GOMP_parallel, or null if there is no runtime to borrow from
    thread_number: Function  # omp_get_thread_num
    cpus: int  # the address of the process's cpu_set_t, if OpenMP pins threads


class _HostThreads(_Line):
    """A host runtime that sets these in a pool of its own runs all of that pool's tasks."""

    # parallel_for(context, function, pool, count) calls `function(pool, index)` for each index
    # below `count`, in any order and on any threads, and returns when all have returned.
    parallel_for: Function
    context: int
    memory: int  # this and the next: see `on_host`
    room: int


class _Owner(_Line):
    busy: int  # 1 while a caller has the pool; the other fields are that caller's
    ticket: int
    workers: int  # started so far
    last_finish_ns: int
    borrowed: int  # this call runs on OpenMP's threads, or on the host's


class _Task(_Line):
    ticket: int  # a new number for each task, and 0 once workers may no longer enter
    threads: int
    function: Function
    argument: int


class _WorkerSlot(_Line):
    asleep: int
    lock: int
    pool: int
    index: int
    thread: int  # its pthread_t


class Worker(Record):
    """A thread's slot, and its barrier counters, which are 0 when a task starts: see `team`."""

    slot: _WorkerSlot
    claimed: Counter
    done: Counter
    started: Counter


class Pool(Record):
    """All zeros is a pool that has yet to start its workers."""

    openmp: _OpenMp
    host: _HostThreads
    owner: _Owner
    task: _Task
    inside: Counter  # workers that are running the task, or about to
    items: Counter  # work items that were claimed
    cpus: Counter  # room for a cpu_set_t, for the owner's use
    workers: Trailing[Worker]


class TaskThread(Record):
    """One thread's view of a task."""

    pool: Pointer[Pool]
    index: int
    is_alone: int  # it then has no pool
    seen: int  # work items that it has asked for
    claimed: int  # the next one that is its own


class _Timespec(Record):
    seconds: int
    nanoseconds: int


@jit
def now_ns() -> int:
    clock = local(_Timespec)
    _read_clock(clock, _TIME_UTC)
    return clock.seconds * 1_000_000_000 + (clock.nanoseconds & 0xFFFFFFFF)  # a C long


@jit
def elapsed_ns(start: int) -> int:
    """The one clock that all systems have may be set back."""
    return abs(now_ns() - start)


@jit
def relax(spins: int) -> int:
    """One turn of a spin loop, which gives up the core now and then. Returns `spins + 1`."""
    pause()
    if spins % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:
        _yield()
    return spins + 1


@jit
def claims_next(thread: TaskThread) -> bool:
    """All threads go through a task's work items in one order. This is true for one of them."""
    if thread.claimed < thread.seen:
        thread.claimed = thread.seen if thread.is_alone else atomic.add(thread.pool.items, 1)
    thread.seen += 1
    return thread.claimed == thread.seen - 1


@jit
def _run_here(pool: Pool, function: Function, argument: int, index: int, is_alone: int) -> None:
    """The kernels' floating-point mode lasts for the task alone: a thread that OpenMP creates
    inherits its creator's mode for good."""
    thread, mode = local(TaskThread), intrinsics.swap_float_mode(intrinsics.KERNEL_FLOAT_MODE)
    thread.pool, thread.index, thread.is_alone = pool, index, is_alone
    thread.seen, thread.claimed = 0, -1
    call(function, argument, thread)
    intrinsics.swap_float_mode(mode)


@jit
def run_alone(function: Function, argument: int) -> None:
    _run_here(at(Pool, 0), function, argument, 0, 1)


@jit
def _worker_main(slot: _WorkerSlot) -> None:
    pool = at(Pool, slot.pool)
    task, seen, spins, idle_since = pool.task, 0, 0, now_ns()
    while True:
        ticket = atomic.load(task)
        if ticket != 0 and ticket != seen:
            seen = ticket
            if slot.index < task.threads:
                atomic.add(pool.inside, 1)
                if atomic.load(task) == ticket and slot.index < task.threads:
                    _run_here(pool, task.function, task.argument, slot.index, 0)
                atomic.add(pool.inside, -1)
                idle_since = now_ns()
        spins = relax(spins)
        if spins % _SPINS_PER_YIELD == 0 and elapsed_ns(idle_since) > _SPIN_NS:
            # A task that is offered just before this is missed, and so has one thread less.
            atomic.swap(slot, 1)
            _acquire(slot.lock, 1)
            idle_since = now_ns()


@jit
def _openmp_main(pool: Pool) -> None:
    index = call(pool.openmp.thread_number) & 0xFFFFFFFF
    if index < pool.task.threads:
        _run_here(pool, pool.task.function, pool.task.argument, index, 0)


@jit
def on_host(threads: int, parallel_for: Function, context: int, nbytes: int) -> Pool:
    """A new pool for one call on a host's threads, or null. It only holds their counters. So many
    bytes of `host.room` follow it, and the caller frees `host.memory`."""
    size = size_of(Pool) + threads * size_of(Worker)
    memory = intrinsics.malloc(CACHE_LINE + size + nbytes)
    pool = at(Pool, memory + -memory % CACHE_LINE)
    if memory:
        intrinsics.zero_bytes(pool, size)
        pool.host.parallel_for, pool.host.context = parallel_for, context
        pool.host.memory, pool.host.room = memory, address_of(pool) + size
    return pool


@jit
def _host_main(pool: Pool, index: int) -> None:
    _run_here(pool, pool.task.function, pool.task.argument, index, 0)


if system.IS_LINUX:

    @jit
    def _keep_away(pool: Pool, thread: int) -> None:
        """Lets a worker run wherever the caller may, except on the caller's core.

        A virtual machine's idle cores look unavailable to Linux, which then wakes the worker on
        the core of its waker and leaves the two to share it for hundreds of milliseconds.
        """
        here = _current_cpu()
        if 0 <= here < 8 * CACHE_LINE and _get_affinity(0, CACHE_LINE, pool.cpus) == 0:
            if pool.openmp.cpus:
                intrinsics.copy_bytes(pool.cpus, pool.openmp.cpus, CACHE_LINE)
            mask = address_of(pool.cpus) + here // 64 * 8
            atomic.store(mask, atomic.load(mask) & ~(1 << here % 64))
            _set_affinity(thread, CACHE_LINE, pool.cpus)  # which refuses an empty set

else:

    @jit
    def _keep_away(pool: Pool, thread: int) -> None: ...


@jit
def _wake(pool: Pool, threads: int) -> None:
    for index in range(1, threads):
        slot = pool.workers[index].slot
        if index > pool.owner.workers:
            slot.pool, slot.index, slot.lock = address_of(pool), index, slot.lock or _new_lock()
            if slot.lock == 0:
                return
            _acquire(slot.lock, 0)
            slot.thread = _start_thread(_worker_main, slot)
            if slot.thread & 0xFFFFFFFF == 0xFFFFFFFF:  # -1 as a C long
                return
            pool.owner.workers = index
            _keep_away(pool, slot.thread)
        elif atomic.load(slot) and atomic.swap(slot, 0):
            _keep_away(pool, slot.thread)
            _release(slot.lock)


@jit
def reserve(pool: Pool, threads: int, worth_waking: int, borrows: int) -> bool:
    """Tries to get the pool for a call. If it does, `release` must follow.

    A call too short to wait for sleeping workers gets only those that are awake. But one that
    closely follows another wakes them, for the calls that are likely to come.
    """
    if threads == 1 or not atomic.replace(pool.owner, 0, 1):
        return False
    pool.owner.borrowed = pool.host.parallel_for or (borrows and pool.openmp.parallel)
    awake = threads - 1 <= pool.owner.workers
    for index in range(1, threads):
        awake = awake and not atomic.load(pool.workers[index].slot)
    if pool.owner.borrowed or worth_waking or awake:
        return True
    if elapsed_ns(pool.owner.last_finish_ns) < _SPIN_NS // 4:
        _wake(pool, threads)
    release(pool)
    return False


@jit
def release(pool: Pool) -> None:
    pool.owner.last_finish_ns = now_ns()
    atomic.store(pool.owner, 0)


@jit
def run(pool: Pool, threads: int, function: Function, argument: int) -> None:
    """Calls `function(argument, TaskThread)` here as thread 0, and on those of the workers 1 to
    `threads - 1` that arrive in time. The pool must be reserved."""
    pool.items.value = 0
    for index in range(threads):
        worker = pool.workers[index]
        worker.claimed.value = worker.done.value = worker.started.value = 0
    pool.task.threads, pool.task.function, pool.task.argument = threads, function, argument
    if pool.host.parallel_for:
        call(pool.host.parallel_for, pool.host.context, _host_main, pool, threads)
        return
    if pool.owner.borrowed:
        # With the host's own number of threads: GNU OpenMP would end those that a team leaves out.
        call(pool.openmp.parallel, _openmp_main, pool, 0, 0)
        return
    pool.owner.ticket += 1
    atomic.store(pool.task, pool.owner.ticket)
    _wake(pool, threads)
    _run_here(pool, function, argument, 0, 0)
    atomic.swap(pool.task, 0)
    spins = 0
    while atomic.load(pool.inside):
        spins = relax(spins)


POOL = zeros(Pool, MAX_THREADS)
_OPENMP = POOL.view(np.int64)[:3]  # its first field
_BOUND = system.cpus_under_openmp()
_CPUS = np.packbits([cpu in _BOUND for cpu in range(8 * CACHE_LINE)], None, "little")
ctypes.pythonapi.Py_IncRef(ctypes.py_object((POOL, _CPUS)))  # workers outlive the interpreter
_OPENMP[2] = _CPUS.ctypes.data if _CPUS.any() else 0
# A child has none of the workers, and may choose its own CPUs.
system.at_fork(after_in_child=lambda: POOL.fill(0))


@functools.cache
def find_openmp() -> None:
    """Lets calls borrow from the OpenMP runtime that this process has loaded, if there is one.
    Between a framework's operators its workers spin, so ours would have to fight them for cores."""
    _OPENMP[1], _OPENMP[0] = reversed(system.openmp_functions() or (0, 0))
