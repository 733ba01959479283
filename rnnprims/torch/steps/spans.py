"""Which steps each row runs, and in which order."""

from typing import NamedTuple

import torch
from torch import Tensor


class RowAxis(NamedTuple):
    """Along this axis, element i is of row `i // run % N`."""

    axis: int = 0
    run: int = 1


class Spans(NamedTuple):
    """Padding may hold anything, and any number there could send a NaN to the gradients of the
    weights. So where PyTorch computes a row's step that is not there, it repeats the longest row's:
    the one of the same time, or the first that it runs if it has none then."""

    steps: int
    batch: int
    reverse: bool
    lengths: Tensor | None

    def active(self, device: torch.device) -> Tensor:
        """(T, N)."""
        lengths = self.lengths.to(device)  # type: ignore[union-attr]
        return torch.arange(self.steps, device=device)[:, None] < lengths

    def zeroed(self, sequence: Tensor) -> Tensor:
        if self.lengths is None:
            return sequence
        if sequence.shape[1:2] != self.lengths.shape:
            raise ValueError(
                f"y: expected leaves of shape ({self.batch}, ...), since there are lengths, "
                f"found {tuple(sequence.shape[1:])}"
            )
        active = self.active(sequence.device)[(..., *[None] * (sequence.dim() - 2))]
        return torch.where(active, sequence, sequence.new_zeros(()))

    def filled(self, sequence: Tensor, where: RowAxis = RowAxis()) -> Tensor:  # noqa: B008
        """It is (T, ...), or (T,) if all rows share it. With no real step, it is zeros."""
        if self.lengths is None or not sequence.numel():
            return sequence
        if sequence.dim() == 1:
            return self.filled(sequence[:, None].expand(-1, self.batch)).gather(
                1, self._longest(sequence).expand(self.steps, 1)
            )[:, 0]
        active = self.active(sequence.device)
        rows = _by_row(sequence, where.axis + 1, self.batch, where.run)
        real = rows.detach().index_select(2, self._longest(rows))
        start = (active.any(1).sum() - 1).clamp(min=0)[None] * int(self.reverse)
        first = torch.where(active.any(), real.index_select(0, start), real.new_zeros(()))
        real = torch.where(active.any(1)[:, None, None, None], real, first)
        return torch.where(active[:, None, :, None], rows, real).reshape(sequence.shape)

    def filled_step(self, tensor: Tensor, active: Tensor, where: RowAxis = RowAxis()) -> Tensor:  # noqa: B008
        """The same for a tensor of one step, at which these rows are active."""
        if not tensor.numel():
            return tensor
        rows = _by_row(tensor[None], where.axis + 1, self.batch, where.run)
        real = rows.detach().index_select(2, self._longest(rows))
        return torch.where(active.to(rows.device)[:, None], rows, real).reshape(tensor.shape)

    def _longest(self, like: Tensor) -> Tensor:
        return self.lengths.argmax()[None].to(like.device)  # type: ignore[union-attr]


def _by_row(sequence: Tensor, axis: int, batch: int, run: int) -> Tensor:
    """(T, what comes before the rows, N, what comes after)."""
    for size in sequence.shape[axis + 1 :]:
        run = run * size
    return sequence.reshape(sequence.shape[0], -1, batch, run)
