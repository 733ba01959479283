"""Tensors as the engines' arrays."""

import ctypes
import sys

import numpy as np
import torch
from torch import Tensor

from rnnprims.runtime.backend import Shape

# The precision of the arithmetic, for each type of tensor.
ARITHMETIC = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}
_NUMPY = {
    dtype: np.dtype(str(dtype).removeprefix("torch."))
    for dtype in (torch.float32, torch.float64, torch.uint8, torch.int64)
}


class _TensorMemory(ctypes.Array):
    """The bytes from a tensor's address on. It keeps the tensor alive."""

    __slots__ = ("tensor",)
    _type_, _length_ = ctypes.c_char, sys.maxsize

    tensor: Tensor


def host_array(tensor: Tensor, shape: Shape) -> np.ndarray:
    """The memory of a contiguous CPU tensor, in a shape of as many elements.

    It is for the length of one call. `tensor.numpy()` would be slower, and would forbid for good
    that the storage is resized, which FSDP does to every parameter.
    """
    address = tensor.data_ptr()
    if not address and tensor.numel():
        raise RuntimeError("input: expected tensors with memory, found one whose storage is freed")
    memory = _TensorMemory.from_address(address)
    memory.tensor = tensor
    return np.ndarray(shape, _NUMPY[tensor.dtype], memory)


def device_array(tensor: Tensor, shape: Shape) -> Tensor:
    """The same for a contiguous CUDA tensor."""
    return tensor.detach().view(shape)
