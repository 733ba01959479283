"""Deals the tiles of a recurrence with an inner axis to threads: see `conf.matrix`.

A work item has one part along each tiled axis. No two write to the same memory, so none waits.
"""

from rnnprims.conf.matrix import ITEMS_PER_CORE
from rnnprims.cpu.codegen.matrix import MatrixJob
from rnnprims.cpu.threading import pool
from rnnprims.cpu.threading.pool import Pool, TaskThread
from rnnprims.cpu.threading.team import balance
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import Words, address_of, at, call, local, set_word, word
from rnnprims.runtime.records import layout_of

_TILES, _PARTS = (layout_of(MatrixJob)[0][name].offset // 8 for name in ("tiles", "parts"))
_WORK_PER_THREAD = 4096  # blocks of the state, over all steps


@jit
def threads_worth(tiles: int, inner: int, steps: int) -> int:
    """Reading and writing the state cost about three steps."""
    return min(tiles, 1 + tiles * inner * (steps + 3) // _WORK_PER_THREAD)


@jit
def deal_tiles(job: MatrixJob, blocks: int, most_threads: int) -> None:
    """From its sizes, for a forward pass. That shares no gradients, so unlike `MatrixPass.split`
    this may depend on the threads."""
    job.tiles, job.tiles_g, job.tiles_h, job.tiles_u = job.n, job.g, job.h, blocks
    worth = threads_worth(job.n * job.g * job.h * blocks, job.i, job.t)
    job.threads = min(most_threads, worth)
    items = max(ITEMS_PER_CORE * job.threads, worth) if job.threads > 1 else 1
    for axis in range(4):
        parts = min(word(job, _TILES + axis), items)
        set_word(job, _PARTS + axis, parts)
        items = (items + parts - 1) // parts


@jit
def run_tiles(job: MatrixJob) -> None:
    threads = at(Pool, job.pool)
    if pool.reserve(threads, job.threads, 1, job.borrows):
        pool.run(threads, job.threads, address_of(run_items), address_of(job))
        pool.release(threads)
    else:
        pool.run_alone(address_of(run_items), address_of(job))


@jit
def run_items(job: MatrixJob, thread: TaskThread) -> None:
    tile, scratch = local(Words), job.scratch + thread.index * job.scratch_bytes
    for item in range(job.parts * job.parts_g * job.parts_h * job.parts_u):
        if pool.claims_next(thread):
            index = 0
            while _find_tile(job, item, index, tile):
                call(job.kernel, address_of(job), address_of(tile), scratch)
                index += 1


@jit
def _find_tile(job: MatrixJob, item: int, index: int, tile: Words) -> bool:
    """Whether the item has a tile of this index. `tile` gets its four indices, then its parts."""
    for axis in range(3, -1, -1):
        parts = word(job, _PARTS + axis)
        first, last = balance(word(job, _TILES + axis), item % parts, parts)
        set_word(tile, axis, first + index % (last - first))
        set_word(tile, 4 + axis, item % parts)
        item, index = item // parts, index // (last - first)
    return index == 0
