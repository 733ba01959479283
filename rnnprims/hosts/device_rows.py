"""Orders the rows of a ragged call on a GPU, on the host and with the CPU engine's code."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rnnprims.conf.ports import Sizes
from rnnprims.conf.rnn import RnnConf
from rnnprims.cpu.timetable import RowOrder, SortedRow, count_rows, order_rows
from rnnprims.cuda.row_table import SortedRows
from rnnprims.jit import executors
from rnnprims.jit.intrinsics import local, size_of, table_at, zero_bytes


@executors.jit
def fill_tables(
    steps: int, batch: int, directions: int, reverses: int, length_bytes: int, lengths: int,
    batch_sizes: int, resets: int, mask: int, rows: int, first_rows: int, timetable: int,
) -> int:  # fmt: skip
    """1 if it has filled the last three, 0 if the call is not ragged, and -1 for bad arrays."""
    order = local(RowOrder)
    zero_bytes(order, size_of(RowOrder))
    order.steps, order.batch = steps, batch
    order.n_directions, order.reverses = directions, reverses
    order.length_bytes, order.lengths, order.batch_sizes = length_bytes, lengths, batch_sizes
    order.resets, order.mask, order.sorted_rows = resets, mask, table_at(SortedRow, rows)
    order.first_rows, order.timetable = first_rows, timetable
    is_sound = count_rows(order) and (not order.ragged or order_rows(order))
    return order.ragged if is_sound else -1


@functools.cache
def compiled_fill() -> Callable[..., int]:
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 13)(executors.load(fill_tables)[0])


def sorted_rows(
    conf: RnnConf, sizes: Sizes, lengths: Any = None, batch_sizes: Any = None, resets: Any = None,
    mask: Any = None,
) -> SortedRows | None:  # fmt: skip
    steps, batch, is_timed = sizes.steps, sizes.batch, resets is not None or mask is not None
    if lengths is None and batch_sizes is None and not is_timed:
        return None
    rows = np.empty((batch, 2), np.int64)
    first_rows = None if batch_sizes is None else np.empty(steps, np.int64)
    timetable = np.empty((conf.n_dir, steps + 1, batch), np.int64) if is_timed else None
    arrays = lengths, batch_sizes, resets, mask, rows, first_rows, timetable
    found = compiled_fill()(
        steps, batch, conf.n_dir, conf.is_reverse(0), 0 if lengths is None else lengths.itemsize,
        *[0 if array is None else array.ctypes.data for array in arrays],
    )  # fmt: skip
    assert found >= 0  # they are checked copies
    keys = rows[:, 0]
    return SortedRows(keys & 0xFFFFFFFF, -(keys >> 32), first_rows, timetable) if found else None
