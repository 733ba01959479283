"""Writes a `ChainConf` out as one `Plan`, which holds a plan for each phase."""

from typing import Any

import numpy as np

from rnnprims.cells.matrix import MatrixProgram, Phase
from rnnprims.cells.program import Origin
from rnnprims.conf import plan
from rnnprims.conf.chain import ChainConf, sizes_of
from rnnprims.conf.extents import EXTENT, Limits
from rnnprims.conf.layout import ceil_div, round_up
from rnnprims.conf.matrix import MatrixPass
from rnnprims.conf.planner import plan_of
from rnnprims.conf.ports import POSITION
from rnnprims.conf.target import LINE
from rnnprims.runtime.records import Symbol, blank

_FLAGS, _BETWEEN_LAYERS, _UNUSED_X = "flags", "between layers", "unused x"


def chain_plan(conf: ChainConf, is_ragged: bool = True) -> plan.Plan:
    """Unless it `is_ragged`, it takes no lengths, batch sizes, resets or mask."""
    desc, run, planner = conf.desc, Symbol("executor", "run_chain"), _PhasePlanner(conf, is_ragged)
    phases = tuple(map(planner.phase, conf.program.phases))
    chain = plan.ChainPlan(
        phases=phases, value_bytes=planner.value_bytes, layer_bytes=conf.layer_bytes,
        most_arrays=1 + max(len(phase.arrays) for phase in phases),
        flags=np.arange(4, dtype=desc.dtype), run_tiles=Symbol("executor", "run_tiles"),
        n_scalars=len(conf.program.scalars),
    )  # fmt: skip
    scalars = np.array(conf.program.scalars, np.float64)
    sizes = (  # the second region only marks where the chain's own room starts
        plan.RegionSize(in_workspace=0, extent=EXTENT("batch"), coefficient=size)
        for size in (conf.last.regions["sorted_rows"].row_bytes, 0)
    )
    return blank(
        plan.Plan, grid=run, share=run, chain=chain, regions=tuple(sizes),
        sorted_rows=blank(plan.Slice), costs=blank(plan.Costs, cores=conf.target.cores),
        limits=blank(Limits, chunk_rows=max(c.limits.chunk_rows for c in conf.flat.values())),
        cells=(blank(plan.CellPlan, reverse=desc.direction == "r2l", scalars=scalars),),
        n_layers=desc.num_layers, n_directions=1, n_states=len(desc.state_sizes),
        itemsize=planner.itemsize, is_forward=1,
    )  # fmt: skip


class _PhasePlanner:
    """Takes the phases in their order, and gives each value its place as it appears."""

    def __init__(self, conf: ChainConf, is_ragged: bool) -> None:
        self._conf, self._is_ragged = conf, is_ragged
        self.itemsize, self.value_bytes = np.dtype(conf.desc.dtype).itemsize, 0
        self._places: dict[Any, int] = {}
        self._value(_FLAGS, 1)

    def _value(self, name: Any, width: int) -> dict[str, Any]:
        if name not in self._places:
            self._places[name] = self.value_bytes
            self.value_bytes += width * self.itemsize
        return {"source": plan.FROM_VALUES, "offset": self._places[name], "width": width}

    def _row(self, origin: Any, width: int) -> dict[str, Any]:
        return {"source": plan.FROM_WEIGHTS, "offset": self._conf.offsets[origin], "width": width}

    def _states(self, role: str, phase: Phase) -> list[dict[str, Any]]:
        widths = self._conf.desc.state_sizes
        return [_given(role, index, widths[index]) for index in phase.states]

    def phase(self, phase: Phase) -> plan.PhasePlan:
        if not phase.sizes:
            return self._flat(phase)
        own = self._shaped(phase, phase.program)
        if self._is_ragged:
            own.flagged = self._shaped(phase, phase.program.with_resets)
        return own

    def _flat(self, phase: Phase) -> plan.PhasePlan:
        conf, own = self._conf, self._conf.flat[phase]
        inputs, (_, *outputs) = own.interface.side_input_sizes, own.interface.output_sizes
        roles = {role: self._states(role, phase) for role in ("state", "state_out")}
        between = self._value(_BETWEEN_LAYERS, conf.desc.input_size * (conf.desc.num_layers > 1))
        if own is conf.first:
            roles["x"] = [between | _given("x", 0, own.slc)]
            roles["side_inputs"] = [_given("side_inputs", *each) for each in enumerate(inputs)]
        else:
            roles["x"] = [self._value(_UNUSED_X, 1)]
            roles["side_inputs"] = [*map(self._value, phase.inputs, inputs)]
        if own is conf.last:
            roles["y"] = [between | _given("y", 0, own.dlc)]
            roles["side_outputs"] = [_given("side_outputs", *each) for each in enumerate(outputs)]
        else:
            roles["side_outputs"] = [*map(self._value, phase.outputs, outputs)]
        arrays = tuple(
            blank(plan.PhaseArray, role=POSITION(role), index=index, **fields)
            for role, each in roles.items()
            for index, fields in enumerate(each)
        )
        inner = plan_of(own)
        inner.n_side_outputs *= own is conf.last  # which are zeroed. No phase uses a value's gaps
        return blank(plan.PhasePlan, plan=inner, weights=conf.offsets[phase], arrays=arrays)

    def _shaped(self, phase: Phase, program: MatrixProgram) -> plan.PhasePlan:
        conf, sizes = self._conf, sizes_of(phase, 1, 1)
        matrix = MatrixPass(program, [conf.desc.dtype] * len(program.given))
        lanes = matrix.lanes(conf.target, sizes.u)
        arrays, state_bytes = self._states("state", phase), 0
        for index, state in enumerate(arrays):
            state |= {"offset": state_bytes, "is_shared": bool(matrix.repeats(index))}
            state_bytes += state["width"] * self.itemsize
        names = *phase.inputs, *[_FLAGS] * (program is not phase.program), *phase.outputs
        for name, kind in zip(names, matrix.arrays[len(arrays) :], strict=False):
            width = 0 if name == _FLAGS else sizes.shape(kind.axes)[-1]
            arrays.append((self._row if isinstance(name, Origin) else self._value)(name, width))
        arrays += self._states("state_out", phase)
        for fields, kind in zip(arrays, matrix.arrays, strict=True):
            fields["rank"] = len(kind.dimensions)
        return blank(
            plan.PhasePlan, kernel=Symbol("matrix", "run", (matrix, lanes)),
            arrays=tuple(blank(plan.PhaseArray, **fields) for fields in arrays),
            heads=sizes.g, inner=sizes.i, units=sizes.u, blocks=ceil_div(sizes.u, lanes),
            state_bytes=state_bytes, thread_bytes=round_up(matrix.scratch(sizes, lanes)[1], LINE),
        )  # fmt: skip


def _given(role: str, index: int, width: int) -> dict[str, Any]:
    return {"source": POSITION(role), "source_index": index, "width": width}
