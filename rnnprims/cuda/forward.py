"""The grid executor, forward: layers, directions and time, as a recording of launches.

A layer takes one GEMM for the input of both directions, and then its recurrence. In inference, time
is split into chunks, and a chunk runs through a whole stack of layers before the next starts.
"""

from rnnprims.cells.program import Link
from rnnprims.conf.regions import SCALE_BYTES
from rnnprims.cuda.grid import Grid, draws_masks
from rnnprims.cuda.kernels import gemm, quantize, rowwise
from rnnprims.cuda.kernels.formats import format_of
from rnnprims.cuda.kernels.rows import SequenceRef
from rnnprims.cuda.kernels.states import Prologue
from rnnprims.cuda.recurrence import record_recurrence


def _quantize_input(grid: Grid, layer: int, start: int, stop: int) -> SequenceRef:
    """Quantizes the input of an int8 layer, and returns where the quantized rows are."""
    ring, source = grid.ring("codes", 0, start), grid.source(layer, start)
    ring = ring._replace(address=ring.address + SCALE_BYTES)
    kernel = quantize.quantize_input_kernel(grid.conf.kernels_of(layer).cell.format)
    grid.by_rows(kernel, stop - start, grid.conf.n_dir, start, stop, source, grid.scheme, ring)
    return ring.as_sequence(source.width)


def _layer_gemm(grid: Grid, layer: int, start: int, stop: int, prologue: Prologue) -> None:
    conf, source, gates = grid.conf, grid.source(layer, start), grid.ring("ws_gates", layer, start)
    packed, kernels = grid.layout.cells[layer * conf.n_dir], conf.kernels_of(layer)
    bias = grid.weights + packed.bias
    program, n_states = grid.layout.program, len(conf.interface.states)
    keys_at = grid.part_offset(program.find_part("keys"))
    links = [link for link in conf.interface.inputs if program.interface or not link.array]
    for index, link in enumerate(links or [Link(0, 0, 0, 0)] * (keys_at >= 0)):
        seed = grid.seed if keys_at >= 0 and index == 0 else 0  # one launch writes the keys
        keys = rowwise.Keys(seed, layer * conf.n_dir, keys_at - grid.part_offset(link.place))
        columns = grid.columns(link, source, "side_inputs")
        grid.copy_rows(start, stop, columns, grid.columns_in(gates, link), keys=keys)
    if packed.layer is None:
        if not grid.input_slots:  # only the prologue is left to do
            source = source._replace(width=0)
        kernel = rowwise.skipped_input_kernel(grid.form, grid.input_slots or (1,), n_states)
        row = grid.hidden_bytes, bias, grid.weights_stride(layer), gates
        grid.by_rows(kernel, stop - start, conf.n_dir, start, stop, source, *row, prologue)
        return
    form, products = kernels.cell.format, kernels.products
    if layer == 0 and conf.desc.input_weights_dtype:
        form, products = format_of(conf.desc.dtype, packed.layer.dtype), ""
    if form.is_int8:
        source = _quantize_input(grid, layer, start, stop)
    matrix = grid.matrix(layer, packed.layer, grid.layout.input_columns)
    tile = kernels.input_tile
    tiles = tile.grid((stop - start) * grid.call.batch, matrix.columns, conf.n_dir)
    parts = tuple(p.part for p in grid.layout.parts if p.part.kind == "input")
    in_place = kernels.cell.in_place, parts if kernels.cell.in_place else ()
    kernel = gemm.input_kernel(form, tile, n_states, products, *in_place)
    rows = grid.batch, start, stop, source
    grid.recording.launch(kernel, tiles, *rows, matrix, bias, gates, prologue, grid.plain(layer))


def _write_outputs(grid: Grid, layer: int, start: int, stop: int, target: SequenceRef) -> None:
    """Those that the recurrence has left in the gate rows."""
    gates, adds = grid.ring("ws_gates", layer, start), grid.conf.wiring(layer, 1).adds_output
    for link in grid.conf.interface.outputs:
        columns = grid.columns(link, grid.as_output(target, layer), "side_outputs")
        grid.copy_rows(start, stop, grid.columns_in(gates, link), columns, adds)


def record_forward(grid: Grid) -> None:
    conf, call, y = grid.conf, grid.call, grid.array("y")
    initial, final = grid.words["state"], grid.words["state_out"]
    if draws_masks(conf):
        seed = rowwise.Seed(*grid.words["seed"])
        grid.recording.launch(rowwise.draw_seed, (1,), seed, grid.seed)
    if (static := conf.desc.quantization) is None:
        _run_layers(grid, y, initial, final)
        return
    # The layers work in float32, so the caller's arrays are dequantized before and quantized after.
    real_x, real_y, real_h = ((grid.address(f"real_{name}"), "float32") for name in "xyh")
    h_size = conf.n_layer * conf.n_dir * call.batch * conf.sic
    grid.convert_static((grid.x, "uint8"), real_x, call.rows * conf.slc)
    grid.convert_static((initial[0], static.state_dtype), real_h, h_size)
    grid.x, quantizes_y = real_x[0], y and static.output_dtype == "uint8"
    last_h = real_h[0] if static.state_dtype == "uint8" else final[0]
    _run_layers(
        grid, real_y[0] if quantizes_y else y, [real_h[0], *initial[1:]], [last_h, *final[1:]]
    )
    if static.state_dtype == "uint8":
        grid.convert_static(real_h, (final[0], "uint8"), h_size)
    if quantizes_y:
        grid.convert_static(real_y, (y, "uint8"), call.rows * conf.dlc)


def _run_layers(grid: Grid, y: int, initial: list[int], final: list[int]) -> None:
    conf, call, prologue = grid.conf, grid.call, grid.prologue(initial, final)
    if not call.steps:  # there is no GEMM and no recurrence to pass the states on
        grid.exchange_states(prologue)
        return
    row_bytes = prologue.rings.row_bytes
    if call.is_ragged:
        grid.zero_sides("side_outputs")
    for first in range(0, conf.n_layer, conf.stack_layers):
        top = first + conf.stack_layers - 1
        is_sum = conf.wiring(top, 1).adds_output
        if top < conf.n_layer - 1:
            target = grid.layer_output("ws_grid_comp", top)
            grid.recording.zero(target.address, is_sum * call.steps * target.time_stride)
        else:
            target = grid.user_sequence(y, conf.dlc)
            has_gaps = call.has_timetable or (grid.batch.table and not call.packed)
            if is_sum or has_gaps:
                grid.zero_once(y, call.rows * conf.dlc * grid.form.data_bytes)
        for start in range(0, call.steps, conf.chunk_steps):
            stop = min(start + conf.chunk_steps, call.steps)
            for layer in range(first, top + 1):
                cell = layer * conf.n_dir
                job = prologue._replace(first_cell=-1 if start else cell, teams=grid.teams(layer))
                _layer_gemm(grid, layer, start, stop, job)
                output = target if layer == top else grid.within_stack(start)
                params = grid.params(layer, start, output)
                pairs = zip(prologue.final, row_bytes, strict=True)
                params = params._replace(
                    final=tuple(address + cell * call.whole.batch * row for address, row in pairs),
                    state_bytes=row_bytes,
                )
                record_recurrence(grid, layer, params, range(start, stop))
                _write_outputs(grid, layer, start, stop, output)
        if top < conf.n_layer - 1:
            grid.drop_out(target, top)
