"""The forward primitive."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rnnprims.conf.call import Call, checked_lengths, describe_call
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.signature import SEED, data_dtypes
from rnnprims.engine import Request
from rnnprims.primitive.base import Primitive
from rnnprims.primitive.descriptor import PrimitiveDesc
from rnnprims.runtime import arrays, options, parallelism
from rnnprims.runtime.backend import Array
from rnnprims.runtime.lazy import remember
from rnnprims.weights.plain import PackedWeights

Run = Callable[..., tuple[Array, Any, Array]]  # see `Forward._bind`


class ForwardCall(NamedTuple):
    """The call that filled a workspace."""

    desc: RnnDesc
    call: Call
    lengths: np.ndarray | None
    receipt: np.ndarray


@dataclass(slots=True, eq=False)
class Result:
    """What a forward call returns. `workspace` is None in inference."""

    y: Array
    state: Any
    workspace: Array = None
    _record: ForwardCall | None = field(default=None, repr=False)


def new_receipt(seed: int | None) -> np.ndarray:
    """With a random stamp, and a random seed if none is given."""
    receipt = np.frombuffer(os.urandom(32), np.int64) & (2**63 - 1)
    if seed is not None:
        receipt[SEED] = options.integer("seed", seed, 0, 2**63 - 1)
    return receipt


class Forward(Primitive, is_fwd=True):
    def __init__(self, pd: PrimitiveDesc) -> None:
        super().__init__(pd)
        self._by_shape: dict[object, tuple[Call, Run]] = {}

    def __call__(
        self,
        packed: PackedWeights,
        x: Array,
        state: Any = None,
        lengths: Any = None,
        *,
        attention: Array = None,
        batch_sizes: Any = None,
        return_sequence: bool = True,
        seed: int | None = None,
        out: Array = None,
        state_out: Any = None,
        workspace: Array = None,
        scratchpad: Array = None,
    ) -> Result:
        key = getattr(x, "shape", None), parallelism.current
        if batch_sizes is not None or not (bound := self._by_shape.get(key)):
            call, lengths = self._describe(x, lengths, batch_sizes)
            bound = call, self._bind(Request(call, key[1]))
            if batch_sizes is None:
                remember(self._by_shape, key, bound)
        (call, run), record, receipt = bound, None, None
        if self._layout.training:
            lengths, receipt = checked_lengths(call, lengths), new_receipt(seed)
            record = ForwardCall(self._pd.desc, call, lengths, receipt)
        elif seed is not None or workspace is not None:
            name = "workspace" if seed is None else "seed"
            raise ValueError(f"{name}: expected None, since prop_kind is not forward_training")
        y, state, workspace = run(
            self._weights(packed), x, state, lengths, attention, return_sequence,
            out, state_out, scratchpad, workspace, receipt,
        )  # fmt: skip
        return Result(y, state, workspace, record)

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

    def _bind(self, request: Request) -> Run:
        """The engine's entry, behind a function that allocates the outputs that are not given. It
        returns y, the final state and the workspace."""
        entry, call, engine = self._entry(request), request.call, self._engine
        backend_of = engine.backend_of
        y_shape, (h_shape, *c_shapes) = call.y_shape, call.state_shapes
        _, y_dtype, h_dtype, *c_dtypes = data_dtypes(engine.conf)
        y_bytes, workspace_bytes = math.prod(y_shape) * y_dtype.itemsize, self._pd.workspace_size
        others = tuple(zip(c_shapes, c_dtypes, strict=True))

        def run(
            weights: Array, x: Array, state: Any, lengths: Any, attention: Array, wants_y: bool,
            y: Array, state_out: Any = None, scratchpad: Array = None, workspace: Array = None,
            receipt: np.ndarray | None = None,
        ) -> tuple[Array, Any, Array]:  # fmt: skip
            backend, fresh = backend_of(x), y is state_out is scratchpad is workspace is None
            if wants_y is not True and not options.flag("return_sequence", wants_y):
                if y is not None:
                    raise ValueError("out: expected None, since return_sequence is False")
            elif y is None:
                if y_bytes > 1 << 26:
                    engine.require("y", y_bytes)
                y = backend.empty(y_shape, y_dtype)
            if (final := state_out) is None:
                final = backend.empty(h_shape, h_dtype)
                if others:
                    final = (final,)
                    for shape, dtype in others:
                        final += (backend.empty(shape, dtype),)
            if workspace_bytes and workspace is None:
                workspace = backend.empty_bytes(workspace_bytes)
            if lengths is not None:
                lengths = arrays.as_array("lengths", lengths)
            entry(
                weights, x, y, state, final, lengths, attention, scratchpad, workspace, receipt,
                None, None, None, fresh,
            )  # fmt: skip
            if state_out is None and state is not None and is_ldnc(state[0] if others else state):
                final = self._as_ldnc(call, final)
            return y, final, workspace

        return run


def is_ldnc(h: Any) -> bool:
    return getattr(h, "ndim", 0) == 4
