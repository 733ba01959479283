"""C structs, declared as classes. Python fills them in, and compiled code reads the same names.

Every field is one 64-bit word, apart from a nested record, which lies in place.
"""

import functools
import typing
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from rnnprims.runtime import memory

_R = TypeVar("_R")

Pointer: TypeAlias = Annotated[_R, "pointer"]  # the address of one record
Table: TypeAlias = tuple[_R, ...]  # the address of an array of records
Trailing: TypeAlias = Annotated[Table[_R], "trailing"]  # last and in place, as C's `R name[]`
Constants: TypeAlias = Annotated[Any, "constants"]  # an address, for which Python gives an array
Function: TypeAlias = Any  # the address of a C function
KernelNumber: TypeAlias = Any  # an index into a table of those, for which Python gives a `Symbol`
NULL: Any = 0  # a null address, no kernel, or a nested record of zeros


class Symbol(NamedTuple):
    """A compiled function by name. `variant` tells apart the builds of its library."""

    library: str
    name: str
    variant: object = None


@typing.dataclass_transform(kw_only_default=True)
class RecordClass(type):
    """Lets compiled code name each record's class as a type."""


class Record(metaclass=RecordClass):
    alignment = 8  # the size in bytes is a multiple of it

    def __init__(self, **fields: Any) -> None:
        assert fields.keys() <= layout_of(type(self))[0].keys(), fields
        vars(self).update(fields)


class Relocatable(Record):
    """It holds no address. What it points to, it finds by the distance from that field, so such a
    field is never null, and a copy of the record must have it set again."""


class Field(NamedTuple):
    offset: int
    record: type[Record] | None  # that it points to or, if `nested`, holds
    nested: bool
    is_relative: bool


def record_in(annotation: Any) -> type[Record] | None:
    """The record that this type is, points to, or is a table of."""
    if inner := typing.get_args(annotation):
        return record_in(inner[0])
    return annotation if isinstance(annotation, type) and issubclass(annotation, Record) else None


@functools.cache
def layout_of(record: type[Record]) -> tuple[dict[str, Field], int]:
    """The fields, and the size in bytes."""
    fields, size = {}, 0
    for name, annotation in typing.get_type_hints(record, include_extras=True).items():
        kind: Any = record_in(annotation)
        trails = "trailing" in typing.get_args(annotation)
        nested, points = trails or kind is annotation, bool(kind) or annotation == Constants
        is_relative = points and not nested and issubclass(record, Relocatable)
        fields[name] = Field(size, kind, nested, is_relative)
        size += 0 if trails else layout_of(kind)[1] if nested else 8
    return fields, size + -size % record.alignment


def length(table: str) -> Any:
    """The value of a field that counts the elements of this other one."""
    return property(lambda own: 0 if (value := getattr(own, table)) is NULL else len(value))


def blank(record: type[_R], **fields: Any) -> _R:
    """With zeros in all other fields."""
    return record(**dict.fromkeys(layout_of(typing.cast(Any, record))[0], NULL) | fields)


class Linked:
    """A record in memory, at `address`. It lasts, with all it points to, as long as this object.

    Attributes:
        words: the record, and then all that its relative fields point to.
        symbols: the kernels that it names. Their numbers start at 1.
    """

    def __init__(self, record: Record | Table[Record], *kept: object) -> None:
        self._kept = list(kept)
        self._words: list[int] = []
        self.symbols: dict[Symbol, int] = {}
        self._leaves: dict[tuple[int, ...], int] = {}
        self._appended = 0
        self._append(record)
        self.words = np.array(self._words, np.int64)
        self.address = self.words.ctypes.data
        del self._words, self._leaves

    def _append(self, value: Record | Table[Record] | np.ndarray) -> int:
        """Returns the index of its first word. Equal *leaves*, which have no relative field in use,
        share their words."""
        start = len(self._words)
        self._appended = number = self._appended + 1
        if isinstance(value, np.ndarray):
            padded = value.tobytes() + bytes(-value.nbytes % 8)
            self._words += np.frombuffer(padded, np.int64).tolist()
        else:
            records = value if isinstance(value, tuple) else (value,)
            self._words += [0] * sum(layout_of(type(record))[1] // 8 for record in records)
            self._fill(start, records)
        is_leaf = self._appended == number
        first = self._leaves.setdefault(tuple(self._words[start:]), start) if is_leaf else start
        if first != start:
            del self._words[start:]
        return first

    def _fill(self, start: int, records: Record | Table[Record]) -> None:
        for record in records if isinstance(records, tuple) else (records,):
            fields, size = layout_of(type(record))
            self._words += [0] * (start + size // 8 - len(self._words))  # for a trailing one
            for name, (offset, _, nested, is_relative) in fields.items():
                index, value = start + offset // 8, getattr(record, name)
                if isinstance(value, int):
                    self._words[index] = value
                elif isinstance(value, Symbol):
                    self._words[index] = self.symbols.setdefault(value, len(self.symbols) + 1)
                elif nested:
                    self._fill(index, value)
                elif is_relative:
                    self._words[index] = 8 * (self._append(value) - index)
                else:
                    self._words[index] = self._keep(value)
            start += size // 8

    def _keep(self, value: Any) -> int:
        self._kept.append(value := Linked(value) if isinstance(value, Record | tuple) else value)
        return value.address if isinstance(value, Linked) else value.ctypes.data


def zeros(record: type[Record], trailing: int) -> Any:
    """Memory for a record with this many trailing ones. It starts on a cache line."""
    fields, size = layout_of(record)
    last = [*fields.values()][-1].record or record
    return memory.aligned_zeros(size + trailing * layout_of(last)[1])
