"""Tuples, lists and dicts of tensors, in a tenth of the time that PyTorch's pytrees take."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from rnnprims.runtime import arrays

Form = Any  # None, `Tensor`, or a tuple of the container's type, its keys and its branches' forms


def flatten(name: str, tree: Any, leaves: list[Tensor]) -> Form:
    """Appends the tensors to `leaves`."""
    if isinstance(tree, Tensor):
        leaves.append(tree)
        return Tensor
    if isinstance(tree, (tuple, list)):
        return type(tree), range(len(tree)), *[flatten(name, each, leaves) for each in tree]
    if isinstance(tree, dict):
        return type(tree), tuple(tree), *[flatten(name, each, leaves) for each in tree.values()]
    if tree is not None:
        raise TypeError(
            f"{name}: expected tensors, or tuples, lists and dicts of them, found "
            + arrays.describe(tree)
        )
    return None


def unflatten(form: Form, leaves: Iterator[Any]) -> Any:
    if form is Tensor or form is None:
        return form and next(leaves)
    kind, keys, *forms = form
    branches = [unflatten(each, leaves) for each in forms]
    if issubclass(kind, dict):
        return kind(zip(keys, branches, strict=True))
    return kind(*branches) if hasattr(kind, "_fields") else kind(branches)


def paths(form: Form) -> list[str]:
    """How each leaf is indexed."""
    if form is Tensor or form is None:
        return [""] if form else []
    branches = zip(form[1], form[2:], strict=True)
    return [f"[{key!r}]{path}" for key, branch in branches for path in paths(branch)]
