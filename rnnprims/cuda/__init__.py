"""The CUDA engine. Importing this package loads nothing of CUDA's."""

from importlib import import_module
from typing import Any

__all__: list[str] = []


def load_engine() -> Any:
    """The engine's class, or one clear error if it cannot run here."""
    try:
        driver = import_module("rnnprims.cuda.runtime.driver")
    except ImportError as error:
        raise RuntimeError(
            f"engine: 'cuda' needs numba-cuda: pip install 'rnnprims[cuda]' ({error})"
        ) from error
    driver.current_device()
    return import_module("rnnprims.cuda.engine").CudaEngine
