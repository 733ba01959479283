"""`RnnConf`: leading dimensions, gate layout and memory map, from a descriptor and a target.

The executors have no layout of their own. Field names follow mkl-dnn's `rnn_conf_t`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from rnnprims.cells.program import Program
from rnnprims.conf.desc import RnnDesc, has_integer_weights, programs_of
from rnnprims.conf.layout import WeightsLayout, round_up
from rnnprims.conf.target import LINE, Target
from rnnprims.runtime import options

PAGE = 4096
PROP_KINDS = ("forward_inference", "forward_training", "backward")


def get_good_ld(dim: int, elem_bytes: int) -> int:
    """A leading dimension of whole cache lines that is no multiple of 256 elements, so that the
    rows of a tile do not all fall in the same cache sets."""
    quantum = LINE // options.integer("elem_bytes", elem_bytes, 1, LINE)
    ld = round_up(options.integer("dim", dim, 0, 2**63 - 1), quantum)
    return ld + quantum if ld % 256 == 0 else ld


def has_bf16_products(desc: RnnDesc, target: Target) -> bool:
    """Float32 weights are rounded for them, unless other layers have narrow weights."""
    fits = "bfloat16" in desc.weights_dtype if desc.weights_dtype else desc.dtype == "float32"
    return desc.fpmath == "bf16" and fits and bool(target.bf16_dot)


class Region(NamedTuple):
    """A C-ordered array in the workspace or the scratchpad, at a page-aligned byte offset."""

    space: str  # "workspace" or "scratchpad"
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
    is_fwd: bool
    is_training: bool

    n_layer: int
    n_iter: int  # T
    n_dir: int
    n_states: int
    mb: int  # minibatch, N
    slc: int  # source layer channels, C
    sic: int  # source iteration channels: the width of h
    dic: int  # destination iteration channels, H
    dlc: int  # destination layer channels: the width of y

    gates_ws_ld: int  # the gate row
    diff_gates_ws_ld: int
    states_ws_ld: int  # h
    c_states_ws_ld: int  # all other states of a row, side by side
    layer_ws_ld: int  # a layer's output
    input_ws_ld: int  # a layer's input, gathered for its GEMM

    chunk_steps: int  # steps that share one layer GEMM
    merge_gemm_layer: bool
    stack_layers: int  # layers that a chunk of time passes through before the next chunk starts
    regions: dict[str, Region]

    # The rest of mkl-dnn's fields follow from those.
    exec_dir = property(lambda self: self.desc.direction)
    use_workspace = property(lambda self: self.is_training)
    workspace_size = property(lambda self: self._end("workspace"))
    scratchpad_size = property(lambda self: self._end("scratchpad"))
    merge_gemm_iter = property(lambda self: not self.is_fwd)  # for the weights' gradient
    is_lbr = property(lambda self: self.weights_layout.program.find_part("recurrent") is not None)
    n_gates = property(lambda self: self.weights_layout.program.n_gates)
    n_bias = property(lambda self: self.weights_layout.program.n_bias)
    gates_ld = property(lambda self: self.n_gates * self.dic)
    gates_nld = states_nld = property(lambda self: self.mb)
    # The gates in each GEMM, and its packed bytes in the first cell; then the bytes in all cells.
    parts_weights_layer = property(lambda self: (self.n_gates,))
    parts_weights_iter = property(lambda self: tuple(gates for gates, _ in self._iter_gemms(1)))
    parts_bias = property(lambda self: (self.n_bias,))
    n_parts_weights_layer = n_parts_bias = property(lambda self: 1)
    n_parts_weights_iter = property(lambda self: len(self.parts_weights_iter))
    part_weights_layer_pack_size = property(lambda self: (self._layer_bytes()[0],))
    part_weights_iter_pack_size = property(lambda self: tuple(n for _, n in self._iter_gemms(1)))
    weights_layer_pack_size = property(lambda self: sum(self._layer_bytes()))
    weights_iter_pack_size = property(lambda self: sum(n for _, n in self._iter_gemms(None)))
    # In an int8 panel, the bytes before its columns' sums: oneDNN's compensation.
    weights_layer_comp_offset = weights_iter_comp_offset = property(lambda self: LINE)

    def _layer_bytes(self) -> list[int]:
        return [cell.layer.size if cell.layer else 0 for cell in self.weights_layout.cells]

    def _iter_gemms(self, cells: int | None) -> list[tuple[int, int]]:
        layout = self.weights_layout
        slots = list(map(layout.program.weights_of, layout.program.stages))
        gemms = (pair for c in layout.cells[:cells] for pair in zip(slots, c.stages, strict=True))
        return [(len(gates), matrix.size) for gates, matrix in gemms if "iter" in dict(gates)]

    @property
    def programs(self) -> tuple[Program, ...]:
        """The traced cell of each direction."""
        return programs_of(self.desc, self.is_training)

    def _end(self, space: str) -> int:
        ends = (r.offset + r.size for r in self.regions.values() if r.space == space)
        return max(ends, default=0)

    @property
    def dt_conf(self) -> str:
        if self.desc.quantization:
            return self.desc.quantization.config
        if self.desc.weights_dtype or self.desc.data_dtype:
            weights = dict.fromkeys(self.desc.weights_dtype or [self.desc.dtype])
            return "_".join(["bf16" if self.desc.data_dtype else "f32", *weights])
        return self.desc.dtype.replace("float", "all_f")

    @property
    def has_bf16_products(self) -> bool:
        return has_bf16_products(self.desc, self.target)

    @property
    def narrow_products(self) -> tuple[str, ...]:
        """The dtypes to which `fpmath` has some GEMM round its factors."""
        return ("bfloat16",) * self.has_bf16_products

    @property
    def converts_operands(self) -> bool:
        """Whether some GEMM needs its A in another type."""
        return has_integer_weights(self.desc) or self.has_bf16_products

    @property
    def problem(self) -> str:
        """The sizes in benchdnn's notation."""
        return f"l{self.n_layer}t{self.n_iter}mb{self.mb}sic{self.sic}slc{self.slc}dhc{self.dic}"

    @property
    def workspace_bytes(self) -> int:
        """Of a buffer for the workspace: any address will do, and it starts with a stamp."""
        return self.workspace_size + LINE + PAGE if self.is_training else 0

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
    def layer_width(self) -> int:
        """Of a sequence between two layers."""
        return self.dlc if self.desc.merge == "each_layer" else self.n_dir * self.sic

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
