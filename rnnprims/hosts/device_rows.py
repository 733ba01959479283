"""Orders the rows of a ragged call on a GPU, on the host and with the CPU engine's code."""

import ctypes
import functools
from collections.abc import Callable, Mapping

import numpy as np

from rnnprims.conf.ports import Sizes
from rnnprims.conf.rnn import RnnConf
from rnnprims.cpu.timetable import RowOrder, count_rows, order_rows
from rnnprims.cuda.row_table import SortedRows
from rnnprims.jit import executors
from rnnprims.runtime.records import layout_of


class _CRowOrder(ctypes.Structure):
    __slots__ = ()  # so that an unknown name raises
    _fields_ = [(name, ctypes.c_int64) for name in layout_of(RowOrder)[0]]


@executors.jit
def fill_tables(order: RowOrder) -> int:
    """1 if it has filled them, 0 if the call is not ragged, and -1 for bad arrays."""
    is_sound = count_rows(order) and (not order.ragged or order_rows(order))
    return order.ragged if is_sound else -1


@functools.cache
def compiled_fill() -> Callable[[_CRowOrder], int]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(_CRowOrder))
    return prototype(executors.load(fill_tables)[0])


def sorted_rows(conf: RnnConf, sizes: Sizes, given: Mapping[str, np.ndarray]) -> SortedRows | None:
    """`given` has any lengths, batch sizes, resets and mask, by their names in `RowOrder`."""
    if not given:
        return None
    steps, batch, is_timed = sizes.steps, sizes.batch, "resets" in given or "mask" in given
    rows = np.empty((batch, 2), np.int64)
    first_rows = np.empty(steps, np.int64) if "batch_sizes" in given else None
    timetable = np.empty((conf.n_dir, steps + 1, batch), np.int64) if is_timed else None
    arrays = dict(given, sorted_rows=rows, first_rows=first_rows, timetable=timetable)
    order = _CRowOrder(**{name: a.ctypes.data for name, a in arrays.items() if a is not None})
    order.steps, order.batch = steps, batch
    order.n_directions, order.reverses = conf.n_dir, conf.is_reverse(0)
    order.length_bytes = given["lengths"].itemsize if "lengths" in given else 0
    found = compiled_fill()(order)
    assert found >= 0  # they are checked copies
    keys = rows[:, 0]
    return SortedRows(keys & 0xFFFFFFFF, -(keys >> 32), first_rows, timetable) if found else None
