"""The operation for a device."""

import functools

import torch

from rnnprims.network.model import Model
from rnnprims.torch.on_cpu import CpuOperation
from rnnprims.torch.on_cuda import CudaOperation
from rnnprims.torch.operation import Operation, Settings


def new_operation(
    settings: Settings, dtype: torch.dtype, device: torch.device,
    autocast: torch.dtype | None = None, frozen: Model | None = None,
) -> Operation:  # fmt: skip
    kind = CpuOperation if device.type == "cpu" else CudaOperation
    return kind(settings, dtype, device, autocast, frozen)


operation_for = functools.lru_cache(256)(new_operation)
