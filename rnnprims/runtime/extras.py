"""What to say when an optional dependency is absent."""


def missing(name: str, extra: str, error: ImportError) -> str:
    """The install line has the checkout's path: on PyPI, the name may be a stranger's."""
    return (
        f'{name}: needs the {extra} extra: pip install ".[{extra}]" in the checkout of rnnprims '
        f"({error.__cause__ or error})"
    )
