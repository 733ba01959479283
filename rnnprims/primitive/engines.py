"""The choice of engine, and with it of the host for Python's arrays."""

import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from rnnprims.conf.checks import split_outputs
from rnnprims.conf.layout import WeightsLayout
from rnnprims.conf.ports import UNWANTED, Arguments, Convention
from rnnprims.conf.rnn import RnnConf
from rnnprims.engine import Entry, Executable, MatrixEntry
from rnnprims.runtime import extras, forks
from rnnprims.runtime.backend import Array, ArrayBackend

ENGINES = ("cpu", "cuda")


class Engine(NamedTuple):
    executable: type[Executable]
    bind: Callable[..., Entry]  # an executable and, optionally, a framework
    pack: Callable[[WeightsLayout, Any], Array]  # checked plain weights
    backend_of: Callable[[object], ArrayBackend]  # that of all arrays in a call with this x
    bind_matrix: Callable[..., MatrixEntry]  # a `MatrixPass`, and an array like those of its calls


def engine_named(name: str) -> Engine:
    """Imports the engine, and with it a compiler, only when it is needed."""
    return _cpu_engine() if name == "cpu" else _cuda_engine()


@functools.cache
@forks.uninterrupted()
def _cpu_engine() -> Engine:
    from rnnprims.cpu.engine import CpuExecutable
    from rnnprims.hosts import python
    from rnnprims.hosts.matrix import CpuMatrixEntry

    return Engine(CpuExecutable, python.bind, python.pack, python.backend_of, CpuMatrixEntry)


@forks.uninterrupted()
def _cuda_engine() -> Engine:
    try:
        from rnnprims.cuda.runtime.driver import current_device
    except ImportError as error:
        raise RuntimeError(extras.missing("engine", "cuda", error)) from error
    current_device()  # one clear error, if there is none
    from rnnprims.cuda.engine import CudaExecutable
    from rnnprims.hosts import device
    from rnnprims.hosts.matrix_on_device import CudaMatrixEntry

    return Engine(CudaExecutable, device.bind, device.pack, device.backend_of, CudaMatrixEntry)


@forks.prepares
def new_entry(conf: RnnConf, convention: Convention, framework: object = None) -> Entry:
    """Compiles the pass, or loads it from the cache."""
    engine = engine_named(conf.weights_layout.engine)
    executable = engine.executable(conf, convention)
    entry = engine.bind(executable, framework)
    if os.environ.get("RNNPRIMS_VERBOSE", "0") not in ("", "0"):
        entry = functools.partial(_run_and_log, executable, entry)
    count = len(conf.interface.output_sizes)
    return entry if count == 1 else functools.partial(_run_with_side_outputs, conf, entry)


def _run_with_side_outputs(conf: RnnConf, entry: Entry, *arguments: object) -> tuple[Any, ...]:
    """To a caller, y and its gradient are tuples of all outputs."""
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
