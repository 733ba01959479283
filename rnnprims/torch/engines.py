"""The operation for a device."""

import torch

from rnnprims.network.model import Model
from rnnprims.torch import blueprint
from rnnprims.torch.on_cpu import CpuOperation
from rnnprims.torch.on_cuda import CudaOperation
from rnnprims.torch.operation import Operation, Settings

_KEPT = 64  # operations of one blueprint


def new_operation(
    settings: Settings, dtype: torch.dtype, device: torch.device,
    autocast: torch.dtype | None = None, frozen: Model | None = None,
) -> Operation:  # fmt: skip
    kind = CpuOperation if device.type == "cpu" else CudaOperation
    return kind(settings, dtype, device, autocast, frozen)


def operation_for(
    settings: Settings, dtype: torch.dtype, device: torch.device,
    autocast: torch.dtype | None = None,
) -> Operation:  # fmt: skip
    kept, key = blueprint.find(settings.network).operations, (settings, dtype, device, autocast)
    if (operation := kept.get(key)) is None:
        if len(kept) >= _KEPT:  # a schedule may give each step a dropout of its own
            kept.clear()
        operation = kept[key] = new_operation(*key)
    return operation
