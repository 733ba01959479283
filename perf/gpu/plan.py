"""The jobs of a run, the most informative first."""

import sys
from collections.abc import Collection, Sequence

from perf.gpu.runner import Job
from perf.shapes import SUITE, Shape

PYTHON = [sys.executable, "-u", "-X", "faulthandler"]
PROBE = "probe"  # if this job fails, no other can work
# FlashRNN publishes the time of cuDNN on an H100 for the last one, which checks our method.
SHAPES = SUITE | {"flashrnn": Shape("flashrnn", "lstm", 1, 1024, 16, 768, 768)}

# Between them, these select every test once. A test that names no family counts as "step".
_FAMILIES = {
    "step": "not (block or cluster or grid)",
    "block": "block and not (cluster or grid)",
    "cluster": "cluster and not grid",
    "grid": "grid",
}
# A file and a selection. Most of the tests' time goes to compiling, so there are many groups.
_TEST_GROUPS = {
    "cells": ("test_parity.py", "every_cell"),
    "parity": ("test_parity.py", "not every_cell"),
    "gold": ("test_gold_cases.py", "test_"),
    "tensor-cores": ("test_tensor_cores.py", "test_"),
    "research": ("test_research_cells.py", "test_"),
    "timetables": ("test_timetables.py", "test_"),
    "narrow": ("test_narrow_weights.py", "test_"),
}
_SMOKE_FILES = " ".join(dict.fromkeys(file for file, _ in _TEST_GROUPS.values()))
# Not initcheck: kernels load padding that nothing wrote, and then mask it.
_SANITIZERS = ("memcheck", "racecheck", "synccheck")


def _worker(*arguments: str) -> list[str]:
    return [*PYTHON, "-m", "perf.gpu.worker", *arguments]


def _pytest(files: str, *options: str) -> list[str]:
    """With -v each test prints its name first, so a job that times out says where."""
    common = ["-v", "--tb=short", "-p", "no:cacheprovider", "--gpu-only"]
    paths = [f"tests/cuda/{file}" for file in files.split(" ")]
    return [*PYTHON, "-m", "pytest", *paths, *common, *options]


def _sanitizer(tool: str) -> list[str]:
    return [
        "compute-sanitizer",
        f"--tool={tool}",
        "--error-exitcode=1",
        "--report-api-errors=no",  # the engine asks for a current context, and may have none
        "--launch-timeout=0",  # the runner has its own
        "--max-connections=100",  # each of the sanitizers that run together takes a port
    ]


def all_jobs() -> list[Job]:
    smoke = {
        family: _pytest(_SMOKE_FILES, "-m", "smoke", "-k", selection)
        for family, selection in _FAMILIES.items()
    }
    grouped = {f"--ignore=tests/cuda/{file}" for file, _ in _TEST_GROUPS.values()}
    return [
        Job(PROBE, _worker("probe"), alone=True),
        *(Job(f"smoke/{family}", command) for family, command in smoke.items()),
        # The checks compile side by side, so that the timings, which run alone, find a full cache.
        *(Job(f"check/{name}", _worker("check", name)) for name in SHAPES),
        Job("constants", _worker("constants"), alone=True),
        *(Job(f"speed/{name}", _worker("speed", name), True, f"check/{name}") for name in SHAPES),
        *(
            Job(f"sanitizer/{tool}/{family}", _sanitizer(tool) + command, after=f"smoke/{family}")
            for tool in _SANITIZERS
            for family, command in smoke.items()
        ),
        Job("tests/others", _pytest("", *sorted(grouped))),
        *(
            Job(f"tests/{group}/{family}", _pytest(file, "-k", f"({tests}) and ({selection})"))
            for group, (file, tests) in _TEST_GROUPS.items()
            for family, selection in _FAMILIES.items()
        ),
    ]


def matching(jobs: Sequence[Job], patterns: Sequence[str]) -> list[Job]:
    """A pattern is one or more whole parts of a name: "speed", "grid" or "speed/sensor"."""
    found = {p: [job for job in jobs if f"/{p}/" in f"/{job.name}/"] for p in patterns}
    if unknown := [pattern for pattern in patterns if not found[pattern]]:
        raise ValueError(f"expected parts of the names that --list prints, found {unknown[0]!r}")
    return [job for job in jobs if any(job in some for some in found.values())]


def with_prerequisites(jobs: Sequence[Job], names: Collection[str]) -> list[Job]:
    """The named jobs, the probe, and the jobs that they come after, which fill the kernel cache."""
    needed = {PROBE, *names, *(job.after for job in jobs if job.name in names)}
    return [job for job in jobs if job.name in needed]
