"""`python -m perf.gpu` with the emulator behind the driver's C interface, on tiny shapes.

    python -m tests.cuda.emulator.rehearsal [ARGUMENTS OF perf.gpu]

Its times mean nothing. PyTorch runs on the CPU, where it stands in for cuDNN too.

REHEARSAL_FAULTS   such as "hang:recurrence_on_a_grid,wrong:input_gradient": what each launch of a
                   kernel does instead of running. The kinds are crash, hang, error and wrong
REHEARSAL_COMPILE  if set, each kernel is also compiled to machine code
"""

import os
import runpy
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

from perf.gpu import plan
from perf.shapes import Shape

SHAPES = [
    Shape("single", "rnn", 1, 1, 1, 2, 2),
    Shape("dense", "lstm", 1, 2, 1, 2, 2),
    Shape("ragged", "gru", 1, 2, 2, 2, 2, bidirectional=True, ragged=True),
]


class HostEvent:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.seconds = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, later):
        return 1e3 * (later.seconds - self.seconds)


def inject_faults(device, faults):
    """`faults` has the kind of fault for each kernel's name."""
    execute = device.execute

    def faulty(kernel, grid, words):
        match faults.get(kernel.name):
            case None:
                execute(kernel, grid, words)
            case "crash":
                signal.raise_signal(signal.SIGSEGV)
            case "hang":
                time.sleep(3600)
            case "error":
                raise RuntimeError("an injected error")
            case kind:
                assert kind == "wrong", kind

    device.execute = faulty


def use_libcuda(folder):
    """Returns the driver's device, which shares the emulated one's memory and log."""
    from rnnprims.cuda.runtime import driver
    from tests.cuda.emulator import libcuda

    library = libcuda.start(folder, compiles=bool(os.environ.get("REHEARSAL_COMPILE")))
    pairs = filter(None, os.environ.get("REHEARSAL_FAULTS", "").split(","))
    inject_faults(library.device, dict(pair.split(":")[::-1] for pair in pairs))
    device = driver.current_device()
    device.memory = library.device.memory
    return device


def shrink_constants(monkeypatch):
    from perf.gpu import microbenchmarks

    for name, value in {"TURNS": 1, "SAMPLES": 1, "REPEATS": 2, "THREADS": 64}.items():
        monkeypatch.setattr(microbenchmarks, name, value)


def use_cpu_tensors(device, monkeypatch):
    import torch

    from perf.gpu import contenders, speed
    from perf.timing import Schedule
    from tests.cuda import libraries

    libraries.emulated_torch_modules(device, monkeypatch)
    monkeypatch.setattr(contenders, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(contenders, "cudnn_version", lambda: None)
    monkeypatch.setattr(torch.cuda, "Event", HostEvent)
    monkeypatch.setattr(speed, "SCHEDULE", Schedule(rounds=1, turn_seconds=0.001))
    monkeypatch.setattr(speed, "EVENT_SAMPLES", 1)


def main(arguments):
    """The parent starts each job as this module again, followed by `-m` and the job's module."""
    plan.SHAPES = {shape.name: shape for shape in SHAPES}
    if arguments[:1] != ["-m"]:
        sys.modules.update(dict.fromkeys(["greenlet", "torch", "cuda", "numba"]))  # not importable
        plan.PYTHON = [*plan.PYTHON, "-m", "tests.cuda.emulator.rehearsal"]
        runpy.run_module("perf.gpu", run_name="__main__")
    del sys.argv[:2]
    with tempfile.TemporaryDirectory() as folder:
        device = use_libcuda(Path(folder))
    if arguments[2] == "constants":
        shrink_constants(pytest.MonkeyPatch())
    elif arguments[2] in ("check", "speed"):
        os.environ["OMP_NUM_THREADS"] = "1"
        use_cpu_tensors(device, pytest.MonkeyPatch())
    runpy.run_module(arguments[1], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
