"""Forward plus backward through a PyTorch module, as a contender."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from perf import ours
from perf.peers import pytorch
from perf.problem import Problem
from perf.timing import Contender

# A gradient sums over all steps and rows, so its rounding error is larger than an output's.
GRADIENT_TOLERANCE = 1e-3


@contextmanager
def setting(threads: int, onednn: bool = True) -> Iterator[None]:
    """Both libraries get `threads`, since a model that holds our module uses both."""
    with pytorch.setting(threads, onednn), ours.setting(threads):
        yield


def contender(
    module: Any, problem: Problem, threads: int, onednn: bool = True, **keywords: Any
) -> Contender:
    """Gives y, and the gradients of x and of each parameter for a random gradient of y. The
    `keywords` go to the module."""
    shape, x = problem.shape, pytorch.inputs(problem)
    size = shape.steps, shape.batch, shape.directions * shape.hidden_size
    dy = torch.randn(size, generator=torch.Generator().manual_seed(0))
    dy = pytorch.values(pytorch.pack(problem, dy))
    parameters = [parameter for _, parameter in sorted(module.named_parameters())]
    leaves = [pytorch.values(x).requires_grad_(), *parameters]

    def call() -> tuple[torch.Tensor, ...]:
        y = pytorch.values(module(x, **keywords)[0])
        return y, *torch.autograd.grad(y, leaves, dy)

    return Contender(call, arrays, partial(setting, threads, onednn))


def arrays(tensors: Any) -> list[np.ndarray]:
    return [tensor.detach().float().numpy() for tensor in tensors]
