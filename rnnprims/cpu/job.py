"""What the forward and the backward grid share: starting a call, and dealing out its lanes."""

from rnnprims.conf.rnn import PAGE
from rnnprims.cpu.codegen.intrinsics import address_of, at, call, word
from rnnprims.cpu.jit import helper
from rnnprims.cpu.partition import (
    Lane,
    open_lane,
    row_of,
)
from rnnprims.cpu.records import Job, Plan, Sequence, Split
from rnnprims.cpu.threading import pool as threads
from rnnprims.cpu.threading.team import Team, join

__all__: list[str] = []


@helper
def open_job(job: Job, plan: int, split: Split, weights: int, scratch: int, rows: int) -> int:
    """Sets the fields that forward and backward share, and returns how many threads the call has.
    If that is more than one, it holds the pool.

    `rows` is the call's table of that name, or 0.
    """
    job.plan, job.weights, job.scratch = plan, weights, scratch + -scratch % PAGE
    job.steps, job.batch = split.steps, split.batch
    job.order, job.lengths = rows, rows + 8 * split.batch
    job.first_rows = rows + 16 * split.batch if split.packed else 0
    job.groups, job.team_size, job.turn = split.groups, split.team_size, split.turn
    job.relay_steps = split.relay_steps
    split.turn += split.steps  # callers may race here: no result depends on it
    if threads.reserve(at(Plan, plan, 0).pool, split.threads, split.worth_waking, split.borrow):
        return split.threads
    job.team_size = 1
    if not at(Plan, plan, 0).training:  # there the groups shape the workspace
        job.groups = 1
    return 1


@helper
def next_lane(job: Job, lane: Lane, team: Team, thread: int, counters: int, visited: int) -> int:
    """Opens the next lane that this thread should run: its own, then any that nobody started.

    `visited` is 0 at first, and then what the last call returned. 0 means that none is left.
    """
    lanes = job.n_directions * job.groups
    for turn in range(visited, lanes):
        index = (thread // job.team_size + turn) % lanes
        if join(team, job.team_size, index, thread, counters):
            open_lane(lane, job, job.first_direction + index // job.groups, index % job.groups)
            return turn + 1
    return 0


@helper
def run_lanes(job: Job, at_once: int, n_threads: int) -> None:
    """Runs the plan's recurrence in all directions, `at_once` of them side by side."""
    plan = at(Plan, job.plan, 0)
    job.n_directions = at_once
    for direction in range(0, plan.n_directions, at_once):
        job.first_direction = direction
        wanted = at_once * job.groups * job.team_size if n_threads > 1 else 1
        threads.run(plan.pool, wanted, plan.lanes_task, address_of(job))


@helper
def drop_out(job: Job, sequence: Sequence, layer: int) -> None:
    """Applies the mask of this layer's output, to that output or to its gradient."""
    plan = at(Plan, job.plan, 0)
    for rank in range(job.batch if plan.dropout_threshold else 0):
        row = word(job.order, rank) if job.order else rank
        for time in range(word(job.lengths, rank) if job.order else job.steps):
            call(
                plan.dropout_row, row_of(sequence, time, row), plan.layer_size,
                job.seed, layer, time, row, plan.dropout_threshold, plan.dropout_scale,
            )  # fmt: skip
