"""The forward primitive."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rnnprims.conf.call import Call, checked_lengths, describe_call, with_ldnc_states
from rnnprims.conf.signature import SEED, STAMP, UNWANTED
from rnnprims.conf.timetable import with_timetable
from rnnprims.engine import Entry, Request
from rnnprims.primitive.base import Primitive
from rnnprims.primitive.descriptor import PrimitiveDesc
from rnnprims.primitive.results import ForwardCall, Result
from rnnprims.runtime import arrays, options, parallelism
from rnnprims.runtime.backend import Array
from rnnprims.runtime.hints import Output, StateInput
from rnnprims.runtime.lazy import remember
from rnnprims.weights.plain import PackedWeights


def new_receipt(seed: int | None) -> np.ndarray:
    """The dropout seed and a random stamp, for one training forward. With no `seed`, the stamp
    serves as one: an engine that finds the two equal may draw any masks."""
    receipt = np.frombuffer(os.urandom(32), np.int64) & (2**63 - 1)
    receipt[SEED] = receipt[STAMP] if seed is None else options.integer("seed", seed, 0, 2**63 - 1)
    return receipt


def y_argument(return_sequence: object, out: Array) -> object:
    """What an entry takes as y: the caller's array, None to allocate one, or `UNWANTED`."""
    if options.flag("return_sequence", return_sequence):
        return out
    if out is not None:
        raise ValueError("out: expected None, since return_sequence is False")
    return UNWANTED


class Forward(Primitive, is_fwd=True):
    def __init__(self, pd: PrimitiveDesc) -> None:
        super().__init__(pd)
        self._by_shape: dict[object, tuple[Call, Entry]] = {}

    def __call__(  # type: ignore[override]
        self,
        packed: PackedWeights,
        x: Output,
        state: StateInput | None = None,
        lengths: ArrayLike | None = None,
        *,
        attention: Output | None = None,
        batch_sizes: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        return_sequence: bool = True,
        seed: int | None = None,
        out: Output | None = None,
        state_out: StateInput | None = None,
        workspace: Output | None = None,
        scratchpad: Output | None = None,
    ) -> Result:
        state_out = tuple(state_out) if type(state_out) is list else state_out
        h = state_out if state is None else state
        is_ldnc = getattr(h[0] if isinstance(h, (tuple, list)) and h else h, "ndim", 0) == 4
        key = getattr(x, "shape", None), parallelism.current, is_ldnc
        if batch_sizes is not None or not (bound := self._by_shape.get(key)):
            call, lengths = self._describe(x, lengths, batch_sizes)
            call = with_ldnc_states(self._pd.desc, call) if is_ldnc else call
            bound = call, self._entry(Request(call, key[1]))
            if batch_sizes is None:
                remember(self._by_shape, key, bound)
        (call, entry), record, receipt = bound, None, None
        if resets is not None or mask is not None:
            call, lengths = with_timetable(self._pd.desc, call, lengths, resets, mask)
            entry = self._entry(Request(call, key[1]))
        if self._layout.training:
            lengths, receipt = checked_lengths(call, lengths), new_receipt(seed)
            record = ForwardCall(self._pd.desc, call, lengths, receipt)
            if workspace is not None:  # the result has it as bytes
                workspace = self._engine.backend_of(x).check_bytes("workspace", workspace, 0, True)
        elif seed is not None or workspace is not None:
            name = "workspace" if seed is None else "seed"
            raise ValueError(f"{name}: expected None, since prop_kind is not forward_training")
        elif lengths is not None:
            lengths = arrays.as_array("lengths", lengths)
        y = out if return_sequence is True else y_argument(return_sequence, out)
        results = entry(
            self._weights(packed), x, y, state, state_out, lengths, attention, scratchpad,
            workspace, receipt,
        )  # fmt: skip
        return Result(results[0], results[1], results[2] if record else None, record)

    def _describe(self, x: Array, lengths: Any, batch_sizes: Any) -> tuple[Call, Any]:
        if not hasattr(x, "shape"):
            raise TypeError(f"x: expected an array, found {arrays.describe(x)}")
        desc = self._pd.desc
        call, lengths = describe_call(desc, x.shape, lengths, batch_sizes)
        if call.steps > desc.steps or call.batch > desc.batch:
            raise ValueError(
                f"x: expected at most steps={desc.steps} and batch={desc.batch}, "
                f"found {call.steps} and {call.batch}"
            )
        return call, lengths
