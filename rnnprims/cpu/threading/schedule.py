"""Chooses how threads share a call, from a rough model of its cycles.

Directions and groups of rows run without synchronisation, but each reads all of its weights. A
team divides the weights among its members' caches, and pays for a barrier in every stage; or
it passes chunks of time along a layer pipeline, and pays for filling that.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from rnnprims.conf.blocking import rows_on_amx
from rnnprims.conf.layout import ceil_div
from rnnprims.conf.rnn import RnnConf
from rnnprims.conf.target import AMX_LINES, LINE
from rnnprims.cpu.threading.autotune import Split, Tuner

# In cycles.
_BARRIER = 2_000  # with the wait for the other members' states
_MEETING = 700  # a barrier alone
_TRANSFER = 20  # of one more line between cores
_STEP = 200  # latencies and calls that no split shortens
_HAND_OFF = 5_000  # to workers that are awake
_WAKE = 300_000  # until a sleeping worker runs
_NEAR, _FAR = 0.3, 3  # what scales those, between cores that share a cache and cores that do not
_POSTGEMM = 16  # per line of the gate row
_AMX_LINE = 3  # for each tile of rows, with its share of loading A and storing C
_FETCH_LINE = (1, 2, 3.5)  # from L1, from L2, and from further away


def _gemm_cycles(conf: RnnConf, rows: int, size: float, working_set: float) -> float:
    """Of multiplying `rows` rows by `size` bytes of weights: arithmetic or fetching, if slower."""
    target = conf.target
    fetch = _FETCH_LINE[(working_set > target.l1_bytes) + (working_set > 0.8 * target.l2_bytes)]
    arithmetic = rows * LINE / (2 * target.vector_bytes)  # on two FMA pipes
    # A line of narrow weights holds more products. With int16 or bfloat16 products each is as much
    # faster, so the line takes as long as one of float32.
    if set(conf.desc.weights_dtype or ()) - {"int16"} and not conf.has_bf16_products:
        arithmetic *= 2 + 1 / rows
    on_amx = rows_on_amx(target, conf.weights_layout.cells[0].stages[0], conf.has_bf16_products)
    if on_amx and rows >= on_amx.start:
        arithmetic = _AMX_LINE * ceil_div(rows, AMX_LINES)
    return size / LINE * (max(arithmetic, fetch) + 0.25 * min(arithmetic, fetch))


def _layer_cycles(
    conf: RnnConf, rows: int, chunk: int, fraction: float, resident: float
) -> tuple[float, float]:
    """Per step of a layer: (the layer GEMM, the recurrence), for this fraction of the units, on a
    thread that has the weights of `resident` layers to hold."""
    layout = conf.weights_layout
    recurrent = fraction * sum(matrix.streamed for matrix in layout.cells[0].stages)
    inputs = fraction * sum(c.layer.streamed for c in layout.cells if c.layer) / len(layout.cells)
    everything = (recurrent + inputs) * resident
    postgemm = fraction * rows * _POSTGEMM * layout.input_columns / layout.block
    return (
        _gemm_cycles(conf, rows * chunk, inputs, everything) / chunk,
        _gemm_cycles(conf, rows, recurrent, recurrent if chunk > 2 else everything)
        + postgemm
        + _STEP,
    )


def _team_cycles(conf: RnnConf, steps: int, rows: int, size: int, distance: float) -> float:
    layout, chunk = conf.weights_layout, min(conf.chunk_steps, steps)
    fraction = ceil_div(layout.parts[0].blocks, size) / layout.parts[0].blocks
    step = sum(_layer_cycles(conf, rows, chunk, fraction, conf.stack_layers))
    if size > 1:
        waits = _BARRIER * sum(
            1 + conf.converts_operands + s.has_means for s in layout.program.stages
        )
        step += distance * (
            waits + _MEETING * 3 / chunk + _TRANSFER * rows * layout.parts[0].blocks
        )
    return step * steps * conf.n_layer


def _pipeline_cycles(
    conf: RnnConf, steps: int, rows: int, size: int, chunk: int, distance: float
) -> float:
    layout, stages = conf.weights_layout, 2 * conf.stack_layers
    layer_gemm, recurrence = _layer_cycles(conf, rows, chunk, 1, conf.stack_layers / size)
    passed_on = distance * _TRANSFER * rows * layout.input_columns / layout.block
    runs = (range(stages * i // size, stages * (i + 1) // size) for i in range(size))
    slowest = max(
        sum(recurrence if stage & 1 else layer_gemm for stage in run) + passed_on * (run.start & 1)
        for run in runs
    )
    phases = steps / chunk + size - 1
    return phases * (slowest * chunk + distance * _BARRIER) * conf.n_layer / conf.stack_layers


def _ways(
    conf: RnnConf, steps: int, rows: int, most: int, distance: float
) -> Iterator[tuple[float, int, int]]:
    """(cycles, team size, pipeline steps) of each way to run a partition on `most` threads."""
    for size in {most, *(1 << power for power in range(most.bit_length()))}:
        if size <= conf.weights_layout.parts[0].blocks:
            yield _team_cycles(conf, steps, rows, size, distance), size, 0
        if 1 < size <= 2 * conf.stack_layers and not conf.is_training:
            longest = min(conf.chunk_steps, steps) // (2 * size)
            for chunk in {longest, longest // 2} - {0}:
                yield _pipeline_cycles(conf, steps, rows, size, chunk, distance), size, chunk


def choose(
    conf: RnnConf,
    steps: int,
    batch: int,
    threads: int,
    groups: int = 0,
    distance: float = 1,
    splits_units: bool = True,
) -> Split:
    """The fastest split on at most this many threads. `groups`, if given, is fixed.

    `distance` scales the cost of all that passes between cores.
    """
    # Forward, the second direction of a sum adds to what the first one wrote.
    side_by_side = 1 if conf.exec_dir == "bi_sum" and conf.is_fwd else conf.n_dir
    costs = {}
    for directions in {1, min(side_by_side, threads)}:
        most_groups = min(threads // directions, max(batch, 1))
        for n_groups in [groups] if groups else {most_groups >> i for i in range(9)} - {0}:
            partitions, rows = directions * n_groups, ceil_div(max(batch, 1), n_groups)
            if partitions > threads and directions > 1:
                continue
            most = max(threads // partitions, 1)
            for cycles, size, pipeline in _ways(conf, max(steps, 1), rows, most, distance):
                if size > 1 and not (pipeline or splits_units):
                    continue
                # More threads must gain a little, or they are better left to other work.
                used = partitions * size
                cycles *= conf.n_dir / directions * (1 + 0.05 * math.log2(used))
                cycles += distance * _HAND_OFF if used > 1 else 0
                costs[directions, n_groups, size, pipeline] = cycles
    (directions, n_groups, size, pipeline), cycles = min(costs.items(), key=lambda item: item[1])
    used = directions * n_groups * size
    return Split(
        directions=directions,
        groups=n_groups,
        team_size=size,
        pipeline_steps=pipeline,
        threads=used if used <= threads else 1,
        worth_waking=cycles > _WAKE,
        cycles=min(round(cycles), 2**62),
    )


def candidates(conf: RnnConf, steps: int, batch: int, threads: int) -> list[Split]:
    """`choose`'s split and, in inference, those that may win on this machine all the same."""
    if not conf.is_fwd:  # the forward pass has dealt the rows into groups
        groups = choose(replace(conf, is_fwd=True), steps, batch, threads).groups
        return [choose(conf, steps, batch, threads, groups)]
    first = choose(conf, steps, batch, threads)
    if conf.is_training or threads == 1:
        return [first]
    near, far = (choose(conf, steps, batch, threads, 0, distance) for distance in (_NEAR, _FAR))
    # Timing a candidate has a cost, so one that would lose clearly even then is left out.
    others = choose(conf, steps, batch, threads, 0, _NEAR, False), choose(conf, steps, batch, 1)
    by_work: dict[tuple[int, ...], Split] = {}
    for s in (first, near, far, *(s for s in others if s.cycles < 1.6 * far.cycles)):
        by_work.setdefault((s.directions, s.groups, s.team_size, s.pipeline_steps > 0), s)
    return list(by_work.values())


def gradient_threads(conf: RnnConf, rows: int, threads: int) -> int:
    """For the whole-sequence GEMMs of backward. The scratchpad has tiles for one thread a core."""
    cells = conf.weights_layout.cells
    recurrent = sum(matrix.streamed for cell in cells for matrix in cell.stages)
    weights = max(recurrent, sum(cell.layer.streamed for cell in cells if cell.layer))
    cycles = 0 if conf.is_fwd else rows * weights // conf.n_layer // LINE
    return min(threads, conf.target.cores, 1 + cycles // (4 * _HAND_OFF))


def tuner(conf: RnnConf, steps: int, batch: int, threads: int) -> Tuner:
    splits = tuple(candidates(conf, steps, batch, threads))
    helpers = gradient_threads(conf, steps * batch, threads)
    return Tuner(candidates=splits, count=len(splits), gradient_threads=helpers)
