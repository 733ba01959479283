"""Runs a function in a new interpreter with a time limit, so that a crash or a hang is only a
failed test."""

import contextlib
import ctypes
import functools
import inspect
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
_RUN = """
import inspect, runpy, sys
function = inspect.unwrap(runpy.run_path(sys.argv[1], run_name="isolated")[sys.argv[2]])
function(**eval(sys.argv[3]))
"""


class _ProcessGroup:
    """A process that leads a new session, and all that it starts."""

    def __init__(self, process):
        self._id = process.pid

    def abort(self):
        self._send(signal.SIGABRT)  # which prints where each thread is

    def close(self):
        self._send(signal.SIGKILL)

    def _send(self, number):
        # macOS gives the latter for a group of zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._id, number)


class _Job:
    """The same on Windows, where an aborted process prints nothing."""

    def __init__(self, process):
        self._kernel = ctypes.WinDLL("kernel32")
        self._kernel.CreateJobObjectW.restype = ctypes.c_void_p
        self._job = ctypes.c_void_p(self._kernel.CreateJobObjectW(None, None))
        joined = self._kernel.AssignProcessToJobObject(self._job, ctypes.c_void_p(process._handle))
        assert joined or process.poll() is not None

    def abort(self):
        self._kernel.TerminateJobObject(self._job, 1)

    def close(self):
        self.abort()
        self._kernel.CloseHandle(self._job)


def start(*arguments, env=None, cwd=ROOT, **options):
    """Python with these arguments. In `env`, None removes a variable."""
    environment = {name: str(v) for name, v in (os.environ | (env or {})).items() if v is not None}
    process = subprocess.Popen(
        [sys.executable, "-X", "faulthandler", *map(str, arguments)],
        env=environment, cwd=cwd, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
        start_new_session=True, **options,
    )  # fmt: skip
    process.family = _Job(process) if sys.platform == "win32" else _ProcessGroup(process)
    return process


def finish(process, seconds=180):
    """The output of a process, which must succeed in time. Children that it left are ended."""
    try:
        output, errors = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        process.family.abort()
        raise AssertionError(f"no end in {seconds} s:\n{process.communicate()[1]}") from None
    finally:
        process.family.close()
    assert process.returncode == 0, f"status {process.returncode}:\n{output[-1000:]}\n{errors}"
    return output


def run(function, env=None, seconds=180, **arguments):
    """The output of a top-level function, whose arguments must be literals."""
    source = inspect.getfile(inspect.unwrap(function))
    return finish(start("-c", _RUN, source, function.__name__, repr(arguments), env=env), seconds)


def isolated(test):
    """For a test whose arguments, if any, are literal parameters."""

    @functools.wraps(test)
    def in_new_process(**arguments):
        run(test, **arguments)

    return in_new_process
