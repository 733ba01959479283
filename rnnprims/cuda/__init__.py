"""The CUDA engine. Importing this package loads nothing of CUDA's."""

from typing import Any

__all__: list[str] = []


def load_engine() -> Any:
    """The engine's class, or one clear error if it cannot run here."""
    raise RuntimeError("engine: 'cuda' needs an NVIDIA GPU and `pip install rnnprims[cuda]`")
