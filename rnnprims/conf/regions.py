"""The memory map of both engines: every region of the workspace and the scratchpad.

ws_gates, diff_gates    gate rows of pre-activations; one layer's gradient rows
ws_states, ws_c_states  h, and the other states. `ws_diff_states` has their gradients
ws_grid_comp            sequences between layers. `diff_layers` has their gradients
ws_cell_comp            a chunk's input rows, gathered for its GEMM
codes                   a GEMM's operand, quantized or rounded to bfloat16
reset_states            a copy of h, with zeros in the rows that a step resets
temporaries             values that wait for a mean
diff_vectors            running sums of the gradients of a cell's vectors, such as peepholes
sorted_rows, row_index  a ragged batch's rows, longest first; where each gradient row came from
tiles                   each thread's tiles for the gradients' GEMMs
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from rnnprims.cells.sweeps import count_temporaries
from rnnprims.conf import blocking
from rnnprims.conf.desc import has_integer_weights
from rnnprims.conf.extents import next_page
from rnnprims.conf.layout import round_up
from rnnprims.conf.rnn import Region, RnnConf

COUNTER_BYTES = 128  # on a GPU, a team's barrier has a line of L2 to itself
SCALE_BYTES = 16  # on a GPU, the room for a quantized row's scale, which keeps rows aligned

_ALIASED_KINDS = {"input", "recurrent", "x", "keys", "vectors"}
_STATES, _LAYERS = "layer, dir, step, row, unit", "layer, step, row, unit"
_BY_ROW = "layer, dir, row, unit"


class _RowAxes(NamedTuple):
    """An extent, and the axes that it stands for in the largest call."""

    extent: str
    shape: tuple[int, ...]


def _rows(conf: RnnConf, extent: str, *shape: int) -> _RowAxes:
    return _RowAxes(extent, shape or (getattr(conf.extents, extent),))


def _region(
    outer: tuple[int, ...], rows: _RowAxes, width: int, itemsize: int, axes: str,
    space: str = "scratchpad",
) -> Region:  # fmt: skip
    return Region(space, 0, (*outer, *rows.shape, width), itemsize, axes, outer, rows.extent, width)


def _scratch(shape: tuple[int, ...], itemsize: int, axes: str) -> Region:
    """One that only a GPU has, whose conf is made for a size of call."""
    return Region("scratchpad", 0, shape, itemsize, axes)


def regions_of(conf: RnnConf) -> dict[str, Region]:
    """In mkl-dnn's order. A region that a pass does not use is empty."""
    layers, n_dir, steps, mb = conf.n_layer, conf.n_dir, conf.n_iter, conf.mb
    item, backward = conf.weights_layout.itemsize, int(not conf.is_fwd)
    on_gpu = conf.weights_layout.engine == "cuda"
    batch, chunk, packed = (_rows(conf, extent) for extent in ("batch", "chunk_rows", "rows"))
    sequence, gate_axes = _rows(conf, "rows", steps, mb), "dir, packed row, gate row"
    c_cells: tuple[int, ...]
    if conf.is_training:
        # Backward reads the pre-activations, the states and the input of every layer and step.
        space, gate_cells, gate_rows, outputs = "workspace", (layers, n_dir), packed, layers - 1
        h_cells = c_cells = layers, n_dir
        h_rows = c_rows = _rows(conf, "state_rows", steps + 1, mb)
    else:
        # Only one chunk is alive, and states go round a ring. A GPU keeps those of every layer, so
        # that one launch loads or stores them all.
        space, gate_cells, gate_rows = "scratchpad", (1, n_dir), chunk
        outputs = min(layers - 1, 2) if conf.stack_layers < layers else 0
        h_cells = layers if on_gpu else conf.stack_layers, n_dir
        h_rows = _rows(conf, "ring_rows", conf.extents.ring_slots, mb)
        c_cells, c_rows = (*h_cells, 2), batch
    diff_ld = conf.states_ws_ld + conf.c_states_ws_ld
    diff_states = (backward * layers, n_dir, 2) if on_gpu else (backward, n_dir, 3)
    diff_layers = backward * min(layers - 1, 2)
    # On a GPU, this holds the input of a layer that is not the lowest of its stack.
    gathered = n_dir * (conf.stack_layers > 1 if on_gpu else not backward)
    regions = {
        "ws_gates": _region(
            gate_cells, gate_rows, conf.gates_ws_ld, item, f"layer, {gate_axes}", space
        ),
        "ws_states": _region(h_cells, h_rows, conf.states_ws_ld, item, _STATES, space),
        "ws_c_states": _region(c_cells, c_rows, conf.c_states_ws_ld, item, _STATES, space),
        "ws_diff_states": _region(diff_states, batch, diff_ld, item, _STATES),
        "ws_grid_comp": _region((outputs,), sequence, conf.layer_ws_ld, item, _LAYERS, space),
        "ws_cell_comp": _region(
            (gathered,), chunk, conf.input_ws_ld, item, "dir, packed row, unit"
        ),
        "diff_layers": _region((diff_layers,), sequence, conf.layer_ws_ld, item, _LAYERS),
        "diff_gates": _region((backward * n_dir,), packed, conf.diff_gates_ws_ld, item, gate_axes),
    }
    return placed(regions | (_gpu_regions if on_gpu else _cpu_regions)(conf))


def _cpu_regions(conf: RnnConf) -> dict[str, Region]:
    backward, item, batch = not conf.is_fwd, conf.weights_layout.itemsize, _rows(conf, "batch")
    cells, threads = (conf.stack_layers, conf.n_dir), backward * conf.target.cores
    converted = conf.stack_layers, conf.converts_operands * conf.n_dir
    vectors = sum(p.columns for p in conf.weights_layout.parts if p.part.kind == "vectors")
    # The gradients of the vectors are summed as the steps go: first over a run of steps, in the
    # rows that follow the last layer's, and then those runs.
    sums = backward * (conf.n_layer + 1), conf.n_dir
    origins = (backward * conf.n_dir,), _rows(conf, "rows"), 3, 8, "dir, packed row, (t, row, h)"
    tiles = (threads, conf.extents.tile_bytes), 1, "thread, byte", (threads,), "tile_bytes", 1
    return {
        "codes": _region(converted, batch, conf.input_ws_ld, item, _BY_ROW),
        "reset_states": _region(cells, batch, conf.states_ws_ld, item, _BY_ROW),
        "temporaries": _region(cells, batch, math.prod(_temporaries(conf)), item, _BY_ROW),
        "diff_vectors": _region(sums, batch, vectors, item, _BY_ROW),
        "row_index": _region(*origins),
        "tiles": Region("scratchpad", 0, *tiles),
        "sorted_rows": _region((), batch, 2, 8, "rank, (row, length)"),
    }


def _temporaries(conf: RnnConf) -> tuple[int, int]:
    """How many values a row's sweeps leave for each other, and the elements of each."""
    stages = [stage for program in conf.programs for stage in program.stages if stage.has_reduction]
    counts = (count_temporaries(s.forward if conf.is_fwd else s.backward) for s in stages)
    width = max(conf.sic, conf.dic, *(stage.width for stage in stages))
    return max(counts, default=0), round_up(width, conf.weights_layout.block)


def _gpu_regions(conf: RnnConf) -> dict[str, Region]:
    desc, layout, n_dir, mb = conf.desc, conf.weights_layout, conf.n_dir, conf.mb
    _, splits = blocking.weight_gradient_tile(desc, conf.target, layout)
    gradient = max(len(layout.forward_span(cell)) for cell in (0, -1))
    operand = SCALE_BYTES + round_up(max(map(desc.layer_input_size, range(conf.n_layer))), 16)
    operands = (has_integer_weights(desc) * n_dir, conf.chunk_steps, mb, operand)
    words = 2 * mb + conf.n_iter + n_dir * mb * (conf.n_iter + 1)
    values, width = _temporaries(conf)
    regions = {
        "codes": _scratch(operands, 1, "dir, step, row, byte"),
        "temporaries": _scratch((n_dir, values, mb, width), layout.itemsize, "dir, nth, row, unit"),
        "row_index": _scratch((words,), 8, "order, lengths, first rows, timetables"),
        "tiles": _scratch((0,), 1, "byte"),
        "diff_weights": _scratch(
            (n_dir, 0 if conf.is_fwd else splits, gradient), 1, "dir, split, packed byte"
        ),
        "counters": _scratch((0,), 1, "byte"),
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


def with_team_bytes(regions: Mapping[str, Region], nbytes: int) -> dict[str, Region]:
    """A GPU's regions, with room for the teams' counters and what follows them."""
    return placed({**regions, "counters": _scratch((nbytes,), 1, "byte")})


def placed(regions: Mapping[str, Region]) -> dict[str, Region]:
    """The regions one after another in their spaces, each on a new page."""
    result, ends = {}, {"workspace": 0, "scratchpad": 0}
    for name, region in regions.items():
        result[name] = region._replace(offset=next_page(ends[region.space]))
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
    the packed weights. With other parts or stages, a gradient could land on a value yet to be read.
    """
    is_one_stage = len(conf.weights_layout.program.stages) == 1
    kinds = {part.part.kind for part in conf.weights_layout.parts}
    return conf.weights_layout.engine == "cpu" and is_one_stage and kinds <= _ALIASED_KINDS
