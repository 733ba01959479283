"""The persistent kernel: a run of steps in one launch, with the recurrent weights on chip.

The grid is (teams, blocks of a team, directions). A *team* is the set of blocks that divide the
units of one tile of rows, and takes that tile through all steps. If there are fewer teams than
tiles, team g goes on to tile g + teams.

A step is as long as the way from one operand to the next. So a thread offers its results to the
team first, and stores them and loads its next inputs while they travel.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import CudaKernel, kernel, unrolled
from rnnprims.cuda.kernels.on_chip import multiply, weight_loader
from rnnprims.cuda.kernels.params import LayerParams, param_lengths
from rnnprims.cuda.kernels.places import store_final
from rnnprims.cuda.kernels.rows import find_row
from rnnprims.cuda.kernels.seats import Ahead, SeatedPhase
from rnnprims.cuda.kernels.team import TEAMS, BlockTeam
from rnnprims.cuda.phases import CellSpec
from rnnprims.cuda.tiling import PersistentTiling

_NAMES = {"block": "one_block", "cluster": "a_cluster", "grid": "a_grid"}
_PREFETCHED_STEPS = 3  # ahead, on one block, which has no wait in which to load


class _Carry(NamedTuple):
    """What passes from step to step. The tuples are by phase."""

    turn: int
    held: tuple[Any, ...]
    ahead: tuple[Ahead, ...]
    first_sum: Any  # after step -1, it is the gradient of the initial h


class _KernelParts:
    """The unrolled parts of the kernel."""

    def __init__(self, cell: CellSpec, tiling: PersistentTiling) -> None:
        self.cell, self.tiling, self.increment = cell, tiling, -1 if cell.backward else 1
        self.phases = [SeatedPhase(cell, tiling, index) for index in range(len(cell.phases))]

    def team(self, memory: int) -> BlockTeam:
        return TEAMS[self.tiling.family](self.cell, self.tiling, memory)

    def open_tile(
        self, params: LayerParams, memory: int, turn: int, rank: int, start: int, stop: int
    ) -> Any:
        """Returns the seats, the first carry, the first step and the one after the last."""
        team, longest = self.team(memory), find_row(params.batch, ptx.block_index()[2], rank).length
        last = ptx.select(longest < stop, ptx.select(longest < start, start, longest), stop)
        first, end = (last - 1, start - 2) if self.cell.backward else (start, last)
        taken = (phase.take_seat(params, rank, start, stop) for phase in self.phases)
        (seats, held), ahead = zip(*taken, strict=True), []
        for phase, seat, values in zip(self.phases, seats, held, strict=True):
            phase.offer(team, seat.item, start - 1, phase.as_results(values), seat.item.limit > 0)
            ahead.append(Ahead((), *phase.look_up(params, seat, first - self.increment)))
        team.arrive(turn, 0, first + self.cell.phases[0].lag)
        inputs = self.phases[0].read(params, seats[0], first, ahead[0].output_index)
        ahead[0] = Ahead(inputs, *self.phases[0].look_up(params, seats[0], first))
        return seats, _Carry(turn, held, tuple(ahead), self.cell.format.real(0)), first, end

    def _multiply(
        self, params: LayerParams, team: BlockTeam, registers: Any, item: Any, index: int, step: int
    ) -> Any:
        cell, phase = self.cell, self.cell.phases[index]

        def run() -> Any:
            operand = team.operand(index, step + phase.lag)
            return multiply(cell, self.tiling, index, params, registers, item, operand)

        # The branch is always taken. After a grid's polling, a barrier within it is what shows the
        # assembler that warps are converged. Otherwise sm_80's shuffles call a subroutine.
        is_taken = self.tiling.family != "grid" or params.batch.size > 0
        return ptx.branch(is_taken, run, (cell.format.real(0),) * phase.slots)

    def run_step(
        self, params: LayerParams, memory: int, registers: Any, seats: Any, carry: _Carry, step: int
    ) -> _Carry:
        cell, tiling, team, phases = self.cell, self.tiling, self.team(memory), self.phases
        turn, held, ahead, sums = carry.turn, list(carry.held), list(carry.ahead), []
        for index, (phase, seat) in enumerate(zip(phases, seats, strict=True)):
            item, own = seat.item, seat.own(params, ahead[index].output_index)
            team.wait(turn)
            acc = self._multiply(params, team, registers, item, index, step)
            outcome, held[index] = phase.compute(seat, step, ahead[index], held[index], acc)
            for is_ours, results in outcome.results:
                phase.offer(team, item, step, results, item.runs(step) & is_ours)
            if len(phases) > 1:  # another thread of this block may read them in the next phase
                phase.postgemm.store(own, item, step, outcome)
            ahead[index], following = ahead[index]._replace(inputs=()), (index + 1) % len(phases)
            turn, then = turn + 1, step if following else step + self.increment
            team.arrive(turn, following, then + cell.phases[following].lag)
            next_seat = params, seats[following], then
            inputs = phases[following].read(*next_seat, ahead[following].output_index)
            if tiling.family == "block":
                phase.prefetch(params, seat, step + _PREFETCHED_STEPS * self.increment)
            if len(phases) == 1:
                phase.postgemm.store(own, item, step, outcome)
            ahead[following] = Ahead(inputs, *phases[following].look_up(*next_seat))
            sums.append(outcome.given[phase.postgemm.accumulated[0]])
        return _Carry(turn, tuple(held), tuple(ahead), sums[0])

    def close_tile(self, params: LayerParams, memory: int, seats: Any, carry: _Carry) -> Any:
        """Returns the next turn."""
        if self.cell.backward:
            postgemm, item = self.phases[0].postgemm, seats[0].item
            sums = {postgemm.accumulated[0]: carry.first_sum}
            postgemm.store_sums(params, item, -1, sums, item.limit > 0)
        for phase, (item, *_), values in zip(self.phases, seats, carry.held, strict=True):
            has_ended = (item.limit > 0) & (item.limit == item.row.length)
            store_final(self.cell, params, item.row, item.unit, phase.as_results(values), has_ended)
        self.team(memory).wait(carry.turn)  # until nothing more comes, and all have read theirs
        return carry.turn + 1


@functools.cache
def persistent_kernel(cell: CellSpec, tiling: PersistentTiling) -> CudaKernel:
    """Takes (start, stop, memory, params). A grid's memory starts with a zeroed counter for each
    team."""
    parts, load_weights = _KernelParts(cell, tiling), weight_loader(cell, tiling)
    rows, increment, is_grid = tiling.rows, parts.increment, tiling.is_cooperative
    set_up = unrolled(lambda memory: parts.team(memory).set_up())
    open_tile = unrolled(lambda *arguments: parts.open_tile(*arguments))
    run_step = unrolled(lambda *arguments: parts.run_step(*arguments))
    close_tile = unrolled(lambda *arguments: parts.close_tile(*arguments))

    def recurrence(start: int, stop: int, memory: int, params: LayerParams) -> None:
        registers, turn, rank = load_weights(params), set_up(memory), ptx.block_index()[0] * rows
        while True:
            seats, carry, step, end = open_tile(params, memory, turn, rank, start, stop)
            while ptx.low(step) != ptx.low(end):
                carry = run_step(params, memory, registers, seats, carry, step)
                step += increment
            turn, rank = close_tile(params, memory, seats, carry), rank + ptx.grid_size()[0] * rows
            if not is_grid or rank >= params.batch.size:
                return

    recurrence.__name__ = recurrence.__qualname__ = f"recurrence_on_{_NAMES[tiling.family]}"
    lengths, key = param_lengths(cell), (cell, tiling)
    made = kernel(key, tiling.threads, tiling.shared_bytes, is_grid, **lengths)(recurrence)
    return replace(made, cluster=tiling.blocks) if tiling.family == "cluster" else made
