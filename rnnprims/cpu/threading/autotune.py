"""Picks among a few candidate splits of one call by timing them, as the calls come.

What a barrier costs cannot be known beforehand. It is far less between two cores that share a
cache than between two that do not, a virtual machine moves between the two, and other processes
may take the cores. Since all splits give the same bits, trying another now and then is safe.

Callers on several threads may race on these fields, which can only spoil an estimate.
"""

from rnnprims.cpu.jit import jit
from rnnprims.runtime.records import Record, Table

_RUN = 3  # calls in a row that a candidate is timed for: the first move the weights to other caches
_PERIOD = 48  # such runs from one timing of a slower candidate to the next


class Split(Record):
    """How threads share a call: `directions * groups` partitions at once, each with a team."""

    directions: int
    groups: int  # that the rows of the batch are dealt into
    team_size: int
    pipeline_steps: int  # if not 0, a team is a layer pipeline on chunks of this many steps
    threads: int
    worth_waking: int
    cycles: int  # as predicted
    nanoseconds: int = 0  # as measured


class Tuner(Record):
    """For one size of call and one limit of threads."""

    candidates: Table[Split]
    count: int
    gradient_threads: int  # for the whole-sequence GEMMs of the backward pass
    calls: int = 0  # that were timed
    steps: int = 0  # so far, so that a call can walk the weights against the last one


@jit
def pick(tuner: Tuner) -> Split:
    """Only timed calls count, so a candidate is kept until its workers are awake."""
    run, best = tuner.calls // _RUN, tuner.candidates[0]
    if run < tuner.count:
        return tuner.candidates[run]
    if run % _PERIOD == 0:
        return tuner.candidates[run // _PERIOD % tuner.count]
    for index in range(1, tuner.count):
        if tuner.candidates[index].nanoseconds < best.nanoseconds:
            best = tuner.candidates[index]
    return best


@jit
def record(tuner: Tuner, split: Split, nanoseconds: int) -> None:
    """Noise only ever adds time, so an estimate falls at once and rises by degrees."""
    tuner.calls += 1
    old = split.nanoseconds or nanoseconds
    split.nanoseconds = min(nanoseconds, old + (nanoseconds - old) // 4, old + old // 2)
