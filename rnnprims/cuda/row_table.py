"""The table from which kernels learn a ragged call's rows: see `kernels.rows`."""

import numpy as np

from rnnprims.conf.call import Call


def row_table(call: Call, lengths: np.ndarray) -> np.ndarray | None:
    """The rows from the longest to the shortest, their lengths in that order, for packed input each
    step's first row, and any timetables. None if all rows are `steps` long.

    `lengths` has N lengths, then for packed input T first rows, then any `conf.timetable`.
    """
    if not (call.packed or call.has_timetable or (lengths < call.steps).any()):
        return None
    order = np.argsort(-lengths[: call.batch], kind="stable")
    head = call.batch + call.steps * call.packed
    table = [order, lengths[order], lengths[call.batch : head]]
    if call.has_timetable and call.batch:
        entries = lengths[head:].reshape(-1, call.steps + 1, call.batch)[..., order].swapaxes(1, 2)
        length, step = lengths[order, None], np.arange(call.steps + 1)
        steps = np.broadcast_to(length, entries.shape).copy()
        # Entries that are no steps all land on time T, which no kernel asks for.
        np.put_along_axis(steps, np.where(step < length, entries >> 1, call.steps), step, axis=2)
        table.append((steps << 32 | entries & 0xFFFFFFFF).ravel())
    return np.concatenate(table)
