"""Picks among a few splits of one call by timing them, as the calls come.

What a barrier costs cannot be known beforehand. It is far less between two cores that share a
cache than between two that do not, a virtual machine moves between the two, and other processes
may take the cores. Since all splits give the same bits, trying another now and then is safe.

Callers on several threads may race on these fields, which can only spoil an estimate.
"""

from rnnprims.cpu.codegen.intrinsics import at
from rnnprims.cpu.jit import helper
from rnnprims.cpu.records import Split

__all__: list[str] = []

_TURN = 3  # calls in a trial: the first ones move the weights to other caches
_PERIOD = 48  # turns from one trial to the next


@helper
def pick(splits: int) -> Split:
    """The split for this call, from an array whose first element keeps the count.

    Only recorded calls count, so a trial lasts until its workers are awake and have been timed.
    """
    first = best = at(Split, splits, 0)
    if first.rivals == 0:
        return first
    turn, count = first.calls // _TURN, first.rivals + 1
    if turn < count:
        return at(Split, splits, turn)
    if turn % _PERIOD == 0:
        return at(Split, splits, turn // _PERIOD % count)
    for index in range(1, count):
        rival = at(Split, splits, index)
        if rival.nanoseconds < best.nanoseconds:  # one that is yet to be timed has 0
            best = rival
    return best


@helper
def record(splits: int, split: Split, nanoseconds: int) -> None:
    """Noise only ever adds time, so an estimate falls at once and rises by degrees."""
    at(Split, splits, 0).calls += 1
    old = split.nanoseconds or nanoseconds
    split.nanoseconds = min(nanoseconds, old + (nanoseconds - old) // 4, old + old // 2)
