"""Runs one conf on one device, by replaying the launches that it has recorded for such a call."""

import functools
from collections.abc import Callable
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

# It takes a call's *words*, and its stream. They come role after role: the address of each array,
# and its strides if it is `STRIDED`.
Launches = Callable[[list[int], int], None]


def _record(conf: CudaConf, device: Device, counts: dict[str, int], *call: Any) -> Recording:
    grid = Grid(conf, device, RecordedCall(Sizes(*call[0]), *call[1:]), counts)
    (record_forward if conf.is_fwd else record_backward)(grid)
    return grid.recording


def _first_words(counts: dict[str, int], roles: tuple[str, ...]) -> dict[str, int]:
    return {role: sum(counts[r] for r in roles[:index]) for index, role in enumerate(roles)}


class Executor:
    """Its scratchpad ends with any weights that a call packs. Its `ports` are those of the arrays
    that lie on the device, in a call on a batch."""

    def __init__(self, conf: CudaConf, device: Device) -> None:
        self.conf, self.device = conf, device
        layout = conf.packed_by_call
        self.workspace_bytes = conf.workspace_bytes
        self.scratchpad_bytes = conf.scratchpad_bytes + (
            layout.size - layout.start if layout else 0
        )
        self._counter = capture.replay_counter(device) if draws_masks(conf) else None
        forms, cell, counts = sequence_forms(conf.desc), conf.kernels.cell, {"seed": len(Seed())}
        narrow = "", cell.format.weights_dtype if cell.in_place else "", conf.data_dtype
        ports = ports_of(conf, Convention(forms, conf.order, True, narrow=narrow), forms[0])
        self.ports = [port for port in ports if port.role not in (*ON_HOST, "seed")]
        for port in self.ports:
            strides = len(port.axes) if port.usage & STRIDED else 0
            counts[port.role] = counts.get(port.role, 0) + 1 + strides
        self.first_words = functools.cache(functools.partial(_first_words, counts))
        record = functools.partial(_record, conf, device, counts)
        self._recording = functools.lru_cache(256)(record)
        with device:  # which loads every kernel that any call can need
            record(Sizes(1, 1, 1), 1, 1, (*counts.keys() - {"gates"},))

    def seed_words(self, value: int, is_drawn: bool, stream: int) -> list[int]:
        """Those of the role "seed". One that was drawn on the host would be the same in each replay
        of a graph."""
        if self._counter and is_drawn and self.device.is_capturing(stream):
            return [*Seed(value, self._counter.address, 1)]
        return [*Seed(value)]

    def prepare(
        self, sizes: Sizes, steps: int, rows: SortedRows | None, roles: tuple[str, ...],
        accumulates: bool = False, is_later: bool = False, start: int = 0,
    ) -> Launches:  # fmt: skip
        """For so many steps of these rows, or of all, within `with device`. Their part of the
        workspace lies `start` bytes after its word, on a vector."""
        conf, device, at = self.conf, self.device, self.first_words(roles)
        batch = len(rows.order) if rows else sizes.batch
        whole: tuple[int | None, ...] = sizes[:3]
        flags: tuple[bool, ...] = ()
        table = None
        if rows:
            flags = True, rows.first_rows is not None, rows.timetable is not None
            table, offset = rows.table(steps), conf.regions["row_index"].offset
            if not (flags[2] or conf.exec_dir == "bi_sum" or conf.desc.quantization):
                whole = *whole[:2], None  # so one recording serves any number of packed rows
        replay = self._recording(whole, steps, batch, roles, accumulates, is_later, *flags).replay
        scratchpad = at["scratchpad"]

        def launch(words: list[int], stream: int) -> None:
            words[scratchpad] += -words[scratchpad] % PAGE
            if start:
                words = words.copy()
                words[at["workspace"]] += start
            if table is not None:
                capture.send(device, words[scratchpad] + offset, table, stream)
            replay(words, stream)

        return launch
