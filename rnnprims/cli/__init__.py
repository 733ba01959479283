"""The command-line driver."""

__all__: list[str] = []
