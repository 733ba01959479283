"""A thread's part in one phase of the persistent kernel. All of this is unrolled code.

The thread stays with one row and unit through all steps, so it finds their addresses once. Each
input of the postgemm is then constant, or is *held* in a register from the last step, or is loaded.
"""

from typing import Any, NamedTuple

from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.kernels.cell import Outcome, Postgemm, Values, WorkItem
from rnnprims.cuda.kernels.params import LayerParams
from rnnprims.cuda.kernels.places import NEXT_H
from rnnprims.cuda.kernels.rows import NO_SEQUENCE, find_row, is_reset, of_one_row, own_index
from rnnprims.cuda.kernels.team import BlockTeam
from rnnprims.cuda.phases import CellSpec
from rnnprims.cuda.tiling import PersistentTiling

_BY_ROW = ("gates", "h", "c", "diff_gates", "diff_h", "diff_c", "output")


class Seat(NamedTuple):
    """Unless the call `has_tables`, the output's index is `origin + step * sign`."""

    item: WorkItem
    rows: tuple[Any, ...]  # those of `_BY_ROW`, for its own row
    constants: tuple[Any, ...]
    has_tables: int
    origin: int
    sign: int

    def own(self, params: LayerParams, index: Any) -> LayerParams:
        """The parameters for its row, at a step whose output has this index."""
        params = params._replace(**dict(zip(_BY_ROW, self.rows, strict=True)))
        address, stride = params.output.address, params.output.time_stride
        at_index = ptx.select(address != 0, address + ptx.low(index) * stride, 0)
        return params._replace(output=NO_SEQUENCE._replace(address=at_index))


class Ahead(NamedTuple):
    """What a thread loads for a step while it waits for the operand."""

    inputs: tuple[Any, ...]
    is_cut: bool
    output_index: int  # backward, that of the next step to run, whose inputs need it


class SeatedPhase:
    def __init__(self, cell: CellSpec, tiling: PersistentTiling, index: int) -> None:
        self._cell, self._tiling, self.index = cell, tiling, index
        self.postgemm = postgemm = Postgemm(cell, cell.phases[index])
        # By input, the result that it was. Backward, several phases add to a state's gradient.
        self._held = {place._replace(buffer="state"): place for place in postgemm.next_states}
        if cell.backward and len(cell.phases) == 1:
            passing = (place for place in postgemm.inputs if place.buffer == "diff_next_state")
            self._held = {place: place._replace(buffer="diff_state") for place in passing}
        self._constants = list(filter(postgemm.is_constant, postgemm.inputs))
        self._loaded = [p for p in postgemm.inputs if p not in [*self._held, *self._constants]]

    def take_seat(self, params: LayerParams, rank: int, start: int, stop: int) -> tuple[Seat, Any]:
        """In the tile that starts at this rank. Also returns the values that it holds at first."""
        phase, (_, block, direction) = self._tiling.phases[self.index], ptx.block_index()
        # Nothing of this is to be hoisted out of a loop over tiles: registers hold weights.
        thread, block, direction = map(ptx.fresh, (ptx.thread_index(), block, direction))
        tile_row, local, is_first = phase.lanes.item(thread)
        row = find_row(params.batch, direction, rank + tile_row)
        unit = block * phase.block_units + local
        exists = (local < phase.block_units) & (unit < phase.units) & (row.length > start)
        limit = ptx.select(is_first & exists, ptx.select(row.length < stop, row.length, stop), 0)
        item, first = WorkItem(row, unit, limit), row.length - 1 if self._cell.backward else start
        rows = tuple(of_one_row(getattr(params, name), row) for name in _BY_ROW)
        constants = self.postgemm.read(params, item, first, self._constants)
        untimed, unpacked = row._replace(entries=0), params.output._replace(first_rows=0)
        origin, second = (own_index(unpacked, untimed, step, False) for step in (0, 1))
        has_tables = ptx.select((params.batch.timetables | params.output.first_rows) != 0, 1, 0)
        seat = Seat(item, rows, constants, *map(ptx.fresh, (has_tables, origin, second - origin)))
        return seat, self.postgemm.read(params, item, first, self._held)

    def read(self, params: LayerParams, seat: Seat, step: int, index: int) -> tuple[Any, ...]:
        return self.postgemm.read(seat.own(params, index), seat.item, step, self._loaded)

    def look_up(self, params: LayerParams, seat: Seat, step: int) -> tuple[Any, ...]:
        """A step's `is_cut` and `output_index`."""
        item, indexed = seat.item, step - self._cell.backward

        def in_tables() -> Any:
            index = own_index(params.output, item.row, indexed, item.runs(indexed))
            return is_reset(item.row, step + 1), index

        without = False, ptx.low(seat.origin + indexed * seat.sign)
        return ptx.branch(ptx.low(seat.has_tables) != 0, in_tables, without)

    def prefetch(self, params: LayerParams, seat: Seat, step: int) -> None:
        index = ptx.select(ptx.low(seat.has_tables) != 0, 0, seat.origin + step * seat.sign)
        self.postgemm.prefetch(seat.own(params, index), seat.item, step)

    def compute(self, seat: Seat, step: int, ahead: Ahead, held: Any, acc: Any) -> Any:
        """Returns the outcome, and what it holds from now on."""
        places = *self._loaded, *self._constants, *self._held
        inputs = dict(zip(places, ahead.inputs + seat.constants + held, strict=True))
        outcome: Outcome = self.postgemm.compute(seat.item.row, step, inputs, ahead.is_cut, acc)
        new = (outcome.result(place, self._cell.format.real(0)) for place in self._held.values())
        has_run = seat.item.runs(step)
        return outcome, tuple(ptx.select(has_run, *pair) for pair in zip(new, held, strict=True))

    def as_results(self, held: Any) -> Values:
        return dict(zip(self._held.values(), held, strict=True))

    def offer(self, team: BlockTeam, item: WorkItem, step: int, results: Values, when: Any) -> None:
        """Those of a step's results that some phase multiplies."""
        cell, tiling = self._cell, self._tiling
        for index, (phase, spread) in enumerate(zip(cell.phases, tiling.phases, strict=True)):
            for place, value in results.items():
                if phase.operand is None and place == NEXT_H:
                    tile = tiling.tile_at(index, step + 1)
                elif place[:2] == ("diff_gates" if cell.backward else "gates", phase.operand):
                    tile = tiling.tile_at(index, step)
                else:
                    continue
                column = cell.format.column(item.unit, cell.operand_slots(index), place.slot)
                address = tile + spread.place(ptx.low(item.row.rank) % tiling.rows, column)
                team.offer(address, spread.lanes.as_factor(value), when)
