"""Tells whether a frozen module's weights are still those that it packed, without reading them.

PyTorch can mark a storage as copy-on-write. It drops the mark before it gives anyone an address to
write to: any operator, through any alias, and NumPy or DLPack. A marked storage that has no twin is
never copied or moved, so the mark is a *seal* that costs nothing.
"""

import collections
import gc
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, UntypedStorage, nn

from rnnprims.runtime import forks
from rnnprims.torch import context
from rnnprims.torch.context import address, is_copy_on_write

_IN_USE = "_is_read_by_rnnprims"


class _Seal:
    """One marking of a storage. Modules that share it thus notice when another marks it anew.

    It takes the place of the storage's `resize_`, after which PyTorch 2.13 could not drop the mark.
    """

    def __init__(self, storage: UntypedStorage) -> None:
        self._storage: Any = weakref.ref(storage)
        vars(storage)["resize_"] = self

    def __call__(self, size: int) -> Any:
        self._storage().data_ptr()
        return UntypedStorage.resize_(self._storage(), size)


class Watch:
    """Of sealed parameters. It also knows where in its storage each one lies."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        # While a storage is held, no other can take its address. A write that another thread began
        # before the sealing shows in the version when it ends. Inference tensors have none.
        self._marks = [
            (
                storage := weight.untyped_storage(),
                vars(storage)["resize_"],
                address(weight),
                None if weight.is_contiguous() else weight.stride(),
                None if weight.is_inference() else weight._version,
            )
            for weight in weights
        ]

    def are_unchanged(self, weights: Sequence[Tensor]) -> bool:
        for weight, (storage, seal, start, strides, version) in zip(weights, self._marks):  # noqa: B905
            if not (
                is_copy_on_write(weight)
                and storage.resize_ is seal
                and address(weight) == start
                and (weight.stride() == strides if strides else weight.is_contiguous())
                and (version is None or weight._version == version)
            ):
                return False
        return len(weights) == len(self._marks)


@forks.prepares
def watch_of(weights: Sequence[Tensor], x: Tensor) -> Watch | None:
    """Seals the weights of a call with this x. Gives None if a write could get past the seals, or
    if a weight is computed for each call, as by pruning or an adapter."""
    if not all(isinstance(weight, nn.Parameter) for weight in weights):
        return None
    unsealed = {id(weight): weight for weight in weights if not _is_sealed(weight)}.values()
    if unsealed and _are_exported(weights, x):
        return None
    for weight in unsealed:
        try:
            context.mark_copy_on_write(weight)
        except RuntimeError:  # its memory is NumPy's, a file's, or shared between processes
            unseal(unsealed)
            return None
        _Seal(weight.untyped_storage())
    return Watch(weights)


@forks.prepares
def kept_unsealed(weights: Sequence[Tensor]) -> list[Tensor]:
    """Aliases for a kernel to read. While they live, no other thread seals their storages."""
    aliases = [weight.detach() for weight in weights]
    for alias in aliases:
        vars(alias)[_IN_USE] = True
    return aliases


def unseal(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        if type(weight) is nn.Parameter and context.has_storage(weight) and _is_sealed(weight):
            weight.data_ptr()


def _is_sealed(weight: Tensor) -> bool:
    return is_copy_on_write(weight) and "resize_" in vars(weight.untyped_storage())


def _are_exported(weights: Sequence[Tensor], x: Tensor) -> bool:
    """Whether another library may hold an address from before. Its array keeps a tensor alive."""
    # DLPack takes only tensors that need no gradient. The call holds a weight as it holds x.
    holders = [context.count_holders(weight) for weight in weights if not weight.requires_grad]
    if holders and max(holders) > min(*holders, context.count_holders(x)):
        return True
    own = {id(weight): weight.untyped_storage() for weight in weights}
    counts = collections.Counter(own.values())
    shared = [storage for storage, n in counts.items() if context.count_tensors_on(storage) > n]
    if not all(storage.resizable() for storage in shared):  # as `numpy()` leaves it
        return True
    if not shared:
        return False
    found = gc.get_referrers(Tensor, nn.Parameter)
    if own.keys() - map(id, found):  # `gc.freeze` has hidden them, and perhaps their aliases
        return True
    # A state dict or an autograd graph is harmless. But DLPack holds its alias from C++, and CuPy
    # leaves no trace on one.
    return any(
        (context.count_holders(alias) > 1 or alias.is_cuda or _IN_USE in vars(alias))
        and context.has_storage(alias)
        and alias.untyped_storage() in shared
        for alias in found
        if type(alias) in (Tensor, nn.Parameter) and id(alias) not in own
    )
