"""The backward primitive."""

from __future__ import annotations

import numpy as np

from rnnprims.conf.layout import is_matrix
from rnnprims.conf.ports import UNWANTED, Arguments, by_name
from rnnprims.conf.regions import kept_gradient_bytes
from rnnprims.engine import Entry
from rnnprims.primitive.base import Primitive
from rnnprims.primitive.descriptor import PrimitiveDesc
from rnnprims.primitive.engines import new_entry
from rnnprims.primitive.results import ForwardRecord, GateGradients, Gradients, Result
from rnnprims.runtime import options
from rnnprims.runtime.backend import ArrayBackend
from rnnprims.runtime.hints import Output, StateInput
from rnnprims.weights import plain
from rnnprims.weights.plain import PackedWeights, PlainWeights


class Backward(Primitive, is_fwd=False):
    def _open(self, pd: PrimitiveDesc, has_capacity: bool) -> None:
        super()._open(pd, has_capacity)
        self._entries: dict[tuple[int, int, bool], Entry] = {}
        self._entry(3, 2, False)  # which compiles all that any will need

    def _entry(self, x_rank: int, state_axes: int, accumulates: bool) -> Entry:
        """For the forward call's own form."""
        if (key := (x_rank, state_axes, accumulates)) not in self._entries:
            forms = tuple(
                form
                for form in self._convention.forms
                if (len(form.sequence) + 1, len(form.state)) == (x_rank, state_axes)
            )
            convention = self._convention._replace(forms=forms, accumulates=accumulates)
            self._entries[key] = new_entry(self._pd.conf, convention)
        return self._entries[key]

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
        backend, conf, gates_out = self._backend_of(x), self._pd.conf, None
        if isinstance(getattr(x, "shape", None), tuple) and x.shape != record.x_shape:
            raise ValueError(f"x: expected shape {record.x_shape}, found {tuple(x.shape)}")
        given = self._fingerprints(packed, x)
        for name, now, then in zip(("packed", "x"), given, record.fingerprints, strict=True):
            if now != then and None not in (now, then):
                raise ValueError(f"{name}: expected the values that forward saw, found others")
        if gates is not None:
            if not isinstance(gates, GateGradients) or gates.record is not record:
                raise ValueError("gates: expected the .gates of a data pass over this result")
            dy = None
        if out is not None:
            dtype = np.dtype(conf.desc.dtype)
            out = plain.check_weights("out", out, self._layout.shapes, dtype, lambda _: backend)
        elif wrt != "data":
            out = self._new_weight_gradients(backend)
        else:
            gates_out = GateGradients(record, backend.empty_bytes(kept_gradient_bytes(conf)))
        lengths, batch_sizes, resets, mask = record.rows
        data = UNWANTED if wrt == "weights" else None
        arguments = Arguments(
            x, weights, lengths=lengths, batch_sizes=batch_sizes, resets=resets, mask=mask,
            scratchpad=scratchpad, workspace=result.workspace, receipt=record.receipt, dy=dy,
            dstate_out=dstate, gates=gates and gates.buffer, dx=data, dstate=data,
            dside_inputs=data, gates_out=gates_out and gates_out.buffer,
            dparameters=tuple([a for cell in out for a in cell.values()]) if out else UNWANTED,
        )  # fmt: skip
        entry = self._entry(len(record.x_shape), record.state_axes, bool(accumulate))
        dx, state, side, _ = entry(*arguments)
        others = by_name(conf.desc, side)
        return Gradients(dx, state, out, others.pop("attention", None), gates_out, others)

    def _record(self, result: Result) -> ForwardRecord:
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
        empty = backend.empty, backend.empty_matrix
        return [{n: empty[is_matrix(n, s)](s, dtype) for n, s in cell} for cell in shapes]
