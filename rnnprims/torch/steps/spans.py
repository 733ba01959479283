"""Which steps each row runs, and in which order."""

from typing import NamedTuple

import torch
from torch import Tensor


class Spans(NamedTuple):
    steps: int
    batch: int
    reverse: bool
    lengths: Tensor | None

    def active(self, sequence: Tensor) -> Tensor:
        """Booleans that broadcast against a sequence, which is (T, N, ...)."""
        lengths = self.lengths.to(sequence.device)  # type: ignore[union-attr]
        if sequence.shape[1:2] != lengths.shape:
            raise ValueError(
                f"y: expected leaves of shape ({len(lengths)}, ...), since there are lengths, "
                f"found {tuple(sequence.shape[1:])}"
            )
        active = torch.arange(self.steps, device=sequence.device)[:, None] < lengths
        return active[(..., *[None] * (sequence.dim() - 2))]

    def zeroed(self, sequence: Tensor) -> Tensor:
        if self.lengths is None:
            return sequence
        return torch.where(self.active(sequence), sequence, sequence.new_zeros(()))

    def filled(self, sequence: Tensor) -> Tensor:
        """With a real step in place of the padding. That may hold anything, and even a zero could
        send a NaN to the gradients of the weights."""
        if (
            self.lengths is None
            or sequence.shape[1:2] != self.lengths.shape
            or not sequence.numel()
        ):
            return sequence
        longest = self.lengths.argmax()[None].to(sequence.device)
        real = self.zeroed(sequence.detach())[:1].index_select(1, longest)
        return torch.where(self.active(sequence), sequence, real)
