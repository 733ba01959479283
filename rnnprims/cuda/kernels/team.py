"""How the blocks of a team hand each other a phase's operand.

Each block computes a slice of the operand's units, and needs all of them. Its threads `offer` their
values, the block then `arrive`s, and after a `wait` it finds the `operand` in its shared memory.
Whatever it does between those two overlaps the exchange. All of this is unrolled code.

Offers go to two sets of tiles, one for even steps and one for odd. A block can be only one
exchange, or *turn*, ahead of another, so none writes a tile that another still reads.
"""

from typing import Any

import numpy as np

from rnnprims.conf.regions import COUNTER_BYTES
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.ptx import VECTOR
from rnnprims.cuda.kernels.on_chip import finish_copies
from rnnprims.cuda.phases import CellSpec
from rnnprims.cuda.tiling import PersistentTiling

_ZEROS = (np.int32(0),) * 4


class BlockTeam:
    """A team of one, whose threads meet in shared memory."""

    def __init__(self, cell: CellSpec, tiling: PersistentTiling, memory: Any) -> None:
        """`memory` is the address of the launch's `team_bytes`."""
        self._cell, self._tiling, self._memory = cell, tiling, memory

    def _vectors(self, nbytes: int, block: Any = 0, blocks: int = 1) -> list[tuple[Any, Any]]:
        """This thread's share of so many bytes, which `blocks` divide: offsets, and whether they
        exist."""
        threads = self._tiling.threads
        own, stride = (block * threads + ptx.thread_index()) * VECTOR, blocks * threads * VECTOR
        firsts = range(0, nbytes, stride)
        return [(own + first, first + stride <= nbytes or own < nbytes - first) for first in firsts]

    def set_up(self) -> int:
        """Clears the tiles, whose padding meets zero weights. Returns the first turn."""
        for address, exists in self._vectors(self._tiling.offered_bytes):
            ptx.store_shared_vector(address, _ZEROS, exists)
        ptx.sync_threads()
        return 0

    def offer(self, address: Any, value: Any, when: Any) -> None:
        ptx.store_shared(address, value, when)

    def arrive(self, turn: Any, index: int, step: Any) -> None:
        """This block has offered its slice of what that phase multiplies at that step."""
        ptx.sync_threads()

    def wait(self, turn: Any) -> None:
        pass

    def operand(self, index: int, step: Any) -> Any:
        """Its address in shared memory."""
        return self._tiling.tile_at(index, step)


class ClusterTeam(BlockTeam):
    """Each block sends its slice into the others' shared memory. Two barriers take turns."""

    def _barrier(self, turn: Any) -> Any:
        return (turn & 1) * 8 + self._tiling.barriers_offset

    def set_up(self) -> int:
        for turn in range(2):
            ptx.init_barrier(self._barrier(turn), ptx.thread_index() == 0)
        super().set_up()
        ptx.sync_cluster()
        return 0

    def arrive(self, turn: Any, index: int, step: Any) -> None:
        tiling, form, thread = self._tiling, self._cell.format, ptx.thread_index()
        phase, block_units = tiling.phases[index], tiling.phases[index - 1].block_units
        slots, width = self._cell.operand_slots(index), VECTOR // tiling.operand_itemsize(form)
        across, others, block = block_units // width, tiling.blocks - 1, ptx.block_index()[1]
        count, barrier = tiling.rows * slots * across, self._barrier(turn)
        ptx.expect_bytes(barrier, others * count * VECTOR, thread == 0)
        ptx.sync_threads()
        # If the slice has fewer vectors than there are threads, several share out its receivers.
        senders = min(max(tiling.threads // count, 1), others)
        for first in range(0, count, tiling.threads):
            vector, sender = (thread + first) % count, (thread + first) // count
            unit, slot = block * block_units + vector % across * width, vector // across % slots
            place = phase.place(vector // (across * slots), form.column(unit, slots, slot))
            address = tiling.tile_at(index, step) + place
            values = ptx.load_shared_vector(np.int32, address)
            for other in range(0, others, senders):
                receiver = (block + sender + (other + 1)) % tiling.blocks
                ptx.send_vector(
                    receiver, address, barrier, values, sender < min(senders, others - other)
                )

    def wait(self, turn: Any) -> None:
        ptx.wait_for_bytes(self._barrier(turn), turn >> 1 & 1)


class GridTeam(BlockTeam):
    """The tiles lie in L2, and the blocks meet at a counter that only grows. One thread uses it:
    `sync_threads` puts the block's stores before the release, and its loads after the acquire."""

    def __init__(self, cell: CellSpec, tiling: PersistentTiling, memory: Any) -> None:
        super().__init__(cell, tiling, memory)
        (group, _, direction), (groups, _, directions) = ptx.block_index(), ptx.grid_size()
        team, after_counters = direction * groups + group, directions * groups * COUNTER_BYTES
        self._counter = memory + team * COUNTER_BYTES
        self._tiles = memory + after_counters + team * tiling.offered_bytes

    def set_up(self) -> int:
        tiling, block = self._tiling, ptx.block_index()[1]
        for offset, exists in self._vectors(tiling.offered_bytes, block, tiling.blocks):
            ptx.store_vector(self._tiles + offset, _ZEROS, exists)
        self.arrive(0, 0, 0)
        self.wait(0)
        return 1

    def offer(self, address: Any, value: Any, when: Any) -> None:
        ptx.store(self._tiles + address, value, when)

    def arrive(self, turn: Any, index: int, step: Any) -> None:
        ptx.sync_threads()
        ptx.arrive(self._counter, ptx.thread_index() == 0)

    def wait(self, turn: Any) -> None:
        expected = (turn + 1) * self._tiling.blocks
        ptx.spin(lambda: ptx.arrivals(self._counter) >= expected, ptx.thread_index() == 0)
        ptx.sync_threads()

    def operand(self, index: int, step: Any) -> Any:
        tiling, start = self._tiling, self._tiles + self._tiling.tile_at(index, step)
        for offset, exists in self._vectors(tiling.tile_bytes(index)):
            ptx.start_copy(VECTOR, offset, start + offset, VECTOR, exists)
        finish_copies()
        ptx.sync_threads()
        return 0


TEAMS = {"block": BlockTeam, "cluster": ClusterTeam, "grid": GridTeam}
