"""Runs jobs in processes of their own, since a CUDA fault is sticky and a kernel may never end."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from perf.report import ROOT, Row

# "unfinished" says nothing about the job: the budget ended, or the probe failed.
Outcome = Literal["passed", "failed", "timed out", "skipped", "unfinished"]

_ROW = "row: "  # starts a line of a job's output that holds a row as JSON
_POLL_SECONDS, _GRACE_SECONDS = 0.05, 3


@dataclass(frozen=True)
class Job:
    """A command, which passes if its status is 0.

    Attributes:
        alone: whether nothing may run beside it, as when it measures time.
        after: a job that it waits for. If that one times out, this one is skipped.
    """

    name: str
    command: Sequence[str]
    alone: bool = False
    after: str | None = None


@dataclass(frozen=True)
class Record:
    """`summary` is the last line of the job's output that is not a row."""

    outcome: Outcome
    seconds: float = 0.0
    summary: str = ""
    rows: list[Row] = field(default_factory=list)


def emit(table: str, row: Row) -> None:
    """Sends a row from a job to the runner, which keeps it whatever becomes of the job."""
    print(f"\n{_ROW}{json.dumps({'table': table} | row)}", flush=True)


class _Process:
    def __init__(self, job: Job, environment: Mapping[str, str]) -> None:
        self.job, self._start = job, time.monotonic()
        self._output = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._size, self._last_output = 0, self._start
        # With a group of its own, the sanitizer's child ends with the sanitizer.
        self._child = subprocess.Popen(
            job.command, cwd=ROOT, env=environment, process_group=0,
            stdin=subprocess.DEVNULL, stdout=self._output, stderr=subprocess.STDOUT,
        )  # fmt: skip

    def outcome(self, timeout: float) -> Outcome | None:
        """None until it has ended, or has printed nothing for `timeout` seconds."""
        if (status := self._child.poll()) is not None:
            return "failed" if status else "passed"
        now, size = time.monotonic(), os.fstat(self._output.fileno()).st_size
        if size > self._size:
            self._size, self._last_output = size, time.monotonic()
        return "timed out" if now - self._last_output > timeout else None

    def stop(self) -> None:
        """A process that is stuck in the driver may outlive even SIGKILL, so no wait is endless."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self._child.pid, number)
                self._child.wait(_GRACE_SECONDS)

    def finish(self, outcome: Outcome) -> tuple[Record, str]:
        status = self._child.poll() or 0
        self.stop()
        with self._output:
            self._output.seek(0)
            output = self._output.read()
        if status < 0:
            output += f"\n{signal.strsignal(-status)}\n"
        rows, summary = [], ""
        for line in filter(str.strip, output.splitlines()):
            if not line.startswith(_ROW):
                summary = line.strip()
                continue
            with contextlib.suppress(ValueError):  # the job was stopped within this line
                rows.append(json.loads(line.removeprefix(_ROW)))
        return Record(outcome, time.monotonic() - self._start, summary, rows), output


def run(
    jobs: Sequence[Job], environment: Mapping[str, str], slots: int, timeout: float, deadline: float
) -> Generator[tuple[Job, Record, str], None, None]:
    """Starts the jobs in order, up to `slots` at once. Yields each with its output as it ends.

    At `deadline`, on the monotonic clock, jobs that are running are stopped and no more start.
    """
    running: list[_Process] = []
    pending, hung = list(jobs), set()

    def can_start(job: Job) -> bool:
        waits = any(job.alone or p.job.alone or p.job.name == job.after for p in running)
        return len(running) < slots and not waits and time.monotonic() < deadline

    try:
        while running or (pending and time.monotonic() < deadline):
            while pending and can_start(pending[0]):
                if (job := pending.pop(0)).after in hung:
                    yield job, Record("skipped", summary=f"{job.after} timed out"), ""
                    continue
                try:
                    running.append(_Process(job, environment))
                except OSError as error:
                    yield job, Record("failed", summary=str(error)), ""
            time.sleep(_POLL_SECONDS)
            for process in list(running):
                outcome = process.outcome(timeout)
                if outcome or time.monotonic() >= deadline:
                    running.remove(process)
                    if outcome == "timed out":
                        hung.add(process.job.name)
                    yield process.job, *process.finish(outcome or "unfinished")
    finally:
        for process in running:
            process.stop()
