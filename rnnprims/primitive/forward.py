"""The forward primitive."""

from __future__ import annotations

import os

import numpy as np
from numpy.typing import ArrayLike

from rnnprims.conf.ports import SEED, STAMP, UNWANTED, side_arguments
from rnnprims.primitive.base import Primitive
from rnnprims.primitive.descriptor import PrimitiveDesc
from rnnprims.primitive.engines import new_entry
from rnnprims.primitive.results import ForwardRecord, Result
from rnnprims.runtime import arrays, options
from rnnprims.runtime.backend import Array
from rnnprims.runtime.hints import Output, StateInput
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
    def _open(self, pd: PrimitiveDesc, has_capacity: bool) -> None:
        super()._open(pd, has_capacity)
        self._entry = new_entry(pd.conf, self._convention)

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
        **side_inputs: Output,
    ) -> Result:
        desc, receipt, side = self._pd.desc, None, None
        state_out = tuple(state_out) if type(state_out) is list else state_out
        if attention is not None or side_inputs:
            side = side_arguments(desc, side_inputs, attention=attention)
        if self._layout.training:
            receipt = new_receipt(seed)
            given = {"lengths": lengths, "batch_sizes": batch_sizes, "resets": resets, "mask": mask}
            rows = [v if v is None else arrays.as_array(n, v).copy() for n, v in given.items()]
            lengths, batch_sizes, resets, mask = rows  # copies, which backward needs
            if workspace is not None:  # the result has it as bytes
                workspace = self._backend_of(x).check_bytes("workspace", workspace, 0, True)
        elif seed is not None or workspace is not None:
            name = "workspace" if seed is None else "seed"
            raise ValueError(f"{name}: expected None, since prop_kind is not forward_training")
        elif lengths is not None:
            lengths = arrays.as_array("lengths", lengths)
        y = out if return_sequence is True else y_argument(return_sequence, out)
        results = self._entry(
            x, self._weights(packed), y, state, state_out, lengths, side, batch_sizes, resets, mask,
            None, scratchpad, workspace, receipt,
        )  # fmt: skip
        if receipt is None:
            return Result(*results)
        h = results[1][0] if isinstance(results[1], tuple | list) else results[1]
        seen = self._fingerprints(packed, x)
        record = ForwardRecord(desc, tuple(x.shape), len(h.shape) - 1, tuple(rows), receipt, seen)
        return Result(results[0], results[1], results[2], record)
