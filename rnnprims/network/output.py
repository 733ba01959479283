"""What a network may do to its primitive's y, as Keras does: flip it, and merge its two halves."""

from typing import Any, NamedTuple

import numpy as np

from rnnprims.conf.checks import checked_batch_sizes, checked_lengths
from rnnprims.conf.desc import RnnDesc, interface_of
from rnnprims.conf.ports import Form, Sizes
from rnnprims.runtime import options
from rnnprims.runtime.backend import Array, ArrayBackend, Shape

ALL_STEPS = "all_steps"
MERGES = ("mean", "product")


def checked_flip(value: Any, desc: RnnDesc) -> bool | str:
    if value is not False and len(interface_of(desc).output_sizes) > 1:
        raise ValueError(f"flip_output: expected False with side outputs, found {value!r}")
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
    desc: RnnDesc
    backend: ArrayBackend
    form: Form
    sizes: Sizes
    lengths: Any
    batch_sizes: Any

    @property
    def shape(self) -> Shape:
        return (
            *self.sizes.of(self.form.sequence),
            self.desc.output_size // (2 if self.merge else 1),
        )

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
        return self.backend.permute_rows(y, self._mirrored_rows()) if self.flip else y

    def _mirrored_rows(self) -> np.ndarray:
        """The order of y's rows that reverses each sequence within its own length."""
        (steps, batch, *_), row = self.sizes, np.arange(self.sizes.batch)
        if self.form.is_packed:
            sizes = checked_batch_sizes(self.batch_sizes)
            lengths, first_rows = np.searchsorted(-sizes, -row), np.cumsum(sizes) - sizes
            time = np.repeat(np.arange(steps), sizes)
            row = np.arange(len(time)) - first_rows[time]
            return first_rows[lengths[row] - 1 - time] + row
        is_whole, time = self.lengths is None or self.flip == ALL_STEPS, np.arange(steps)[:, None]
        ends = np.full(batch, steps) if is_whole else checked_lengths(self.lengths, self.sizes)
        mirrored = np.where(time < ends, ends - 1 - time, time)  # (T, N)
        order = (row * steps + mirrored).T if self.desc.batch_first else mirrored * batch + row
        return order.reshape(-1)
