"""Chooses how threads share a call, from a rough model of its cycles.

Directions and groups of rows run without synchronisation, but each reads all of its weights. A
team divides the weights among its members' caches, and pays for a barrier in every stage; or
it passes chunks of time along a relay, and pays for filling that.
"""

import math
from collections.abc import Iterator

import numpy as np

from rnnprims.conf.layout import ceil_div
from rnnprims.conf.rnn import RnnConf
from rnnprims.conf.target import LINE
from rnnprims.cpu.codegen.intrinsics import dtype_of
from rnnprims.cpu.records import Split
from rnnprims.runtime import parallelism

__all__: list[str] = []

# In cycles.
_BARRIER = 2_000  # with the wait for the other members' states
_MEETING = 700  # a barrier alone
_TRANSFER = 20  # of one more line between cores
_STEP = 200  # latencies and calls that no split shortens
_HAND_OFF = 5_000  # to workers that are awake
_WAKE = 300_000  # until a sleeping worker runs
_NEAR, _FAR = 0.3, 3  # what scales those, between cores that share a cache and cores that do not
_ELEMENTWISE = 16  # per line of the gate row
_FETCH_LINE = (1, 2, 3.5)  # from L1, from L2, and from further away


def _gemm_cycles(conf: RnnConf, rows: int, size: float, working_set: float) -> float:
    """Of multiplying `rows` rows by `size` bytes of weights: arithmetic or fetching, if slower."""
    target = conf.target
    fetch = _FETCH_LINE[(working_set > target.l1_bytes) + (working_set > 0.8 * target.l2_bytes)]
    arithmetic = rows * LINE / (2 * target.vector_bytes)  # on two FMA pipes
    if conf.desc.weights_dtype:  # a line holds two or four times the weights
        arithmetic *= 2 + 1 / rows
    return size / LINE * (max(arithmetic, fetch) + 0.25 * min(arithmetic, fetch))


def _station_cycles(
    conf: RnnConf, rows: int, chunk: int, share: float, resident: float
) -> tuple[float, float]:
    """Per step of a layer: (the input GEMM, the recurrence), for this share of the units, on a
    thread that has the weights of `resident` layers to hold."""
    layout = conf.weights_layout
    recurrent = share * sum(matrix.size for matrix in layout.cells[0].stages)
    inputs = share * conf.weights_layer_pack_size / len(layout.cells)
    everything = (recurrent + inputs) * resident
    elementwise = share * rows * _ELEMENTWISE * layout.input_columns / layout.block
    return (
        _gemm_cycles(conf, rows * chunk, inputs, everything) / chunk,
        _gemm_cycles(conf, rows, recurrent, recurrent if chunk > 2 else everything)
        + elementwise
        + _STEP,
    )


def _team_cycles(conf: RnnConf, steps: int, rows: int, size: int, distance: float) -> float:
    layout, chunk = conf.weights_layout, min(conf.chunk_steps, steps)
    share = ceil_div(layout.parts[0].blocks, size) / layout.parts[0].blocks
    step = sum(_station_cycles(conf, rows, chunk, share, conf.stack_layers))
    if size > 1:
        rounds_operands = "int8" in (conf.desc.weights_dtype or ())
        waits = _BARRIER * len(layout.program.stages) * (1 + rounds_operands)
        step += distance * (
            waits + _MEETING * 3 / chunk + _TRANSFER * rows * layout.parts[0].blocks
        )
    return step * steps * conf.n_layer


def _relay_cycles(
    conf: RnnConf, steps: int, rows: int, size: int, chunk: int, distance: float
) -> float:
    layout, stations = conf.weights_layout, 2 * conf.stack_layers
    feed, advance = _station_cycles(conf, rows, chunk, 1, conf.stack_layers / size)
    passed_on = distance * _TRANSFER * rows * layout.input_columns / layout.block
    runs = (range(stations * i // size, stations * (i + 1) // size) for i in range(size))
    slowest = max(
        sum(advance if station & 1 else feed for station in run) + passed_on * (run.start & 1)
        for run in runs
    )
    phases = steps / chunk + size - 1
    return phases * (slowest * chunk + distance * _BARRIER) * conf.n_layer / conf.stack_layers


def _ways(
    conf: RnnConf, steps: int, rows: int, most: int, distance: float
) -> Iterator[tuple[float, int, int]]:
    """(cycles, team size, relay steps) of each way to run a lane on at most `most` threads."""
    for size in {most, *(1 << power for power in range(most.bit_length()))}:
        if size <= conf.weights_layout.parts[0].blocks:
            yield _team_cycles(conf, steps, rows, size, distance), size, 0
        if 1 < size <= 2 * conf.stack_layers and not conf.is_training:
            longest = min(conf.chunk_steps, steps) // (2 * size)
            for chunk in {longest, longest // 2} - {0}:
                yield _relay_cycles(conf, steps, rows, size, chunk, distance), size, chunk


def choose(
    conf: RnnConf,
    steps: int,
    batch: int,
    allowance: int,
    packed: bool = False,
    groups: int = 0,
    distance: float = 1,
    splits_units: bool = True,
) -> Split:
    """The fastest split within a `parallelism.allowance`. `groups`, if given, is fixed.

    `distance` scales the cost of all that passes between cores.
    """
    threads = abs(allowance)
    # Forward, the second direction of a sum adds to what the first one wrote.
    side_by_side = 1 if conf.exec_dir == "bi_sum" and conf.is_fwd else conf.n_dir
    costs = {}
    for directions in {1, min(side_by_side, threads)}:
        most_groups = min(threads // directions, max(batch, 1))
        for n_groups in [groups] if groups else {most_groups >> i for i in range(9)} - {0}:
            lanes, rows = directions * n_groups, ceil_div(max(batch, 1), n_groups)
            if lanes > threads and directions > 1:
                continue
            most = max(threads // lanes, 1)
            for cycles, size, relay in _ways(conf, max(steps, 1), rows, most, distance):
                if size > 1 and not (relay or splits_units):
                    continue
                # More threads must gain a little, or they are better left to other work.
                used = lanes * size
                cycles *= conf.n_dir / directions * (1 + 0.05 * math.log2(used))
                cycles += distance * _HAND_OFF if used > 1 else 0
                costs[directions, n_groups, size, relay] = cycles
    (directions, n_groups, size, relay), cycles = min(costs.items(), key=lambda item: item[1])
    used = directions * n_groups * size
    return Split(
        steps=steps,
        batch=batch,
        packed=packed,
        directions=directions,
        groups=n_groups,
        team_size=size,
        relay_steps=relay,
        threads=used if used <= threads else 1,
        worth_waking=cycles > _WAKE,
        borrow=allowance < 0,
        cycles=min(round(cycles), 2**62),
    )


def candidates(
    conf: RnnConf, steps: int, batch: int, allowance: int, packed: bool, groups: int
) -> list[Split]:
    """`choose`'s split and, in inference, those that may win on this machine all the same."""
    first = choose(conf, steps, batch, allowance, packed, groups)
    if conf.is_training or abs(allowance) == 1:
        return [first]

    def best(threads: int, distance: float, splits_units: bool = True) -> Split:
        return choose(conf, steps, batch, threads, packed, groups, distance, splits_units)

    near, far = best(allowance, _NEAR), best(allowance, _FAR)
    # A trial costs time, so a split that would lose clearly even then is left out.
    outsiders = [best(allowance, _NEAR, False), best(1, 1)]
    splits = [first, near, far, *(s for s in outsiders if s.cycles < 1.6 * far.cycles)]
    by_work: dict[tuple[int, ...], Split] = {}
    for s in splits:
        by_work.setdefault((s.directions, s.groups, s.team_size, s.relay_steps > 0), s)
    first.rivals = len(by_work) - 1
    return list(by_work.values())


def groups_of(split: np.ndarray) -> int:
    return int(split.view(dtype_of(Split))["groups"][0, 0])


def product_threads(conf: RnnConf, rows: int) -> int:
    """For the whole-sequence GEMMs of the backward pass. Each thread needs a tile of scratch."""
    cycles = rows * conf.weights_iter_pack_size // conf.n_layer // LINE
    return min(abs(parallelism.allowance()), conf.target.cores, 1 + cycles // (4 * _HAND_OFF))
