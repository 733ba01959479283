"""On a GPU: checks the CUDA engine, times it beside cuDNN, and measures its cost model's constants.

A crash or a hang costs only the job that has it. Results are written as each job ends.
"""

import argparse
import contextlib
import os
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from perf import report
from perf.gpu import plan, runner
from perf.gpu.results import Results
from perf.gpu.runner import Job, Record
from perf.gpu.toolkit import with_toolkit


def main(arguments: Sequence[str]) -> int:
    """Returns 0 if every job that was asked for has passed."""
    parser, every = _parser(), plan.all_jobs()
    asked = parser.parse_args(arguments)
    deadline = time.monotonic() + asked.budget
    try:
        wanted = plan.matching(every, asked.jobs) if asked.jobs else every
    except ValueError as error:
        parser.error(f"JOB: {error}")
    if asked.list:
        if asked != parser.parse_args(["--list", *asked.jobs]):
            parser.error("--list: expected no other option")
        print(*(f"{job.name}: {shlex.join(job.command)}" for job in wanted), sep="\n")
        return 0
    try:
        command = shlex.join(["python", "-m", "perf.gpu", *arguments])
        results = Results(asked.output, command, asked.resume)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"expected a writable --output, and a gpu.json for --resume: {error!r}")

    ended = {name for name, record in results.records.items() if record.outcome != "unfinished"}
    jobs = plan.with_prerequisites(every, {job.name for job in wanted} - ended)
    results.add({job.name: Record("unfinished") for job in jobs if job.name not in ended})
    _run(jobs, results, asked.timeout, deadline)
    print(f"\n{results}\n\nWrote gpu.json, gpu.txt and gpu.log in {asked.output}")
    return int(any(results.records[job.name].outcome != "passed" for job in [*jobs, *wanted]))


def _run(jobs: Sequence[Job], results: Results, timeout: float, deadline: float) -> None:
    # A borrowed machine may have no home folder to keep the kernels in, and jobs must share them.
    environment = {"RNNPRIMS_CACHE_DIR": str(report.ROOT / "build" / "kernels"), **os.environ}
    environment["RNNPRIMS_TEST_SLOW"] = "1"
    ends = runner.run(jobs, with_toolkit(environment), report.cores(), timeout, deadline)
    with contextlib.closing(ends):
        for job, record, output in ends:
            line = f"{job.name}: {record.outcome} after {record.seconds:.0f} s"
            results.add({job.name: record}, f"==== {line}\n{shlex.join(job.command)}\n{output}\n")
            print(line, flush=True)
            if job.name == plan.PROBE and record.outcome != "passed":
                print(output)
                return


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m perf.gpu", description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="*", metavar="JOB", help="such as speed, grid or speed/sensor (default: all)")
    add("--list", action="store_true", help="only print the jobs and their commands")
    add("--resume", type=Path, metavar="GPU_JSON", help="keep the jobs that ended in that run")
    add("--output", type=Path, default=report.ROOT / "perf" / "results", metavar="FOLDER")
    add("--budget", type=_seconds, default=540, help="for the whole run (default: %(default)s s)")
    add("--timeout", type=_seconds, default=120, help="for a silent job (default: %(default)s s)")
    return parser


def _seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, found {text!r}")
    return float(text)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs are stopped too
    sys.exit(main(sys.argv[1:]))
