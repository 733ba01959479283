"""Weights that are packed once, for serving."""

import itertools
import weakref
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor

from rnnprims.conf.desc import programs_of
from rnnprims.network.calibration import with_default_precision
from rnnprims.network.model import Model
from rnnprims.runtime import options, pickling
from rnnprims.torch import blueprint
from rnnprims.torch.context import ARITHMETIC
from rnnprims.torch.engines import new_operation, operation_for
from rnnprims.torch.operation import Operation, Rows, Settings
from rnnprims.torch.watch import kept_unsealed, watch_of

_DTYPES = ("float32", "bfloat16", "float16", "int8", "int16")
Precision = tuple[str | Sequence[str], str | None]  # `weights_dtype` and `input_weights_dtype`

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

    def __init__(
        self, dtype: str | None, widens_input: bool = False, chosen: Precision | None = None
    ) -> None:
        """`chosen` is from a sample. Released pickles give only `dtype`, and have all their
        matrices in it."""
        self.dtype, self._widens_input, self._chosen = dtype, widens_input, chosen
        self.key = str(next(_numbers))
        by_key[self.key] = self
        # The blueprint's key and `batch_first`, the watch, the operations, and copies of weights
        # that have no watch. They are one tuple, so that no thread sees a mix of two packings.
        self._held: tuple[Any, Any, Any, Any] = None, None, None, None
        self._misses = 0  # the calls since a watch last held

    def run(
        self, settings: Settings, inputs: Sequence[Tensor], first_state: int, rows: Rows
    ) -> list[Tensor]:
        """The outputs of an `Operation`, from the inputs of one that is not frozen."""
        (packed_for, watch, operations, _), weights = self._held, inputs[1:first_state]
        packing_key = settings.network, settings.batch_first
        if watch and packing_key == packed_for and watch.are_unchanged(weights):
            self._misses = 0
        else:
            operations = self._renewed(settings, packing_key, weights, inputs[0])
        if operations:
            operation, inputs = operations[settings.stateful], (inputs[0], *inputs[first_state:])
        else:
            dtype = ARITHMETIC.get(weights[0].dtype, torch.float32)  # which refuses any other
            operation = operation_for(settings, dtype, weights[0].device)
            inputs = inputs[0], *kept_unsealed(weights), *inputs[first_state:]
        return operation.forward(inputs, rows, False)

    def _renewed(
        self,
        settings: Settings,
        packing_key: tuple[str, bool],
        weights: Sequence[Tensor],
        x: Tensor,
    ) -> dict[bool, Operation] | None:
        """Weights that cannot be watched are read at each call: by the kernels, which None stands
        for, or else to compare them with those that were packed."""
        (packed_for, _, operations, copies), watch = self._held, None
        self._misses += 1
        is_due = self._misses.bit_count() == 1  # ever more rarely, if watches fail or do not last
        plan = blueprint.find(settings.network)
        needs_packing = self.dtype or programs_of(plan.desc)[0].phases
        if is_due or needs_packing:
            plan.check_values(weights)
        if is_due:  # before the weights are read, so that the next call sees a write in between
            watch = watch_of(weights, x)
        if not (watch or needs_packing):
            operations = copies = None
        elif not (copies and packing_key == packed_for and all(map(_is_same, copies, weights))):
            copies = None if watch else [weight.detach().clone() for weight in weights]
            operations = self._pack(settings, copies or weights)
        self._held = packing_key, watch, operations, None if watch else copies
        return operations

    def _pack(self, settings: Settings, parameters: Sequence[Tensor]) -> dict[bool, Operation]:
        check_precision(self.dtype, parameters[0])
        model = blueprint.find(settings.network).model(parameters, batch_first=settings.batch_first)
        if self._chosen:
            model = model.with_dtypes("float32", *self._chosen)
        elif self.dtype in ("int8", "int16") and self._widens_input:
            model = with_default_precision(model, self.dtype)
        else:
            model = model.with_dtypes(model.desc.dtype, self.dtype)
        return operations_of(model, settings, parameters[0].device)


def _is_same(copy: Tensor, weight: Tensor) -> bool:
    if (copy.dtype, copy.device) != (weight.dtype, weight.device):
        return False
    # Nothing may wait for the GPU while it records a graph.
    return (copy.is_cuda and torch.cuda.is_current_stream_capturing()) or torch.equal(copy, weight)


def operations_of(model: Model, settings: Settings, device: torch.device) -> dict[bool, Operation]:
    """For calls without an initial state, and with one."""
    rest = getattr(torch, model.desc.dtype), device, None, model.on_engine(device.type)
    forms = (settings._replace(dropout=0.0, stateful=stateful) for stateful in (False, True))
    return {form.stateful: new_operation(form, *rest) for form in forms}


pickling.register("torch freezer", Freezer, attrgetter("dtype", "_widens_input", "_chosen"))
