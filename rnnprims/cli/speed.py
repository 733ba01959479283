"""Times a call, and words the result."""

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from rnnprims.conf.desc import RnnDesc

_MOST_CALLS = 100_000


class Speed(NamedTuple):
    median_ms: float
    fastest_ms: float
    gflops: float  # at the median
    calls: int

    def __str__(self) -> str:
        return (
            f"{self.median_ms:.4g} ms, {self.gflops:.3g} GFLOP/s "
            f"(median of {self.calls:,} call(s); fastest {self.fastest_ms:.4g} ms)"
        )


def forward_operations(desc: RnnDesc, rows: int) -> int:
    """The multiplications and additions in the GEMMs of a forward pass over T * N rows."""
    weights = sum(
        math.prod(shape)
        for layer in range(desc.num_layers)
        for name, shape in desc.weight_shapes(layer).items()
        if name in ("layer", "iter", "projection")
    )
    return 2 * rows * weights * desc.num_directions


def time_calls(call: Callable[[], object], seconds: float) -> list[float]:
    """Repeats a call that has already run once, for about this long."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or (time.perf_counter() < deadline and len(times) < _MOST_CALLS):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return times


def measure_speed(call: Callable[[], object], operations: int, seconds: float) -> Speed:
    times = time_calls(call, seconds)
    median = statistics.median(times)
    return Speed(1e3 * median, 1e3 * min(times), operations / median / 1e9, len(times))
