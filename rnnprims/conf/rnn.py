"""`RnnConf`: leading dimensions, gate layout and memory map, from a descriptor and a target.

The executors have no layout of their own. Field names follow mkl-dnn's `rnn_conf_t`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from rnnprims.conf.desc import RnnDesc, programs_of
from rnnprims.conf.layout import WeightsLayout, lay_out_weights, round_up
from rnnprims.conf.target import LINE, Target
from rnnprims.runtime import options

__all__: list[str] = []

PAGE = 4096
PROP_KINDS = ("forward_inference", "forward_training", "backward")
# The whole-sequence GEMMs of the backward pass work on tiles of this many rows and bytes.
TILE_ROWS = 256
TILE_BYTES = 1024


def get_good_ld(dim: int, elem_bytes: int) -> int:
    """A leading dimension of whole cache lines that is no multiple of 256 elements, so that the
    rows of a tile do not all fall in the same cache sets."""
    quantum = LINE // options.integer("elem_bytes", elem_bytes, 1, LINE)
    ld = round_up(options.integer("dim", dim, 0, 2**63 - 1), quantum)
    return ld + quantum if ld % 256 == 0 else ld


class Region(NamedTuple):
    """A C-ordered array in the workspace or the scratchpad, at a page-aligned byte offset."""

    space: str
    offset: int
    shape: tuple[int, ...]
    itemsize: int
    axes: str

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def stride(self, axis: int) -> int:
        return math.prod(self.shape[axis + 1 :]) * self.itemsize


class Wiring(NamedTuple):
    """How one layer and direction meets the sequences below and above it."""

    input_column: int
    output_column: int
    adds_output: bool  # to what the first direction wrote, rather than beside it


@dataclass(frozen=True)
class RnnConf:
    """Everything that is decided before a kernel runs. Leading dimensions are in elements.

    Each region `ws_x` also answers to mkl-dnn's `ws_x_offset` and `ws_x_size`, in bytes.
    """

    desc: RnnDesc
    target: Target
    weights_layout: WeightsLayout
    exec_dir: str
    dt_conf: str
    is_fwd: bool
    is_training: bool
    is_lbr: bool  # some stage keeps its recurrent sums apart from the input sums
    use_workspace: bool

    n_layer: int
    n_iter: int  # T
    n_dir: int
    n_gates: int
    n_states: int
    n_bias: int
    mb: int  # minibatch, N
    slc: int  # source layer channels, C
    sic: int  # source iteration channels: the width of h
    dic: int  # destination iteration channels, H
    dlc: int  # destination layer channels: the width of y

    gates_ld: int  # n_gates * dic, unpadded
    gates_nld: int
    gates_ws_ld: int  # the gate row
    diff_gates_ws_ld: int
    states_nld: int
    states_ws_ld: int  # h
    c_states_ws_ld: int  # all other states of a row, side by side
    layer_ws_ld: int  # a layer's output
    input_ws_ld: int  # a layer's input, gathered for its GEMM

    parts_weights_layer: tuple[int, ...]  # gates in each GEMM
    parts_weights_iter: tuple[int, ...]
    parts_bias: tuple[int, ...]
    part_weights_layer_pack_size: tuple[int, ...]  # bytes, in one direction of the first layer
    part_weights_iter_pack_size: tuple[int, ...]
    weights_layer_pack_size: int  # bytes, in all layers and directions
    weights_iter_pack_size: int

    chunk_steps: int  # steps that share one input GEMM
    merge_gemm_layer: bool
    merge_gemm_iter: bool  # the gradient of the recurrent weights is one GEMM over all steps
    stack_layers: int  # layers that a chunk of time passes through before the next chunk starts

    regions: dict[str, Region]
    workspace_size: int
    scratchpad_size: int

    @property
    def n_parts_weights_layer(self) -> int:
        return len(self.parts_weights_layer)

    @property
    def n_parts_weights_iter(self) -> int:
        return len(self.parts_weights_iter)

    @property
    def n_parts_bias(self) -> int:
        return len(self.parts_bias)

    @property
    def problem(self) -> str:
        """The sizes in benchdnn's notation."""
        return f"l{self.n_layer}t{self.n_iter}mb{self.mb}sic{self.sic}slc{self.slc}dhc{self.dic}"

    @property
    def workspace_bytes(self) -> int:
        """Of a buffer for the workspace: any address will do, and it starts with a stamp."""
        return self.workspace_size + LINE + PAGE if self.use_workspace else 0

    @property
    def scratchpad_bytes(self) -> int:
        """Of a buffer for the scratchpad, at any address."""
        return self.scratchpad_size + PAGE

    def __getattr__(self, name: str) -> int:
        region, _, quantity = name.rpartition("_")
        if quantity in ("offset", "size") and region in vars(self).get("regions", ()):
            return getattr(self.regions[region], quantity)
        raise AttributeError(f"RnnConf has no field {name!r}")

    @property
    def weights_layer_comp_offset(self) -> int:
        """In an int8 panel, the bytes before its columns' sums: oneDNN's compensation."""
        return LINE

    weights_iter_comp_offset = weights_layer_comp_offset

    def wiring(self, layer: int, direction: int) -> Wiring:
        separate = self.desc.merge == "last_layer"
        sums = self.exec_dir == "bi_sum" and (layer == self.n_layer - 1 or not separate)
        return Wiring(
            input_column=direction * self.sic if separate and layer > 0 else 0,
            output_column=0 if sums else direction * self.sic,
            adds_output=sums and direction == 1,
        )

    def is_reverse(self, direction: int) -> bool:
        return direction == 1 or self.exec_dir == "r2l"


def _chunk_steps(desc: RnnDesc, target: Target, layout: WeightsLayout, row_bytes: int) -> int:
    """Steps per input GEMM.

    More rows spread the cost of fetching the input weights. But the sums wait in cache for their
    step, where they must not push out recurrent weights that would otherwise stay.
    """
    room = target.l2_bytes - sum(matrix.size for matrix in layout.cells[0].stages)
    rows = min(max(room // 4 // row_bytes, 48), 96) if room > 0 else 96
    return max(1, min(desc.steps, rows // max(desc.batch, 1)))


def _dt_conf(desc: RnnDesc) -> str:
    if desc.quantization:
        return desc.quantization.config
    if desc.weights_dtype:
        return "f32_" + "_".join(dict.fromkeys(desc.weights_dtype))
    return desc.dtype.replace("float", "all_f")


def _place(arrays: list[tuple[str, str, tuple[int, ...], int, str]]) -> dict[str, Region]:
    """Lays out (name, space, shape, itemsize, axes) in order; each space starts at 0."""
    regions, ends = {}, {"workspace": 0, "scratchpad": 0}
    for name, space, *array in arrays:
        regions[name] = region = Region(space, round_up(ends[space], PAGE), *array)  # type: ignore[arg-type]
        ends[space] = region.offset + region.size
    return regions


def _end(regions: Mapping[str, Region], space: str) -> int:
    return max((r.offset + r.size for r in regions.values() if r.space == space), default=0)


def with_regions(conf: RnnConf, changed: Mapping[str, Region]) -> RnnConf:
    """`conf` with these regions replaced or appended, and all offsets worked out anew."""
    merged = {**conf.regions, **changed}
    regions = _place([(name, r.space, r.shape, r.itemsize, r.axes) for name, r in merged.items()])
    workspace, scratchpad = _end(regions, "workspace"), _end(regions, "scratchpad")
    return replace(conf, regions=regions, workspace_size=workspace, scratchpad_size=scratchpad)


def init_conf(
    desc: RnnDesc, target: Target, prop_kind: str, engine: str = "cpu", chunk_steps: int = 0
) -> RnnConf:
    """A pure function of its arguments. `chunk_steps` overrides what suits a CPU's caches."""
    program = programs_of(desc)[0]
    training, backward = prop_kind != "forward_inference", prop_kind == "backward"
    layout = lay_out_weights(desc, engine, training, target.int8_group)
    item = layout.itemsize
    n_layer, n_dir, steps, mb = desc.num_layers, desc.num_directions, desc.steps, desc.batch
    joins = n_dir == 2 and desc.merge == "each_layer"

    row = sum(part.columns for part in layout.parts if part.part.kind != "vectors")
    gates_ld = get_good_ld(row, item)
    diff_gates_ld = get_good_ld(sum(part.columns for part in layout.parts), item)
    h_ld = get_good_ld(desc.state_size, item)
    c_width = (program.n_states - 1) * round_up(desc.hidden_size, layout.block)
    c_ld = get_good_ld(c_width, item) if c_width else 0
    layer_ld = get_good_ld(desc.output_size if joins else n_dir * desc.state_size, item)
    widths = [desc.layer_input_size(layer) for layer in range(min(n_layer, 2))]
    if int8 := "int8" in (desc.weights_dtype or ()):  # the codes of a stage's operand fit too
        widths += [desc.state_size, desc.hidden_size]
    input_ld = get_good_ld(max(widths), item)
    chunk = chunk_steps or _chunk_steps(desc, target, layout, gates_ld * item)

    if training:
        # Backward reads the sums, the states and the input of every layer at every step.
        stack, outputs = 1, n_layer - 1
        gates_shape = (n_layer, n_dir, steps * mb, gates_ld)
        h_shape = (n_layer, n_dir, steps + 1, mb, h_ld)
        c_shape = (n_layer, n_dir, steps + 1, mb, c_ld)
    else:
        # Only one chunk is alive: states go round a ring, whose size is a power of two.
        stack, outputs = (1, min(n_layer - 1, 2)) if joins else (n_layer, 0)
        gates_shape = (1, n_dir, chunk * mb, gates_ld)
        h_shape = (stack, n_dir, max(2, 1 << (chunk - 1).bit_length()), mb, h_ld)
        c_shape = (stack, n_dir, 2, mb, c_ld)

    kept, scratch = "workspace" if training else "scratchpad", "scratchpad"
    states_axes, layers_axes = "layer, dir, step, row, unit", "layer, step, row, unit"
    rows_axes = "dir, packed row, unit"
    fwd, bwd = int(not backward), int(backward)
    tile_rows = TILE_ROWS + TILE_ROWS // 4 + layout.block  # the two operands, and the result
    regions = _place([
        ("ws_gates", kept, gates_shape, item, "layer, dir, packed row, gate row"),
        ("ws_states", kept, h_shape, item, states_axes),
        ("ws_c_states", kept, c_shape, item, states_axes),
        ("ws_diff_states", scratch, (bwd * n_dir, 3, mb, h_ld + c_ld), item,
         "dir, slot, row, unit"),
        ("ws_grid_comp", kept, (outputs, steps, mb, layer_ld), item, layers_axes),
        ("ws_cell_comp", scratch, (fwd * n_dir, chunk * mb, input_ld), item, rows_axes),
        ("codes", scratch, (stack, int8 * n_dir, mb, input_ld), item, "layer, dir, row, unit"),
        ("diff_layers", scratch, (bwd * min(n_layer - 1, 2), steps, mb, layer_ld), item,
         layers_axes),
        ("row_index", scratch, (bwd * n_dir, steps * mb, 3), 8, "dir, packed row, (t, row, h)"),
        ("tiles", scratch, (bwd * target.cores, tile_rows, TILE_BYTES), 1, "thread, row, byte"),
        ("diff_gates", scratch, (bwd * n_dir, steps * mb, diff_gates_ld), item,
         "dir, packed row, gate row"),
    ])  # fmt: skip

    first = layout.cells[0]
    targets = [layout.parts[stage.target].part for stage in program.stages]
    recurrent = [index for index, part in enumerate(targets) if part.gates]
    return RnnConf(
        desc=desc,
        target=target,
        weights_layout=layout,
        exec_dir=desc.direction,
        dt_conf=_dt_conf(desc),
        is_fwd=not backward,
        is_training=training,
        is_lbr=program.find_part("recurrent") is not None,
        use_workspace=training,
        n_layer=n_layer,
        n_iter=steps,
        n_dir=n_dir,
        n_gates=program.n_gates,
        n_states=program.n_states,
        n_bias=program.n_bias,
        mb=mb,
        slc=desc.input_size,
        sic=desc.state_size,
        dic=desc.hidden_size,
        dlc=desc.output_size,
        gates_ld=program.n_gates * desc.hidden_size,
        gates_nld=mb,
        gates_ws_ld=gates_ld,
        diff_gates_ws_ld=diff_gates_ld,
        states_nld=mb,
        states_ws_ld=h_ld,
        c_states_ws_ld=c_ld,
        layer_ws_ld=layer_ld,
        input_ws_ld=input_ld,
        parts_weights_layer=(program.n_gates,),
        parts_weights_iter=tuple(targets[index].slots for index in recurrent),
        parts_bias=(program.n_bias,),
        part_weights_layer_pack_size=(first.layer.size if first.layer else 0,),
        part_weights_iter_pack_size=tuple(first.stages[index].size for index in recurrent),
        weights_layer_pack_size=sum(cell.layer.size for cell in layout.cells if cell.layer),
        weights_iter_pack_size=sum(c.stages[i].size for c in layout.cells for i in recurrent),
        chunk_steps=chunk,
        merge_gemm_layer=backward or chunk > 1,
        merge_gemm_iter=backward,
        stack_layers=stack,
        regions=regions,
        workspace_size=_end(regions, "workspace"),
        scratchpad_size=_end(regions, "scratchpad"),
    )
