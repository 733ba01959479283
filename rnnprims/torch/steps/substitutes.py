"""PyTorch's functions that cannot be recorded on values that change from step to step, in terms of
others. On a CPU, the draws give the same numbers from a seed. Each takes `require` first, through
which it makes the checks that PyTorch's would."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rnnprims.torch.steps.refusal import OUT_OF_RANGE

Require = Callable[[Tensor, type[Exception], str, str], None]
_INVALID = "gives a distribution a parameter or a value that is not valid", "Check its arguments"


def _one_hot(require: Require, tensor: Tensor, num_classes: int = -1) -> Tensor:
    count = int(tensor.max()) + 1 if num_classes < 0 else num_classes
    if tensor.dtype is not torch.int64:
        raise RuntimeError(f"one_hot: expected indices of torch.int64, found {tensor.dtype}")
    require((tensor >= 0) & (tensor < count), RuntimeError, *OUT_OF_RANGE)
    return (tensor[..., None] == torch.arange(count, device=tensor.device)).long()


def _normal(require: Require, mean: Any, std: Any = 1.0, *, generator: Any = None) -> Tensor:
    if isinstance(std, Tensor):
        require(std >= 0, RuntimeError, *_INVALID)
    elif not std >= 0:
        raise RuntimeError(f"normal: expected a std from 0 up, found {std}")
    like = (mean + std).detach().contiguous()
    return (torch.empty_like(like).normal_(generator=generator) * std + mean).detach()


def _bernoulli(
    require: Require, input: Tensor, p: float | None = None, *, generator: Any = None
) -> Tensor:
    blank = input.new_empty(input.shape)
    if p is not None:
        return blank.bernoulli_(p, generator=generator)
    require((input >= 0) & (input <= 1), RuntimeError, *_INVALID)
    return (blank.uniform_(generator=generator) < input).to(input.dtype)


def _multinomial(
    require: Require,
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Any = None,
) -> Tensor:
    if num_samples != 1:
        return torch.multinomial(input, num_samples, replacement, generator=generator)
    require((input >= 0) & (input < torch.inf), RuntimeError, *_INVALID)
    require((input > 0).any(-1), RuntimeError, *_INVALID)
    times = torch.empty_like(input).exponential_(generator=generator)
    return (input.detach() / times).argmax(-1, keepdim=True)


def _is_all_true(require: Require, valid: Tensor) -> bool:
    """How a distribution checks its arguments."""
    require(valid, ValueError, *_INVALID)
    return True


SUBSTITUTES: dict[str, Any] = {
    "one_hot": _one_hot,
    "normal": _normal,
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
    "_is_all_true": _is_all_true,
}
