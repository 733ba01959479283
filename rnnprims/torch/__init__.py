"""PyTorch's weights and calling conventions. Needs the `torch` extra."""

__all__: list[str] = []
