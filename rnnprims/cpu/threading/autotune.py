"""Corrects the cost model by timing calls, as they come.

What a barrier costs cannot be known beforehand. It is far less between two cores that share a
cache than between two that do not, a virtual machine moves between the two, and other processes
may take the cores. Since all splits give the same bits, trying another now and then is safe.

What is learnt is how long a predicted cycle takes, for each kind of split and rough size of call.
So a shape that was never seen profits from the others. Callers on several threads may race on these
fields, which can only spoil an estimate.
"""

from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import set_word, word
from rnnprims.runtime.records import Record, Table, Trailing, zeros

_RUN = 3  # calls in a row that a candidate is timed for: the first move the weights to other caches
_PERIOD = 48  # such runs from one timing of a slower candidate to the next
_WORK_CLASSES, _BATCH_CLASSES, _TEAM_CLASSES = 16, 4, 7  # by powers of 4, of 4 and of 2


class Split(Record):
    """How threads share a call: `directions * groups` partitions at once, each with a team."""

    directions: int
    groups: int  # that the rows of the batch are dealt into
    team_size: int
    pipeline_steps: int  # if not 0, a team is a layer pipeline on chunks of this many steps
    threads: int
    cycles: int  # as predicted
    rank: int  # the same, under the assumptions for which it is the best


class Timings(Record):
    """Of one class of calls. Picoseconds for each predicted cycle follow, by the kind of split."""

    alignment = 8 * (2 + 2 * _TEAM_CLASSES)

    calls: int  # that were timed


class Tuner(Record):
    """All that an executable remembers between calls. No result depends on it."""

    steps: int  # so far, so that a call can walk the weights against the last one
    classes: Trailing[Timings]


def new_tuner() -> Tuner:
    return zeros(Tuner, _WORK_CLASSES * _BATCH_CLASSES)


@jit
def log2(value: int) -> int:
    """Rounded down."""
    power = 0
    while value >> power > 1:
        power += 1
    return power


@jit
def timings_of(tuner: Tuner, serial_cycles: int, batch: int) -> Timings:
    work = min(log2(serial_cycles >> 10) >> 1, _WORK_CLASSES - 1)
    return tuner.classes[work * _BATCH_CLASSES + min(log2(2 * batch) >> 1, _BATCH_CLASSES - 1)]


@jit
def kind_of(split: Split) -> int:
    """From 1 on."""
    if split.threads == 1:
        return 1
    return 2 + 2 * min(log2(split.team_size), _TEAM_CLASSES - 1) + (split.pipeline_steps > 0)


@jit
def pick(timings: Timings, candidates: Table[Split], count: int) -> Split:
    """Only timed calls count, so a candidate is kept until its workers are awake."""
    run, best = timings.calls // _RUN, candidates[0]
    if run < count:
        return candidates[run]
    if run % _PERIOD == 0:
        return candidates[run // _PERIOD % count]
    for index in range(1, count):
        other = candidates[index]
        expected = float(word(timings, kind_of(other))) * other.cycles
        if expected < float(word(timings, kind_of(best))) * best.cycles:
            best = other
    return best


@jit
def record(timings: Timings, split: Split, nanoseconds: int) -> None:
    """Noise only ever adds time, so an estimate falls at once and rises by degrees."""
    timings.calls += 1
    new = 1 + 1000 * nanoseconds // split.cycles
    old = word(timings, kind_of(split)) or new
    set_word(timings, kind_of(split), min(new, old + (new - old) // 4, old + old // 2))
