"""How a call is timed: checked first, then alternated with its rivals over several rounds."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

Key = TypeVar("Key", bound=Hashable)

# Float32 results differ by about 1e-6 from rounding; a wrong gate or row differs by about 1e-1.
FLOAT32_TOLERANCE = 1e-4
_LONG_CALL_SECONDS = 0.02  # beside which cold caches and sleeping workers cost next to nothing


@dataclass(frozen=True)
class Contender:
    """One way to do a job.

    Attributes:
        call: the whole public call, which is what gets timed.
        read: turns its result into arrays in the layouts of rnnprims, off the clock.
        setting: the library's global state, such as its thread count, while it has its turn.
        form: which of the library's ways this is.
    """

    call: Callable[[], Any]
    read: Callable[[Any], Sequence[np.ndarray]]
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext
    form: str = ""

    def outputs(self) -> list[np.ndarray]:
        with self.setting():
            return [np.array(array) for array in self.read(self.call())]


@dataclass(frozen=True)
class Schedule:
    """A contender has one turn a round. A turn is a run of samples; a sample, a run of calls.

    Short calls get further rounds, until the race has taken `seconds_each` for each contender.
    """

    rounds: int
    turn_seconds: float
    seconds_each: float = 0.0
    sample_seconds: float = 2e-4


class Disagreement(Exception):
    """Two contenders did not compute the same thing, so their times cannot be compared."""


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """The norm of the difference over the norm of `expected`."""
    expected = np.asarray(expected, np.float64)
    difference = found - expected
    return float(np.sqrt(np.sum(difference**2) / (np.sum(expected**2) or 1)))


def check_agreement(
    label: str,
    found: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    tolerance: float = FLOAT32_TOLERANCE,
) -> None:
    shapes = [[array.shape for array in arrays] for arrays in (expected, found)]
    if shapes[0] != shapes[1]:
        raise Disagreement(f"{label}: expected outputs of shapes {shapes[0]}, found {shapes[1]}")
    for index, error in enumerate(map(relative_error, found, expected)):
        if not error <= tolerance:  # NaN fails too
            raise Disagreement(
                f"{label}: expected output {index} within {tolerance:g}, found {error:.3g} off"
            )


def fastest_form(
    label: str,
    forms: Sequence[Contender],
    expected: Sequence[np.ndarray],
    tolerance: float = FLOAT32_TOLERANCE,
) -> Contender:
    """Checks each of a library's ways to do a job, and keeps the one that wins a short race."""
    for form in forms:
        check_agreement(f"{label} {form.form}".strip(), form.outputs(), expected, tolerance)
    if len(forms) == 1:
        return forms[0]
    rounds = race(dict(enumerate(forms)), Schedule(rounds=1, turn_seconds=0.004))
    # Noise is unlikely to have cost a factor of two; closer forms get more rounds.
    close = {i: forms[i] for i in rounds if rounds[i][0] < 2 * min(rounds.values())[0]}
    if len(close) > 1:
        for i, more in race(close, Schedule(rounds=2, turn_seconds=0.004)).items():
            rounds[i] += more
    return forms[min(close, key=lambda i: min(rounds[i]))]


def race(contenders: Mapping[Key, Contender], schedule: Schedule) -> dict[Key, list[float]]:
    """Each contender's seconds per call in each round. The order rotates from round to round."""
    keys = list(contenders)
    rounds: dict[Key, list[float]] = {key: [] for key in keys}
    deadline = time.perf_counter() + schedule.seconds_each * len(keys)
    gc.disable()
    try:
        for index in itertools.count():
            if index >= schedule.rounds and time.perf_counter() >= deadline:
                break
            first = index % len(keys)
            for key in keys[first:] + keys[:first]:
                wait_until_idle()
                with contenders[key].setting():
                    rounds[key].append(_turn(contenders[key].call, schedule))
    finally:
        gc.enable()
    return rounds


def medians(rounds: Mapping[Key, list[float]]) -> dict[Key, float]:
    return {key: statistics.median(seconds) for key, seconds in rounds.items()}


def wait_until_idle(patience: float = 0.5) -> None:
    """Sleeps while other threads of this process spin, as a pool's workers do after a call."""
    deadline = time.perf_counter() + patience
    # The kernel counts a running thread's time at its ticks, so look for longer than one.
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.0005:
            return


def _turn(call: Callable[[], Any], schedule: Schedule) -> float:
    """The median seconds per call, after a warm-up that fills the caches and wakes the workers."""
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < schedule.turn_seconds / 4:
        call()
        calls += 1
    if calls == 1 and elapsed > max(4 * schedule.turn_seconds, _LONG_CALL_SECONDS):
        return elapsed
    repeats = range(max(1, int(schedule.sample_seconds * calls / elapsed)))
    samples: list[float] = []
    while sum(samples) < schedule.turn_seconds:
        start = time.perf_counter()
        for _ in repeats:
            call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) / len(repeats)
