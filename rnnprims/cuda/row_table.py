"""A ragged call's rows: how they are grouped, and the table from which kernels learn of them."""

from typing import NamedTuple

import numpy as np

_WORTH_A_GROUP = 32 << 20  # bytes of gate rows


class SortedRows(NamedTuple):
    order: np.ndarray  # from the longest to the shortest
    lengths: np.ndarray  # in that order
    first_rows: np.ndarray | None = None  # of each step, in packed input
    timetable: np.ndarray | None = None  # (directions, T + 1, N)

    def groups(self, steps: int, row_bytes: int) -> list[tuple[int, "SortedRows"]]:
        """Groups that run one after another, with the steps of each. The short rows leave the long
        ones if that halves their memory, which then stays below 7 times that of the real steps."""
        order, lengths, first_rows, timetable = self
        area = steps * len(order)
        if timetable is None and area * row_bytes >= 2 * _WORTH_A_GROUP and len(order) > 1:
            savings = (steps - lengths[1:]) * np.arange(len(order) - 1, 0, -1)
            cut = 1 + savings.argmax()
            if 2 * savings[cut - 1] >= area > 0:
                long, short = (
                    SortedRows(order[part], lengths[part], first_rows)
                    for part in (slice(cut), slice(cut, None))
                )
                return long.groups(steps, row_bytes) + short.groups(int(lengths[cut]), row_bytes)
        return [(steps, self)]

    def table(self, steps: int) -> np.ndarray:
        """See `kernels.rows`."""
        order, lengths, first_rows, timetable = self
        parts = [order, lengths] if first_rows is None else [order, lengths, first_rows[:steps]]
        if timetable is not None:
            entries = timetable[..., order].swapaxes(1, 2)
            length, step = lengths[:, None], np.arange(steps + 1)
            by_time = np.broadcast_to(length, entries.shape).copy()
            # Entries that are no steps all land on time T, which no kernel asks for.
            np.put_along_axis(by_time, np.where(step < length, entries >> 1, steps), step, axis=2)
            parts.append((by_time << 32 | entries & 0xFFFFFFFF).ravel())
        return np.concatenate(parts)
