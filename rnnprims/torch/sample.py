"""Chooses each frozen module's precision from what reaches it when the model runs on a sample."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from rnnprims.conf.desc import interface_of
from rnnprims.network.calibration import choose_precision
from rnnprims.network.layers import DEFAULT_TOLERANCE
from rnnprims.network.model import Model
from rnnprims.runtime import arrays
from rnnprims.torch import blueprint
from rnnprims.torch.base import KernelModule
from rnnprims.torch.frozen import Freezer, Precision, operations_of
from rnnprims.torch.operation import Rows, Settings, copied_to_host
from rnnprims.torch.trial import trial

Arguments = tuple[tuple[Any, ...], Mapping[str, Any]]


def checked_sample(model: nn.Module, sample: Any, dtype: str | None) -> Arguments:
    """The arguments and the keywords of a call of the model."""
    if dtype not in ("int8", "int16"):
        raise ValueError(f"sample: expected None unless dtype is int8 or int16, found {dtype=}")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError(
            "model: expected its lazy modules to have run, as the sample would set them"
        )
    if isinstance(sample, Tensor | PackedSequence):
        return (sample,), {}
    if isinstance(sample, tuple | Mapping):
        return (sample, {}) if isinstance(sample, tuple) else ((), sample)
    raise TypeError(
        "sample: expected a tensor, a tuple of arguments or a dict of keywords, "
        f"found {arrays.describe(sample)}"
    )


def choose(
    model: nn.Module, modules: Sequence[KernelModule], sample: Arguments, dtype: str
) -> list[Precision | None]:
    """For each module, or None if the sample does not reach it."""
    recorders = [_Recorder() for _ in modules]
    with trial(model), torch.compiler.set_stance("force_eager"):
        for module, recorder in zip(modules, recorders, strict=True):
            module._freezer = recorder
        try:
            model(*sample[0], **sample[1])
        except Exception as error:
            error.add_note("sample: the model raised this when swap_modules ran it on the sample")
            raise
    return [recorder.choose(dtype) if recorder.calls else None for recorder in recorders]


class _SampledCall(NamedTuple):
    """On the CPU, and in float32."""

    stateful: bool
    inputs: list[Tensor]
    rows: Rows
    # For each input that an earlier call gave: the number of that call, and of its output.
    carried: dict[int, tuple[int, int]]


class _Recorder(Freezer):
    """Runs a module in full precision, and keeps its calls."""

    def __init__(self) -> None:
        super().__init__(None)
        self.calls: list[_SampledCall] = []
        self._states: dict[bytes, tuple[int, int]] = {}  # the final ones, by their values

    def run(
        self, settings: Settings, inputs: Sequence[Tensor], first_state: int, rows: Rows
    ) -> list[Tensor]:
        outputs = super().run(settings, inputs, first_state, rows)
        plan = blueprint.find(settings.network)
        if not self.calls:
            self._settings = settings
            self._exact = plan.model(inputs[1:first_state], batch_first=settings.batch_first)
        given = [_copy(tensor) for tensor in (inputs[0], *inputs[first_state:])]
        count = len(plan.desc.state_sizes)
        states = given[1 : 1 + count * settings.stateful]
        known = (self._states.get(state.numpy().tobytes()) for state in states)
        carried = {index: source for index, source in enumerate(known, 1) if source}
        for index in range(len(outputs) - count, len(outputs)):
            state = _copy(outputs[index].to(inputs[0].dtype))
            self._states[state.numpy().tobytes()] = len(self.calls), index
        self.calls.append(_SampledCall(settings.stateful, given, copied_to_host(rows), carried))
        return outputs

    def choose(self, dtype: str) -> Precision:
        desc = choose_precision(self._exact, dtype, DEFAULT_TOLERANCE, self._replay)[0].desc
        return desc.weights_dtype or "float32", desc.input_weights_dtype

    def _replay(self, model: Model) -> np.ndarray:
        """All the y. A state that was carried from call to call is so again, with its errors."""
        operations = operations_of(model, self._settings, torch.device("cpu"))
        results: list[list[Tensor]] = []
        for stateful, inputs, rows, carried in self.calls:
            inputs = list(inputs)
            for index, (call, output) in carried.items():
                inputs[index] = results[call][output].view_as(inputs[index])
            results.append(operations[stateful].forward(inputs, rows, False))
        count = len(interface_of(model.desc).output_sizes)
        return torch.cat([y.flatten() for outputs in results for y in outputs[:count]]).numpy()


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32, copy=True).contiguous()
