"""Runs one conf on one device, by replaying the launches that it has recorded for such a call."""

import functools
from itertools import chain
from typing import Any

from rnnprims.conf.extents import PAGE
from rnnprims.conf.ports import ON_HOST, STRIDED, Convention, Sizes, ports_of, sequence_forms
from rnnprims.cuda.backward import record_backward
from rnnprims.cuda.conf import CudaConf
from rnnprims.cuda.forward import record_forward
from rnnprims.cuda.grid import Grid, RecordedCall, draws_masks
from rnnprims.cuda.kernels.rowwise import Seed
from rnnprims.cuda.row_table import SortedRows
from rnnprims.cuda.runtime import capture
from rnnprims.cuda.runtime.driver import Device
from rnnprims.cuda.runtime.recording import Recording

# By role, for the arrays that a call has: the address of each, and its strides if it is `STRIDED`.
Words = dict[str, list[int]]


def _record(conf: CudaConf, device: Device, counts: dict[str, int], *call: Any) -> Recording:
    grid = Grid(conf, device, RecordedCall(Sizes(*call[0]), *call[1:]), counts)
    (record_forward if conf.is_fwd else record_backward)(grid)
    return grid.recording


class Executor:
    """Its scratchpad ends with any weights that a call packs."""

    def __init__(self, conf: CudaConf, device: Device) -> None:
        self.conf, self._device, self._table = conf, device, conf.regions["row_index"].offset
        layout = conf.packed_by_call
        self.workspace_bytes = conf.workspace_bytes
        self.scratchpad_bytes = conf.scratchpad_bytes + (
            layout.size - layout.start if layout else 0
        )
        self._counter = capture.replay_counter(device) if draws_masks(conf) else None
        forms, counts = sequence_forms(conf.desc), {"seed": len(Seed())}
        for port in ports_of(conf, Convention(forms, conf.order, has_capacity=True), forms[0]):
            if port.role not in (*ON_HOST, "seed"):
                strides = len(port.axes) if port.usage & STRIDED else 0
                counts[port.role] = counts.get(port.role, 0) + 1 + strides
        record = functools.partial(_record, conf, device, counts)
        self._recording = functools.lru_cache(256)(record)
        with device:  # which loads every kernel that any call can need
            record(Sizes(1, 1, 1), 1, 1, (*counts.keys() - {"gates"},))

    def seed_words(self, value: int, is_drawn: bool, stream: int) -> list[int]:
        """Those of the role "seed". One that was drawn on the host would be the same in each replay
        of a graph."""
        if self._counter and is_drawn and self._device.is_capturing(stream):
            return [*Seed(value, self._counter.address, 1)]
        return [*Seed(value)]

    def execute(
        self, sizes: Sizes, steps: int, rows: SortedRows | None, words: Words, stream: int,
        accumulates: bool = False, is_later: bool = False,
    ) -> None:  # fmt: skip
        """Runs so many steps of these rows, or of all. The workspace starts on a vector."""
        scratchpad, batch = words["scratchpad"], len(rows.order) if rows else sizes.batch
        scratchpad[0] += -scratchpad[0] % PAGE
        call: tuple[Any, ...] = sizes[:3], steps, batch, tuple(words), accumulates, is_later
        if rows:
            capture.send(self._device, scratchpad[0] + self._table, rows.table(steps), stream)
            call += True, rows.first_rows is not None, rows.timetable is not None
        self._recording(*call).replay([*chain(*words.values())], stream)
