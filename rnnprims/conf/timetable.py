"""`resets` and `mask` as a *timetable*: the times at which each row runs, in their order.

An engine then needs no equations for either. A masked row is a shorter row. A row with resets runs
its pieces from the first to the last in both directions, and in reverse each piece backwards.

The table has the shape (directions, T + 1, N). Entry k of a row is twice the time of its step k,
plus 1 if the state is zeroed before that step. After the row's steps come the times that it skips,
at which y is 0, and `NO_TIME` for the rest. A 1 in the first of those zeroes the final state.
"""

from typing import Any

import numpy as np

from rnnprims.conf.call import Call, checked_lengths
from rnnprims.conf.desc import RnnDesc
from rnnprims.runtime import arrays

NO_TIME = -1


def with_timetable(
    desc: RnnDesc, call: Call, lengths: Any, resets: Any, mask: Any
) -> tuple[Call, Any]:
    """Extends what `describe_call` gave. The lengths then count the steps that run, and the
    timetable comes last."""
    if resets is None and mask is None:
        return call, lengths
    lengths, steps, batch = checked_lengths(call, lengths), call.steps, call.batch
    resets, runs = _flags("resets", resets, call, False), _flags("mask", mask, call, True)
    time = np.arange(steps)[:, None]
    if lengths is not None:
        present = time < lengths[:batch]
        resets, runs = resets & present, runs & present
    head = batch + steps * call.packed
    rows = np.empty(head + desc.num_directions * (steps + 1) * batch, np.int64)
    tables = rows[head:].reshape(desc.num_directions, steps + 1, batch)
    skips = not (lengths is None and mask is None)
    rows[:batch], tables[:, steps] = runs.sum(axis=0) if skips else steps, 2 * NO_TIME
    if call.packed:
        rows[batch:head] = lengths[batch:]
    for direction, table in enumerate(tables):
        reverse = direction == 1 or desc.direction == "r2l"
        if not (reverse or skips):  # the order below, without the sorting
            np.add(2 * time, resets, out=table[:steps])
            continue
        piece, last_piece = resets.cumsum(axis=0), resets.sum(axis=0, keepdims=True)
        rank = np.where(runs, piece * steps + (-time if reverse else time), (steps + 1) ** 2)
        order = rank.argsort(axis=0, kind="stable")
        pieces = np.where(time < rows[:batch], np.take_along_axis(piece, order, 0), last_piece)
        table[:steps] = 2 * (np.where(present, order, NO_TIME) if call.packed else order)
        table += np.diff(pieces, axis=0, prepend=0, append=last_piece) > 0
    return call._replace(has_timetable=True), rows


def _flags(name: str, value: Any, call: Call, default: bool) -> np.ndarray:
    """As (T, N)."""
    if value is None:
        return np.full((call.steps, call.batch), default)
    flags = arrays.check(name, arrays.as_array(name, value), np.dtype(bool), call.attention_shape)
    return flags.reshape(call.steps, call.batch)
