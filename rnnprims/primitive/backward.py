"""The backward primitive."""

from __future__ import annotations

from typing import Any

import numpy as np

from rnnprims.conf.layout import MATRICES
from rnnprims.conf.regions import kept_gradient_bytes
from rnnprims.conf.signature import UNWANTED
from rnnprims.engine import Request
from rnnprims.primitive.base import Primitive
from rnnprims.primitive.results import ForwardCall, GateGradients, Gradients, Result
from rnnprims.runtime import options, parallelism
from rnnprims.runtime.backend import Array, ArrayBackend
from rnnprims.runtime.hints import Output, StateInput
from rnnprims.weights import plain
from rnnprims.weights.plain import PackedWeights, PlainWeights


class Backward(Primitive, is_fwd=False):
    def __call__(  # type: ignore[override]
        self,
        packed: PackedWeights,
        x: Output,
        result: Result,
        dy: Output | None = None,
        dstate: StateInput | None = None,
        wrt: str = "both",
        accumulate: bool = False,
        *,
        gates: GateGradients | None = None,
        out: PlainWeights | None = None,
        scratchpad: Output | None = None,
    ) -> Gradients:
        options.choice("wrt", wrt, ("both", "data", "weights"))
        if options.flag("accumulate", accumulate) and out is None:
            raise ValueError("accumulate: expected out=, the weight gradients to add to")
        if wrt == "data" and out is not None:
            raise ValueError("out: expected None, since wrt='data' gives no weight gradients")
        if isinstance(dy, GateGradients) and gates is None:
            dy, gates = None, dy
        if gates is not None and wrt != "weights":
            raise ValueError(f"gates: expected None unless wrt='weights', found wrt={wrt!r}")
        if gates is None and dy is None and dstate is None:
            raise ValueError("dy: expected the gradient of y, of the final state, or of both")
        weights, record = self._weights(packed), self._record(result)
        backend, conf, call = self._engine.backend_of(x), self._pd.conf, record.call
        dtype = np.dtype(conf.desc.dtype)
        if gates is not None:
            if not isinstance(gates, GateGradients) or gates.record is not record:
                raise ValueError("gates: expected the .gates of a data pass over this result")
            dy = None
        elif dy is None:  # without `gates`, even a weights pass needs the data pass first
            dy = backend.zeros(call.y_shape, dtype)
        if out is not None:
            out = plain.check_weights("out", out, self._layout.shapes, dtype, lambda _: backend)
        elif wrt != "data":
            out = self._new_weight_gradients(backend)
        else:
            gates = GateGradients(record, backend.empty_bytes(kept_gradient_bytes(conf)))
        found = self._run(
            Request(call, parallelism.current, accumulates=bool(accumulate)), record, weights, x,
            result.workspace, dy, dstate, wrt != "weights", out, gates and gates.buffer,
            scratchpad,
        )  # fmt: skip
        if wrt == "weights":
            return Gradients(weights=out)
        found.gates = gates
        return found

    def _run(
        self, request: Request, record: ForwardCall, weights: Array, x: Array, workspace: Array,
        dy: Array, dstate: Any, wants_dx: bool, diff_weights: PlainWeights | None,
        diff_gates: Array, scratchpad: Array = None,
    ) -> Gradients:  # fmt: skip
        """With no dy, there are no data gradients."""
        data = UNWANTED if dy is None else None
        arrays = diff_weights and tuple([a for cell in diff_weights for a in cell.values()])
        state, *attention, dx = self._entry(request)(
            weights, x, dy, dstate, data, record.lengths, data, scratchpad, workspace,
            record.receipt, data if wants_dx else UNWANTED, diff_gates, arrays,
        )  # fmt: skip
        return Gradients(dx, state, diff_weights, *attention)

    def _record(self, result: Result) -> ForwardCall:
        if not isinstance(result, Result) or result._record is None:
            raise ValueError("result: expected the result of a forward_training primitive")
        ours, theirs = self._pd.desc, result._record.desc
        if theirs is not ours and theirs != ours:
            raise ValueError(f"result: expected a workspace for {ours}, found one for {theirs}")
        return result._record

    def _new_weight_gradients(self, backend: ArrayBackend) -> PlainWeights:
        """Matrices lie in memory with the input axis last, which is how the GEMM produces them
        and how PyTorch keeps them."""
        dtype, shapes = np.dtype(self._layout.dtype), self._layout.shapes
        empty = dict.fromkeys(MATRICES, backend.empty_matrix)
        return [{n: empty.get(n, backend.empty)(s, dtype) for n, s in cell} for cell in shapes]
