"""The operation for a device."""

import functools
from typing import Any

import torch

from rnnprims.torch.on_cpu import CpuOperation
from rnnprims.torch.on_cuda import CudaOperation
from rnnprims.torch.operation import Operation


def new_operation(
    network: str, batch_first: bool, dropout: float, stateful: bool, dtype: torch.dtype,
    device: torch.device, *more: Any,
) -> Operation:  # fmt: skip
    kind = CpuOperation if device.type == "cpu" else CudaOperation
    return kind(network, batch_first, dropout, stateful, dtype, device, *more)


operation_for = functools.lru_cache(256)(new_operation)
