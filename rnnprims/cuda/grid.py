"""The grid of layers, directions and time: what `forward` and `backward` both record with."""

from typing import Any, NamedTuple

from rnnprims.cells import dropout
from rnnprims.cells.program import Link
from rnnprims.conf.layout import PackedMatrix, ceil_div, round_up
from rnnprims.conf.ports import Sizes
from rnnprims.conf.rnn import state_offsets
from rnnprims.conf.target import LINE
from rnnprims.cuda.codegen.jit import CudaKernel
from rnnprims.cuda.conf import CudaConf
from rnnprims.cuda.kernels import quantize, rowwise
from rnnprims.cuda.kernels.formats import format_of
from rnnprims.cuda.kernels.int8 import Scheme
from rnnprims.cuda.kernels.params import LayerParams
from rnnprims.cuda.kernels.plain import PlainRef, count_arrays
from rnnprims.cuda.kernels.rows import NO_RING, NO_SEQUENCE, Batch, RingRef, SequenceRef
from rnnprims.cuda.kernels.rowwise import Keys
from rnnprims.cuda.kernels.states import AT_START, STATE_ROWS, Prologue, StateRings, states_kernel
from rnnprims.cuda.kernels.tiles import MatrixRef
from rnnprims.cuda.pack import WeightReorder
from rnnprims.cuda.runtime.driver import Device
from rnnprims.cuda.runtime.recording import Recording, variables


class RecordedCall(NamedTuple):
    """All that a recording depends on, beside its conf."""

    whole: Sizes  # of the caller's arrays
    steps: int  # this and the next are of the group of rows that runs
    batch: int
    roles: tuple[str, ...]  # of the arrays that it has, in the order of their words
    accumulates: bool = False
    is_later: bool = False  # an earlier group has zeroed the results, and begun the sums
    is_ragged: bool = False
    packed: bool = False
    has_timetable: bool = False

    @property
    def rows(self) -> int:
        """Of x."""
        return self.whole.rows if self.packed else self.whole.steps * self.whole.batch


def _drops_between_layers(conf: CudaConf) -> bool:
    return conf.is_training and conf.n_layer > 1 and dropout.threshold(conf.desc.dropout) > 0


def draws_masks(conf: CudaConf) -> bool:
    return _drops_between_layers(conf) or conf.programs[0].find_part("keys") is not None


class Grid:
    """What forward and backward share: views of the conf's regions, and the recurrence.

    Attributes:
        words: by role, the recording's variables, or zeros if the call lacks that role.
    """

    def __init__(
        self, conf: CudaConf, device: Device, call: RecordedCall, counts: dict[str, int]
    ) -> None:
        """`counts` has the number of words of each role. Records the packing of any parameters."""
        self.conf, self.call, self.device, self.recording = conf, call, device, Recording(device)
        self.layout = conf.weights_layout
        self.form = format_of(conf.desc.dtype, data_dtype=conf.data_dtype)
        self.real_form = format_of(conf.desc.dtype)  # for kernels that touch no data
        static = conf.desc.quantization
        scheme = (static.data_scale, static.data_shift) if static else (0, 0)
        self.scheme = Scheme(*map(self.form.bits, scheme))
        free = iter(variables(sum(counts[role] for role in call.roles)))
        self.words = {role: [0] * count for role, count in counts.items()}
        self.words |= {role: [next(free) for _ in range(counts[role])] for role in call.roles}
        self.weights, self.x = self.array("weights"), self.array("x")
        scratchpad, workspace = self.array("scratchpad"), self.array("workspace")
        if packed := conf.packed_by_call:
            start = scratchpad + round_up(conf.scratchpad_size, LINE)
            reorder = WeightReorder(device, packed, conf.order, conf.plain_dtype)
            reorder.record(self.recording, start, self.words.get("parameters", ()))
            self.weights = start - packed.start
        # The dropout seed lies in the spare line that follows the workspace's regions.
        self.seed = workspace + round_up(conf.workspace_size, 8)
        self._base_addresses = {"scratchpad": scratchpad, "workspace": workspace}
        table = self.address("row_index") if call.is_ragged else 0
        timetables = (table + 8 * (2 * call.batch + call.steps * call.packed)) * call.has_timetable
        self.batch = Batch(
            call.steps, call.batch, table, int(conf.is_reverse(0)), timetables, call.whole.batch
        )
        self.hidden_bytes = self.layout.parts[0].blocks * LINE
        self.input_slots = tuple(p.part.slots for p in self.layout.parts if p.part.kind == "input")

    def array(self, role: str) -> int:
        """The address of a role's one array, or 0."""
        return self.words.get(role, [0])[0]

    def address(self, name: str) -> int:
        region = self.conf.regions[name]
        return self._base_addresses[region.space] + region.offset

    def ring(self, name: str, layer: int = 0, first_step: int = 0) -> RingRef:
        """A region's rows by direction, step and rank. One that holds a chunk of time has its
        `first_step` first. Only states outside the workspace go round."""
        region, mask = self.conf.regions[name], -1
        by_layer, row = region.axes.startswith("layer"), region.stride(len(region.shape) - 2)
        if name.endswith("states") and region.space != "workspace":
            mask = region.shape[2] - 1
        start = self.address(name) + by_layer * layer % max(region.shape[0], 1) * region.stride(0)
        step = self.conf.mb * row
        return RingRef(start - first_step * step, region.stride(int(by_layer)), step, row, mask)

    def user_sequence(self, address: int, width: int) -> SequenceRef:
        """Describes the caller's x or y, or the gradient of either."""
        call, row = self.call, width * self.form.data_bytes
        if call.packed:
            return SequenceRef(address, 0, row, row, width, self.batch.table + 16 * call.batch)
        if self.conf.desc.batch_first:
            return SequenceRef(address, 0, row, call.whole.steps * row, width)
        return SequenceRef(address, 0, call.whole.batch * row, row, width)

    def by_time_and_row(self, address: int, width: int = 1) -> SequenceRef:
        """Describes a (T, N, width) array: a side input or output, or its gradient."""
        row = width * self.form.itemsize
        return SequenceRef(address, 0, self.call.whole.batch * row, row, width)

    def sides(self, role: str) -> list[SequenceRef]:
        interface = self.conf.interface
        sizes = interface.side_input_sizes if "inputs" in role else interface.output_sizes[1:]
        pairs = zip(self.words.get(role, ()), sizes, strict=True)
        return [self.by_time_and_row(address, size or 1) for address, size in pairs]

    def zero_sides(self, role: str) -> None:
        for side in self.sides(role):
            self.zero_once(side.address, self.call.whole.steps * side.time_stride)

    def columns(self, link: Link, sequence: SequenceRef, role: str) -> SequenceRef:
        """A link's columns, of the sequence or of one of the role's side arrays."""
        array = [sequence, *self.sides(role)][link.array]
        start = array.address and array.address + link.column * self.form.data_bytes
        return array._replace(address=start, width=link.width)

    def state_pieces(self, arrays: list[int]) -> tuple[int, ...]:
        """Where each starts in the caller's arrays; or 0, if those are absent."""
        links, size = self.conf.interface.states, self.form.data_bytes
        return tuple(arrays[array] and arrays[array] + column * size for array, column, *_ in links)

    def layer_output(self, name: str, layer: int) -> SequenceRef:
        """A layer's output, or its gradient."""
        region = self.conf.regions[name]
        strides = region.stride(1), region.stride(2)
        start = self.address(name) + layer % region.shape[0] * region.stride(0)
        return SequenceRef(start, 0, *strides, self.conf.layer_width, is_by_rank=1)

    def as_input(self, sequence: SequenceRef, layer: int) -> SequenceRef:
        column = self.conf.wiring(layer, 1).input_column
        width = self.conf.desc.layer_input_size(layer)
        return sequence._replace(direction_stride=column * self.form.data_bytes, width=width)

    def as_output(self, sequence: SequenceRef, layer: int) -> SequenceRef:
        column = self.conf.wiring(layer, 1).output_column
        return sequence._replace(direction_stride=column * self.form.data_bytes)

    def within_stack(self, first_step: int) -> SequenceRef:
        """A chunk of the output of a layer that is not the top of its stack. The next layer has
        read all of it before its own recurrence starts, so one buffer serves them all."""
        return self.ring("ws_cell_comp", 0, first_step).as_sequence(self.conf.sic)

    def part_offset(self, part: int | None) -> int:
        """In bytes, or -1 if the gate row has no such part."""
        return -1 if part is None else self.layout.parts[part].offset * self.form.itemsize

    def columns_in(self, ring: RingRef, link: Link) -> SequenceRef:
        """A link's columns, in the gate rows or in their gradients."""
        return self.at_part(ring, link.place).as_sequence(link.width)

    def at_part(self, ring: RingRef, part: int) -> RingRef:
        return ring._replace(address=ring.address + self.part_offset(part))

    def source(self, layer: int, first_step: int = 0) -> SequenceRef:
        """A layer's input, in the chunk that starts at this step."""
        if layer % self.conf.stack_layers:
            return self.within_stack(first_step)
        if layer:
            return self.as_input(self.layer_output("ws_grid_comp", layer - 1), layer)
        return self.user_sequence(self.x, self.conf.slc)

    def weights_stride(self, layer: int, transposed: bool = False) -> int:
        """The distance in bytes from the first direction's weights to the second's."""
        cells = self.layout.cells[layer * self.conf.n_dir : (layer + 1) * self.conf.n_dir]
        offsets = [(cell.stages_t if transposed else cell.stages)[0].offset for cell in cells]
        return offsets[-1] - offsets[0]

    def matrix(self, layer: int, packed: PackedMatrix, columns: int) -> MatrixRef:
        """Describes a packed matrix of both directions. In a backward pass, it is a transposed
        one."""
        start = self.weights + packed.offset
        stride = self.weights_stride(layer, not self.conf.is_fwd)
        return MatrixRef(start, stride, packed.panel_bytes, packed.k, columns)

    def plain(self, layer: int) -> PlainRef:
        """Describes a layer's weights, if they are read in place."""
        conf, count = self.conf, count_arrays(self.conf.kernels.cell.in_place)
        starts = layer * conf.n_dir * count, ((layer + 1) * conf.n_dir - 1) * count
        words = (self.words["parameters"][start + i] for start in starts for i in range(count))
        return PlainRef(conf.dic, tuple(words))

    def zero_once(self, address: int, nbytes: int) -> None:
        """Zeroes a result of the caller's, if it has one."""
        self.recording.zero(address, nbytes if address and not self.call.is_later else 0)

    def by_rows(self, kernel: CudaKernel, steps: int, directions: int, *arguments: Any) -> None:
        """Launches one of `rowwise`, with a warp for each row of so many steps."""
        blocks = ceil_div(steps * self.call.batch, rowwise.ROWS_PER_BLOCK)
        self.recording.launch(kernel, (blocks, directions), self.batch, *arguments)

    def copy_rows(
        self, start: int, stop: int, source: SequenceRef, target: SequenceRef, adds: bool = False,
        keys: Keys = Keys(),  # noqa: B008
    ) -> None:  # fmt: skip
        kernel, rows = rowwise.copy_kernel(self.form), (start, stop, source, target)
        self.by_rows(kernel, stop - start, self.conf.n_dir, *rows, int(adds), keys)

    def params(self, layer: int, first_step: int, output: SequenceRef) -> LayerParams:
        conf, cell, layout = self.conf, self.conf.kernels.cell, self.layout
        packed, both = layout.cells[layer * conf.n_dir], (conf.programs * 2)[:2]
        stages = packed.stages_t if cell.backward else packed.stages
        matrices = [stages[phase.product] for phase in cell.phases]
        scalars = [
            self.form.bits(value)
            for program in both
            for value in (*program.scalars, *[0] * cell.n_scalars)[: cell.n_scalars]
        ]
        operands = [None if p.operand is None else layout.parts[p.operand] for p in cell.phases]
        k_sizes = [
            conf.sic if o is None else o.columns if cell.backward else o.units for o in operands
        ]
        widths = (layout.units_of(p.stages[phase.stage]) for p in both for phase in cell.phases)
        output = output if output.is_by_step else self.as_output(output, layer)
        return LayerParams(
            batch=self.batch,
            gates=self.ring("ws_gates", layer, first_step),
            h=self.ring("ws_states", layer),
            c=self.ring("ws_c_states", layer),
            diff_gates=NO_RING,
            diff_h=NO_RING,
            diff_c=NO_RING,
            temporaries=self.ring("temporaries"),
            output=output if conf.interface.y_is_h else NO_SEQUENCE,
            adds_output=int(conf.wiring(layer, 1).adds_output),
            by_step=self.by_time_and_row(0),
            training=int(conf.is_training),
            scheme=self.scheme,
            head=max(matrix.head for matrix in matrices),
            plain=self.plain(layer),
            weights=self.weights,
            weights_stride=self.weights_stride(layer),
            matrices_stride=self.weights_stride(layer, cell.backward),
            bias=packed.bias,
            vectors=tuple(packed.vectors + offset for offset in layout.vector_offsets[:-1]),
            c_offsets=self.rings().offsets[1:],
            final=(),
            state_bytes=(),
            side_inputs=tuple(self.words.get("side_inputs", ())),
            parts=tuple(part.offset * self.form.itemsize for part in layout.parts),
            scalars=tuple(scalars),
            widths=tuple(part.units for part in widths),
            units=tuple(size.units for size in cell.sizes(conf)),
            k_sizes=tuple(k_sizes),
            matrices=tuple(matrix.offset for matrix in matrices),
            panel_bytes=tuple(matrix.panel_bytes for matrix in matrices),
        )

    def rings(self) -> StateRings:
        """Those of the states or, in a backward pass, of their gradients."""
        conf, h, c = self.conf, self.ring("ws_states", 0), self.ring("ws_c_states", 0)
        if not conf.is_fwd:
            h, c = self.diff_states(0)
        links, starts = conf.interface.states, state_offsets(conf.interface, self.form.block)
        offsets = 0, *(start * self.form.itemsize for start in starts[:-1])
        rows = tuple(conf.desc.state_sizes[link.array] * self.form.data_bytes for link in links)
        return StateRings(h, c, offsets, tuple(link.width for link in links), rows)

    def diff_states(self, layer: int) -> tuple[RingRef, RingRef]:
        h = self.ring("ws_diff_states", layer)
        return h, h._replace(address=h.address + self.conf.states_ws_ld * self.form.itemsize)

    def prologue(self, initial: list[int], final: list[int]) -> Prologue:
        """That of a forward pass, with these arrays of the caller's."""
        loaded, stored = self.state_pieces(initial), self.state_pieces(final)
        return Prologue(self.rings(), 0, loaded, AT_START, stored, 0, self.address("counters"), 0)

    def exchange_states(self, job: Prologue) -> None:
        blocks = ceil_div(self.call.batch, STATE_ROWS), self.conf.n_layer, self.conf.n_dir
        self.recording.launch(states_kernel(self.form, len(job.initial)), blocks, self.batch, job)

    def teams(self, layer: int) -> int:
        """How many barriers the layer's recurrence has."""
        conf, tiling = self.conf, self.conf.kernels_of(layer).persistent
        return tiling.counters(conf.target, conf.n_dir, self.call.batch) if tiling else 0

    def convert_static(self, source: tuple[int, str], target: tuple[int, str], count: int) -> None:
        """Quantizes or dequantizes by the static scheme. Each array is an address and a dtype."""
        kernel = quantize.convert_static_kernel(source[1], target[1])
        blocks = (ceil_div(count, kernel.threads),)
        self.recording.launch(kernel, blocks, self.scheme, source[0], target[0], count)

    def drop_out(self, values: SequenceRef, layer: int) -> None:
        conf, desc = self.conf, self.conf.desc
        if _drops_between_layers(conf):
            threshold = dropout.threshold(desc.dropout)
            scale = self.form.bits(dropout.scale(desc.dropout))
            kernel = rowwise.dropout_kernel(self.form)
            self.by_rows(kernel, self.call.steps, 1, values, layer, self.seed, threshold, scale)
