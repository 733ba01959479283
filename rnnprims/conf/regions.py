"""The memory map of both engines: every region of the workspace and the scratchpad."""

from collections.abc import Mapping

from rnnprims.cells.sweeps import count_temporaries
from rnnprims.conf import blocking
from rnnprims.conf.desc import has_integer_weights
from rnnprims.conf.layout import round_up
from rnnprims.conf.rnn import PAGE, Region, RnnConf

COUNTER_BYTES = 128  # on a GPU, a team's barrier has a line of L2 to itself
SCALE_BYTES = 16  # on a GPU, the room for a quantized row's scale, which keeps rows aligned

_ALIASED_KINDS = {"input", "recurrent", "x", "keys", "vectors"}
_STATES, _LAYERS = "layer, dir, step, row, unit", "layer, step, row, unit"


def _scratch(shape: tuple[int, ...], itemsize: int, axes: str) -> Region:
    return Region("scratchpad", 0, shape, itemsize, axes)


def regions_of(conf: RnnConf) -> dict[str, Region]:
    """In mkl-dnn's order. A region that a pass does not use is empty."""
    layers, n_dir, steps, mb = conf.n_layer, conf.n_dir, conf.n_iter, conf.mb
    item, chunk, backward = conf.weights_layout.itemsize, conf.chunk_steps, not conf.is_fwd
    on_gpu = conf.weights_layout.engine == "cuda"
    if conf.is_training:
        # Backward reads the pre-activations, the states and the input of every layer and step.
        space, gates, outputs = "workspace", (layers, n_dir, steps * mb), layers - 1
        h = c = (layers, n_dir, steps + 1, mb)
    else:
        # Only one chunk is alive: states go round a ring, whose size is a power of two. A GPU
        # keeps those of every layer, so that one launch loads or stores them all.
        space, gates = "scratchpad", (1, n_dir, chunk * mb)
        outputs = min(layers - 1, 2) if conf.stack_layers < layers else 0
        slots = 2 if on_gpu else max(2, 1 << (chunk - 1).bit_length())
        held = layers if on_gpu else conf.stack_layers
        h, c = (held, n_dir, slots, mb), (held, n_dir, 2, mb)
    diff_ld = conf.states_ws_ld + conf.c_states_ws_ld
    diff_states = (backward * layers, n_dir, 2) if on_gpu else (int(backward), n_dir, 3)
    diff_layers = (backward * min(layers - 1, 2), steps, mb, conf.layer_ws_ld)
    diff_gates = (backward * n_dir, steps * mb, conf.diff_gates_ws_ld)
    # On a GPU, this holds the input of a layer that is not the lowest of its stack.
    gathers = conf.stack_layers > 1 if on_gpu else not backward
    gathered = (gathers * n_dir, chunk * mb, conf.input_ws_ld)
    regions = {
        "ws_gates": Region(
            space, 0, (*gates, conf.gates_ws_ld), item, "layer, dir, packed row, gate row"
        ),
        "ws_states": Region(space, 0, (*h, conf.states_ws_ld), item, _STATES),
        "ws_c_states": Region(space, 0, (*c, conf.c_states_ws_ld), item, _STATES),
        "ws_diff_states": _scratch((*diff_states, mb, diff_ld), item, _STATES),
        "ws_grid_comp": Region(space, 0, (outputs, steps, mb, conf.layer_ws_ld), item, _LAYERS),
        "ws_cell_comp": _scratch(gathered, item, "dir, packed row, unit"),
        "diff_layers": _scratch(diff_layers, item, _LAYERS),
        "diff_gates": _scratch(diff_gates, item, "dir, packed row, gate row"),
    }
    return placed(regions | (_gpu_regions if on_gpu else _cpu_regions)(conf))


def _cpu_regions(conf: RnnConf) -> dict[str, Region]:
    backward, converts = not conf.is_fwd, conf.converts_operands
    operands = (conf.stack_layers, converts * conf.n_dir, conf.mb, conf.input_ws_ld)
    origins = (backward * conf.n_dir, conf.n_iter * conf.mb, 3)
    lines = max(part.blocks * part.part.slots for part in conf.weights_layout.parts)
    converted_row = converts * 2 * conf.weights_layout.input_columns
    tile_bytes = blocking.gradient_scratch(conf.n_iter * conf.mb, lines, converted_row)
    tiles = (backward * conf.target.cores, tile_bytes)
    item, by_row = conf.weights_layout.itemsize, (conf.stack_layers, conf.n_dir, conf.mb)
    vectors = sum(p.columns for p in conf.weights_layout.parts if p.part.kind == "vectors")
    # The gradients of the vectors are summed as the steps go: first over a run of steps, in the
    # rows that follow the last layer's, and then those runs.
    sums = (backward * (conf.n_layer + 1), conf.n_dir, conf.mb, vectors)
    return {
        "codes": _scratch(operands, item, "layer, dir, row, unit"),
        "reset_states": _scratch((*by_row, conf.states_ws_ld), item, "layer, dir, row, unit"),
        "temporaries": _scratch((*by_row, _temporaries(conf)), item, "layer, dir, row, unit"),
        "diff_vectors": _scratch(sums, item, "layer, dir, row, unit"),
        "row_index": _scratch(origins, 8, "dir, packed row, (t, row, h)"),
        "tiles": _scratch(tiles, 1, "thread, byte"),
        "sorted_rows": _scratch((conf.mb, 2), 8, "rank, (row, length)"),
    }


def _temporaries(conf: RnnConf) -> int:
    """The elements that a row's sweeps leave for each other. They lie as a part's slots do."""
    stages = [stage for program in conf.programs for stage in program.stages if stage.has_means]
    counts = (count_temporaries(s.forward if conf.is_fwd else s.backward) for s in stages)
    return max(counts, default=0) * round_up(max(conf.sic, conf.dic), conf.weights_layout.block)


def _gpu_regions(conf: RnnConf) -> dict[str, Region]:
    desc, layout, n_dir, mb = conf.desc, conf.weights_layout, conf.n_dir, conf.mb
    _, splits = blocking.weight_gradient_tile(desc, conf.target, layout.input_columns)
    gradient = max(len(layout.forward_span(cell)) for cell in (0, -1))
    operand = SCALE_BYTES + round_up(max(map(desc.layer_input_size, range(conf.n_layer))), 16)
    operands = (has_integer_weights(desc) * n_dir, conf.chunk_steps, mb, operand)
    words = 2 * mb + conf.n_iter + n_dir * mb * (conf.n_iter + 1)
    regions = {
        "codes": _scratch(operands, 1, "dir, step, row, byte"),
        "temporaries": _scratch((n_dir, mb, _temporaries(conf)), layout.itemsize, "dir, row, unit"),
        "row_index": _scratch((words,), 8, "order, lengths, first rows, timetables"),
        "tiles": _scratch((0,), 1, "byte"),
        "diff_weights": _scratch(
            (n_dir, 0 if conf.is_fwd else splits, gradient), 1, "dir, split, packed byte"
        ),
        "counters": _scratch((conf.target.cores, COUNTER_BYTES), 1, "team, byte"),
    }
    if desc.quantization:  # float32 copies of the caller's quantized arrays
        rows, y_size = conf.n_iter * mb, conf.dlc * (desc.quantization.output_dtype == "uint8")
        regions["real_x"] = _scratch((rows, conf.slc), 4, "row, unit")
        regions["real_y"] = _scratch((rows, y_size), 4, "row, unit")
        regions["real_h"] = _scratch((conf.n_layer * n_dir, mb, conf.sic), 4, "cell, row, unit")
    return regions


def with_data_bytes(regions: Mapping[str, Region], itemsize: int) -> dict[str, Region]:
    """A GPU's regions, where the sequences between layers have elements of this size."""
    names = "ws_grid_comp", "ws_cell_comp", "diff_layers"
    return placed({**regions, **{n: regions[n]._replace(itemsize=itemsize) for n in names}})


def placed(regions: Mapping[str, Region]) -> dict[str, Region]:
    """The regions one after another in their spaces, each on a new page."""
    result, ends = {}, {"workspace": 0, "scratchpad": 0}
    for name, region in regions.items():
        result[name] = region._replace(offset=round_up(ends[region.space], PAGE))
        ends[region.space] = result[name].offset + region.size
    return result


def kept_gradient_bytes(conf: RnnConf) -> int:
    """What a data pass leaves for a later weights pass: `diff_gates` for each layer, and then a
    CPU's `diff_vectors`."""
    vectors = conf.regions.get("diff_vectors")
    return conf.n_layer * conf.regions["diff_gates"].size + (vectors.size if vectors else 0)


def has_backward_aliases(conf: RnnConf) -> bool:
    """Whether the last backward pass over a workspace can do with next to no memory of its own.

    The gate gradients then replace `ws_gates`, row by row. With the gradients of all layers at
    hand, no packed weight is read once the first weight gradient is written, so those may replace
    the packed weights. With other parts, a gradient could land on a value still to be read.
    """
    kinds = {part.part.kind for part in conf.weights_layout.parts}
    return conf.weights_layout.engine == "cpu" and kinds <= _ALIASED_KINDS
