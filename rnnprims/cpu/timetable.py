"""Which rows of a call run, and when: from its lengths or batch sizes, its resets and its mask.

Rows are sorted by length, so that those which are active at a step come first.

`resets` and `mask` become a *timetable*: the times at which each row runs, in their order. An
engine then needs no equations for either. A masked row is a shorter row. A row with resets runs
its pieces from the first to the last in both directions, and in reverse each piece backwards.

The table has the shape (directions, T + 1, N). Entry k of a row is twice the time of its step k,
plus 1 if the state is zeroed before that step. After the row's steps come the times that it skips,
at which y is 0, and `NO_TIME` for the rest. A 1 in the first of those zeroes the final state.

Another thread may change the caller's arrays, so no value is trusted to be the same twice.
"""

from rnnprims.cells.matrix import flag
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import byte, half_word, set_word, word
from rnnprims.runtime.records import Record, Table

NO_TIME = -1
_flag = jit(flag)


class SortedRow(Record):
    key: int  # -length << 32 | row of the batch
    rest: int  # in training, the sum of its length and those of its group's later rows


class RowOrder(Record):
    steps: int
    batch: int
    n_directions: int
    reverses: int  # the first direction does
    lengths: int  # this and the next three are the addresses of the caller's arrays, or 0
    batch_sizes: int
    resets: int
    mask: int
    length_bytes: int  # a single byte is a boolean, which stands for 0 or T
    skips_idle: int  # a row of length 0 needs nothing done

    # From `count_rows`.
    rows: int  # the sum of the lengths
    live: int  # the rows that are not skipped
    ragged: int

    # Room that `order_rows` fills in a ragged call.
    sorted_rows: Table[SortedRow]  # the live rows, longest first
    first_rows: int  # for packed input, each step's first row in x
    starts: int  # if it is not 0: for each row, the sum of the lengths before it
    timetable: int  # for resets or a mask


@jit
def length_of(row: SortedRow) -> int:
    return -(row.key >> 32)


@jit
def row_in_batch(row: SortedRow) -> int:
    return row.key & 0xFFFFFFFF


@jit
def _given_length(order: RowOrder, row: int) -> int:
    if order.length_bytes == 1:
        return order.steps if byte(order.lengths, row) else 0
    return word(order.lengths, row) if order.length_bytes == 8 else half_word(order.lengths, row)


@jit
def _any_of_64(flags: int) -> int:
    low = word(flags, 0) | word(flags, 1) | word(flags, 2) | word(flags, 3)
    return low | word(flags, 4) | word(flags, 5) | word(flags, 6) | word(flags, 7)


@jit
def _next_row(order: RowOrder, row: int) -> int:
    """The first from this one on that may be live. Booleans are passed many at a time."""
    if order.skips_idle and order.length_bytes == 1:
        while row + 64 <= order.batch and not _any_of_64(order.lengths + row):
            row += 64
        while row + 8 <= order.batch and not word(order.lengths + row, 0):
            row += 8
        while row < order.batch and not byte(order.lengths, row):
            row += 1
    return row


@jit
def count_rows(order: RowOrder) -> bool:
    """False if a length or a batch size is out of range."""
    order.rows, order.live = order.steps * order.batch, order.batch
    if order.batch_sizes:
        order.rows, most = 0, order.batch
        for time in range(order.steps):
            size = word(order.batch_sizes, time)
            if not 1 <= size <= most:
                return False
            order.rows, most = order.rows + size, size
    elif order.lengths:
        rows, live, row = 0, 0, _next_row(order, 0)
        while row < order.batch:
            length = _given_length(order, row)
            if not 0 <= length <= order.steps:
                return False
            rows, live = rows + length, live + (length > 0 or not order.skips_idle)
            row = _next_row(order, row + 1)
        order.rows, order.live = rows, live
    has_tables = order.batch_sizes | order.resets | order.mask
    order.ragged = has_tables != 0 or order.rows < order.steps * order.batch
    return True


@jit
def order_rows(order: RowOrder) -> bool:
    """False if the arrays no longer say what `count_rows` found."""
    rows, live, row, length, is_sorted = 0, 0, _next_row(order, 0), order.steps, True
    while row < order.batch:
        if order.lengths:
            length = _given_length(order, row)
        while order.batch_sizes and length and word(order.batch_sizes, length - 1) <= row:
            length -= 1
            set_word(order.first_rows, length, row)  # for now, the size of that step
        if length or not order.skips_idle:
            if not (0 <= length <= order.steps and live < order.live):
                return False
            if order.starts:
                set_word(order.starts, row, rows)
            runs = _list_times(order, row, length) if order.timetable else length
            order.sorted_rows[live].key = -runs << 32 | row
            is_sorted &= live == 0 or order.sorted_rows[live - 1].key < order.sorted_rows[live].key
            rows, live = rows + length, live + 1
        row = _next_row(order, row + 1)
    if order.batch_sizes:
        first = 0
        for time in range(order.steps):
            size = order.batch if time < length else word(order.first_rows, time)
            set_word(order.first_rows, time, first)
            first += size
    if not is_sorted:
        _sort(order.sorted_rows, live)
    return rows == order.rows and live == order.live


@jit
def _sort(rows: Table[SortedRow], count: int) -> None:
    """Heapsort, which needs no memory."""
    start, end = count // 2, count
    while end > 1:
        if start:
            start -= 1
        else:
            end -= 1
            rows[0].key, rows[end].key = rows[end].key, rows[0].key
        parent, child, key = start, 2 * start + 1, rows[start].key
        while child < end:
            child += child + 1 < end and rows[child].key < rows[child + 1].key
            if rows[child].key < key:
                break
            rows[parent].key, parent, child = rows[child].key, child, 2 * child + 1
        rows[parent].key = key


@jit
def _is_set(order: RowOrder, flags: int, time: int, row: int, default: bool) -> bool:
    return byte(flags, time * order.batch + row) != 0 if flags else default


@jit
def flag_of(order: RowOrder, time: int, row: int) -> int:
    """For a matrix state."""
    is_real = not order.lengths or time < _given_length(order, row)
    is_real &= not order.batch_sizes or row < word(order.batch_sizes, time)
    runs = _is_set(order, order.mask, time, row, True)
    return _flag(is_real, runs, _is_set(order, order.resets, time, row, False))


@jit
def _list_times(order: RowOrder, row: int, length: int) -> int:
    """Fills a row's entries of the timetable, and gives the number of its steps that run."""
    steps, batch, fewest = order.steps, order.batch, length
    for direction in range(order.n_directions):
        table, count = order.timetable + 8 * (direction * (steps + 1) * batch + row), 0
        start, zeroes = 0, 0
        while start < length:
            zeroes, stop = zeroes | _is_set(order, order.resets, start, row, False), start + 1
            while stop < length and not _is_set(order, order.resets, stop, row, False):
                stop += 1
            for step in range(start, stop):
                time = start + stop - 1 - step if direction or order.reverses else step
                if _is_set(order, order.mask, time, row, True):
                    set_word(table, count * batch, 2 * time + zeroes)
                    count, zeroes = count + 1, 0
            start = stop
        fewest, time, end = min(fewest, count), 0, length if order.batch_sizes else steps
        for index in range(count, steps + 1):
            while time < length and _is_set(order, order.mask, time, row, True):
                time += 1
            set_word(table, index * batch, 2 * (time if time < end else NO_TIME) + zeroes)
            time, zeroes = time + 1, 0
    return fewest
