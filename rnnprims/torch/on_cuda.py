"""The operation on the CUDA engine, where PyTorch's settings and types choose the kernels."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnnprims.conf.desc import programs_of
from rnnprims.conf.parameters import PAIRED
from rnnprims.conf.ports import GROUPS, POSITION, Arguments
from rnnprims.engine import Entry
from rnnprims.network.model import Model, Passes
from rnnprims.primitive.engines import engine_named
from rnnprims.runtime.lazy import lazy
from rnnprims.torch.context import ARITHMETIC, allows_tf32
from rnnprims.torch.operation import Operation, Rows
from rnnprims.torch.storage import check_storage

_HALVES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
_TF32 = GROUPS  # in a receipt, since the setting may be another by the time of backward


def _check_copied(dtype: torch.dtype, name: str, tensor: Tensor) -> None:
    if ARITHMETIC.get(tensor.dtype) is not dtype:
        raise TypeError(f"{name}: expected {dtype}, found {tensor.dtype}")
    check_storage(name, tensor)


class CudaOperation(Operation):
    """It passes each call to a *variant*: a copy of itself for one choice of precision."""

    engine = "cuda"

    def _data_dtype(self) -> torch.dtype:
        """The factors' type, if it has 16 bits. But "bi_sum" keeps float32: it adds with atomics,
        which sm_80 lacks in bfloat16. So does a general program, which takes no narrow factors."""
        is_narrow = self._factors in _HALVES and self.desc.direction != "bi_sum"
        return (
            self._factors if is_narrow and not programs_of(self.desc)[0].interface else self.dtype
        )

    def forward(
        self, inputs: Sequence[Tensor], rows: Rows, save: bool, repeatable: bool = False
    ) -> list[Tensor]:
        # TF32 is allowed as in PyTorch's own way to compute this: cuDNN, or a loop of products.
        tf32 = allows_tf32(not self._y and self.blueprint.order == PAIRED)
        return Operation.forward(self._variant(inputs, tf32), inputs, rows, save, repeatable)

    def backward(
        self, inputs: Sequence[Tensor], rows: Rows, saved: Sequence[Tensor],
        incoming: Sequence[Tensor | None], wanted: Sequence[bool], last_use: bool = False,
    ) -> list[Tensor | None]:  # fmt: skip
        receipt: Any = saved[1].numpy()
        variant = self._variant(inputs, bool(receipt[_TF32]))
        return Operation.backward(variant, inputs, rows, (saved[0], receipt), incoming, wanted)

    @lazy
    def _variants(self) -> dict[tuple[str, bool], Operation]:
        return {}

    def _variant(self, inputs: Sequence[Tensor], tf32: bool) -> Operation:
        """The kernels read 16-bit parameters as they are, if all have the same type."""
        parameters = inputs[self._parameters]
        narrow = _HALVES.get(parameters[0].dtype, "") if parameters else ""
        if narrow and len({parameter.dtype for parameter in parameters}) > 1:
            narrow = ""
        if (variant := self._variants.get((narrow, tf32))) is not None:
            return variant
        rounds = tf32 and self.dtype is torch.float32 and self.desc.fpmath == "strict"
        variant, frozen = copy.copy(self), self._frozen
        variant._variants, variant._entries, variant._receipt = {}, {}, np.zeros_like(self._receipt)
        variant._receipt[_TF32] = tf32
        if not frozen:
            products = _HALVES.get(self._factors, "tf32" * rounds)
            types = (
                products,
                narrow * (self.dtype is torch.float32),
                _HALVES.get(self.data_dtype, ""),
            )
            variant.convention = self.convention._replace(narrow=types)
        elif rounds:
            desc = replace(frozen.desc, fpmath="tf32")
            variant._frozen = Model(desc, frozen.weights, Passes(desc, "cuda"))
        return self._variants.setdefault((narrow, tf32), variant)

    def _seeded(self, receipt: np.ndarray, seed: Tensor) -> tuple[Any, ...]:
        """It stays on the device, where each replay of a graph draws it anew."""
        return Arguments(seed=seed.to(self.device))[POSITION("receipt") + 1 :]

    @lazy
    def _backend(self) -> Any:
        return engine_named("cuda").backend_of(torch.empty(0, device=self.device))

    def _framework(self, zeroes_buffers: bool) -> object:
        return self._backend.for_framework(partial(_check_copied, self.dtype), zeroes_buffers)

    def _bind(self, kind: str, option: bool) -> Entry:
        with self._backend.device:
            return super()._bind(kind, option)
