"""Tensors as the engines' arrays."""

import ctypes
import sys
from collections.abc import Iterable

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from rnnprims.runtime.backend import Array, Shape

# The precision of the arithmetic, for each type of tensor.
ARITHMETIC = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}

# All of the process's memory as one buffer. It starts at 1, since NumPy takes 0 for no buffer.
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize - 1)).from_address(1))


def host_arrays(tensors: Iterable[Tensor], shapes: Iterable[Shape], dtype: np.dtype) -> list[Array]:
    """The memory of contiguous CPU tensors of this dtype, each in a shape of as many elements.

    The arrays do not own it, so the caller must hold the tensors while it uses them.
    `tensor.numpy()` is slower, and forbids for good that a storage is resized, as FSDP does.
    """
    arrays = []
    for tensor, shape in zip(tensors, shapes):  # noqa: B905  (a keyword makes it slow)
        address = tensor.data_ptr()
        if not address and tensor.numel():
            raise RuntimeError("input: expected tensors with memory, but a storage is freed")
        arrays.append(ndarray(shape, dtype, _MEMORY, address - 1 if address else 0))
    return arrays


def device_arrays(tensors: Iterable[Tensor], shapes: Iterable[Shape], _: np.dtype) -> list[Array]:
    """The same for CUDA tensors, which the engine takes as they are."""
    return [tensor.detach().view(shape) for tensor, shape in zip(tensors, shapes, strict=False)]
