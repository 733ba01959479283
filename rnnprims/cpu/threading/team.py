"""Threads that share each step of one recurrence.

All members run the same loops, which are a series of *phases* with one work item per member:

    while next_item(team):
        first, last = item_range(team, count)
        ...

The loop ends when every item is done, so it is also the barrier. A member takes its own item,
whose weights are in its cache, and then any that nobody has claimed. So an absent member is not
missed, and a late one skips through the phases that are over and joins in.

Of a member's counters, `claimed` is the last phase in which its item was claimed. `done` is twice
the last phase in which it was finished, plus 1 if another member had to do it. A partition's first
member has `started` set once any thread has begun that partition.
"""

from rnnprims.cpu.threading.pool import Pool, TaskThread, relax
from rnnprims.jit import atomic
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import pause
from rnnprims.runtime.records import Pointer, Record

# Spins before looking whether an item was claimed. Looking makes its owner's next claim slower.
_PATIENCE = 48


class Team(Record):
    """One member's view of it."""

    pool: Pointer[Pool]
    first: int  # its first member among the pool's workers
    size: int
    rank: int
    phase: int
    item: int  # in hand, or -1 between phases
    tried: int  # items of this phase


@jit
def join(team: Team, size: int, partition: int, thread: TaskThread) -> bool:
    """Whether this thread should run this partition: it is a member, or nobody has started it."""
    team.pool, team.first, team.size = thread.pool, partition * size, size
    team.rank, team.phase, team.item = thread.index % size, 0, -1
    if thread.is_alone or atomic.replace(team.pool.workers[team.first].started, 0, 1):
        return True
    return size > 1 and thread.index // size == partition


@jit
def _claim_or_wait(team: Team) -> int:
    finished = 2 * team.phase
    while team.tried < team.size:
        item = (team.rank + team.tried) % team.size
        owner = team.pool.workers[team.first + item]
        done = atomic.load(owner.done)
        patience = _PATIENCE if team.tried else 0
        while patience and done < finished and not done & 1:
            pause()
            done, patience = atomic.load(owner.done), patience - 1
        team.tried += 1
        unclaimed = done < finished and atomic.load(owner.claimed) < team.phase
        if unclaimed and atomic.replace(owner.claimed, team.phase - 1, team.phase):
            return item
    for member in range(team.first, team.first + team.size):
        spins = 0
        while atomic.load(team.pool.workers[member].done) < finished:
            spins = relax(spins)
    return -1


@jit
def next_item(team: Team) -> bool:
    """Begins a phase, or marks the item in hand as done. False once the phase is over."""
    if team.size == 1:
        team.item = -1 - team.item
        return team.item == 0
    if team.item < 0:
        team.phase, team.tried = team.phase + 1, 0
    else:
        done = team.pool.workers[team.first + team.item].done
        atomic.store(done, 2 * team.phase + (team.item != team.rank))
    team.item = _claim_or_wait(team)
    return team.item >= 0


@jit
def balance(count: int, index: int, parts: int) -> tuple[int, int]:
    """One of `parts` nearly equal ranges that make up range(count)."""
    if parts == 1:
        return 0, count
    return count * index // parts, count * (index + 1) // parts


@jit
def cut_off(begin: int, end: int, size: int, descends: int) -> tuple[int, int, int, int]:
    """Up to `size` from the start of a range, or from its end. Gives that part, then the rest."""
    if descends:
        middle = max(begin, end - size)
        return middle, end, begin, middle
    middle = min(begin + size, end)
    return begin, middle, middle, end


@jit
def item_range(team: Team, count: int) -> tuple[int, int]:
    """The part of range(count) that belongs to the item in hand."""
    return balance(count, team.item, team.size)
