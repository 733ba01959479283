"""The table from which kernels learn a ragged call's rows: see `kernels.rows`."""

from typing import NamedTuple

import numpy as np


class RowTable(NamedTuple):
    words: np.ndarray
    is_packed: bool
    has_timetable: bool


def row_table(
    order: np.ndarray, lengths: np.ndarray, first_rows: np.ndarray | None = None,
    timetable: np.ndarray | None = None,
) -> RowTable:  # fmt: skip
    """Of the rows from the longest to the shortest, their lengths in that order, for packed input
    each step's first row, and any timetable of the shape (directions, T + 1, N)."""
    parts = [order, lengths] if first_rows is None else [order, lengths, first_rows]
    if timetable is not None:
        entries, never = timetable[..., order].swapaxes(1, 2), timetable.shape[1] - 1
        length, step = lengths[:, None], np.arange(never + 1)
        steps = np.broadcast_to(length, entries.shape).copy()
        # Entries that are no steps all land on time T, which no kernel asks for.
        np.put_along_axis(steps, np.where(step < length, entries >> 1, never), step, axis=2)
        parts.append((steps << 32 | entries & 0xFFFFFFFF).ravel())
    return RowTable(np.concatenate(parts), first_rows is not None, timetable is not None)
