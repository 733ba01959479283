"""The CPU engine: hands checked arrays to the compiled executors."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rnnprims.conf.call import Call
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.layout import WeightsLayout, axes_strides
from rnnprims.conf.rnn import PAGE, RnnConf, init_conf
from rnnprims.conf.target import LINE, host_target
from rnnprims.cpu import backward, grid, pack
from rnnprims.cpu import gradients as products
from rnnprims.cpu.codegen.intrinsics import as_array
from rnnprims.cpu.plan import make_plan
from rnnprims.cpu.shortcut import Shortcut, bind, network_shortcut
from rnnprims.cpu.threading import pool as threads
from rnnprims.cpu.threading import schedule
from rnnprims.engine import DataGradients, States, Trace
from rnnprims.runtime import memory, parallelism

__all__: list[str] = []

_STAMP_BYTES = 8
_KEPT_SPLITS = 256


class CpuEngine:
    def __init__(self, conf: RnnConf) -> None:
        self.conf = conf
        if conf.is_fwd:
            self._plan = make_plan(conf, lanes=grid.forward_lanes.address)
            self._execute = grid.forward.compiled
        else:
            self._plan = make_plan(
                conf,
                lanes=backward.backward_lanes.address,
                inputs=products.input_gradient.address,
                weights=products.weight_gradients.address,
            )
            self._execute = backward.backward.compiled
        self._scratch_bytes = conf.scratchpad_bytes
        self._splits: dict[tuple[int, ...], np.ndarray] = {}

    @staticmethod
    def configure(desc: RnnDesc, prop_kind: str) -> RnnConf:
        return init_conf(desc, host_target(), prop_kind)

    @staticmethod
    def require(name: str, nbytes: int) -> None:
        memory.require(name, nbytes)

    @staticmethod
    def describe(conf: RnnConf) -> list[str]:
        target, block = conf.target, conf.weights_layout.block
        tiles = " ".join(f"{m}x{panels * block}" for m, panels in enumerate(target.tiles, start=1))
        allowed = parallelism.get_num_threads()
        split = schedule.choose(conf, conf.n_iter, conf.mb, allowed)
        return [
            f"kernel   {target.name}, {8 * target.vector_bytes}-bit vectors, tiles {tiles}",
            f"threads  {split.threads} of {allowed}: {split.directions} direction(s) x "
            f"{split.groups} group(s) of rows x {split.team_size} "
            + ("in a relay of layers" if split.relay_steps else "share(s) of the units"),
        ]

    @staticmethod
    def pack(layout: WeightsLayout, weights: Sequence[Mapping[str, np.ndarray]]) -> np.ndarray:
        packed = memory.aligned_zeros(layout.size)
        pack.pack(layout, weights, packed)
        return packed

    @staticmethod
    def adopt(packed: np.ndarray) -> np.ndarray:
        return packed

    def bind(
        self, call: Call, weights: np.ndarray, shapes: Sequence[tuple[int, ...]]
    ) -> Callable[..., bool]:
        dtype = np.dtype(self.conf.desc.dtype)
        return bind((self._plan, self.split(call), weights), dtype, shapes)

    def shortcut(self, call: Call, weights: np.ndarray) -> Shortcut:
        states, dtype = call.state_shapes, np.dtype(self.conf.desc.dtype)
        run = self.bind(call, weights, (call.x_shape, call.y_shape, states[0], states[-1]))
        return network_shortcut(run, call, dtype, self._scratch_bytes)

    def native_step(self, call: Call, weights: np.ndarray, buffers: dict[str, Any]) -> Any:
        from rnnprims.cpu.jit_step import NativeStep

        conf = self.conf
        return NativeStep(
            grid.forward.address,
            {"plan": self._plan, "split": self.split(call), "weights": weights, **buffers},
            np.dtype(conf.desc.dtype),
            batch=call.batch,
            input_size=conf.slc,
            output_size=conf.dlc,
        )

    def split(self, call: Call, groups: int = 0) -> np.ndarray:
        """The array of the call's `Split`s."""
        key = (call.steps, call.batch, parallelism.allowance(), call.packed, groups)
        split = self._splits.get(key)
        if split is None:
            if parallelism.allowance() < 0:
                threads.find_openmp()
            if len(self._splits) >= _KEPT_SPLITS:
                self._splits.clear()
            split = self._splits[key] = as_array(schedule.candidates(self.conf, *key))
        return split

    def sums_in(self, trace: Trace) -> np.ndarray:
        """The gate rows of a workspace."""
        return trace.workspace[trace.note[1] + self.conf.regions["ws_gates"].offset :]

    def forward(
        self,
        call: Call,
        weights: np.ndarray,
        x: np.ndarray,
        state: States | None,
        attention: np.ndarray | None,
        y: np.ndarray | None,
        state_out: States,
        scratchpad: np.ndarray | None,
        workspace: np.ndarray | None,
        seed: int,
    ) -> Trace | None:
        split, trace, regions = self.split(call), None, None
        if workspace is not None:
            # The stamp tells backward that the workspace still holds this call's values.
            stamp = int.from_bytes(os.urandom(_STAMP_BYTES - 1), "little")
            workspace[:_STAMP_BYTES].view(np.int64)[0] = stamp
            start = LINE + -(workspace.ctypes.data + LINE) % PAGE
            regions = workspace[start:]
            trace = Trace(workspace, seed, (stamp, start, schedule.groups_of(split)))
        if scratchpad is None:
            scratchpad = memory.scratch(self._scratch_bytes)
        h, c = _h_and_c(state)
        h_out, c_out = _h_and_c(state_out)
        self._execute(
            self._plan, split, weights, call.rows, attention, regions, seed,
            scratchpad, h, c, h_out, c_out, x, y,
        )  # fmt: skip
        if len(state_out) > 2:
            _unstack(c_out, state_out)
        return trace

    def backward(
        self,
        call: Call,
        weights: np.ndarray | int,
        x: np.ndarray,
        trace: Trace,
        data: DataGradients | None,
        gates: np.ndarray | None,
        gradients: Sequence[Mapping[str, np.ndarray]] | None,
        accumulate: bool,
        scratchpad: np.ndarray | None,
    ) -> None:
        stamp, start, groups = trace.note
        if trace.workspace[:_STAMP_BYTES].view(np.int64)[0] != stamp:
            raise ValueError(
                "result: expected the workspace that its forward call filled, found one that "
                "another call has written"
            )
        if scratchpad is None:  # whose last region is needed only without `gates`
            unused = 0 if gates is None else self.conf.regions["diff_gates"].size
            scratchpad = memory.scratch(self._scratch_bytes - unused)
        dy, dstate, dx, dstate_out, dattention = data or (None,) * 5
        if dattention is not None:
            dattention.fill(0)
        table = gradients and np.array(
            [
                (array.ctypes.data, *axes_strides(name, array.strides))
                for cell in gradients
                for name, array in cell.items()
            ],
            np.int64,
        )
        dh_out, dc_out = _h_and_c(dstate_out)
        self._execute(
            self._plan, self.split(call, groups), weights, scratchpad, trace.workspace[start:],
            x, dy, dx, *_h_and_c(dstate), dh_out, dc_out, call.rows, dattention, gates, table,
            trace.seed, backward.DATA * bool(data) | backward.WEIGHTS * bool(gradients),
            accumulate, schedule.product_threads(self.conf, call.steps * call.batch),
        )  # fmt: skip
        if dstate_out and len(dstate_out) > 2:
            _unstack(dc_out, dstate_out)


def _h_and_c(states: States | None) -> Sequence[Any]:
    """The executors take h, and all other states as one array."""
    if states is None:
        return None, None
    if len(states) == 2:
        return states
    return states[0], np.stack(states[1:]) if len(states) > 2 else None


def _unstack(stacked: np.ndarray, states: States) -> None:
    for state, values in zip(states[1:], stacked, strict=True):
        state[...] = values
