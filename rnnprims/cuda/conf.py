"""The conf for a GPU: which kernels run its recurrences and GEMMs."""

import warnings
from dataclasses import asdict, dataclass, fields, replace
from operator import attrgetter
from typing import NamedTuple

from rnnprims.conf.blocking import GemmTile, layer_tile, weight_gradient_tile
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.init import init_conf
from rnnprims.conf.layout import WeightsLayout
from rnnprims.conf.parameters import ROW_MAJOR
from rnnprims.conf.regions import with_data_bytes, with_team_bytes
from rnnprims.conf.rnn import RnnConf
from rnnprims.cuda.codegen.ptx import VECTOR
from rnnprims.cuda.kernels.formats import format_of
from rnnprims.cuda.kernels.plain import count_arrays, plain_rows
from rnnprims.cuda.phases import CellSpec, cell_spec
from rnnprims.cuda.search import is_faster, persistent_tiling, step_gemm_tile
from rnnprims.cuda.tiling import (
    CudaTarget,
    PersistentTiling,
    StepTiling,
    batch_class,
    step_tiling,
)
from rnnprims.runtime import pickling
from rnnprims.runtime.lazy import lazy

PERSISTENT = ("block", "cluster", "grid")
FAMILIES = ("auto", "step", *PERSISTENT)

# By `fpmath` and the dtype of the weights. Narrow weights are multiplied as they are.
_PRODUCTS = {
    ("tf32", "float32"): "tf32",
    ("bf16", "float32"): "bfloat16",
    ("bf16", "bfloat16"): "bfloat16",
    ("tf32", "float16"): "float16",
    ("bf16", "float16"): "float16",
}


class KernelChoice(NamedTuple):
    cell: CellSpec
    step: StepTiling
    persistent: PersistentTiling | None  # if there is one, it runs instead of the per-step kernel
    input_tile: GemmTile  # of the layer GEMM, or of the GEMM for the input's gradient
    weights_tile: GemmTile
    splits: int  # the split-K factor of the weight gradients, whose K is the rows
    products: str = ""  # the dtype of the factors, if the GEMMs run on the tensor cores
    step_tile: GemmTile | None = None  # if there is one, a step is such a GEMM
    spare: PersistentTiling | None = None  # in the place of a cluster that fails the self-check

    @property
    def family(self) -> str:
        if self.persistent is None:
            return "scan" if self.cell.is_scan else "step"
        return self.persistent.family

    def warn_of_fallback(self, fault: str, target: CudaTarget, other: str = "per-step") -> None:
        message = f"the persistent {self.family} kernel {fault} on {target.device_name}"
        warnings.warn(f"{message}; the {other} kernel runs instead", RuntimeWarning, 6)


@dataclass(frozen=True)
class CudaConf(RnnConf):
    target: CudaTarget
    by_dtype: dict[str, KernelChoice]  # by the dtype of a layer's weights
    falls_back: bool = True  # to the per-step kernel, if the driver refuses a persistent one
    family: str = "auto"  # as it was asked for
    plain_dtype: str = ""  # this and the next: see `for_one_pass`
    order: str = ""

    @property
    def packed_by_call(self) -> WeightsLayout | None:
        """What each call packs of its parameters."""
        packs = self.order and not self.kernels.cell.in_place
        return self.weights_layout.for_one_pass(not self.is_fwd) if packs else None

    @lazy
    def read_by_vectors(self) -> set[int]:
        """The parameters that must start on a vector: recurrent matrices that are read in place."""
        rows, cells = self.kernels.cell.in_place, range(self.n_layer * self.n_dir)
        arrays = [row.array for row in rows if row.name in ("iter", "projection")]
        return {cell * count_arrays(rows) + array for cell in cells for array in arrays}

    def with_kernels(self, by_dtype: dict[str, KernelChoice]) -> "CudaConf":
        tilings = (t for k in by_dtype.values() for t in (k.persistent, k.spare) if t)
        nbytes = max((t.team_bytes(self.target, self.n_dir, self.mb) for t in tilings), default=0)
        return replace(self, by_dtype=by_dtype, regions=with_team_bytes(self.regions, nbytes))

    def kernels_of(self, layer: int) -> KernelChoice:
        return self.by_dtype[self.desc.layer_dtype(layer)]

    @property
    def kernels(self) -> KernelChoice:
        """The first layer's kernels. In training, all layers have the same."""
        return self.kernels_of(0)

    @property
    def data_dtype(self) -> str:
        """The 16-bit dtype of x, y and the states, as given to `for_one_pass`; or empty. The
        descriptor's `data_dtype` is for the CPU alone."""
        return self.kernels.cell.format.data_dtype

    @property
    def narrow_products(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(k.products for k in self.by_dtype.values() if k.products))


def _choose(
    conf: RnnConf, target: CudaTarget, family: str, cell: CellSpec, products: str
) -> KernelChoice:
    desc, layout, directions = conf.desc, conf.weights_layout, conf.n_dir
    sizes, persistent, spare = cell.sizes(conf), None, None
    if layout.program.interface:  # the self-check could not shrink it, nor allow for its jumps
        products = ""
    if family in PERSISTENT and not cell.can_persist:
        raise ValueError(
            f"RNNPRIMS_CUDA_KERNEL: expected step for a cell with means, heads, dense layers in "
            f"several stages, or a first product that is absent or not of h itself; "
            f"found {family!r}"
        )
    problem = cell, sizes, target, directions, desc.batch
    step_tile = step_gemm_tile(*problem) if products else None

    def best_of(*families: str) -> PersistentTiling | None:
        batch = batch_class(desc.batch)
        found = persistent_tiling(cell, sizes, target, directions, batch, families, products)
        loses = family == "auto" and found and step_tile and is_faster(step_tile, found, *problem)
        return None if loses else found

    # A single step reads each weight only once, so keeping weights on chip would gain nothing.
    if cell.can_persist and family != "step" and (desc.steps > 1 or family != "auto"):
        persistent = best_of(*PERSISTENT) if family == "auto" else best_of(family)
        if family == "auto" and persistent and persistent.family == "cluster":
            spare = best_of("block", "grid")
        if persistent is None and family != "auto":
            raise ValueError(
                f"RNNPRIMS_CUDA_KERNEL: expected a kernel that has room for these weights on "
                f"{target.device_name}, found {family!r}"
            )
    rows, gates = conf.chunk_steps * conf.mb, layout.input_columns
    widest = max(map(desc.layer_input_size, range(min(desc.num_layers, 2))))
    input_tile = layer_tile(target, rows, *((widest, 1) if cell.backward else (gates, directions)))
    weights_tile, splits = weight_gradient_tile(desc, target, layout)
    return KernelChoice(
        cell,
        step_tiling(sizes, desc.batch),
        persistent,
        input_tile,
        weights_tile,
        splits,
        products,
        step_tile,
        spare,
    )


def configure(desc: RnnDesc, target: CudaTarget, prop_kind: str, family: str = "auto") -> CudaConf:
    """A pure function of its arguments."""
    if (rows := desc.steps * desc.batch) >= 2**31:
        raise ValueError(f"desc: expected steps * batch below 2**31 on CUDA, found {rows}")
    if desc.data_dtype:
        raise ValueError(f"data_dtype: expected None on CUDA, found {desc.data_dtype!r}")
    conf = init_conf(desc, target, prop_kind, "cuda")
    layers = {desc.layer_dtype(layer): layer for layer in range(desc.num_layers)}
    by_dtype = {
        dtype: _choose(
            conf, target, family, cell_spec(conf, layer), _PRODUCTS.get((desc.fpmath, dtype), "")
        )
        for dtype, layer in layers.items()
    }
    given = {field.name: getattr(conf, field.name) for field in fields(conf)}
    return CudaConf(**given, by_dtype={}, family=family).with_kernels(by_dtype)


def for_one_pass(
    conf: CudaConf, products: str = "", plain_dtype: str = "", data_dtype: str = "",
    order: str = ROW_MAJOR,
) -> CudaConf:  # fmt: skip
    """For parameters in this `order`, which serve a single call. A forward pass reads them in
    place, if the recurrent matrices' columns are whole vectors.

    Args:
        products: the factors to which float32 may be rounded, whatever `fpmath` says.
        plain_dtype: that of the plain weights and their gradients, if they have 16 bits.
        data_dtype: likewise for the data, as `kernels.formats` defines them. It must equal
            `products`, and the direction must not be "bi_sum".
    """
    layout, cell = conf.weights_layout, conf.kernels.cell
    if layout.is_narrow:
        return conf
    form = format_of(layout.dtype, plain_dtype, data_dtype=data_dtype)
    products, size = products or conf.kernels.products, form.weight_bytes
    is_whole = all(m.k * size % VECTOR == 0 and not m.head for m in layout.cells[0].stages)
    cell = replace(cell, format=format_of(layout.dtype, data_dtype=data_dtype))
    has_gates = not (conf.desc.skip_input or layout.program.interface)
    if conf.is_fwd and is_whole and plain_dtype in ("", products) and has_gates:
        # The kernel then also depends on which plain row each vector is.
        listings = *cell.listings, repr(layout.program.vector_rows)
        cell = replace(cell, listings=listings, format=form, in_place=plain_rows(layout, order))
    by_dtype = {layout.dtype: _choose(conf, conf.target, conf.family, cell, products)}
    regions = with_data_bytes(conf.regions, form.data_bytes)
    return replace(conf, plain_dtype=plain_dtype, order=order, regions=regions).with_kernels(
        by_dtype
    )


def describe(conf: CudaConf) -> list[str]:
    target = conf.target
    lines = [f"device   {target.device_name}, {target.name}, {target.cores} SMs"]
    for dtype, kernels in conf.by_dtype.items():
        lines += _describe(conf, kernels, f"for {dtype}: " * (len(conf.by_dtype) > 1))
    return lines


def _describe(conf: CudaConf, kernels: KernelChoice, label: str) -> list[str]:
    target, tiling = conf.target, kernels.persistent
    if kernels.cell.is_scan:
        recurrence = "scan, with no recurrent product"
    elif tiling is None and (tile := kernels.step_tile):
        recurrence = f"per step, a GEMM in tiles of {tile.rows}x{tile.columns} on the tensor cores"
    elif tiling is None:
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
        recurrence += "; on the tensor cores" * bool(tiling.products)
    recurrence += "; postgemms by rows" * any(phase.by_rows for phase in kernels.cell.phases)
    tiles = f"input {kernels.input_tile.rows}x{kernels.input_tile.columns}"
    if not conf.is_fwd:
        tile = kernels.weights_tile
        tiles += f", weights {tile.rows}x{tile.columns} in {kernels.splits} split(s)"
    tiles += "; on the tensor cores" * bool(kernels.products)
    return [f"kernel   {label}{recurrence}", f"tiles    {label}{tiles}"]


_ARGUMENTS = attrgetter("desc", "target", "prop_kind", "family")
pickling.register("cuda conf", CudaConf, _ARGUMENTS, configure)
pickling.register("cuda target", CudaTarget, lambda t: [asdict(t)], lambda f: CudaTarget(**f))
Kernels = KernelChoice  # the name in released pickles
