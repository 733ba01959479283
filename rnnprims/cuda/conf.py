"""The conf for a GPU: the choice of kernels, and the regions that differ from a CPU's."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.layout import WeightsLayout, ceil_div, lay_out_weights, round_up
from rnnprims.conf.rnn import Region, RnnConf, init_conf, with_regions
from rnnprims.conf.target import LINE
from rnnprims.cuda.codegen.ptx import VECTOR
from rnnprims.cuda.kernels.gemm import LARGE, SMALL, GemmTile
from rnnprims.cuda.kernels.int8 import SCALE_BYTES
from rnnprims.cuda.phases import CellSpec, cell_spec
from rnnprims.cuda.tiling import (
    COUNTER_BYTES,
    CudaTarget,
    PersistentTiling,
    StepTiling,
    batch_class,
    persistent_tiling,
    step_tiling,
)

__all__: list[str] = []

FAMILIES = ("auto", "step", "block", "grid")
_ROWS_PER_SPLIT, _MOST_SPLITS = 64, 64


class KernelChoice(NamedTuple):
    cell: CellSpec
    step: StepTiling
    persistent: PersistentTiling | None  # if there is one, it runs instead of the per-step kernel
    input_tile: GemmTile  # of the layer GEMM, or of the GEMM for the input's gradient
    weights_tile: GemmTile
    splits: int  # the split-K factor of the weight gradients, whose K is the rows

    @property
    def family(self) -> str:
        if self.persistent is None:
            return "step"
        return "grid" if self.persistent.blocks > 1 else "block"


@dataclass(frozen=True)
class CudaConf(RnnConf):
    target: CudaTarget
    by_dtype: dict[str, KernelChoice]  # by the dtype of a layer's weights

    def kernels_of(self, layer: int) -> KernelChoice:
        return self.by_dtype[self.desc.layer_dtype(layer)]

    @property
    def kernels(self) -> KernelChoice:
        """The first layer's kernels. In training, all layers have the same."""
        return self.kernels_of(0)


def forward_span(layout: WeightsLayout, cell: int) -> range:
    """The byte range of a cell's packed weights without the transposes. The weight gradients have
    the same layout."""
    packed = layout.cells[cell]
    end = packed.vectors + layout.program.n_vectors * layout.parts[0].blocks * LINE
    return range((packed.layer or packed.stages[0]).offset, end)


def _tiles(tile: GemmTile, rows: int, columns: int) -> int:
    return math.prod(tile.grid(rows, columns))


def _choose(
    desc: RnnDesc,
    target: CudaTarget,
    layout: WeightsLayout,
    backward: bool,
    family: str,
    rows: int,
    layer: int,
) -> KernelChoice:
    """Chooses the kernels of a layer whose input GEMM has M = `rows`."""
    cell, directions = cell_spec(desc, backward, layer), desc.num_directions
    sizes, persistent = cell.sizes(layout), None
    # A single step reads each weight only once, so keeping weights on chip would gain nothing.
    if family != "step" and (desc.steps > 1 or family != "auto"):
        families = ("block", "grid") if family == "auto" else (family,)
        batch = batch_class(desc.batch)
        persistent = persistent_tiling(cell, sizes, target, directions, batch, families)
        if persistent is None and family != "auto":
            raise ValueError(
                f"RNNPRIMS_CUDA_KERNEL: expected a kernel that has room for these weights on "
                f"{target.device_name}, found {family!r}"
            )
    # Large tiles need half the loads for each product, but must still occupy every SM.
    widest = max(map(desc.layer_input_size, range(min(desc.num_layers, 2))))
    gates = layout.input_columns
    inputs = _tiles(LARGE, rows, widest) if backward else directions * _tiles(LARGE, rows, gates)
    input_tile = LARGE if inputs >= target.cores and rows >= LARGE.rows else SMALL
    most = min(max(rows // _ROWS_PER_SPLIT, 1), _MOST_SPLITS)
    is_large = most * directions * _tiles(LARGE, gates, desc.state_size) >= 2 * target.cores
    weights_tile = LARGE if is_large else SMALL
    warps = directions * _tiles(weights_tile, gates, desc.state_size) * weights_tile.threads // 32
    splits = min(most, ceil_div(8 * target.cores, warps)) if backward else 0
    return KernelChoice(
        cell, step_tiling(sizes, desc.batch), persistent, input_tile, weights_tile, splits
    )


def configure(desc: RnnDesc, target: CudaTarget, prop_kind: str, family: str = "auto") -> CudaConf:
    """A pure function of its arguments."""
    if (rows := desc.steps * desc.batch) >= 2**31:
        raise ValueError(f"desc: expected steps * batch below 2**31 on CUDA, found {rows}")
    training, backward = prop_kind != "forward_inference", prop_kind == "backward"
    layout = lay_out_weights(desc, "cuda", training)
    n_layer, n_dir, item = desc.num_layers, desc.num_directions, layout.itemsize
    # In inference, a chunk has as many steps as have pre-activations that fit in half of L2.
    step_bytes = n_dir * max(desc.batch, 1) * sum(part.columns for part in layout.parts) * item
    chunk = max(1, desc.steps if training else min(desc.steps, target.l2_bytes // 2 // step_bytes))
    by_dtype = {
        dtype: _choose(desc, target, layout, backward, family, chunk * desc.batch, layer)
        for dtype, layer in {desc.layer_dtype(i): i for i in range(n_layer)}.items()
    }
    splits = by_dtype[desc.layer_dtype(0)].splits

    conf = init_conf(desc, target, prop_kind, "cuda", chunk)
    # The GEMMs read their rows in place.
    shapes: dict[str, tuple[int, ...]] = {"ws_cell_comp": (0,), "tiles": (0,)}
    # Every layer has states of its own, so that one launch loads or stores them all.
    if not training:
        slots = conf.regions["ws_states"].shape[2] if conf.stack_layers > 1 else 2
        shapes["ws_states"] = (n_layer, n_dir, slots, conf.mb, conf.states_ws_ld)
        shapes["ws_c_states"] = (n_layer, n_dir, 2, conf.mb, conf.c_states_ws_ld)
    diff_states = (backward * n_layer, n_dir, 2, conf.mb, conf.states_ws_ld + conf.c_states_ws_ld)
    gradient = max(len(forward_span(layout, layer * n_dir)) for layer in range(min(n_layer, 2)))

    def scratch(shape: tuple[int, ...], itemsize: int, axes: str) -> Region:
        return Region("scratchpad", 0, shape, itemsize, axes)

    regions = {name: conf.regions[name]._replace(shape=shape) for name, shape in shapes.items()} | {
        "ws_diff_states": scratch(diff_states, item, "layer, dir, slot, row, unit"),
        "row_index": scratch((2 * conf.mb + conf.n_iter,), 8, "order, lengths, first rows"),
        "diff_weights": scratch((n_dir, splits, gradient), 1, "dir, split, packed byte"),
        "counters": scratch((target.cores, COUNTER_BYTES), 1, "team, byte"),
    }
    if "int8" in by_dtype:
        row = SCALE_BYTES + round_up(max(map(desc.layer_input_size, range(n_layer))), VECTOR)
        regions["codes"] = scratch((n_dir, chunk, conf.mb, row), 1, "dir, step, row, byte")
    if desc.quantization:  # float32 copies of the caller's quantized arrays
        y_size = conf.dlc * (desc.quantization.output_dtype == "uint8")
        regions |= {
            "real_x": scratch((rows, conf.slc), item, "row, unit"),
            "real_y": scratch((rows, y_size), item, "row, unit"),
            "real_h": scratch((n_layer * n_dir, conf.mb, conf.sic), item, "cell, row, unit"),
        }
    return CudaConf(**vars(with_regions(conf, regions)), by_dtype=by_dtype)


def describe(conf: CudaConf) -> list[str]:
    target = conf.target
    lines = [f"device   {target.device_name}, {target.name}, {target.cores} SMs"]
    for dtype, kernels in conf.by_dtype.items():
        lines += _describe(conf, kernels, f"for {dtype}: " * (len(conf.by_dtype) > 1))
    return lines


def _describe(conf: CudaConf, kernels: KernelChoice, label: str) -> list[str]:
    target, tiling = conf.target, kernels.persistent
    if tiling is None:
        step = kernels.step
        recurrence = (
            f"per step, {step.rows} row(s) x {step.units} units a block, {step.lanes} lanes"
        )
    else:
        groups = tiling.groups(target, conf.n_dir, conf.mb)
        recurrence = (
            f"persistent {kernels.family}, {conf.n_dir} direction(s) x {groups} group(s) of rows x "
            f"{tiling.blocks} block(s) of {tiling.threads} threads, tiles of {tiling.rows} row(s); "
            f"a thread has {tiling.register_vectors} weight vectors in registers and "
            f"{tiling.spilled_vectors} in shared memory"
        )
    tiles = f"input {kernels.input_tile.rows}x{kernels.input_tile.columns}"
    if not conf.is_fwd:
        tile = kernels.weights_tile
        tiles += f", weights {tile.rows}x{tile.columns} in {kernels.splits} split(s)"
    return [f"kernel   {label}{recurrence}", f"tiles    {label}{tiles}"]


Kernels = KernelChoice  # the name in released pickles
