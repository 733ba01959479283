"""`resets` and `mask` as one tensor, which goes to an operation in the place of the lengths.

It holds (2, T, N) booleans: the resets, and the steps that run. The lengths are folded into both.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnnprims.conf.call import Call, checked_lengths
from rnnprims.runtime import arrays
from rnnprims.torch import context


def joined(
    sequence: Tensor | PackedSequence, batch_first: bool, lengths: Tensor | None, resets: Any,
    mask: Any,
) -> Tensor:  # fmt: skip
    """At least one of the two is given. The rows of a packed sequence come out sorted."""
    order: Tensor | None = None
    shape: tuple[int, ...]
    if isinstance(sequence, PackedSequence):
        if lengths is not None:
            raise ValueError("lengths: expected None, since batch_sizes gives the lengths")
        order, shape = sequence.sorted_indices, (len(sequence[1]), int(sequence[1][0]))
    elif not isinstance(sequence, Tensor):
        raise TypeError(f"input: expected a tensor, found {arrays.describe(sequence)}")
    else:
        shape = tuple(sequence.shape[:-1])[:: -1 if batch_first else 1]
    for name, given in (("resets", resets), ("mask", mask)):
        if not (given is None or (isinstance(given, Tensor) and given.dtype is torch.bool)):
            found = given.dtype if isinstance(given, Tensor) else arrays.describe(given)
            raise TypeError(f"{name}: expected a tensor of booleans, found {found}")
        if given is not None and tuple(given.shape) != shape:
            raise ValueError(f"{name}: expected shape {shape}, found {tuple(given.shape)}")
    resets = torch.zeros_like(mask) if resets is None else resets
    both = torch.stack(
        [resets, torch.ones_like(resets) if mask is None else mask.to(resets.device)]
    )
    if lengths is not None:
        both = both & _present(lengths.to(both.device), shape)
    return both if order is None else both.index_select(2, order.to(both.device))


def _present(lengths: Tensor, shape: tuple[int, ...]) -> Tensor:
    steps, batch = (*shape, 1)[:2]
    if not torch.compiler.is_compiling():
        checked_lengths(Call(steps, batch, (*shape, 0), (), ()), context.values_of(lengths))
    return (torch.arange(steps, device=lengths.device)[:, None] < lengths).reshape(shape)


def are_joined(lengths: Tensor | None) -> bool:
    return lengths is not None and lengths.dim() > 1


def split(both: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The resets and the mask, as `with_timetable` takes them."""
    resets, mask = both.cpu().numpy()
    return resets, None if mask.all() else mask
