"""The engines by name."""

from rnnprims.engine import Engine
from rnnprims.runtime import forks

ENGINES = ("cpu", "cuda")


@forks.prepares
def engine_class(name: str) -> type[Engine]:
    """Imports the engine, and with it a compiler, only when it is needed."""
    if name == "cpu":
        from rnnprims.cpu.engine import CpuEngine

        return CpuEngine
    try:
        from rnnprims.cuda.runtime.driver import current_device
    except ImportError as error:
        raise RuntimeError(
            f"engine: 'cuda' needs numba-cuda: pip install 'rnnprims[cuda]' ({error})"
        ) from error
    current_device()  # one clear error, if there is none
    from rnnprims.cuda.engine import CudaEngine

    return CudaEngine
