"""*Extents*: the counts of rows that follow from a call's T and N.

Each region of the CPU's memory map is a coefficient times one of them. The conf evaluates them for
its descriptor, and the compiled entry for each call, both by `set_extents`.
"""

from rnnprims.runtime.records import Record, Relocatable, layout_of

PAGE = 4096


class Extents(Record):
    one: int
    batch: int
    chunk_rows: int  # the rows of the steps that share one layer GEMM
    ring_rows: int  # of a ring that holds such a chunk's states
    rows: int  # the steps of all rows of the batch
    state_rows: int  # those and the initial states
    tile_bytes: int  # of a thread's scratch for the gradients' GEMMs
    chunk_steps: int
    ring_slots: int


EXTENT = [*layout_of(Extents)[0]].index


class Limits(Relocatable):
    """What decides the extents beside T and N."""

    chunk_rows: int
    most_ring_slots: int
    tile_bytes: int
    long_tile_bytes: int  # for a call of more rows than the next
    most_short_rows: int


def set_extents(extents: Extents, limits: Limits, steps: int, batch: int, rows: int) -> None:
    """`rows` is at most steps * batch."""
    chunk, slots = max(1, min(steps, limits.chunk_rows // max(batch, 1))), 2
    while slots < min(chunk, limits.most_ring_slots):  # a power of two
        slots *= 2
    extents.one, extents.batch, extents.rows, extents.state_rows = 1, batch, rows, rows + batch
    extents.chunk_steps, extents.chunk_rows = chunk, chunk * batch
    extents.ring_slots, extents.ring_rows = slots, slots * batch
    is_short = rows <= limits.most_short_rows
    extents.tile_bytes = limits.tile_bytes if is_short else limits.long_tile_bytes


def next_page(offset: int) -> int:
    """Where a region starts, if the one before it ends here."""
    return offset + -offset % PAGE
