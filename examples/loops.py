"""The plain loop that `scan` stands for, and a race between the two."""

import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rnnprims.torch import scan


def plain_loop(step: Any, carry: Any, xs: tuple[Tensor, ...]) -> tuple[Any, tuple[Tensor, ...]]:
    ys = []
    for x in zip(*xs, strict=True):
        carry, y = step(carry, x)
        ys.append(y)
    return carry, tuple(map(torch.stack, zip(*ys, strict=True)))


def compare(loss_of: Callable[[Any], Tensor]) -> list[float]:
    """Prints the loss, and the best time of five for forward and backward, both ways."""
    losses = []
    for name, run in ("scan", scan), ("the plain loop", plain_loop):
        seconds = min(timeit.repeat(lambda run=run: loss_of(run).backward(), number=1))
        torch.manual_seed(0)
        losses.append(loss_of(run).item())
        print(f"{name:15} loss {losses[-1]:.5f}, forward and backward in {1e3 * seconds:.1f} ms")
    return losses
