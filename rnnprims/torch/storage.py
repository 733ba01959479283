"""Checks that a tensor's storage reaches as far as its shape says.

FSDP frees the storage of a parameter between its uses, and any storage can be resized. Neither our
kernels nor PyTorch's copies would notice.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def check_storage(name: str, tensor: Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested or not (count := tensor.numel()):
        return
    if not tensor.is_contiguous():
        count = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + count) * tensor.itemsize
    size = len(tensor.untyped_storage())
    if size < needed:
        found = f"has {size} of its {needed} bytes" if size else "is freed"
        raise RuntimeError(f"{name}: expected tensors with memory, but a storage {found}")


def check_dense_storages(names: Iterable[str], tensors: Sequence[Tensor]) -> None:
    """Quick enough for every call, since it takes the tensors to be dense. Whatever copies one that
    is not must first call `check_storage`."""
    try:
        for tensor in tensors:
            offset = tensor.storage_offset()
            if len(tensor.untyped_storage()) < tensor.nbytes + (
                offset and offset * tensor.itemsize
            ):
                break
        else:
            return
    except RuntimeError:  # a sparse tensor, which the operation refuses
        pass
    for name, tensor in zip(names, tensors, strict=False):
        check_storage(name, tensor)
