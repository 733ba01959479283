"""Writes a conf out as a `Plan`, which names its kernels for the engine to link."""

import collections
import itertools
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

import numpy as np

from rnnprims.cells import dropout
from rnnprims.cells.expr import has_reduction
from rnnprims.cells.program import Link, Origin, Place
from rnnprims.conf import blocking, plan, small
from rnnprims.conf.desc import INTEGER_DTYPES
from rnnprims.conf.extents import EXTENT
from rnnprims.conf.layout import (
    BY_COLUMNS,
    PackedMatrix,
    PartLayout,
    WeightsLayout,
    ceil_div,
    is_matrix,
    lay_out_weights,
)
from rnnprims.conf.parameters import PLAIN, Parameters, Source, parameters_of
from rnnprims.conf.rnn import RnnConf, frame_offsets, state_offsets
from rnnprims.conf.target import LINE, Target
from rnnprims.runtime.records import NULL, Symbol, blank


def plan_of(conf: RnnConf, order: str = "") -> plan.Plan:
    """With an `order` of parameters, each call packs those. Their matrices must then have k as the
    last axis in memory, since a short call reads them where they lie."""
    layout = conf.weights_layout
    whole = _plan(conf, order)
    is_plain = layout.cells[0].stages[0].dtype == "float32" and not layout.is_narrow
    if order and is_plain and layout.program.heads == 1 and not layout.program.interface:
        in_place = lay_out_weights(conf.desc, layout.engine, layout.training, in_place=True)
        whole.short_mr = len(conf.target.tiles)
        whole.short = _plan(replace(conf, weights_layout=in_place), order)
    return whole


def packing_plan(
    layout: WeightsLayout,
    order: str = PLAIN,
    only: Container[tuple[int, str]] = (),
    **others: object,
) -> plan.Plan:
    """Without `others`, a plan that does nothing else. One that packs `only` some weights, named
    with their cells, still clears all biases first."""
    rows = {f"{name}_row": Symbol("rows", name, layout.dtype) for name in ("store", "add")}
    return blank(
        plan.Plan, share=Symbol("executor", "share"), itemsize=layout.itemsize,
        packer=_packer(layout, parameters_of(layout, order), only) if order else NULL,
        pair_lines=Symbol("quantize", "pair_lines") if layout.rounds else NULL, **rows, **others,
    )  # fmt: skip


def _plan(conf: RnnConf, order: str) -> plan.Plan:
    desc, layout, regions = conf.desc, conf.weights_layout, conf.regions
    interface, c_offsets = conf.interface, state_offsets(conf.interface, layout.block)
    item, caller = layout.itemsize, _caller_types(conf)
    parameters = parameters_of(layout, order or PLAIN)
    widths = [max(shape) for _, shape in interface.weights]
    widest = max(conf.input_ws_ld, conf.states_ws_ld, conf.gates_ws_ld, conf.dlc, *widths)
    tile = PackedMatrix(0, 0, 0, blocking.GRADIENT_PANEL_BYTES, layout.cells[0].stages[0].dtype)
    on_amx = layout.rounds and conf.target.has_amx
    round_gates = Symbol("quantize", "pair_columns" if on_amx else "pair_lines")
    cells = (_cell(conf, parameters, *divmod(i, conf.n_dir)) for i in range(len(layout.cells)))
    sizes = [
        plan.RegionSize(
            in_workspace=region.space == "workspace",
            extent=EXTENT(region.extent),
            coefficient=math.prod(region.outer) * region.row_bytes,
        )
        for region in regions.values()
    ]
    assert len(sizes) <= plan.MAX_REGIONS
    # A short K does not use AMX, but no new size of layer may compile anything.
    may_use_amx = conf.target.has_amx and "int8" in (desc.weights_dtype or ())
    return packing_plan(
        layout.for_one_pass(not conf.is_fwd),
        order,
        grid=Symbol("executor", "forward" if conf.is_fwd else "backward"),
        costs=costs_of(conf),
        reserve=Symbol("amx", "gemm_1", "int8") if may_use_amx else NULL,
        limits=conf.limits,
        regions=tuple(sizes),
        cells=tuple(cells),
        n_layers=conf.n_layer,
        n_directions=conf.n_dir,
        n_stages=len(layout.program.stages),
        n_states=conf.n_states,
        state_size=conf.sic,
        layer_width=conf.layer_width,
        batch_first=desc.batch_first,
        training=conf.is_training,
        is_forward=conf.is_fwd,
        may_fuse_layer_gemm=len(layout.program.recurrent_gates) == conf.n_gates > 0,
        stack_layers=conf.stack_layers,
        l1_budget=conf.target.l1_bytes // 2,
        offsets=np.array(frame_offsets(conf), np.int64),
        states=tuple(
            plan.Columns(array=array, column=column, width=width, offset=start * item, terms=width)
            for (array, column, width, _), start in zip(
                interface.states, [0, *c_offsets], strict=False
            )
        ),
        inputs=tuple(
            _columns(conf, link, (0, *interface.side_input_sizes)) for link in interface.inputs
        ),
        outputs=tuple(_columns(conf, link, interface.output_sizes) for link in interface.outputs),
        n_side_inputs=len(interface.side_input_sizes),
        n_side_outputs=len(interface.output_sizes) - 1,
        y_is_h=interface.y_is_h,
        keys=_offset(conf, layout.program.find_part("keys")),
        sorted_rows=_slice(conf, "sorted_rows"),
        layers=_slice(conf, "ws_grid_comp"),
        dropout_threshold=dropout.threshold(desc.dropout) if conf.is_training else 0,
        dropout_scale=_reals(conf, [dropout.scale(desc.dropout)]),
        caller=caller,
        zeros=np.zeros(0 if caller is NULL and conf.is_fwd else widest, desc.dtype),
        sum_rows=Symbol("rows", "sum", desc.dtype),
        dropout_row=Symbol("rows", "dropout", desc.dtype),
        diff_gates=_slice(conf, "diff_gates"),
        diff_vectors=_slice(conf, "diff_vectors"),
        diff_layers=_slice(conf, "diff_layers"),
        tiles=_slice(conf, "tiles"),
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


def _slice(conf: RnnConf, name: str, *index: int) -> plan.Slice:
    """At this index of the region's outer axes. One beyond an axis goes round."""
    region, arrays = conf.regions[name], 0
    for size, position in itertools.zip_longest(region.outer, index, fillvalue=0):
        arrays = arrays * size + position % max(size, 1)
    return plan.Slice(
        region=[*conf.regions].index(name), extent=EXTENT(region.extent),
        coefficient=arrays * region.row_bytes, stride=region.row_bytes,
        count=math.prod(region.outer),
    )  # fmt: skip


def _columns(conf: RnnConf, link: Link, sizes: Sequence[int]) -> plan.Columns:
    (array, column, width, part), layout = link, conf.weights_layout
    return plan.Columns(
        array=array, column=column, width=width, offset=_offset(conf, part),
        stride=(sizes[array] or 1) * layout.itemsize, terms=layout.parts[part].units,
    )  # fmt: skip


def costs_of(conf: RnnConf) -> plan.Costs:
    layout, target, cells = conf.weights_layout, conf.target, conf.weights_layout.cells
    inputs = sum(cell.layer.streamed for cell in cells if cell.layer)
    recurrent = sum(matrix.streamed for matrix in cells[0].stages)
    narrow = set(conf.desc.weights_dtype or ()) - {"int16"}
    targets = list(map(layout.units_of, layout.program.stages))
    return plan.Costs(
        recurrent_bytes=recurrent,
        input_bytes=inputs,
        gradient_bytes=0 if conf.is_fwd else max(inputs // conf.n_layer, recurrent * conf.n_dir),
        blocks=1 if small.is_small(conf) else max(part.blocks for part in targets),
        lines=max(layout.input_columns, *(part.columns for part in targets)) // layout.block,
        barriers=sum(1 + conf.converts_operands + s.has_reduction for s in layout.program.stages),
        # Forward, the second direction of a sum adds to what the first one wrote.
        side_by_side=1 if conf.exec_dir == "bi_sum" and conf.is_fwd else conf.n_dir,
        widens=bool(narrow) and not conf.has_bf16_products,
        amx_rows=blocking.rows_on_amx(target, cells[0].stages[0], conf.has_bf16_products).start,
        vector_bytes=target.vector_bytes,
        l1_bytes=target.l1_bytes,
        l2_bytes=target.l2_bytes,
        cores=target.cores,
    )


def _packer(
    layout: WeightsLayout, parameters: Parameters, only: Container[tuple[int, str]]
) -> plan.Packer:
    pieces, biases = [], [] if layout.start else [cell.bias for cell in layout.cells]
    for cell in range(len(layout.cells)):
        for origin, place in layout.placements(cell):
            if only and (cell, origin.name) not in only:
                continue
            of_gemm = is_matrix(origin.name, dict(layout.shapes[cell])[origin.name])
            is_transposed = place.offset >= layout.forward_span(-1).stop
            in_place = plan.TO_ROWS if is_transposed else plan.TO_COLUMNS
            # The two k of a bfloat16 pair lie 2 bytes apart, but a line apart in the float32 tile.
            steps = {name: LINE for name in ("k_step", "unit_step") if vars(place)[name] == 2}
            pieces += [plan.Piece(
                **vars(place) | steps, source=parameters.source(cell, origin),
                rounds=of_gemm and layout.rounds,
                in_place=in_place if of_gemm and layout.is_in_place else 0,
            )]  # fmt: skip
    return plan.Packer(
        function=Symbol("executor", "pack"),
        start=layout.start,
        size=layout.size - layout.start,
        pieces=tuple(pieces),
        biases=np.array(biases, np.int64),
        bias_bytes=layout.cells[0].vectors - layout.cells[0].bias,
        copy_tile=Symbol("rows", "copy_tile", layout.dtype),
        transpose_tile=Symbol("rows", "transpose_tile", layout.dtype),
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
    windows, k = _windows(conf, b, product) if b.head else ((), b.k)
    kc, kernels = blocking.kc(target, b), _micro_kernels(target, b, product, a_is_transposed)
    half_mr = target.half_mr if product == conf.desc.dtype and not conf.is_fwd else 0
    halves = (Symbol("half", f"gemm_{1 + i}", (product, a_is_transposed)) for i in range(half_mr))
    return plan.Gemm(
        b=b.offset,
        k=k,
        panels=b.panels,
        panel_bytes=b.panel_bytes,
        kernels=kernels,
        half_kernels=tuple(plan.MicroKernel(function=half, nr=1) for half in halves),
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
    tiles = target.tiles[: on_amx.start - 1 if on_amx else None]
    if product == BY_COLUMNS:
        tiles += (1,) * (blocking.BY_COLUMNS_MR - len(tiles))
    vectors = [
        plan.MicroKernel(function=Symbol("gemm", f"gemm_{mr}", (product, a_is_transposed)), nr=nr)
        for mr, nr in enumerate(tiles, start=1)
    ]
    nr = blocking.amx_panels(target, b) if on_amx else 0
    amx = [plan.MicroKernel(function=Symbol("amx", f"gemm_{mr}", product), nr=nr) for mr in on_amx]
    return *vectors, *amx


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
    """By their gates, if they have any."""
    block = conf.weights_layout.block
    return {
        part.gates or (-1, offset): plan.InputPart(
            panel=offset // block, slots=part.slots, blocks=blocks
        )
        for part, offset, _, blocks, _ in conf.weights_layout.parts
        if part.kind == "input"
    }


def _cell(conf: RnnConf, parameters: Parameters, layer: int, direction: int) -> plan.CellPlan:
    layout, program = conf.weights_layout, conf.programs[direction]
    packed, wiring = layout.cells[layer * conf.n_dir + direction], conf.wiring(layer, direction)
    matrix = packed.layer if conf.is_fwd else packed.layer_t
    skipped = PackedMatrix(0, 0, layout.input_columns // layout.block, 0, layout.dtype)
    inputs, sums = _input_parts(conf).values(), conf.regions["diff_vectors"].row_bytes
    gemms, zeroed = ((), []) if conf.is_fwd else _weight_gemms(conf, parameters, layer, direction)
    is_small = small.is_small(conf)
    recurrence = Symbol("small", "run", small.small_cell(conf, direction)) if is_small else NULL
    return plan.CellPlan(
        layer_gemm=_gemm(conf, matrix or skipped, reads_x=layer == 0 and conf.is_fwd),
        inputs=tuple(inputs),
        stages=tuple(_stages(conf, layer, direction, is_small)),
        recurrence=recurrence,
        rows_to_fuse=small.rows_to_fuse(conf, packed.layer),
        bias=packed.bias,
        vectors=packed.vectors,
        scalars=_reals(conf, program.scalars),
        direction=direction,
        reverse=conf.is_reverse(direction),
        input_size=conf.desc.layer_input_size(layer),
        **wiring._asdict(),
        gates=_slice(conf, "ws_gates", layer, direction),
        h=_slice(conf, "ws_states", layer, direction),
        c=_slice(conf, "ws_c_states", layer, direction),
        gathered=_slice(conf, "ws_cell_comp", direction),
        converted=_slice(conf, "codes", layer, direction),
        reset_h=_slice(conf, "reset_states", layer, direction),
        temporaries=_slice(conf, "temporaries", layer, direction),
        diff_states=_slice(conf, "ws_diff_states", layer, direction),
        row_index=_slice(conf, "row_index", direction),
        vector_sums=(layer * conf.n_dir + direction) * sums,
        vector_run=(conf.n_layer * conf.n_dir + direction) * sums,
        weight_gemms=gemms,
        n_turns=max((1 + gemm.turn for gemm in gemms), default=0),
        zeroed=np.array(zeroed, np.int64),
    )


def _stages(conf: RnnConf, layer: int, direction: int, is_small: bool) -> Iterator[plan.StagePlan]:
    layout, program = conf.weights_layout, conf.programs[direction]
    packed = layout.cells[layer * conf.n_dir + direction]
    for index, stage in enumerate(program.stages):
        target, matrix = layout.units_of(stage), packed.stages[index]
        work = stage.forward if conf.is_fwd else stage.backward
        postgemm = Symbol("cell", f"stage_{index}", (program, layout.dtype, not conf.is_fwd))
        adds = not program.starts_from_bias(stage) if conf.is_fwd else stage.adds_to_diff_operand
        block_bytes = target.part.slots * max(matrix.panel_bytes, LINE)
        yield plan.StagePlan(
            gemm=_gemm(conf, matrix if conf.is_fwd else packed.stages_t[index]),
            postgemm=postgemm if work and not is_small else NULL,
            has_reduction=has_reduction(value for _, value in work),
            operand=_offset(conf, stage.operand),
            target=_offset(conf, stage.target),
            adds=adds,
            gives_y=conf.interface.y_is_h and Place("next_state") in dict(stage.forward),
            slots=target.part.slots,
            units=target.units,
            blocks=target.blocks,
            inputs=_input_parts(conf).get(target.part.gates, NULL),
            fused_blocks=blocking.fused_blocks(conf.target, block_bytes),
        )


def _weight_gemms(
    conf: RnnConf, parameters: Parameters, layer: int, direction: int
) -> tuple[tuple[plan.WeightGemm, ...], list[int]]:
    """And the parameters whose gradients start from zeros, since weights there are used twice or
    not at all."""
    layout, cell = conf.weights_layout, layer * conf.n_dir + direction
    shapes, packed, program = dict(layout.shapes[cell]), layout.cells[cell], layout.program
    found: list[tuple[int, int, PartLayout, Sequence[Origin | None], int]] = []
    for stage, matrix in zip(program.stages, packed.stages, strict=True):
        if stage.target is not None:
            source, k = _offset(conf, stage.operand), matrix.head or matrix.k
            target = layout.parts[stage.target]
            found += [(source, k, target, program.weights_of(stage), program.heads)]
    vectors = iter(program.vector_rows)
    for part in layout.parts:
        if packed.layer and part.part.kind == "input":
            found += [(plan.FROM_INPUT, packed.layer.k, part, part.part.layer_origins, 1)]
        rows = [row if row and row.name in shapes else None for row in part.part.bias_origins]
        rows += itertools.islice(vectors, part.part.slots * (part.part.kind == "vectors"))
        found += [(plan.FROM_ONES, 1, part, rows, 1)] * any(rows)

    uses = [(o, k, part.units) for _, k, part, origins, _ in found for o in origins if o]
    turns, covered = turns_of(uses), collections.Counter[str]()
    for origin, k, units in uses:
        covered[origin.name] += k * units
    shared = {origin.name for (origin, _, _), turn in zip(uses, turns, strict=True) if turn}
    zeroed = shared | {name for name, shape in shapes.items() if covered[name] != math.prod(shape)}
    first_vectors = sum(part.columns for part in layout.parts if part.part.kind != "vectors")
    gemms, remaining = [], iter(turns)
    for source, k, part, origins, heads in found:
        own = [origin and next(remaining) for origin in origins]
        is_summed = part.part.kind == "vectors"
        for turn in sorted({turn for turn in own if turn is not None}):
            destinations = (
                parameters.source(cell, origin, accumulates=origin.name in zeroed)
                if origin and when == turn
                else Source()
                for origin, when in zip(origins, own, strict=True)
            )
            gemms += [plan.WeightGemm(
                source=source, width=k, heads=heads, in_vector_sums=is_summed, turn=turn,
                part=(part.offset - first_vectors * is_summed) * layout.itemsize,
                slots=part.part.slots, units=part.units, destinations=tuple(destinations),
            )]  # fmt: skip
    arrays = [parameters.source(cell, Origin(name)).array for name in sorted(zeroed)]
    return tuple(gemms), arrays


def turns_of(uses: list[tuple[Origin, int, int]]) -> list[int]:
    """For each use of (origin, K, units), the first turn in which no earlier use overlaps it."""
    turns, earlier = [], collections.defaultdict[tuple[str, int], list](list)
    for (name, gate, k, unit), rows, units in uses:
        taken = {
            turn
            for top, bottom, left, right, turn in earlier[name, gate]
            if top < k + rows and k < bottom and left < unit + units and unit < right
        }
        turns.append(next(turn for turn in itertools.count() if turn not in taken))
        earlier[name, gate].append((k, k + rows, unit, unit + units, turns[-1]))
    return turns
