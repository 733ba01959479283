"""Turns a conf into the records that the executors run from."""

from collections.abc import Iterable, Sequence

import numpy as np

from rnnprims.conf import dropout
from rnnprims.conf.desc import programs_of
from rnnprims.conf.layout import PackedMatrix, PartLayout, round_up
from rnnprims.conf.rnn import Region, RnnConf
from rnnprims.conf.target import LINE
from rnnprims.cpu import kernels
from rnnprims.cpu.codegen.intrinsics import Record, as_array
from rnnprims.cpu.records import (
    FROM_H,
    FROM_INPUT,
    FROM_ONES,
    Cell,
    Kernels,
    Layers,
    Matrix,
    Plan,
    Product,
    Ring,
    Stage,
)
from rnnprims.cpu.threading import pool as threads

__all__: list[str] = []

_NO_KERNELS = Kernels(by_rows=0, tile_panels=0, max_rows=0)


def make_plan(conf: RnnConf, **tasks: int) -> np.ndarray:
    """A `Plan` as an array. `tasks` are the addresses of its tasks."""
    builder = _Builder(conf)
    return as_array([builder.plan(tasks)], points_to=builder.tables)


class _Builder:
    def __init__(self, conf: RnnConf) -> None:
        self._conf = conf
        self._layout = conf.weights_layout
        self._item = self._layout.itemsize
        self.tables: list[np.ndarray] = []

    def _keep(self, array: np.ndarray) -> int:
        self.tables.append(array)
        return array.ctypes.data

    def _records(self, records: Iterable[Record]) -> int:
        return self._keep(as_array(records))

    def _numbers(self, numbers: Sequence[float]) -> int:
        with np.errstate(over="ignore"):  # a clip value beyond float32 becomes no clipping
            return self._keep(np.array(numbers, self._layout.dtype))

    def _offset(self, part: int | None) -> int:
        return -1 if part is None else self._layout.parts[part].offset * self._item

    def plan(self, tasks: dict[str, int]) -> Plan:
        conf, layout, item = self._conf, self._layout, self._item
        desc, regions, program = conf.desc, conf.regions, layout.program
        rows = kernels.row_kernels(conf.target, desc.dtype)
        cells = [self._cell(*divmod(i, conf.n_dir)) for i in range(conf.n_layer * conf.n_dir)]
        offsets = [self._offset(part) for part in range(len(layout.parts))]
        joins = desc.merge == "each_layer"
        diff_states, diff_gates = regions["ws_diff_states"], regions["diff_gates"]
        widest = max(conf.input_ws_ld, conf.states_ws_ld, conf.gates_ws_ld, conf.dlc)
        return Plan(
            pool=threads.the_pool(),
            cells=self._records(cells),
            n_layers=conf.n_layer,
            n_directions=conf.n_dir,
            n_stages=len(program.stages),
            n_states=conf.n_states,
            itemsize=item,
            state_size=conf.sic,
            hidden_size=conf.dic,
            hidden_bytes=layout.parts[0].blocks * LINE,
            output_size=conf.dlc,
            batch_first=desc.batch_first,
            training=conf.is_training,
            chunk_steps=conf.chunk_steps,
            stack_layers=conf.stack_layers,
            tile_bytes=conf.target.l1_bytes // 2,
            part_offsets=self._keep(np.array(offsets, np.int64)),
            attention=self._offset(program.find_part("attention")),
            gates_stride=conf.gates_ws_ld * item,
            gathered_stride=conf.input_ws_ld * item,
            h=self._ring(regions["ws_states"]),
            c=self._ring(regions["ws_c_states"]),
            layers=_layers(regions["ws_grid_comp"]),
            layer_size=conf.dlc if joins else conf.n_dir * conf.sic,
            dropout_threshold=dropout.threshold(desc.dropout) if conf.is_training else 0,
            dropout_scale=self._numbers([dropout.scale(desc.dropout)]),
            **self._static_scheme(),
            store_row=rows("store"),
            add_row=rows("add"),
            dropout_row=rows("dropout"),
            lanes_task=tasks["lanes"],
            zeros=self._keep(
                np.zeros(widest if desc.quantization or not conf.is_fwd else 0, desc.dtype)
            ),
            diff_gates_stride=conf.diff_gates_ws_ld * item,
            diff_gates=diff_gates.offset,
            diff_gates_layer_stride=diff_gates.size,
            diff=Ring(mask=1, slot_stride=diff_states.stride(1), row_stride=diff_states.stride(2)),
            diff_layers=_layers(regions["diff_layers"]),
            tiles=regions["tiles"].offset,
            tiles_stride=regions["tiles"].stride(0),
            panel_kernels=(
                _NO_KERNELS if conf.is_fwd else kernels.gemm_kernels(conf.target, desc.dtype, True)
            ),
            input_task=tasks.get("inputs", 0),
            weights_task=tasks.get("weights", 0),
        )

    def _static_scheme(self) -> dict[str, int]:
        scheme, item = self._conf.desc.quantization, self._item
        if scheme is None:
            sizes = dict.fromkeys(("x_itemsize", "y_itemsize", "h_itemsize"), item)
            return sizes | dict.fromkeys(("scheme", "read_h", "write_h", "write_y", "add_y"), 0)
        kernel = kernels.code_kernels(self._conf.target)
        h_is_u8, y_is_u8 = scheme.state_dtype == "uint8", scheme.output_dtype == "uint8"
        return {
            "scheme": self._numbers([scheme.data_scale, scheme.data_shift]),
            "read_h": kernel("decode" if h_is_u8 else "snap"),
            "write_h": kernel("encode") if h_is_u8 else 0,
            "write_y": kernel("encode") if y_is_u8 else 0,
            "add_y": kernel("encode_add") if y_is_u8 else 0,
            "x_itemsize": 1,
            "y_itemsize": 1 if y_is_u8 else item,
            "h_itemsize": 1 if h_is_u8 else item,
        }

    def _rounding(self, layer: int) -> dict[str, int]:
        desc = self._conf.desc
        if desc.layer_dtype(layer) != "int8":
            return {"round_input": 0, "round_operand": 0}
        kernel = kernels.code_kernels(self._conf.target)
        operand = kernel("quantize_fixed" if desc.quantization else "quantize")
        first = kernel("quantize_u8") if desc.quantization else 0 if desc.skip_input else operand
        return {"round_input": operand if layer else first, "round_operand": operand}

    def _ring(self, states: Region) -> Ring:
        mask = -1 if self._conf.is_training else states.shape[2] - 1
        return Ring(mask=mask, slot_stride=states.stride(2), row_stride=states.stride(3))

    def _matrix(self, packed: PackedMatrix | None, panels: int = 0) -> Matrix:
        offset, depth, panels, panel_bytes = packed[:4] if packed else (0, 0, panels, 0)
        target = self._conf.target
        return Matrix(
            offset=offset,
            depth=depth,
            panels=panels,
            panel_bytes=panel_bytes,
            sweep=target.l1_bytes // 2 // max(panel_bytes, LINE),
            row_block=max(target.l2_bytes // 2 // max(depth * self._item, 1), 48),
            kernels=kernels.gemm_kernels(target, packed.dtype if packed else self._layout.dtype),
        )

    def _cell(self, layer: int, direction: int) -> Cell:
        conf, layout = self._conf, self._layout
        packed = layout.cells[layer * conf.n_dir + direction]
        wiring = conf.wiring(layer, direction)
        products = [] if conf.is_fwd else self._products(layer, direction)

        def by_cell(name: str) -> int:
            region = conf.regions[name]
            start = region.offset + layer % region.shape[0] * region.stride(0)
            return start + direction * region.stride(1)

        def by_direction(name: str) -> int:
            return conf.regions[name].offset + direction * conf.regions[name].stride(0)

        return Cell(
            layer=self._matrix(packed.layer, layout.input_columns // layout.block),
            layer_transposed=self._matrix(packed.layer_t),
            stages=self._records(self._stages(layer, direction)),
            bias=packed.bias,
            vectors=packed.vectors,
            scalars=self._numbers(programs_of(conf.desc)[direction].scalars),
            reverse=conf.is_reverse(direction),
            **self._rounding(layer),
            input_size=conf.desc.layer_input_size(layer),
            input_column=wiring.input_column * self._item,
            output_column=wiring.output_column,
            adds_output=wiring.adds_output,
            gates=by_cell("ws_gates"),
            h=by_cell("ws_states"),
            c=by_cell("ws_c_states"),
            gathered=by_direction("ws_cell_comp"),
            codes=by_cell("codes"),
            diff_gates=direction * conf.regions["diff_gates"].stride(0),
            diff_states=by_direction("ws_diff_states"),
            row_index=by_direction("row_index"),
            products=self._records(products),
            n_products=len(products),
            reads_h=programs_of(conf.desc)[direction].reads_h,
        )

    def _stages(self, layer: int, direction: int) -> Iterable[Stage]:
        conf = self._conf
        program = programs_of(conf.desc)[direction]
        packed = self._layout.cells[layer * conf.n_dir + direction]
        elementwise = kernels.stage_kernels(program, conf.desc.dtype, not conf.is_fwd)
        for index, stage in enumerate(program.stages):
            target = self._layout.parts[stage.target]
            inputs = [p for p in self._layout.parts if p.part.gates == target.part.gates != ()]
            block_bytes = target.part.slots * packed.stages[index].panel_bytes
            yield Stage(
                matrix=self._matrix(
                    packed.stages[index] if conf.is_fwd else packed.stages_t[index]
                ),
                operand=self._offset(stage.operand),
                target=self._offset(stage.target),
                slots=target.part.slots,
                units=target.units,
                blocks=target.blocks,
                input_panel=inputs[0].offset // self._layout.block if inputs else -1,
                lone_blocks=round_up(
                    conf.target.l1_bytes // block_bytes or 1, conf.target.tiles[0]
                ),
                adds_to_input=target.part.kind == "input",
                elementwise=elementwise[index],
            )

    def _products(self, layer: int, direction: int) -> list[Product]:
        """The weight gradients of a cell. Gradient arrays are numbered through all cells, each
        cell's in the order of its plain weights."""
        conf, layout = self._conf, self._layout
        cell = layer * conf.n_dir + direction
        first = sum(map(len, layout.shapes[:cell]))
        arrays = {name: first + index for index, (name, _) in enumerate(layout.shapes[cell])}

        def product(source: int, width: int, part: PartLayout, targets: Iterable) -> Product:
            table = [(-1, 0) if row is None else (arrays[name], row) for name, row in targets]
            return Product(
                source=source,
                width=width,
                part=part.offset * self._item,
                slots=part.part.slots,
                units=part.units,
                targets=self._keep(np.array(table, np.int64)),
            )

        products = []
        for stage in layout.program.stages:
            part, on_h = layout.parts[stage.target], stage.operand is None
            targets = [("iter", gate) for gate in part.part.gates] or [("projection", 0)]
            source = FROM_H if on_h else self._offset(stage.operand)
            products.append(product(source, conf.sic if on_h else conf.dic, part, targets))
        for part in layout.parts:
            if part.part.kind == "input" and "layer" in arrays:
                targets = [("layer", gate) for gate in part.part.gates]
                width = conf.desc.layer_input_size(layer)
                products.append(product(FROM_INPUT, width, part, targets))
            if "bias" in arrays and any(row is not None for row in part.part.biases):
                products.append(
                    product(FROM_ONES, 1, part, (("bias", r) for r in part.part.biases))
                )
            if part.part.kind == "vectors":
                products.append(product(FROM_ONES, 1, part, layout.program.vector_rows))
        return products


def _layers(region: Region) -> Layers:
    return Layers(
        offset=region.offset,
        count=region.shape[0],
        stride=region.stride(0),
        step_stride=region.stride(1),
        row_stride=region.stride(2),
    )
