"""Threads that split each step of one recurrence by hidden units.

All members run the same loops, which are a series of *phases*. A phase has one share per member:

    share = first_share(team)
    while share >= 0:
        ...  # that share of the work
        share = next_share(team, share)

The loop ends when every share is done, so it is also the barrier. A member takes its own share,
whose weights are in its cache, and then any that nobody has claimed. So an absent member is not
missed, and a late one skips through the phases that are over and joins in.
"""

from rnnprims.cpu.codegen.intrinsics import Record, atomic_load, atomic_replace, atomic_store, pause
from rnnprims.cpu.jit import helper
from rnnprims.cpu.threading.pool import COUNTERS_PER_THREAD, SPACING, relax

__all__: list[str] = []

# A thread's counters. _CLAIMED is the last phase whose share was claimed. _DONE is twice the
# last phase whose share was finished, plus 1 if another member had to do it. _STARTED is set
# once the lane whose first member this thread is has been started.
_CLAIMED, _DONE, _STARTED = 0, SPACING, 2 * SPACING
_BOARD_BYTES = COUNTERS_PER_THREAD * SPACING
# Spins before looking whether a share was claimed. Looking makes its owner's next claim slower.
_PATIENCE = 48


class Team(Record):
    size: int
    rank: int
    board: int  # the members' counters
    phase: int
    tried: int  # shares of this phase


@helper
def join(team: Team, size: int, lane: int, thread: int, counters: int) -> bool:
    """Whether this thread should run this lane: it is a member, or nobody has started it."""
    team.size, team.rank, team.phase = size, thread % size, 0
    team.board = counters + lane * size * _BOARD_BYTES
    if counters == 0:
        return True
    first = atomic_replace(team.board + _STARTED, 0, 1)
    return first != 0 or (size > 1 and thread // size == lane)


@helper
def _claim_or_wait(team: Team) -> int:
    finished = 2 * team.phase
    while team.tried < team.size:
        share = (team.rank + team.tried) % team.size
        counters = team.board + share * _BOARD_BYTES
        done = atomic_load(counters + _DONE)
        for _ in range(_PATIENCE if team.tried else 0):
            if done >= finished or done & 1:
                break
            pause()
            done = atomic_load(counters + _DONE)
        team.tried += 1
        unclaimed = done < finished and atomic_load(counters + _CLAIMED) < team.phase
        if unclaimed and atomic_replace(counters + _CLAIMED, team.phase - 1, team.phase):
            return share
    for share in range(team.size):
        spins = 0
        while atomic_load(team.board + share * _BOARD_BYTES + _DONE) < finished:
            spins = relax(spins)
    return -1


@helper
def first_share(team: Team) -> int:
    """Begins the next phase."""
    if team.size == 1:
        return 0
    team.phase += 1
    team.tried = 0
    return _claim_or_wait(team)


@helper
def next_share(team: Team, share: int) -> int:
    """Marks `share` done."""
    if team.size == 1:
        return -1
    atomic_store(team.board + share * _BOARD_BYTES + _DONE, 2 * team.phase + (share != team.rank))
    return _claim_or_wait(team)


@helper
def portion(count: int, share: int, shares: int) -> tuple[int, int]:
    """One of `shares` nearly equal ranges that make up range(count)."""
    if shares == 1:
        return 0, count
    return count * share // shares, count * (share + 1) // shares
