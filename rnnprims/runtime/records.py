"""C structs, declared as classes. Python fills them in, and compiled code reads the same names.

Every field is one 64-bit word, apart from a nested record, which lies in place.
"""

import dataclasses
import functools
import typing
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import numpy as np

from rnnprims.runtime import memory

_R = TypeVar("_R")

Pointer: TypeAlias = Annotated[_R, "pointer"]  # the address of one record
Table: TypeAlias = tuple[_R, ...]  # the address of an array of records
Trailing: TypeAlias = Annotated[Table[_R], "trailing"]  # last and in place, as C's `R name[]`
Constants: TypeAlias = Any  # an address, for which Python gives an array
Function: TypeAlias = Any  # the address of a C function, for which Python may give a `Symbol`
NULL: Any = 0  # a null address, or a nested record of zeros


class Symbol(NamedTuple):
    """A compiled function by name. `variant` tells apart the builds of its library."""

    library: str
    name: str
    variant: object = None


@typing.dataclass_transform(kw_only_default=True)
class RecordClass(type):
    """Makes each class a dataclass, and lets compiled code name it as a type."""

    def __init__(cls, *arguments: Any) -> None:
        super().__init__(*arguments)
        dataclasses.dataclass(kw_only=True)(typing.cast(Any, cls))


class Record(metaclass=RecordClass):
    alignment: ClassVar[int] = 8  # the size in bytes is a multiple of it


class Field(NamedTuple):
    offset: int
    record: type[Record] | None  # that it points to or, if `nested`, holds
    nested: bool


def record_in(annotation: Any) -> type[Record] | None:
    """The record that this type is, points to, or is a table of."""
    if inner := typing.get_args(annotation):
        return record_in(inner[0])
    return annotation if isinstance(annotation, type) and issubclass(annotation, Record) else None


@functools.cache
def layout_of(record: type[Record]) -> tuple[dict[str, Field], int]:
    """The fields, and the size in bytes."""
    fields, size = {}, 0
    for field in dataclasses.fields(record):
        kind: Any = record_in(field.type)
        trails = "trailing" in typing.get_args(field.type)
        fields[field.name] = Field(size, kind, trails or kind is field.type)
        size += 0 if trails else layout_of(kind)[1] if fields[field.name].nested else 8
    return fields, size + -size % record.alignment


class Linked:
    """A record in memory, at `address`. It lasts, with all it points to, as long as this object."""

    def __init__(self, record: Record, resolve: Callable[[Symbol], int] = NULL) -> None:
        self._kept: list[object] = []
        self._resolve = resolve
        self.address = self._word(record)

    def _word(self, value: Any) -> int:
        if isinstance(value, int):
            return value
        if isinstance(value, Symbol):
            return self._resolve(value)
        if isinstance(value, Record | tuple):
            value = np.array(self._words(value), np.int64)
        return self._keep(value)

    def _keep(self, value: "np.ndarray | Linked") -> int:
        self._kept.append(value)
        return value.address if isinstance(value, Linked) else value.ctypes.data

    def _words(self, records: Record | Table[Record]) -> list[int]:
        if isinstance(records, tuple):
            return [word for record in records for word in self._words(record)]
        fields, size = layout_of(type(records))
        words = [0] * (size // 8)
        for name, (offset, _, nested) in fields.items():
            if (value := getattr(records, name)) is not NULL:
                found = self._words(value) if nested else [self._word(value)]
                words[offset // 8 : offset // 8 + len(found)] = found
        return words


def zeros(record: type[Record], trailing: int) -> Any:
    """Memory for a record with this many trailing ones. It starts on a cache line."""
    fields, size = layout_of(record)
    last = [*fields.values()][-1].record or record
    return memory.aligned_zeros(size + trailing * layout_of(last)[1])
