"""`RnnConf`: leading dimensions, gate layout and memory map, from a descriptor and a target.

The executors have no layout of their own. Field names follow mkl-dnn's `rnn_conf_t`.
"""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from rnnprims.cells.program import Interface, Program
from rnnprims.conf import blocking
from rnnprims.conf.desc import RnnDesc, has_integer_weights, interface_of, programs_of
from rnnprims.conf.extents import PAGE, Extents, Limits, set_extents
from rnnprims.conf.layout import WeightsLayout, round_up
from rnnprims.conf.target import INSTRUCTION_SETS, LINE, Target
from rnnprims.runtime import options
from rnnprims.runtime.lazy import lazy
from rnnprims.runtime.records import blank

PROP_KINDS = ("forward_inference", "forward_training", "backward")


def get_good_ld(dim: int, elem_bytes: int) -> int:
    """A leading dimension of whole cache lines that is no multiple of 256 elements, so that the
    rows of a tile do not all fall in the same cache sets. It is in elements, for rows of `dim`
    elements of `elem_bytes` each."""
    quantum = LINE // options.integer("elem_bytes", elem_bytes, 1, LINE)
    ld = round_up(options.integer("dim", dim, 0, 2**63 - 1), quantum)
    return ld + quantum if ld % 256 == 0 else ld


def frame_offsets(conf: "RnnConf") -> tuple[int, ...]:
    """The first byte of each part in the gate row, of each state but h, and of each vector."""
    layout = conf.weights_layout
    starts = [part.offset for part in layout.parts] + state_offsets(conf.interface, layout.block)
    return *(start * layout.itemsize for start in starts[:-1]), *layout.vector_offsets


def state_offsets(interface: Interface, block: int) -> list[int]:
    """In a row of `ws_c_states`, the element at which each state but h starts, and the end."""
    return [*accumulate((round_up(link.width, block) for link in interface.states[1:]), initial=0)]


def has_bf16_products(desc: RnnDesc, target: Target) -> bool:
    """Whether some GEMM multiplies in bfloat16. In a float32 network all do. In one with narrow
    weights, only the layers whose weights are bfloat16 do."""
    fits = "bfloat16" in desc.weights_dtype if desc.weights_dtype else desc.dtype == "float32"
    return desc.fpmath == "bf16" and fits and bool(target.bf16_dot)


def can_use_amx(desc: RnnDesc) -> bool:
    has_int8 = "int8" in (desc.weights_dtype or ())
    return has_int8 or has_bf16_products(desc, INSTRUCTION_SETS["avx512_amx"])


class Region(NamedTuple):
    """A C-ordered array in the workspace or the scratchpad, at a page-aligned byte offset.

    For any T and N it is `outer` arrays, each of `extent` rows of `width` elements.
    """

    space: str  # "workspace" or "scratchpad"
    offset: int
    shape: tuple[int, ...]
    itemsize: int
    axes: str
    outer: tuple[int, ...] = ()
    extent: str = "one"  # a field of `Extents`
    width: int = 0

    @property
    def row_bytes(self) -> int:
        return self.width * self.itemsize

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
    """Everything that is decided before a kernel runs. `PrimitiveDesc.conf` gives one.

    The names follow mkl-dnn's `rnn_conf_t`. Leading dimensions (`ld`) are in elements, and sizes
    and offsets in bytes. Each region `ws_x` also answers to `ws_x_offset` and `ws_x_size`.

    Attributes:
        desc, target, weights_layout: the problem, the machine, and how the weights are packed.
        prop_kind, is_fwd, is_training, use_workspace: the pass. The last two hold in backward too.
        exec_dir: the descriptor's direction.
        n_layer, n_dir, n_iter, mb: L, D, and the largest T and N.
        slc, sic, dic, dlc: the widths C, S and H, and that of y.
        n_gates, n_states, n_bias: the cell's gates and states, and the rows of its bias.
        is_lbr: a recurrent product is kept apart from x W, as in a linear-before-reset GRU.
        gates_ws_ld, diff_gates_ws_ld: of the gate row, and of its gradient.
        states_ws_ld, c_states_ws_ld: of h, and of all other states of a row side by side.
        layer_ws_ld, input_ws_ld: of a layer's output, and of its input as gathered for its GEMM.
        gates_ld, gates_nld, states_nld: G * H, N and N.
        chunk_steps: the steps that share one layer GEMM.
        merge_gemm_layer, merge_gemm_iter: whether a layer GEMM spans steps, and whether the
            gradient of the recurrent weights does.
        stack_layers: the layers that a chunk of time passes through before the next one starts.
        regions: the memory map, with the `space`, `offset`, `shape` and `size` of each by name.
        workspace_size, scratchpad_size: where the last region of each ends.
        parts_weights_layer, parts_weights_iter, parts_bias: the gates in each GEMM.
        n_parts_weights_layer, n_parts_weights_iter, n_parts_bias: the lengths of those.
        part_weights_layer_pack_size, part_weights_iter_pack_size: each GEMM's packed bytes, in the
            first layer and direction.
        weights_layer_pack_size, weights_iter_pack_size: the packed bytes of all layers.
        weights_layer_comp_offset, weights_iter_comp_offset: where an int8 panel has the sums of
            its columns, oneDNN's compensation.
    """

    desc: RnnDesc
    target: Target
    weights_layout: WeightsLayout
    is_fwd: bool
    is_training: bool

    n_layer: int
    n_iter: int
    n_dir: int
    n_states: int
    mb: int
    slc: int
    sic: int
    dic: int
    dlc: int

    gates_ws_ld: int
    diff_gates_ws_ld: int
    states_ws_ld: int
    c_states_ws_ld: int
    layer_ws_ld: int
    input_ws_ld: int

    stack_layers: int
    regions: dict[str, Region]

    # The rest of mkl-dnn's fields follow from those.
    exec_dir = property(lambda self: self.desc.direction)
    use_workspace = property(lambda self: self.is_training)
    workspace_size = property(lambda self: self._end("workspace"))
    scratchpad_size = property(lambda self: self._end("scratchpad"))
    chunk_steps = property(lambda self: self.extents.chunk_steps)
    merge_gemm_layer = property(lambda self: not self.is_fwd or self.chunk_steps > 1)
    prop_kind = property(lambda self: PROP_KINDS[self.is_training + (not self.is_fwd)])
    merge_gemm_iter = property(lambda self: not self.is_fwd)
    is_lbr = property(lambda self: self.weights_layout.program.find_part("recurrent") is not None)
    n_gates = property(lambda self: self.weights_layout.program.n_gates)
    n_bias = property(lambda self: self.weights_layout.program.n_bias)
    gates_ld = property(lambda self: self.n_gates * self.dic)
    gates_nld = states_nld = property(lambda self: self.mb)
    parts_weights_layer = property(lambda self: (self.n_gates,))
    parts_weights_iter = property(lambda self: tuple(gates for gates, _ in self._iter_gemms(1)))
    parts_bias = property(lambda self: (self.n_bias,))
    n_parts_weights_layer = n_parts_bias = property(lambda self: 1)
    n_parts_weights_iter = property(lambda self: len(self.parts_weights_iter))
    part_weights_layer_pack_size = property(lambda self: (self._layer_bytes()[0],))
    part_weights_iter_pack_size = property(lambda self: tuple(n for _, n in self._iter_gemms(1)))
    weights_layer_pack_size = property(lambda self: sum(self._layer_bytes()))
    weights_iter_pack_size = property(lambda self: sum(n for _, n in self._iter_gemms(None)))
    weights_layer_comp_offset = weights_iter_comp_offset = property(lambda self: LINE)

    def _layer_bytes(self) -> list[int]:
        return [cell.layer.size if cell.layer else 0 for cell in self.weights_layout.cells]

    def _iter_gemms(self, cells: int | None) -> list[tuple[int, int]]:
        layout = self.weights_layout
        slots = list(map(layout.program.weights_of, layout.program.stages))
        gemms = (pair for c in layout.cells[:cells] for pair in zip(slots, c.stages, strict=True))
        return [
            (len(gates), matrix.size)
            for gates, matrix in gemms
            if gates and gates[0].name != "projection"
        ]

    @property
    def programs(self) -> tuple[Program, ...]:
        """The traced cell of each direction."""
        return programs_of(self.desc, self.is_training)

    @property
    def limits(self) -> Limits:
        """What decides the regions' extents in a call of any size."""
        layout, converts = self.weights_layout, self.converts_operands
        return blocking.limits(
            self.desc, layout, self.target, self.gates_ws_ld * layout.itemsize, converts
        )

    @lazy
    def extents(self) -> Extents:
        """Those of the largest call."""
        extents = blank(Extents)
        set_extents(extents, self.limits, self.n_iter, self.mb, self.n_iter * self.mb)
        return extents

    @lazy
    def interface(self) -> Interface:
        """How the program meets a call's arrays."""
        return interface_of(self.desc, self.weights_layout.program)

    def _end(self, space: str) -> int:
        ends = (r.offset + r.size for r in self.regions.values() if r.space == space)
        return max(ends, default=0)

    @property
    def dt_conf(self) -> str:
        """The dtypes in one word, such as "all_f32" or "f32_int8"."""
        if self.desc.quantization:
            return self.desc.quantization.config
        if self.desc.weights_dtype or self.desc.data_dtype:
            weights = dict.fromkeys(self.desc.weights_dtype or [self.desc.dtype])
            wider = [f"input_{dtype}" for dtype in self.weights_layout.input_dtypes[:1]]
            return "_".join(["bf16" if self.desc.data_dtype else "f32", *weights, *wider])
        return self.desc.dtype.replace("float", "all_f")

    @property
    def has_bf16_products(self) -> bool:
        """Whether a CPU multiplies in bfloat16, as `fpmath` may allow."""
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
        """The size of a buffer for the workspace, at any address. It starts with a stamp."""
        return self.workspace_size + LINE + PAGE if self.is_training else 0

    @property
    def scratchpad_bytes(self) -> int:
        """The size of a buffer for the scratchpad, at any address."""
        return self.scratchpad_size + PAGE

    def __getattr__(self, name: str) -> int:
        region, _, quantity = name.rpartition("_")
        if quantity in ("offset", "size") and region in vars(self).get("regions", ()):
            return getattr(self.regions[region], quantity)
        raise AttributeError(f"RnnConf has no field {name!r}")

    @property
    def layer_width(self) -> int:
        """The width of a sequence between two layers."""
        return self.dlc if self.desc.merge == "each_layer" else self.n_dir * self.desc._y_size

    def wiring(self, layer: int, direction: int) -> Wiring:
        """The columns at which this layer and direction reads its input and writes its output."""
        separate = self.desc.merge == "last_layer"
        sums = self.exec_dir == "bi_sum" and (layer == self.n_layer - 1 or not separate)
        column = direction * self.desc._y_size
        return Wiring(
            input_column=column if separate and layer > 0 else 0,
            output_column=0 if sums else column,
            adds_output=sums and direction == 1,
        )

    def is_reverse(self, direction: int) -> bool:
        """Whether this direction, 0 or 1, runs from the last step to the first."""
        return direction == 1 or self.exec_dir == "r2l"
