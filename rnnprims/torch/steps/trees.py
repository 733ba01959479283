"""Trees of tensors, in a tenth of the time that PyTorch's pytrees take."""

import dataclasses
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
    if dataclasses.is_dataclass(kind := type(tree)):
        names = tuple(field.name for field in dataclasses.fields(tree))
        return kind, names, *[flatten(name, getattr(tree, each), leaves) for each in names]
    if tree is not None:
        raise TypeError(
            f"{name}: expected tensors, or tuples, lists, dicts and dataclasses of them, found "
            + arrays.describe(tree)
        )
    return None


def unflatten(form: Form, leaves: Iterator[Any]) -> Any:
    if form is Tensor or form is None:
        return form and next(leaves)
    kind, keys, *forms = form
    branches = [unflatten(each, leaves) for each in forms]
    if type(keys) is range:
        return kind(*branches) if hasattr(kind, "_fields") else kind(branches)
    if issubclass(kind, dict):
        return kind(zip(keys, branches, strict=True))
    tree = object.__new__(kind)  # the loop would not run its `__post_init__` again
    for key, branch in zip(keys, branches, strict=True):
        object.__setattr__(tree, key, branch)
    return tree


def paths(form: Form) -> list[str]:
    """How each leaf is indexed."""
    if form is Tensor or form is None:
        return [""] if form else []
    branches = zip(form[1], form[2:], strict=True)
    return [f"[{key!r}]{path}" for key, branch in branches for path in paths(branch)]
