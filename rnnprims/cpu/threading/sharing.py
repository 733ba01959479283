"""Runs a job that may have more than one thread. Only this reaches the pool and the clock."""

from rnnprims.conf.target import LINE
from rnnprims.cpu.job import Job, run_job
from rnnprims.cpu.threading import autotune, pool
from rnnprims.cpu.threading.autotune import Split, kind_of
from rnnprims.cpu.threading.schedule import FAR, HAND_OFF, N_CHOICES, SERIAL, Search, choose
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import address_of, copy_bytes, local, size_of

_WAKE = 300_000  # cycles until a sleeping worker runs
_PACKED_PER_THREAD, _PACKED_WORTH_WAKING = 256 << 10, 2 << 20  # bytes


@jit
def share(job: Job) -> None:
    plan, search, split = job.plan, local(Search), local(Split)
    if not plan.grid:
        split.directions = split.groups = split.team_size = split.threads = 1
        split.pipeline_steps = split.cycles = 0
        run_split(job, split, 1)
        return
    search.plan, search.steps, search.batch, search.threads = plan, job.steps, job.live, job.limit
    search.chunk_steps = job.extents.chunk_steps
    search.groups = 0 if plan.is_forward else job.groups
    choose(search, split)
    # The scratchpad has tiles for the gradients' GEMMs of one thread a core.
    cycles = job.rows * (plan.costs.gradient_bytes // LINE)
    gradient_threads = min(job.limit, plan.costs.cores, 1 + cycles // (4 * HAND_OFF))
    serial_cycles = search.best[SERIAL].cycles
    count = 1 if plan.training or not address_of(job.tuner) else _gather_candidates(search)
    if count == 1:
        run_split(job, search.best[0], gradient_threads)
        return
    timings = autotune.timings_of(job.tuner, serial_cycles, job.live)
    split, started = autotune.pick(timings, search.best, count), pool.now_ns()
    run_split(job, split, 1)
    if job.threads == split.threads:
        autotune.record(timings, split, pool.elapsed_ns(started))


@jit
def _gather_candidates(search: Search) -> int:
    """Moves the best splits of different kinds to the front, and counts them. Timing one has a
    cost, so one that would lose clearly even if the cores are far apart is left out."""
    count, kinds, bound = 0, 0, search.best[FAR].rank * 1.6
    for choice in range(N_CHOICES):
        split = search.best[choice]
        if not kinds >> kind_of(split) & 1 and (choice <= FAR or split.rank < bound):
            kinds |= 1 << kind_of(split)
            if count < choice:
                copy_bytes(search.best[count], split, size_of(Split))
            count += 1
    return count


@jit
def run_split(job: Job, split: Split, gradient_threads: int) -> None:
    """Alone, if the pool cannot be had. In training the rows are then still dealt into the same
    groups, so that the weights' gradients keep their bits."""
    packed = job.plan.packer.size
    pack_threads = min(job.limit, 1 + packed // _PACKED_PER_THREAD)
    threads = max(split.threads, max(gradient_threads, pack_threads))
    is_worth_waking = split.cycles > _WAKE or packed > _PACKED_WORTH_WAKING
    has_pool = pool.reserve(job.pool, threads, is_worth_waking, job.borrows)
    if has_pool or job.plan.training:
        job.directions, job.groups = split.directions, split.groups
    if has_pool:
        job.threads, job.team_size = split.threads, split.team_size
        job.pipeline_steps, job.run_shared = split.pipeline_steps, address_of(pool.run)
        job.gradient_threads, job.pack_threads = gradient_threads, pack_threads
    run_job(job)
    if has_pool:
        pool.release(job.pool)
