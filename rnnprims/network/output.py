"""What a network may do to its primitive's y, as Keras does: flip it, and merge its two halves."""

from typing import Any, NamedTuple

import numpy as np

from rnnprims.conf.call import Call
from rnnprims.conf.desc import RnnDesc
from rnnprims.runtime import options
from rnnprims.runtime.backend import Array, ArrayBackend, Shape

ALL_STEPS = "all_steps"
MERGES = ("mean", "product")


def checked_flip(value: Any) -> bool | str:
    if isinstance(value, str) and value == ALL_STEPS:
        return ALL_STEPS
    try:
        return options.flag("flip_output", value)
    except (TypeError, ValueError) as error:
        message = f"flip_output: expected True, False or {ALL_STEPS!r}, found {value!r}"
        raise type(error)(message) from None


def checked_merge(value: Any, desc: RnnDesc) -> str | None:
    if value is None:
        return None
    merge = options.choice("merge_output", value, MERGES)
    if desc.direction != "bi_concat":
        raise ValueError(f"merge_output: expected the direction bi_concat, found {desc.direction}")
    return merge


class OutputTransform(NamedTuple):
    """From the primitive's y to the network's, for one call. Halves are merged on the host."""

    flip: bool | str
    merge: str | None
    batch_first: bool
    backend: ArrayBackend
    call: Call
    lengths: np.ndarray | None

    @property
    def shape(self) -> Shape:
        *rows, width = self.call.y_shape
        return (*rows, width // 2 if self.merge else width)

    def forward(self, y: Array) -> Array:
        if self.merge:
            first, second = self._halves(y)
            with np.errstate(all="ignore"):
                merged = first * second if self.merge == "product" else (first + second) / 2
            y = self.backend.from_numpy(merged)
        return self._flipped(y)

    def backward(self, y: Array, dy: Array) -> Array:
        """The gradient of the primitive's y, from that of the network's."""
        dy = self._flipped(dy)
        if not self.merge:
            return dy
        dy, slopes = self.backend.to_numpy(dy), self._halves(y)[::-1]
        with np.errstate(all="ignore"):
            halves = [dy * slope if self.merge == "product" else dy / 2 for slope in slopes]
        return self.backend.from_numpy(np.concatenate(halves, axis=-1))

    def _halves(self, y: Array) -> list[np.ndarray]:
        return np.split(self.backend.to_numpy(y), 2, axis=-1)

    def _flipped(self, y: Array) -> Array:
        if not self.flip:
            return y
        with_padding = self.flip == ALL_STEPS and not self.call.packed
        order = _mirrored_rows(self.call, None if with_padding else self.lengths, self.batch_first)
        return self.backend.permute_rows(y, order)


def _mirrored_rows(call: Call, lengths: np.ndarray | None, batch_first: bool) -> np.ndarray:
    """The order of y's rows that reverses each sequence within its own length."""
    ends = np.full(call.batch, call.steps) if lengths is None else lengths[: call.batch]
    time, row = np.arange(call.steps)[:, None], np.arange(call.batch)
    mirrored = np.where(time < ends, ends - 1 - time, time)  # (T, N)
    if lengths is not None and call.packed:
        return (lengths[call.batch :][mirrored] + row)[time < ends]
    order = (row * call.steps + mirrored).T if batch_first else mirrored * call.batch + row
    return order.reshape(-1)
