"""The grid executor, backward: layers from the top, as a recording of launches.

The recurrence computes only the gradients of the gates. The gradients of the layer's input and
weights then follow from those as whole-sequence GEMMs.
"""

from rnnprims.conf.layout import PackedMatrix, ceil_div, round_up
from rnnprims.conf.parameters import PLAIN
from rnnprims.conf.regions import COUNTER_BYTES
from rnnprims.conf.target import LINE
from rnnprims.cuda.grid import Grid
from rnnprims.cuda.kernels import gemm, rowwise
from rnnprims.cuda.kernels.formats import NumberFormat
from rnnprims.cuda.kernels.rows import RingRef, SequenceRef
from rnnprims.cuda.kernels.states import AT_END, NOWHERE
from rnnprims.cuda.kernels.tiles import MatrixRef
from rnnprims.cuda.kernels.weight_gradient import Heads, Splits, weight_gradient_kernel
from rnnprims.cuda.pack import WeightReorder
from rnnprims.cuda.recurrence import record_recurrence


def _sum_gates(
    grid: Grid, gates: RingRef, slots: tuple[int, ...], target: SequenceRef, accumulate: int
) -> None:
    """With no slots, the sum is zero."""
    joined = 1 if target.direction_stride else grid.conf.n_dir
    kernel = rowwise.gate_sum_kernel(grid.form, slots or (1,))
    sums = joined * bool(slots), grid.hidden_bytes, target, accumulate
    grid.by_rows(kernel, grid.call.steps, grid.conf.n_dir // joined, gates, *sums)


def _input_gradient(grid: Grid, layer: int, diff_gates: RingRef, target: SequenceRef) -> None:
    conf, batch, width = grid.conf, grid.batch, target.width
    packed, tile = grid.layout.cells[layer * conf.n_dir].layer_t, conf.kernels.input_tile
    joined = 1 if target.direction_stride else conf.n_dir
    if packed is None:
        _sum_gates(grid, diff_gates, grid.input_slots, target, 0)
    else:
        grid.recording.launch(
            gemm.input_gradient_kernel(grid.form, tile, conf.kernels.products),
            tile.grid(batch.steps * batch.size, width, conf.n_dir // joined),
            batch, diff_gates, grid.matrix(layer, packed, width), joined, target,
        )  # fmt: skip


def _add_direct_gradients(grid: Grid, diff_gates: RingRef, dx: SequenceRef) -> None:
    """Of the columns of x and of the side inputs that the equations read."""
    for link in grid.conf.interface.inputs:
        target, terms = grid.columns(link, dx, "dside_inputs"), grid.at_part(diff_gates, link.place)
        if not target.address:
            continue
        if grid.layout.program.interface or not link.array:
            _sum_gates(grid, terms, (1,), target, 1)
        else:  # one number, which all units read
            kernel = rowwise.side_gradient_kernel(grid.real_form)
            grid.by_rows(kernel, grid.call.steps, 1, terms, grid.conf.n_dir, grid.conf.dic, target)


def _weight_gradients(grid: Grid, layer: int, diff_gates: RingRef) -> Splits:
    """Fills the region `diff_weights`, whose splits are still to be summed."""
    conf, layout, form, batch = grid.conf, grid.layout, grid.real_form, grid.batch
    cell, region, tile = layer * conf.n_dir, conf.regions["diff_weights"], conf.kernels.weights_tile
    packed, count, program = layout.cells[cell], conf.kernels.splits, layout.program
    start = grid.address("diff_weights") - layout.forward_span(cell).start
    rows = round_up(ceil_div(batch.steps * batch.size, count), form.block)
    splits, grid_z = Splits(count, rows, region.stride(1)), conf.n_dir * count

    def multiply(
        source_form: NumberFormat, source: SequenceRef, part: int, like: PackedMatrix
    ) -> None:
        sizes = like.panel_bytes, source.width, like.panels * form.block
        result = MatrixRef(start + like.offset, region.stride(0), *sizes)
        grid.recording.launch(
            weight_gradient_kernel(source_form, tile, conf.kernels.products, like.head > 0),
            tile.grid(result.columns, result.k, grid_z),
            batch, source, grid.at_part(diff_gates, part), splits, result,
            Heads(like.head, program.parts[part].slots),
        )  # fmt: skip

    def sum_columns(part: int, blocks: int, slots: int, offset: int) -> None:
        grid.recording.launch(
            rowwise.column_sum_kernel(form),
            (blocks, slots, grid_z),
            batch, grid.at_part(diff_gates, part), splits, start + offset, blocks * LINE,
        )  # fmt: skip

    if packed.layer:
        multiply(grid.form, grid.source(layer), 0, packed.layer)
    for stage, matrix in zip(program.stages, packed.stages, strict=True):
        operand, width = grid.ring("ws_states", layer), conf.sic
        if stage.operand is not None:
            operand = grid.at_part(grid.ring("ws_gates", layer), stage.operand)
            width = layout.parts[stage.operand].units
        if stage.target is not None:
            multiply(form, operand.as_sequence(width), stage.target, matrix)
    if conf.desc.bias or program.interface:
        sum_columns(0, (packed.vectors - packed.bias) // LINE, 1, packed.bias)
    for (index, slot), offset in zip(program.vector_places, layout.vector_offsets, strict=False):
        if slot == 0:
            part = layout.parts[index]
            sum_columns(index, part.blocks, part.part.slots, packed.vectors + offset)
    return splits


def record_backward(grid: Grid) -> None:
    conf, call, words, recording = grid.conf, grid.call, grid.words, grid.recording
    dy, dx, known, kept = map(grid.array, ("dy", "dx", "gates", "gates_out"))
    region = conf.regions["diff_gates"]
    rows = known or kept or grid.address("diff_gates")
    layer_stride, top = region.size * bool(known or kept), conf.n_layer - 1
    states = grid.prologue(words["dstate_out"], words["dstate"])
    if not known:
        # GEMMs read these rows in whole cache lines. The padding is multiplied by zero weights, so
        # it must be finite.
        if any(part.units % grid.form.block for part in grid.layout.parts):
            recording.zero(rows, region.size + (conf.n_layer - 1) * layer_stride)
        grid.zero_sides("dside_inputs")
        # Kernels pass over the skipped rows of packed input, and over times beyond a group's steps.
        if call.has_timetable if call.packed else call.batch < call.whole.batch:
            grid.zero_once(dx, call.rows * conf.slc * grid.form.data_bytes)
        grid.exchange_states(states._replace(loads=AT_END, longest=-1, teams=grid.teams(top)))

    above = grid.user_sequence(dy, conf.dlc)
    for layer in reversed(range(conf.n_layer)):
        diff_gates = grid.ring("diff_gates")._replace(address=rows + layer * layer_stride)
        if not known:
            (diff_h, diff_c), params = grid.diff_states(layer), grid.params(layer, 0, above)
            params = params._replace(diff_gates=diff_gates, diff_h=diff_h, diff_c=diff_c)
            if layer < top:
                recording.zero(grid.address("counters"), grid.teams(layer) * COUNTER_BYTES)
            for link in conf.interface.outputs:  # those that lie in the gate row
                slopes = grid.columns(link, grid.as_output(above, layer), "dside_outputs")
                grid.copy_rows(0, call.steps, slopes, grid.columns_in(diff_gates, link))
            record_recurrence(grid, layer, params, range(call.steps))
            above = grid.user_sequence(dx, conf.slc)
            if layer > 0:
                above = grid.layer_output("diff_layers", layer - 1)
            if above.address:
                _input_gradient(grid, layer, diff_gates, grid.as_input(above, layer))
            _add_direct_gradients(grid, diff_gates, grid.as_input(above, layer))
            if layer > 0:
                grid.drop_out(above, layer - 1)
        if grid.array("dparameters"):
            splits = _weight_gradients(grid, layer, diff_gates)
            stride = conf.regions["diff_weights"].stride(0)
            cells, order = range(layer * conf.n_dir, (layer + 1) * conf.n_dir), conf.order or PLAIN
            reorder = WeightReorder(
                grid.device, grid.layout, order, conf.plain_dtype, cells, stride
            )
            packed = grid.address("diff_weights")
            reorder.record(
                recording,
                packed,
                words["dparameters"],
                splits,
                int(call.accumulates or call.is_later),
            )
    if grid.array("dstate"):
        grid.exchange_states(states._replace(loads=NOWHERE, longest=call.steps))
