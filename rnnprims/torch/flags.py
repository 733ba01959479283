"""`resets` and `mask` as one tensor, which goes to an operation in the place of the lengths.

It holds (2, T, N) booleans: the resets, and the steps that run. The lengths are folded into both.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnnprims.runtime import arrays
from rnnprims.torch import context


def joined(
    sequence: Tensor | PackedSequence, batch_first: bool, lengths: Tensor | None, resets: Any,
    mask: Any,
) -> Tensor:  # fmt: skip
    """`resets` or `mask` may be None, but not both. A packed sequence's rows come out sorted."""
    order: Tensor | None = None
    shape: tuple[int, ...]
    if isinstance(sequence, PackedSequence):
        if lengths is not None:
            raise ValueError("lengths: expected None, since batch_sizes gives the lengths")
        x, batch_sizes, order, _ = sequence
        shape = batch_sizes.shape[0], _batch_of(sequence, mask if resets is None else resets)
    elif not isinstance(sequence, Tensor):
        raise TypeError(f"input: expected a tensor, found {arrays.describe(sequence)}")
    elif sequence.dim() not in (2, 3):
        raise ValueError(f"input: expected 2 or 3 axes, found shape {tuple(sequence.shape)}")
    else:
        x, shape = sequence, tuple(sequence.shape[:-1])[:: -1 if batch_first else 1]
    for name, given in (("resets", resets), ("mask", mask)):
        if given is not None:
            _check(name, given, shape, x.device)
    resets = torch.zeros_like(mask) if resets is None else resets
    runs = torch.ones_like(resets) if mask is None else mask.to(resets.device)
    both = torch.stack([resets, runs])
    if lengths is not None:
        time = torch.arange(shape[0], device=both.device)[:, None]
        both = both & (time < _checked_lengths(lengths, shape, x).to(both.device)).reshape(shape)
    return both if order is None else both.index_select(2, order.to(both.device))


def _batch_of(packed: PackedSequence, given: Any) -> int:
    """N. A compiled graph cannot read `batch_sizes`, so it takes N from the `given` flags, and the
    operation checks it later."""
    if packed.sorted_indices is not None:
        return packed.sorted_indices.shape[0]
    if torch.compiler.is_dynamo_compiling() and isinstance(given, Tensor) and given.dim() == 2:
        return given.shape[1]
    return int(packed.batch_sizes[0])


def _check(name: str, given: Any, shape: tuple[int, ...], device: torch.device) -> None:
    if not (isinstance(given, Tensor) and given.dtype is torch.bool):
        found = given.dtype if isinstance(given, Tensor) else arrays.describe(given)
        raise TypeError(f"{name}: expected a tensor of booleans, found {found}")
    if tuple(given.shape) != shape:
        raise ValueError(f"{name}: expected shape {shape}, found {tuple(given.shape)}")
    if not (given.is_cpu or given.device == device):
        raise ValueError(f"{name}: expected a tensor on {device}, found one on {given.device}")


def _checked_lengths(lengths: Tensor, shape: tuple[int, ...], x: Tensor) -> Tensor:
    """They are checked here, since the operation sees only the flags. A trace or an export can
    check their shape, but not their values."""
    steps, batch = (*shape, 1)[:2]
    if tuple(lengths.shape) != shape[1:] and tuple(lengths.shape) != (batch,):
        raise ValueError(f"lengths: expected shape ({batch},), found {tuple(lengths.shape)}")
    if context.route([x]) == context.COMPILED:
        return _check_in_graph(lengths, steps)
    if not torch.compiler.is_compiling() and (values := context.values_of(lengths)) is not None:
        arrays.integers("lengths", values, 0, steps)
    return lengths


@torch.library.custom_op("rnnprims::check_lengths", mutates_args=())
def _check_in_graph(lengths: Tensor, steps: int) -> Tensor:
    """It returns a copy, since a graph drops an operator whose result is not used."""
    arrays.integers("lengths", lengths.tolist(), 0, steps)
    return lengths.clone()


_check_in_graph.register_fake(lambda lengths, steps: torch.empty_like(lengths))


def are_joined(lengths: Tensor | None) -> bool:
    return lengths is not None and lengths.dim() > 1


def split(both: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The resets and the mask, as an entry takes them."""
    resets, mask = both.cpu().numpy()
    return resets, None if mask.all() else mask
