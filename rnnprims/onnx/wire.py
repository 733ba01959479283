"""Keeps a model's large tensors out of protobuf, which would copy them at every step.

`detach` leaves, in each one's place, a reference to where its data lies in the file's bytes.
`attach` puts the data back into a serialized model, as a list of pieces.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError
from onnx import TensorProto

# The location of such a reference. No file can know it.
DETACHED = secrets.token_hex(16)
_KEYS = ("location", "start", "end")
_LARGE = 1 << 12  # bytes. Shape inference reads the values of small tensors.
_MAX_DEPTH = 100  # protobuf's own
# For each message on the way to a tensor, the messages in it, by their field numbers.
_CHILDREN = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
_RAW_DATA = 9
_PACKED_AS_RAW = {4: TensorProto.FLOAT, 10: TensorProto.DOUBLE}  # float_data and double_data
_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}

Pieces = list[bytes | memoryview]
Fetch = Callable[[int, int], bytes | memoryview]  # the original's bytes from a start to an end


class _Delimited(NamedTuple):
    """A field that has a length. The positions are in the whole model."""

    number: int
    tag: int
    start: int
    end: int


def detach(data: bytes) -> bytes:
    """The model with no large tensor's data. If it is damaged, protobuf will say so."""
    view = memoryview(data)

    def emptied(start: int, end: int) -> Pieces:
        large = [field for field in _fields(data, start, end) if field.end - field.start >= _LARGE]
        if len(large) == 1 and (held := large[0]).number in (_RAW_DATA, *_PACKED_AS_RAW):
            tensor = TensorProto.FromString(data[start : held.tag] + data[held.end : end])
            is_plain = not (tensor.raw_data or tensor.float_data or tensor.double_data)
            is_plain &= not (tensor.data_location or tensor.external_data)
            if is_plain and _PACKED_AS_RAW.get(held.number) in (None, tensor.data_type):
                tensor.data_location = TensorProto.EXTERNAL
                for key, value in zip(_KEYS, (DETACHED, held.start, held.end), strict=True):
                    tensor.external_data.add(key=key, value=str(value))
                return [tensor.SerializeToString()]
        return [view[start:end]]

    editor = _Editor(data, lambda start, end: end - start >= _LARGE, emptied)
    try:
        return b"".join(editor.pieces("model", 0, len(data)))
    except (DecodeError, IndexError, ValueError):
        return data


def data_of(tensor: TensorProto, fetch: Fetch) -> bytes | memoryview | None:
    """The raw data of a detached tensor. None for any other."""
    values = [entry.value for entry in tensor.external_data]
    if values[:1] != [DETACHED]:
        return None
    return fetch(int(values[1]), int(values[2]))


def attach(data: bytes, fetch: Fetch) -> Pieces:
    """A serialized model whose tensors were detached, whole again."""
    mark = DETACHED.encode()

    def filled(start: int, end: int) -> Pieces:
        tensor = TensorProto.FromString(data[start:end])
        raw = data_of(tensor, fetch)
        assert raw is not None
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        return [tensor.SerializeToString(), _header(_RAW_DATA, len(raw)), raw]

    editor = _Editor(data, lambda start, end: data.find(mark, start, end) >= 0, filled)
    return editor.pieces("model", 0, len(data))


class _Editor(NamedTuple):
    """Applies `edit` to each tensor that it `enters`, as it must each message on the way there."""

    data: bytes
    enters: Callable[[int, int], bool]
    edit: Callable[[int, int], Pieces]

    def pieces(self, kind: str, start: int, end: int, depth: int = 0) -> Pieces:
        if kind == "tensor":
            return self.edit(start, end)
        pieces: Pieces = []
        view = memoryview(self.data)
        for field in _fields(self.data, start, end) if depth < _MAX_DEPTH else ():
            if (child := _CHILDREN[kind].get(field.number)) and self.enters(field.start, field.end):
                inner = self.pieces(child, field.start, field.end, depth + 1)
                header = _header(field.number, sum(map(len, inner)))
                pieces += view[start : field.tag], header, *inner
                start = field.end
        return [*pieces, view[start:end]]


def _fields(data: bytes, position: int, end: int) -> Iterator[_Delimited]:
    while (tag := position) < end:
        key, position = _varint(data, position)
        if key & 7 in _FIXED_SIZES:
            position += _FIXED_SIZES[key & 7]
        else:
            value, position = _varint(data, position)
            start, position = position, position + (value if key & 7 == _DELIMITED else 0)
        if key < 8 or key & 7 not in (_VARINT, _DELIMITED, *_FIXED_SIZES) or position > end:
            raise ValueError("expected a field of protobuf")
        if key & 7 == _DELIMITED:
            yield _Delimited(key >> 3, tag, start, position)


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """The number, and the position after it."""
    value = 0
    for index in range(10):
        value |= (data[position + index] & 127) << 7 * index
        if data[position + index] < 128:
            return value, position + index + 1
    raise ValueError("expected a number of at most 10 bytes")


def _header(number: int, length: int) -> bytes:
    """What comes before a field's contents."""
    header = [number << 3 | _DELIMITED]
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    return bytes([*header, length])
