"""The CUDA engine. Importing this package loads nothing of CUDA's."""

from typing import Any

__all__: list[str] = []


def load_engine() -> Any:
    """The engine's class, or one clear error if it cannot run here."""
    try:
        from rnnprims.cuda.runtime.driver import current_device
    except ImportError as error:
        raise RuntimeError(
            f"engine: 'cuda' needs numba-cuda: pip install 'rnnprims[cuda]' ({error})"
        ) from error
    current_device()
    from rnnprims.cuda.engine import CudaEngine

    return CudaEngine
