"""Makes pickles name public names only, so that modules can move.

A public class or function is named by the module that exports it. An instance of any other class
is stored as a *kind* and its fields. A kind must keep opening with the fields that it once had.
"""

import copyreg
import dataclasses
import importlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any

MAKERS: dict[str, Callable[..., Any]] = {}
# By the first word of a kind: the module that registers it, if `import rnnprims` does not.
_ON_DEMAND = {"torch": "torch", "cuda": "cuda.conf", "onnx": "onnx", "placement": "onnx.placement"}


def unpickle(kind: str, *fields: object) -> object:
    """Pickles call this to make objects whose classes are not public. Programs have no need to."""
    if home := _ON_DEMAND.get(kind.partition(" ")[0]):
        importlib.import_module(f"rnnprims.{home}")
    if kind not in MAKERS:
        raise ValueError(f"kind: found {kind!r}, which needs a newer rnnprims")
    return MAKERS[kind](*fields)


def fields_of(record: Any) -> Iterable[Any]:
    """Of a named tuple or a dataclass."""
    if isinstance(record, tuple):
        return record
    return [getattr(record, field.name) for field in dataclasses.fields(record)]


def register(
    kind: str, cls: type, fields: Callable[[Any], Iterable[Any]] = fields_of,
    make: Callable[..., Any] | None = None,
) -> None:  # fmt: skip
    """An instance is then pickled, and copied, as `make(*fields(instance))`."""
    MAKERS[kind] = make or cls
    copyreg.pickle(cls, lambda instance: (unpickle, (kind, *fields(instance))))


def publish(module: str, exported: Iterable[Any]) -> None:
    for value in filter(callable, exported):
        if inspect.isclass(value):  # whose annotations are looked up in its module
            value.__annotations__ = inspect.get_annotations(value, eval_str=True)
        value.__module__ = module
