"""Chooses how threads share a call, from a rough model of its cycles.

Directions and groups of rows run without synchronisation, but each reads all of its weights. A
team divides the weights among its members' caches, and pays for a barrier in every stage; or
it passes chunks of time along a layer pipeline, and pays for filling that.

Each call does this anew. Python can run it too, to describe a conf.
"""

from rnnprims.conf.plan import Costs, Plan
from rnnprims.conf.planner import costs_of
from rnnprims.conf.rnn import RnnConf
from rnnprims.conf.target import AMX_LINES, LINE
from rnnprims.cpu.gemm import ceil_div
from rnnprims.cpu.threading.autotune import Split, log2
from rnnprims.jit.executors import jit
from rnnprims.runtime.records import Pointer, Record, Trailing, blank

# In cycles.
_BARRIER = 2_000  # with the wait for the other members' states
_MEETING = 700  # a barrier alone
_TRANSFER = 20  # of one more line between cores
_STEP = 200  # latencies and calls that no split shortens
HAND_OFF = 5_000  # to workers that are awake
_NEAR, _FAR = 0.3, 3.0  # what scales those, between cores that share a cache and cores that do not
_POSTGEMM = 16  # per line of the gate row
_AMX_LINE = 3  # for each tile of rows, with its share of loading A and storing C
_MOST_CYCLES = 2**62

# The best split as a rule; if the cores are near, or far; the same as `NEAR` with no team that
# splits the units; and on one thread.
LIKELY, NEAR, FAR, UNSPLIT, SERIAL = range(5)
N_CHOICES = 5


class Search(Record):
    alignment = 512  # which leaves room for the splits

    plan: Pointer[Plan]
    steps: int
    batch: int
    chunk_steps: int
    threads: int  # the most
    groups: int  # if it is not 0, it is fixed
    best: Trailing[Split]


@jit
def _gemm_cycles(costs: Costs, rows: int, size: float, working_set: float) -> float:
    """Of multiplying `rows` rows by `size` bytes of weights: arithmetic or fetching, if slower."""
    fetch = 3.5 if working_set > 0.8 * costs.l2_bytes else 1.0 + (working_set > costs.l1_bytes)
    arithmetic = rows * LINE / (2 * costs.vector_bytes)  # on two FMA pipes
    if costs.widens:  # a line of narrow weights holds more products
        arithmetic *= 2 + 1 / rows
    if 0 < costs.amx_rows <= rows:
        arithmetic = float(_AMX_LINE * ceil_div(rows, AMX_LINES))
    return size / LINE * (max(arithmetic, fetch) + 0.25 * min(arithmetic, fetch))


@jit
def _layer_cycles(
    plan: Plan, rows: int, chunk: int, fraction: float, resident: float, recurrence: bool
) -> float:
    """Per step of a layer, of its layer GEMM or its recurrence. That is for this fraction of the
    units, on a thread that has the weights of `resident` layers to hold."""
    costs = plan.costs
    recurrent = fraction * costs.recurrent_bytes
    inputs = fraction * costs.input_bytes / (plan.n_layers * plan.n_directions)
    everything = (recurrent + inputs) * resident
    if not recurrence:
        return _gemm_cycles(costs, rows * chunk, inputs, everything) / chunk
    gemm = _gemm_cycles(costs, rows, recurrent, recurrent if chunk > 2 else everything)
    return gemm + fraction * rows * _POSTGEMM * costs.lines + _STEP


@jit
def _offer(search: Search, split: Split, work: float, waits: float) -> None:
    """`work` and `waits` are the cycles of a partition; the latter scale with the distance."""
    used = split.directions * split.groups * split.team_size
    split.threads = used if used <= search.threads else 1
    # More threads must gain a little, or they are better left to other work.
    doublings = log2(used) + used / (1 << log2(used)) - 1
    scale = search.plan.n_directions / split.directions * (1 + 0.05 * doublings)
    work, waits = work * scale, waits * scale + (HAND_OFF if used > 1 else 0)
    for choice in range(N_CHOICES):
        distance = 1.0 if choice == LIKELY else _FAR if choice == FAR else _NEAR
        best, rank = search.best[choice], int(min(work + distance * waits, _MOST_CYCLES - 1024))
        splits_units = split.team_size > 1 and not split.pipeline_steps
        is_barred = (choice == UNSPLIT and splits_units) or (choice == SERIAL and used > 1)
        if rank < best.rank and not is_barred:
            best.directions = split.directions
            best.groups = split.groups
            best.threads = split.threads
            best.team_size, best.pipeline_steps = split.team_size, split.pipeline_steps
            best.rank, best.cycles = rank, int(min(work + waits, _MOST_CYCLES))


@jit
def _offer_team(search: Search, split: Split, rows: int) -> None:
    plan, costs, chunk = search.plan, search.plan.costs, min(search.chunk_steps, search.steps)
    fraction = ceil_div(costs.blocks, split.team_size) / costs.blocks
    resident = float(plan.stack_layers)
    work = _layer_cycles(plan, rows, chunk, fraction, resident, False)
    work += _layer_cycles(plan, rows, chunk, fraction, resident, True)
    waits = _BARRIER * costs.barriers + _MEETING * 3 / chunk + _TRANSFER * rows * costs.blocks
    split.pipeline_steps, steps = 0, search.steps * plan.n_layers
    _offer(search, split, work * steps, waits * steps * (split.team_size > 1))


@jit
def _offer_pipeline(search: Search, split: Split, rows: int, chunk: int) -> None:
    plan, size, stages = search.plan, split.team_size, 2 * search.plan.stack_layers
    layer_gemm = _layer_cycles(plan, rows, chunk, 1.0, plan.stack_layers / size, False)
    recurrence = _layer_cycles(plan, rows, chunk, 1.0, plan.stack_layers / size, True)
    work = waits = 0.0  # of the slowest member
    for member in range(size):
        first, last = stages * member // size, stages * (member + 1) // size
        recurrences = last // 2 - first // 2
        own = recurrences * recurrence + (last - first - recurrences) * layer_gemm
        passed_on = float(_TRANSFER * rows * plan.costs.lines * (first & 1))
        if own + passed_on > work + waits:
            work, waits = own, passed_on
    phases = (search.steps / chunk + size - 1) * plan.n_layers / plan.stack_layers
    split.pipeline_steps = chunk
    _offer(search, split, phases * work * chunk, phases * (waits * chunk + _BARRIER))


@jit
def _offer_ways(search: Search, split: Split) -> None:
    """Each way to run the split's partitions on their share of the threads."""
    most = max(search.threads // (split.directions * split.groups), 1)
    rows, size = ceil_div(search.batch, split.groups), 0
    while size < most:
        split.team_size = size = min(max(2 * size, 1), most)
        if size <= search.plan.costs.blocks:
            _offer_team(search, split, rows)
        if 1 < size <= 2 * search.plan.stack_layers and not search.plan.training:
            for halvings in range(2):
                chunk = min(search.chunk_steps, search.steps) // (2 * size) >> halvings
                if chunk:
                    _offer_pipeline(search, split, rows, chunk)
        if search.best[SERIAL].rank < _NEAR * HAND_OFF:
            return


@jit
def choose(search: Search, split: Split) -> None:
    """Fills `search.best`. `split` is room for one more."""
    search.steps, search.batch = max(search.steps, 1), max(search.batch, 1)
    for choice in range(N_CHOICES):
        search.best[choice].rank = _MOST_CYCLES
    for directions in range(1, min(search.plan.costs.side_by_side, search.threads) + 1):
        most_groups = search.groups or min(search.threads // directions, search.batch)
        for halvings in range(0 if search.groups else log2(most_groups), -1, -1):
            split.directions, split.groups = directions, most_groups >> halvings
            if directions == 1 or directions * split.groups <= search.threads:
                _offer_ways(search, split)
            if search.best[SERIAL].rank < _NEAR * HAND_OFF:  # no other can win
                return


def likely_split(conf: RnnConf, threads: int) -> Split:
    """Of the conf's largest call."""
    plan = blank(
        Plan, costs=costs_of(conf), n_layers=conf.n_layer, n_directions=conf.n_dir,
        stack_layers=conf.stack_layers, training=conf.is_training,
    )  # fmt: skip
    search = Search(
        plan=plan, steps=conf.n_iter, batch=conf.mb, chunk_steps=conf.chunk_steps, threads=threads,
        groups=0, best=tuple(blank(Split) for _ in range(N_CHOICES)),
    )  # fmt: skip
    choose(search, blank(Split))
    return search.best[LIKELY]
