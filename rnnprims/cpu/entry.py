"""The CPU engine's one entry: it checks a call's arguments, finds its threads, and runs its grid.

    int64_t execute(const Binding *binding, ExecArgs *args, int64_t checks_overlap);

It returns 0, or 1 plus the position in `ExecArgs` of an argument that it refuses. It needs neither
Python nor the GIL, and allocates nothing: the caller gives the scratchpad, and each result that it
wants.
"""

from rnnprims.conf.plan import Plan
from rnnprims.conf.rnn import PAGE
from rnnprims.conf.signature import POSITION
from rnnprims.conf.target import LINE
from rnnprims.conf.timetable import NO_TIME
from rnnprims.cpu.arguments import ExecArgs, Expected, check, data_of, itemsize_of
from rnnprims.cpu.codegen import intrinsics
from rnnprims.cpu.codegen.intrinsics import address_of, at, call, half_word, local, table_at, word
from rnnprims.cpu.jit import jit
from rnnprims.cpu.job import Job, SortedRow, time_at
from rnnprims.cpu.threading import autotune, pool
from rnnprims.runtime.records import Function, Pointer, Record, Table

_LENGTHS, _SCRATCHPAD, _WORKSPACE = map(POSITION, ("lengths", "scratchpad", "workspace"))
_qsort = intrinsics.c_function("qsort")


class Binding(Record):
    """A plan, bound to a `Request`."""

    plan: Pointer[Plan]
    grid: Function  # forward or backward
    is_forward: int
    expected: Table[Expected]
    n_expected: int
    n_results: int
    steps: int
    batch: int
    packed: int
    has_timetable: int
    accumulates: int
    pool: Pointer[pool.Pool]
    tuner: Pointer[autotune.Tuner]
    borrows: int  # the threads, from OpenMP


class _Receipt(Record):
    """See `signature`. A workspace starts with the stamp, and its regions at the offset."""

    seed: int
    stamp: int
    offset: int
    groups: int  # which order the rows of the workspace


@jit
def execute(binding: Binding, args: ExecArgs, checks_overlap: int) -> int:
    refusal = check(args, binding.expected, binding.n_expected, checks_overlap)
    if refusal or not address_of(args.scratchpad):
        return refusal or 1 + _SCRATCHPAD
    job, plan, tuner = local(Job), binding.plan, binding.tuner
    job.plan, job.args, job.steps, job.batch = plan, args, binding.steps, binding.batch
    job.weights, job.accumulates = args.weights.data - plan.weights_start, binding.accumulates
    job.workspace = job.scratchpad = args.scratchpad.data + -args.scratchpad.data % PAGE
    if not _sort_rows(job, binding):
        return 1 + _LENGTHS
    split = autotune.pick(tuner)
    job.groups, job.earlier_steps = split.groups, tuner.steps
    if plan.training and not _open_workspace(job, binding.is_forward):
        return 1 + _WORKSPACE
    tuner.steps += job.steps
    started = pool.now_ns() if tuner.count > 1 else 0
    has_pool = _find_threads(job, binding, split)
    call(binding.grid, job)
    if has_pool:
        pool.release(job.pool)
    if tuner.count > 1 and job.threads == split.threads:
        autotune.record(tuner, split, pool.elapsed_ns(started))
    return 0


@jit
def _longer_first(first: SortedRow, second: SortedRow) -> int:
    return second.length - first.length or first.row - second.row


@jit
def _sort_rows(job: Job, binding: Binding) -> bool:
    """False if a length, a packed step or a time reaches beyond x."""
    lengths, rows = job.args.lengths, table_at(SortedRow, job.scratchpad + job.plan.sorted_rows)
    job.sorted_rows, job.ragged, is_sorted = rows, binding.packed | binding.has_timetable, True
    job.first_rows = job.timetable = 0
    for row in range(job.batch if address_of(lengths) else 0):
        is_int64 = itemsize_of(lengths) == 8
        length = word(lengths.data, row) if is_int64 else half_word(lengths.data, row)
        if not 0 <= length <= job.steps:
            return False
        rows[row].row, rows[row].length = row, length
        job.ragged |= length < job.steps
        is_sorted &= row == 0 or length <= rows[row - 1].length
    if not is_sorted:
        _qsort(rows, job.batch, SortedRow, _longer_first)
    if binding.packed:
        job.first_rows = lengths.data + 8 * job.batch
    if binding.has_timetable:
        job.timetable = lengths.data + 8 * (job.batch + job.steps * binding.packed)
        return _is_timetable_sound(job)
    active = job.batch
    for time in range(job.steps if binding.packed else 0):
        while active and rows[active - 1].length <= time:
            active -= 1
        if not (is_sorted and 0 <= word(job.first_rows, time) <= job.args.x.axes[0].size - active):
            return False
    return True


@jit
def _is_timetable_sound(job: Job) -> bool:
    is_sound = True
    for direction in range(job.plan.n_directions):
        for step in range(job.steps):
            for row in range(job.batch):
                time = time_at(job, direction, step, row)
                earliest = 0 if step < word(job.args.lengths.data, row) else NO_TIME
                is_sound &= earliest <= time < job.steps
                if is_sound and job.first_rows and time != NO_TIME:
                    is_sound = 0 <= word(job.first_rows, time) < job.args.x.axes[0].size - row
    return is_sound


@jit
def _open_workspace(job: Job, is_forward: int) -> bool:
    """False if a backward pass finds that the workspace no longer holds its forward's values."""
    buffer, receipt = job.args.workspace, at(_Receipt, job.args.receipt.data)
    if is_forward:
        intrinsics.set_word(buffer.data, 0, receipt.stamp)
        receipt.offset, receipt.groups = LINE + -(buffer.data + LINE) % PAGE, job.groups
    job.seed, job.groups, job.workspace = receipt.seed, receipt.groups, buffer.data + receipt.offset
    overwrites = data_of(job.args.diff_gates) == buffer.data
    if overwrites and (job.plan.diff_gates_alias < 0 or not buffer.writable):
        return False
    is_sound = 0 <= receipt.offset <= LINE + PAGE and 1 <= receipt.groups <= max(job.batch, 1)
    return is_sound and word(buffer.data, 0) == receipt.stamp


@jit
def _find_threads(job: Job, binding: Binding, split: autotune.Split) -> bool:
    """Tries to reserve the pool, and tells whether it did. The call runs alone if it cannot, or if
    the split deals the rows into other groups than those of the workspace."""
    job.pool, job.directions = binding.pool, split.directions
    job.threads, job.team_size, job.pipeline_steps = 1, 1, 0
    threads = split.threads if job.groups == split.groups else 1
    has_pool = pool.reserve(job.pool, threads, split.worth_waking, binding.borrows)
    if has_pool:
        job.threads, job.team_size = threads, split.team_size
        job.pipeline_steps = split.pipeline_steps
    elif not job.plan.training:
        job.groups = 1
    wanted = binding.tuner.gradient_threads
    has_pool = has_pool or pool.reserve(job.pool, wanted, split.worth_waking, binding.borrows)
    job.gradient_threads = wanted if has_pool else 1
    return has_pool
