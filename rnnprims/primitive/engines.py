"""The choice of engine, and with it of the host for Python's arrays."""

import functools
import os
import sys
import time
from typing import Any

import numpy as np

from rnnprims.conf.chain import ChainConf
from rnnprims.conf.checks import split_outputs
from rnnprims.conf.ports import UNWANTED, Arguments, Convention
from rnnprims.conf.rnn import RnnConf
from rnnprims.engine import Engine, Entry, Executable
from rnnprims.runtime import extras, forks, memory
from rnnprims.runtime.backend import NUMPY

ENGINES = ("cpu", "cuda")


def engine_named(name: str) -> Engine:
    """Imports the engine, and with it a compiler, only when it is needed."""
    return _cpu_engine() if name == "cpu" else _cuda_engine()


@functools.cache
@forks.uninterrupted()
def _cpu_engine() -> Engine:
    from rnnprims.cpu.engine import CpuExecutable, configure, describe
    from rnnprims.hosts import python
    from rnnprims.hosts.matrix import CpuMatrixEntry

    host = python.bind, python.pack, lambda x: NUMPY, CpuMatrixEntry
    return Engine(configure, describe, memory.require, np.asarray, CpuExecutable, *host)


@forks.uninterrupted()
def _cuda_engine() -> Engine:
    try:
        from rnnprims.cuda.runtime.driver import current_device
    except ImportError as error:
        raise RuntimeError(extras.missing("engine", "cuda", error)) from error
    gpu = current_device()  # one clear error, if there is none
    from rnnprims.cuda.conf import describe
    from rnnprims.cuda.engine import CudaExecutable, configure_here
    from rnnprims.cuda.runtime.memory import Buffer, require
    from rnnprims.hosts import device
    from rnnprims.hosts.matrix_on_device import CudaMatrixEntry

    fits, upload = functools.partial(require, gpu), functools.partial(Buffer.holding, gpu)
    host: Any = device.DeviceEntry, device.pack, device.backend_of, CudaMatrixEntry
    return Engine(configure_here, describe, fits, upload, CudaExecutable, *host)


@forks.prepares
def new_entry(conf: RnnConf | ChainConf, convention: Convention, framework: object = None) -> Entry:
    """Compiles the pass, or loads it from the cache. Only the CPU has an executable for a chain."""
    engine = engine_named("cpu" if isinstance(conf, ChainConf) else conf.weights_layout.engine)
    executable = engine.executable(conf, convention)
    entry = engine.bind(executable, framework)
    if os.environ.get("RNNPRIMS_VERBOSE", "0") not in ("", "0"):
        entry = functools.partial(_run_and_log, executable, entry)
    return with_side_outputs(executable.conf, entry)


def with_side_outputs(conf: RnnConf, entry: Entry) -> Entry:
    """To a caller, y and its gradient are tuples of all outputs."""
    count = len(conf.interface.output_sizes)
    return entry if count == 1 else functools.partial(_run_with_side_outputs, conf, entry)


def _run_with_side_outputs(conf: RnnConf, entry: Entry, *arguments: object) -> tuple[Any, ...]:
    given, count = Arguments(*arguments), len(conf.interface.output_sizes)
    y, sides = split_outputs("out", given.y, count)
    dy, dsides = split_outputs("dy", given.dy, count)
    results = entry(*given._replace(y=y, side_outputs=sides, dy=dy, dside_outputs=dsides))
    if not conf.is_fwd:
        return results
    return None if y is UNWANTED else (results[0], *results[-1]), *results[1:-1]


def _run_and_log(executable: Executable, entry: Entry, *arguments: object) -> tuple[Any, ...]:
    started, results = time.perf_counter(), entry(*arguments)
    milliseconds, conf = 1e3 * (time.perf_counter() - started), executable.conf
    _, (steps, batch, *_) = executable.checks.sizes_of(Arguments(*arguments))
    problem = conf.problem.replace(f"t{conf.n_iter}mb{conf.mb}", f"t{steps}mb{batch}")
    fields = conf.weights_layout.engine, conf.target.name, conf.prop_kind, conf.dt_conf
    print(
        f"rnnprims_verbose,exec,{','.join(fields)},{conf.exec_dir},{type(conf.desc.cell).__name__},"
        f"{problem},{milliseconds:.6g}",
        file=sys.stderr,
    )
    return results
