"""Weights that are packed once, for serving."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from rnnprims.runtime import options
from rnnprims.torch import blueprint
from rnnprims.torch.context import ARITHMETIC
from rnnprims.torch.engines import new_operation
from rnnprims.torch.operation import Operation, Rows, Settings, check_storage

_DTYPES = ("float32", "bfloat16", "float16", "int8", "int16")

_numbers = itertools.count()
by_key: weakref.WeakValueDictionary[str, "Freezer"] = weakref.WeakValueDictionary()


def refuse_training() -> NoReturn:
    raise RuntimeError(
        "frozen: this module cannot train, since it runs on a packed copy of its weights and keeps "
        "nothing for a backward pass. To train it, call swap_modules(model) without frozen=True. "
        "To serve it, call model.eval() and run it under torch.no_grad()"
    )


def checked_dtype(dtype: Any) -> str | None:
    """The name of the type in which to keep the matrices, given as PyTorch or NumPy would."""
    if isinstance(dtype, torch.dtype):
        dtype = "int8" if dtype is torch.qint8 else str(dtype).removeprefix("torch.")
    return None if dtype is None else options.dtype_name("dtype", dtype, _DTYPES)


def check_precision(dtype: str | None, weight: Tensor) -> None:
    if dtype is not None and weight.dtype is torch.float64:
        raise ValueError(f"dtype: {dtype} weights compute in float32, but the module is float64")


class Freezer:
    """One module's packed weights. They are made at the first call, and again after a change.

    Attributes:
        key: stands for it in a compiled graph. See `by_key`.
    """

    def __init__(self, dtype: str | None, widens_input: bool = False) -> None:
        """Released pickles give only `dtype`, and have all their matrices in it."""
        self.dtype, self._widens_input, self.key = dtype, widens_input, str(next(_numbers))
        by_key[self.key] = self
        self.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return Freezer, (self.dtype, self._widens_input)

    def forget(self) -> None:
        # The sources' addresses and versions at the packing, the operations, and the sources. They
        # are one tuple, so that no thread sees a mix of two packings.
        self._held: tuple[Any, Any, Any] = None, None, None

    def run(
        self, settings: Settings, sources: Sequence[Tensor], inputs: Sequence[Tensor],
        first_state: int, rows: Rows,
    ) -> list[Tensor]:  # fmt: skip
        """An `Operation`'s outputs. Its parameters follow from the stored tensors in `sources`."""
        marks: list[object] = [settings[0], settings[1]]
        for tensor in sources:  # one that was made in inference mode has no version counter
            marks += tensor.data_ptr(), -1 if tensor.is_inference() else tensor._version
        packed_from, operations, _ = self._held
        if marks != packed_from:
            operations = self._pack(settings, inputs[1:first_state])
            # While their memory is held, no other tensor can take one of these addresses.
            self._held = marks, operations, [tensor.detach() for tensor in sources]
        return operations[settings[3]].forward((inputs[0], *inputs[first_state:]), rows, False)

    def _pack(self, settings: Settings, parameters: Sequence[Tensor]) -> dict[bool, Operation]:
        """For calls without an initial state, and with one."""
        (key, batch_first, _, _), first = settings, parameters[0]
        check_precision(self.dtype, first)
        dtype, plan = ARITHMETIC[first.dtype], blueprint.find(key)
        for name, parameter in zip(plan.names, parameters, strict=True):
            check_storage(name, parameter)
        values = [p.detach().to("cpu", dtype, copy=True).numpy() for p in parameters]
        network = plan.network(values, batch_first=batch_first)
        if self.dtype in ("int8", "int16") and self._widens_input:
            network = network.quantize(dtype=self.dtype)
        elif self.dtype is not None:
            network = network._with_model(network._model.with_dtypes("float32", self.dtype))
        model = network.to(first.device.type)._model
        rest = dtype, first.device, None, model
        return {s: new_operation((key, batch_first, 0.0, s), *rest) for s in (False, True)}
