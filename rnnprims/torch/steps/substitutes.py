"""PyTorch's functions that cannot be recorded on values that change from step to step, in terms of
others. On a CPU, the draws give the same numbers from a seed."""

from typing import Any

import torch
from torch import Tensor


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    count = int(tensor.max()) + 1 if num_classes < 0 else num_classes
    return (tensor[..., None] == torch.arange(count, device=tensor.device)).long()


def _normal(mean: Any, std: Any = 1.0, *, generator: Any = None) -> Tensor:
    like = (mean + std).detach().contiguous()
    return (torch.empty_like(like).normal_(generator=generator) * std + mean).detach()


def _bernoulli(input: Tensor, p: float | None = None, *, generator: Any = None) -> Tensor:
    blank = input.new_empty(input.shape)
    if p is not None:
        return blank.bernoulli_(p, generator=generator)
    return (blank.uniform_(generator=generator) < input).to(input.dtype)


def _multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Any = None
) -> Tensor:
    if num_samples != 1:
        return torch.multinomial(input, num_samples, replacement, generator=generator)
    times = torch.empty_like(input).exponential_(generator=generator)
    return (input.detach() / times).argmax(-1, keepdim=True)


SUBSTITUTES: dict[str, Any] = {
    "one_hot": _one_hot,
    "normal": _normal,
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
    "_is_all_true": lambda valid: True,  # how a distribution checks its arguments
}
