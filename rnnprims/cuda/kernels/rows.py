"""Where the rows of a batch are, at each step.

The recurrence counts *steps* from 0 in both directions, and takes rows by *rank*, longest first.
So the rows that are alive at a step are always the first few. The arrays between layers, and the
caller's, are indexed by *time* and by the row's own index.
"""

from typing import Any, NamedTuple

from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import unrolled

__all__: list[str] = []


class Batch(NamedTuple):
    steps: int
    size: int
    table: int  # `Call.rows`, or 0 if all rows are `steps` long
    first_is_reverse: int  # the second direction always is


class Ring(NamedTuple):
    """Rows by step and rank. Step s has slot `(s + shift) & mask`."""

    address: int
    direction_stride: int
    step_stride: int
    row_stride: int
    shift: int
    mask: int


class Sequence(NamedTuple):
    """Rows by time and index. The address 0 stands for no array."""

    address: int
    direction_stride: int
    time_stride: int
    row_stride: int
    first_rows: int  # of each time in packed data, which has no `time_stride`; otherwise 0


class Source(NamedTuple):
    """The left operand of a GEMM: the `sequence` if there is one, or else the `ring`."""

    sequence: Sequence
    ring: Ring
    width: int


class Row(NamedTuple):
    direction: int
    rank: int
    number: int  # the row's index in the batch
    length: int  # -1 for a rank beyond the batch, which has not even an initial state
    is_reverse: bool


NO_RING, NO_SEQUENCE = Ring(0, 0, 0, 0, 0, 0), Sequence(0, 0, 0, 0, 0)


@unrolled
def find_row(batch: Batch, direction: int, rank: int) -> Row:
    exists, ragged = rank < batch.size, batch.table != 0
    number = ptx.load_word(batch.table + 8 * rank, exists & ragged)
    length = ptx.load_word(batch.table + 8 * (batch.size + rank), exists & ragged)
    return Row(
        direction,
        rank,
        ptx.select(ragged, number, rank),
        ptx.select(exists, ptx.select(ragged, length, batch.steps), -1),
        (direction | batch.first_is_reverse) != 0,
    )


@unrolled
def split_index(batch: Batch, direction: int, index: int) -> tuple[int, Row]:
    """The step, or the time, and the row of `index = step * batch.size + rank`."""
    step = ptx.quotient(index, batch.size)
    return step, find_row(batch, direction, index - step * batch.size)


@unrolled
def time_of(row: Row, step: int) -> int:
    """It is its own inverse: given a time, it returns the step."""
    return ptx.select(row.is_reverse, row.length - 1 - step, step)


@unrolled
def at_step(ring: Ring, direction: int, step: int, rank: int) -> int:
    slot = ((step + ring.shift) & ring.mask) * ring.step_stride
    return ring.address + direction * ring.direction_stride + rank * ring.row_stride + slot


@unrolled
def at_time(sequence: Sequence, row: Row, time: int, when: Any) -> int:
    """Unless `when` holds, the time need not exist and the address means nothing."""
    first = ptx.load_word(sequence.first_rows + 8 * time, when & (sequence.first_rows != 0))
    start = sequence.address + row.direction * sequence.direction_stride
    return start + time * sequence.time_stride + (first + row.number) * sequence.row_stride


@unrolled
def source_row(source: Source, row: Row, step: int, when: Any) -> int:
    """The address of what a row multiplies at this step; 0 if it has ended, or unless `when`."""
    alive = when & (step < row.length)
    by_time = at_time(source.sequence, row, time_of(row, step), alive)
    by_step = at_step(source.ring, row.direction, step, row.rank)
    return ptx.select(alive, ptx.select(source.sequence.address != 0, by_time, by_step), 0)


@unrolled
def has_padding(sequence: Sequence) -> bool:
    """Whether there is room for the times beyond a row's length."""
    return sequence.first_rows == 0
