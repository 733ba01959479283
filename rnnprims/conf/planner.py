"""Writes a conf out as a `Plan`, which names its kernels for the engine to link."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from rnnprims.cells import dropout
from rnnprims.conf import blocking, plan
from rnnprims.conf.desc import INTEGER_DTYPES
from rnnprims.conf.layout import PackedMatrix, PartLayout, axes_of, ceil_div
from rnnprims.conf.regions import has_backward_aliases
from rnnprims.conf.rnn import Region, RnnConf
from rnnprims.conf.target import LINE, Target
from rnnprims.runtime.records import NULL, Symbol


def plan_of(conf: RnnConf) -> plan.Plan:
    desc, layout, regions = conf.desc, conf.weights_layout, conf.regions
    item, diff_gates, caller = layout.itemsize, regions["diff_gates"], _caller_types(conf)
    widest = max(conf.input_ws_ld, conf.states_ws_ld, conf.gates_ws_ld, conf.dlc)
    tile = PackedMatrix(0, 0, 0, blocking.GRADIENT_PANEL_BYTES, layout.cells[0].stages[0].dtype)
    on_amx = layout.rounds and conf.target.has_amx
    round_gates = Symbol("quantize", "pair_columns" if on_amx else "pair_lines")
    return plan.Plan(
        cells=tuple(_cell(conf, *divmod(i, conf.n_dir)) for i in range(len(layout.cells))),
        n_layers=conf.n_layer,
        n_directions=conf.n_dir,
        n_stages=len(layout.program.stages),
        n_states=conf.n_states,
        itemsize=item,
        state_size=conf.sic,
        hidden_size=conf.dic,
        hidden_bytes=layout.parts[0].blocks * LINE,
        layer_width=conf.layer_width,
        batch_first=desc.batch_first,
        training=conf.is_training,
        chunk_steps=conf.chunk_steps,
        merge_gemm_layer=conf.merge_gemm_layer,
        may_fuse_layer_gemm=len(layout.program.recurrent_gates) == conf.n_gates,
        stack_layers=conf.stack_layers,
        l1_budget=conf.target.l1_bytes // 2,
        weights_start=layout.start,
        part_offsets=np.array([part.offset * item for part in layout.parts], np.int64),
        attention=_offset(conf, layout.program.find_part("attention")),
        x=_offset(conf, layout.program.find_part("x")),
        keys=_offset(conf, layout.program.find_part("keys")),
        gates_stride=conf.gates_ws_ld * item,
        gathered_stride=conf.input_ws_ld * item,
        temporaries_stride=regions["temporaries"].stride(2),
        sorted_rows=regions["sorted_rows"].offset,
        h=_ring(regions["ws_states"]),
        c=_ring(regions["ws_c_states"]),
        layers=_layer_buffers(regions["ws_grid_comp"]),
        dropout_threshold=dropout.threshold(desc.dropout) if conf.is_training else 0,
        dropout_scale=_reals(conf, [dropout.scale(desc.dropout)]),
        caller=caller,
        zeros=np.zeros(0 if caller is NULL and conf.is_fwd else widest, desc.dtype),
        store_row=Symbol("rows", "store", desc.dtype),
        add_row=Symbol("rows", "add", desc.dtype),
        dropout_row=Symbol("rows", "dropout", desc.dtype),
        diff_gates=diff_gates.offset,
        diff_gates_alias=regions["ws_gates"].offset if has_backward_aliases(conf) else -1,
        diff_gates_stride=diff_gates.stride(1),
        diff_gates_layer_stride=diff_gates.size,
        diff_vectors=regions["diff_vectors"].offset,
        diff_vectors_stride=regions["diff_vectors"].stride(2),
        diff_states=_ring(regions["ws_diff_states"], 2),  # the third slot is for the output's
        diff_layers=_layer_buffers(regions["diff_layers"]),
        tiles=regions["tiles"].offset,
        tiles_stride=regions["tiles"].stride(0),
        pair_lines=Symbol("quantize", "pair_lines") if layout.rounds else NULL,
        round_gates=round_gates if layout.rounds else NULL,
        tile_a_stride=blocking.GRADIENT_ROW_BYTES if on_amx else item,
        tile_gemm=NULL if conf.is_fwd else _gemm(conf, tile, a_is_transposed=True),
    )


def _reals(conf: RnnConf, numbers: Sequence[float]) -> np.ndarray:
    with np.errstate(over="ignore"):  # a clip value beyond float32 becomes no clipping
        return np.array(numbers, conf.desc.dtype)


def _offset(conf: RnnConf, part: int | None) -> int:
    layout = conf.weights_layout
    return plan.FROM_H if part is None else layout.parts[part].offset * layout.itemsize


def _ring(states: Region, slots: int = 0) -> plan.Ring:
    mask = -1 if states.space == "workspace" else (slots or states.shape[2]) - 1
    return plan.Ring(mask=mask, slot_stride=states.stride(2), row_stride=states.stride(3))


def _layer_buffers(region: Region) -> plan.LayerBuffers:
    layer, step, row = map(region.stride, range(3))
    return plan.LayerBuffers(
        offset=region.offset, count=region.shape[0], stride=layer, step_stride=step, row_stride=row
    )


def _caller_types(conf: RnnConf) -> plan.CallerTypes:
    if conf.desc.data_dtype:
        widen, narrow, add = (
            Symbol("quantize", name) for name in ("widen", "narrow", "narrow_add")
        )
        if not conf.is_fwd:
            return plan.CallerTypes(read_x=widen)
        return plan.CallerTypes(
            read_x=widen, read_h=widen, write_h=narrow, write_y=narrow, add_y=add
        )
    if (scheme := conf.desc.quantization) is None:
        return NULL
    h_is_u8, y_is_u8 = scheme.state_dtype == "uint8", scheme.output_dtype == "uint8"
    return plan.CallerTypes(
        scheme=_reals(conf, [scheme.data_scale, scheme.data_shift]),
        read_h=Symbol("quantize", "decode" if h_is_u8 else "snap"),
        write_h=Symbol("quantize", "encode") if h_is_u8 else NULL,
        write_y=Symbol("quantize", "encode") if y_is_u8 else NULL,
        add_y=Symbol("quantize", "encode_add") if y_is_u8 else NULL,
    )


def _gemm(
    conf: RnnConf, b: PackedMatrix, reads_x: bool = False, a_is_transposed: bool = False
) -> plan.Gemm:
    target, convert, product = conf.target, NULL, b.in_place or b.dtype
    if conf.desc.quantization:
        convert = Symbol("quantize", "quantize_u8" if reads_x else "quantize_fixed")
    elif b.dtype in INTEGER_DTYPES:
        convert = Symbol("quantize", f"quantize_{b.dtype}")
    elif b.dtype == "bfloat16" and conf.has_bf16_products:
        a_is_bfloat16 = reads_x and conf.desc.data_dtype
        convert = Symbol("quantize", "copy_bfloat16" if a_is_bfloat16 else "to_bfloat16")
        product = "pairs"
    windows, k = _windows(conf, b, product) if b.head else (NULL, b.k)
    kc, kernels = blocking.kc(target, b), _micro_kernels(target, b, product, a_is_transposed)
    return plan.Gemm(
        b=b.offset,
        k=k,
        panels=b.panels,
        panel_bytes=b.panel_bytes,
        kernels=kernels,
        mr=len(kernels),
        mc=blocking.mc(target, b.k * conf.weights_layout.itemsize),
        nc=blocking.nc(target, b),
        kc=kc,
        kc_a_bytes=kc * _a_itemsize(conf, b, product),
        kc_b_bytes=kc * b.row_bytes,
        convert=convert if b.k else NULL,
        windows=windows,
    )


def _micro_kernels(
    target: Target, b: PackedMatrix, product: str, a_is_transposed: bool
) -> tuple[plan.MicroKernel, ...]:
    """For 1 to MR rows."""
    on_amx = blocking.rows_on_amx(target, b, product == "pairs")
    vectors = [
        plan.MicroKernel(function=Symbol("gemm", f"gemm_{mr}", (product, a_is_transposed)), nr=nr)
        for mr, nr in enumerate(target.tiles[: on_amx.start - 1 if on_amx else None], start=1)
    ]
    nr = blocking.amx_panels(target, b) if on_amx else 0
    tiles = [
        plan.MicroKernel(function=Symbol("amx", f"gemm_{mr}", product), nr=nr) for mr in on_amx
    ]
    return *vectors, *tiles


def _a_itemsize(conf: RnnConf, b: PackedMatrix, product: str) -> int:
    """Of A as the kernels take it. A dot product takes a group of k from four bytes."""
    return 4 // b.group if product in ("pairs", *INTEGER_DTYPES) else conf.weights_layout.itemsize


def _windows(conf: RnnConf, b: PackedMatrix, product: str) -> tuple[tuple[plan.Window, ...], int]:
    """The window of each panel, and the K that they span together. Forward, a block of units has a
    panel for each slot. Backward it has one panel, and the slots multiply its K."""
    layout, block = conf.weights_layout, conf.weights_layout.block
    a_itemsize = _a_itemsize(conf, b, product)
    widest = max(last - first for first, last in layout.windows)
    k_slots, panel_slots = ceil_div(b.k, widest * block), b.panels // len(layout.windows)
    windows: list[plan.Window] = []
    for (first, last), run in itertools.groupby(layout.windows):
        end = min(last * block, conf.dic) if conf.is_fwd else last * block
        panel, panels = len(windows), len(list(run)) * panel_slots
        window = plan.Window(
            first_panel=panel, last_panel=panel + panels,
            a_offset=first * block * k_slots * a_itemsize, k=(end - first * block) * k_slots,
        )  # fmt: skip
        windows += [window] * panels
    return tuple(windows), end * k_slots


def _input_parts(conf: RnnConf) -> dict[tuple[int, ...], plan.InputPart]:
    """By their gates."""
    block = conf.weights_layout.block
    return {
        part.gates: plan.InputPart(panel=offset // block, slots=part.slots, blocks=blocks)
        for part, offset, _, blocks, _ in conf.weights_layout.parts
        if part.kind == "input"
    }


def _cell(conf: RnnConf, layer: int, direction: int) -> plan.CellPlan:
    layout, regions, program = conf.weights_layout, conf.regions, conf.programs[direction]
    packed, wiring = layout.cells[layer * conf.n_dir + direction], conf.wiring(layer, direction)
    matrix = packed.layer if conf.is_fwd else packed.layer_t
    skipped = PackedMatrix(0, 0, layout.input_columns // layout.block, 0, layout.dtype)
    inputs, sums = _input_parts(conf).values(), regions["diff_vectors"]
    weight_gemms = () if conf.is_fwd else tuple(_weight_gemms(conf, layer, direction))

    def by_cell(name: str) -> int:
        region = regions[name]
        start = region.offset + layer % max(region.shape[0], 1) * region.stride(0)
        return start + direction * region.stride(1)

    def by_direction(name: str) -> int:
        return regions[name].offset + direction * regions[name].stride(0)

    return plan.CellPlan(
        layer_gemm=_gemm(conf, matrix or skipped, reads_x=layer == 0 and conf.is_fwd),
        inputs=tuple(inputs),
        n_inputs=len(inputs),
        stages=tuple(_stages(conf, layer, direction)),
        bias=packed.bias,
        vectors=packed.vectors,
        scalars=_reals(conf, program.scalars),
        reverse=conf.is_reverse(direction),
        input_size=conf.desc.layer_input_size(layer),
        **wiring._asdict(),
        gates=by_cell("ws_gates"),
        h=by_cell("ws_states"),
        c=by_cell("ws_c_states"),
        gathered=by_direction("ws_cell_comp"),
        converted=by_cell("codes"),
        reset_h=by_cell("reset_states"),
        temporaries=by_cell("temporaries"),
        diff_states=by_cell("ws_diff_states"),
        row_index=by_direction("row_index"),
        diff_gates=direction * regions["diff_gates"].stride(0),
        vector_sums=layer * sums.stride(0) + direction * sums.stride(1),
        vector_run=conf.n_layer * sums.stride(0) + direction * sums.stride(1),
        weight_gemms=weight_gemms,
        n_weight_gemms=len(weight_gemms),
        reads_h=program.reads_h,
    )


def _stages(conf: RnnConf, layer: int, direction: int) -> Iterator[plan.StagePlan]:
    layout, program = conf.weights_layout, conf.programs[direction]
    packed = layout.cells[layer * conf.n_dir + direction]
    for index, stage in enumerate(program.stages):
        target, matrix = layout.parts[program.width_part(stage)], packed.stages[index]
        block_bytes = target.part.slots * max(matrix.panel_bytes, LINE)
        yield plan.StagePlan(
            gemm=_gemm(conf, matrix if conf.is_fwd else packed.stages_t[index]),
            postgemm=Symbol("cell", f"stage_{index}", (program, layout.dtype, not conf.is_fwd)),
            has_means=stage.has_means,
            operand=_offset(conf, stage.operand),
            target=_offset(conf, stage.target),
            adds_to_layer_gemm=target.part.kind == "input",
            slots=target.part.slots,
            units=target.units,
            blocks=target.blocks,
            inputs=_input_parts(conf).get(target.part.gates, NULL),
            fused_blocks=blocking.fused_blocks(conf.target, block_bytes),
        )


def _weight_gemms(conf: RnnConf, layer: int, direction: int) -> Iterator[plan.WeightGemm]:
    """Gradient arrays are numbered through all cells, each cell's in its plain weights' order."""
    layout, cell = conf.weights_layout, layer * conf.n_dir + direction
    shapes, first = dict(layout.shapes[cell]), sum(map(len, layout.shapes[:cell]))

    def destination(name: str, gate: int | None) -> plan.Destination:
        if gate is None:
            return plan.Destination()
        array, (k, gates, units) = first + [*shapes].index(name), axes_of(name, len(shapes[name]))
        return plan.Destination(array=array, gate=gate, k_axis=k, gate_axis=gates, unit_axis=units)

    def gemm(
        source: int, width: int, part: PartLayout, slots: Iterable, heads: int = 1
    ) -> plan.WeightGemm:
        is_summed = part.part.kind == "vectors"
        return plan.WeightGemm(
            source=source,
            width=width,
            heads=heads,
            part=plan.IN_VECTOR_SUMS if is_summed else part.offset * layout.itemsize,
            slots=part.part.slots,
            units=part.units,
            destinations=tuple(destination(*slot) for slot in slots),
        )

    for stage, matrix in zip(layout.program.stages, layout.cells[cell].stages, strict=True):
        if stage.target is not None:
            source, slots = _offset(conf, stage.operand), layout.program.weights_of(stage)
            part, heads = layout.parts[stage.target], layout.program.heads
            yield gemm(source, matrix.head or matrix.k, part, slots, heads)
    for part in layout.parts:
        if part.part.kind == "input" and "layer" in shapes:
            slots = [("layer", gate) for gate in part.part.gates]
            yield gemm(plan.FROM_INPUT, shapes["layer"][0], part, slots)
        if "bias" in shapes and any(row is not None for row in part.part.biases):
            yield gemm(plan.FROM_ONES, 1, part, (("bias", row) for row in part.part.biases))
        if part.part.kind == "vectors":
            yield gemm(plan.FROM_ONES, 1, part, layout.program.vector_rows)
