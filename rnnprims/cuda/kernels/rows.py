"""Where the rows of a batch are, at each step.

The recurrence counts *steps* from 0 in both directions, and takes rows by *rank*, longest first.
So the rows that are alive at a step are always the first few. The caller's arrays are indexed by
*time* and by the row's own *number*. Each of these fits in 32 bits, but a
stride may not.

With `resets` or `mask`, a row has a timetable of T + 1 words for each direction. The low half of
word k is entry k of the host's timetable. The high half is the step that runs at time k, or the
row's length if none does.
"""

from typing import Any, NamedTuple

from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import unrolled


class Batch(NamedTuple):
    steps: int
    size: int
    table: int  # `SortedRows.table`, or 0 if all rows are `steps` long
    first_is_reverse: int  # the second direction always runs in reverse
    timetables: int  # by direction and rank, or 0
    whole_size: int  # of the caller's batch, of which this may be a group


class RingRef(NamedTuple):
    """A ring buffer of rows, indexed by step and rank. Step s has slot `s & mask`."""

    address: int
    direction_stride: int
    step_stride: int
    row_stride: int
    mask: int

    def as_sequence(self, width: int) -> "SequenceRef":
        """Of a ring that keeps every step."""
        return SequenceRef(*self[:4], width, is_by_step=1, is_by_rank=1)


class SequenceRef(NamedTuple):
    """An array of rows, indexed by time and row number. The address 0 stands for no array."""

    address: int
    direction_stride: int
    time_stride: int  # of packed data, that of the rows
    row_stride: int
    width: int  # in elements
    first_rows: int = 0  # of packed data, the address of a table of each time's first row
    is_by_step: int = 0  # and not by time, as between the layers of a stack
    is_by_rank: int = 0  # and not by number, as between other layers


class BatchRow(NamedTuple):
    direction: int
    rank: int
    number: int  # the row's index in the batch
    length: int  # -1 for a rank beyond the batch, which has not even an initial state
    is_reverse: bool
    timetable: int
    entries: int  # one for each step and one for the final states; 0 if there is no timetable


NO_RING, NO_SEQUENCE = RingRef(0, 0, 0, 0, 0), SequenceRef(0, 0, 0, 0, 0)


@unrolled
def find_row(batch: Batch, direction: int, rank: int) -> BatchRow:
    exists, ragged = rank < batch.size, batch.table != 0
    number = ptx.load_word(batch.table + 8 * rank, exists & ragged)
    length = ptx.load_word(batch.table + 8 * (batch.size + rank), exists & ragged)
    timetable = batch.timetables + 8 * (batch.steps + 1) * ptx.low(direction * batch.size + rank)
    length = ptx.small(ptx.select(exists, ptx.select(ragged, length, batch.steps), -1))
    return BatchRow(
        direction,
        rank,
        ptx.select(ragged, number, rank),
        length,
        (direction | batch.first_is_reverse) != 0,
        timetable,
        ptx.low(ptx.select(batch.timetables != 0, length + 1, 0)),
    )


@unrolled
def split_index(batch: Batch, direction: int, index: int) -> tuple[int, BatchRow]:
    """The step, or the time, and the row of `index = step * batch.size + rank`."""
    step = ptx.quotient(index, batch.size)
    return step, find_row(batch, direction, index - step * batch.size)


def _entry(row: BatchRow, step: Any) -> Any:
    """0 if there is none."""
    return ptx.low(ptx.load_word(row.timetable + 8 * ptx.low(step), ptx.below(step, row.entries)))


@unrolled
def time_of(row: BatchRow, step: int) -> int:
    """The time of a row's step. It means nothing for a step that the row does not have."""
    untimed = ptx.select(row.is_reverse, row.length - 1 - step, step)
    return ptx.select(row.entries != 0, _entry(row, step) >> 1, untimed)


@unrolled
def step_of(batch: Batch, row: BatchRow, time: int) -> int:
    """The row's step at this time. If it has none, the result is not below its length."""
    is_listed = (row.entries != 0) & (time < batch.steps)
    listed = ptx.load_word(row.timetable + 8 * time, is_listed) >> 32
    untimed = ptx.select(row.is_reverse & (time < row.length), row.length - 1 - time, time)
    return ptx.select(is_listed, listed, untimed)


@unrolled
def is_reset(row: BatchRow, step: int) -> bool:
    """Whether zeros take the place of the states that enter a step, or of the final ones."""
    return (_entry(row, step) & 1) != 0


@unrolled
def at_step(ring: RingRef, direction: int, step: int, rank: int) -> int:
    start = ring.address + ptx.low(direction) * ring.direction_stride
    slot = ptx.low(step & ring.mask)
    return start + ptx.low(rank) * ring.row_stride + slot * ring.step_stride


@unrolled
def at_time(sequence: SequenceRef, row: BatchRow, time: int, when: Any) -> int:
    """The address of a row at a time. If `when` is false, the time need not exist and the address
    must not be used."""
    return _row_start(sequence, row) + _index(sequence, time, when) * sequence.time_stride


def _index(sequence: SequenceRef, time: Any, when: Any) -> Any:
    """What multiplies the `time_stride`."""
    time, table = ptx.low(time), sequence.first_rows
    (index,) = ptx.branch(when & (table != 0), lambda: [ptx.load_word(table + 8 * time)], [time])
    return ptx.low(index)


def own_index(sequence: SequenceRef, row: BatchRow, step: Any, when: Any) -> Any:
    return _index(sequence, ptx.select(sequence.is_by_step != 0, step, time_of(row, step)), when)


def _row_start(rows: RingRef | SequenceRef, row: BatchRow) -> Any:
    is_by_rank = isinstance(rows, RingRef) or rows.is_by_rank != 0
    index = ptx.low(ptx.select(is_by_rank, row.rank, row.number))
    return rows.address + ptx.low(row.direction) * rows.direction_stride + index * rows.row_stride


def of_one_row(rows: Any, row: BatchRow) -> Any:
    """The same ring or sequence for a thread that stays with this row, and so finds it once."""
    address = ptx.fresh(ptx.select(rows.address != 0, _row_start(rows, row), 0))
    return rows._replace(address=address, direction_stride=0, row_stride=0)


@unrolled
def at_own_step(sequence: SequenceRef, row: BatchRow, step: int, when: Any) -> int:
    return _row_start(sequence, row) + own_index(sequence, row, step, when) * sequence.time_stride


@unrolled
def live_row(sequence: SequenceRef, row: BatchRow, step: int, when: Any) -> int:
    """Its address at this step; 0 if the row has ended, there is no array, or `when` is false."""
    alive = when & (step < row.length)
    return ptx.select(alive & (sequence.address != 0), at_own_step(sequence, row, step, alive), 0)


@unrolled
def gradient_row(batch: Batch, sequence: SequenceRef, row: BatchRow, time: int) -> Any:
    """Whether the row runs at this time, and its address there. Padding has one too, for zeros,
    unless the data is packed. It is 0 otherwise."""
    alive = step_of(batch, row, time) < row.length
    exists = alive | ((sequence.first_rows == 0) & (time < batch.steps))
    return alive, ptx.select(exists, at_time(sequence, row, time, exists), 0)
