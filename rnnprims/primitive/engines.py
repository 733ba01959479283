"""The engines by name."""

import functools

from rnnprims.engine import Engine
from rnnprims.runtime import extras, forks

ENGINES = ("cpu", "cuda")


def engine_class(name: str) -> type[Engine]:
    """Imports the engine, and with it a compiler, only when it is needed."""
    return _cpu_engine() if name == "cpu" else _cuda_engine()


@functools.cache
@forks.uninterrupted()
def _cpu_engine() -> type[Engine]:
    from rnnprims.cpu.engine import CpuEngine

    return CpuEngine


@forks.uninterrupted()
def _cuda_engine() -> type[Engine]:
    try:
        from rnnprims.cuda.runtime.driver import current_device
    except ImportError as error:
        raise RuntimeError(extras.missing("engine", "cuda", error)) from error
    current_device()  # one clear error, if there is none
    from rnnprims.cuda.engine import CudaEngine

    return CudaEngine
