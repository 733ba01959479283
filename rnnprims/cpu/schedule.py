"""Chooses how threads share a call, from a rough model of its cycles.

Directions and groups of rows run without synchronisation, but each reads all of its weights. A
team divides the weights among its members' caches, and pays for a barrier in every stage.
"""

from itertools import product

import numpy as np

from rnnprims import parallelism
from rnnprims.conf import RnnConf
from rnnprims.cpu.codegen.intrinsics import dtype_of
from rnnprims.cpu.records import Split
from rnnprims.layout import ceil_div
from rnnprims.target import LINE

__all__: list[str] = []

# In cycles.
_BARRIER = 900  # with the states' trip between caches
_HAND_OFF = 5_000  # to workers that are awake
_WAKE = 300_000  # until a sleeping worker runs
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


def _lane_cycles(conf: RnnConf, steps: int, rows: int, team: int) -> float:
    layout = conf.weights_layout
    blocks = layout.parts[0].blocks
    share = ceil_div(blocks, team) / blocks
    recurrent = share * sum(matrix.size for matrix in layout.cells[0].stages)
    inputs = share * conf.weights_layer_pack_size / len(layout.cells)
    chunk = min(conf.chunk_steps, steps)
    everything = (recurrent + inputs) * conf.stack_layers
    step = _gemm_cycles(conf, rows, recurrent, recurrent if chunk > 2 else everything)
    step += _gemm_cycles(conf, rows * chunk, inputs, everything) / chunk
    step += share * rows * _ELEMENTWISE * layout.input_columns / layout.block
    if team > 1:
        step += _BARRIER * (
            len(layout.program.stages)
            * (1 + ("int8" in conf.dt_conf or bool(conf.desc.quantization)))
            + 3 / chunk
        )
    return step * steps * conf.n_layer


def choose(
    conf: RnnConf, steps: int, batch: int, allowance: int, packed: bool = False, groups: int = 0
) -> Split:
    """The fastest split within a `parallelism.allowance`. `groups`, if given, is fixed."""
    threads = abs(allowance)
    # Forward, the second direction of a sum adds to what the first one wrote.
    side_by_side = 1 if conf.exec_dir == "bi_sum" and conf.is_fwd else conf.n_dir
    costs = {}
    for directions, n_groups in product(
        {1, min(side_by_side, threads)}, [groups] if groups else range(1, threads + 1)
    ):
        lanes = directions * n_groups
        if n_groups > max(batch, 1) or (lanes > threads and directions > 1):
            continue
        most = max(1, min(threads // lanes, conf.weights_layout.parts[0].blocks))
        for team in {1, most, *(1 << power for power in range(most.bit_length()))}:
            cycles = _lane_cycles(conf, max(steps, 1), ceil_div(max(batch, 1), n_groups), team)
            # One more thread must gain a little, or it is better left to other work.
            overhead = (_HAND_OFF if lanes * team > 1 else 0) + 0.01 * cycles * (
                lanes * team
            ) ** 0.5
            costs[directions, n_groups, team] = cycles * conf.n_dir / directions + overhead
    (directions, n_groups, team), cycles = min(costs.items(), key=lambda item: item[1])
    used = directions * n_groups * team
    return Split(
        steps=steps,
        batch=batch,
        packed=packed,
        directions=directions,
        groups=n_groups,
        team_size=team,
        threads=used if used <= threads else 1,
        worth_waking=cycles > _WAKE,
        borrow=allowance < 0,
    )


def groups_of(split: np.ndarray) -> int:
    return int(split.view(dtype_of(Split))["groups"].item())


def product_threads(conf: RnnConf, rows: int) -> int:
    """For the whole-sequence GEMMs of the backward pass. Each thread needs a tile of scratch."""
    cycles = rows * conf.weights_iter_pack_size // conf.n_layer // LINE
    return min(abs(parallelism.allowance()), conf.target.cores, 1 + cycles // (4 * _HAND_OFF))
