"""The peak memory of a call, measured in a process of its own. Needs Linux and glibc."""

import ctypes
import gc
import multiprocessing
import platform
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from perf.shapes import Shape
from perf.timing import Contender

AVAILABLE = platform.libc_ver()[0] == "glibc" and Path("/proc/self/clear_refs").exists()
RESOLUTION = 256 * 1024  # bytes, roughly: the kernel adds up each CPU's pages in batches
_M_MMAP_THRESHOLD = -3


def peak_growth(enter: Callable[[Shape], Contender], shape: Shape, preload: list[str]) -> int:
    """By how many bytes the resident set grows, at most, during the first two calls.

    The weights and input exist beforehand, and a tiny network has loaded the code. `enter` must
    pickle. The modules in `preload` are imported once, for all such processes.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(preload)
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_measure, enter, shape).result()


def _measure(enter: Callable[[Shape], Contender], shape: Shape) -> int:
    libc = ctypes.CDLL(None)
    # Freed blocks go back to the system at once, so that none is counted twice or reused unseen.
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * 1024)
    tiny = replace(shape, steps=min(shape.steps, 4), batch=min(shape.batch, 2))
    enter(replace(tiny, input_size=8, hidden_size=8)).outputs()
    contender = enter(shape)
    before = start_watching()
    with contender.setting():
        for _ in range(2):
            contender.call()
    return status("VmHWM") - before


def start_watching() -> int:
    """Resets the high-water mark, and returns the size of the resident set."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return status("VmRSS")


def status(field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(fields[field].split()[0])
