"""The ways to run a problem on the GPU: `net`, our PyTorch module, and cuDNN through torch.nn.

Input is on the GPU beforehand, and a call does not wait for its results.
"""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

import rnnprims as rp
import rnnprims.torch
from perf import ours
from perf.backward import GRADIENT_TOLERANCE
from perf.peers import pytorch
from perf.problem import Problem
from perf.timing import FLOAT32_TOLERANCE, Contender

DEVICE = torch.device("cuda")
CUDNN = "cuDNN"

Field = dict[str, Contender]
_LIBRARIES = {"module": rnnprims.torch, CUDNN: torch.nn}
# TF32 and float16 both keep 11 bits, so they round by 5e-4. A wrong gate differs by about 1e-1.
_ROUNDED_TOLERANCE = 1e-2


class Precision(NamedTuple):
    dtype: torch.dtype
    tolerance: float
    gradient_tolerance: float
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext


PRECISIONS = {
    "default": Precision(torch.float32, _ROUNDED_TOLERANCE, _ROUNDED_TOLERANCE),  # TF32 is allowed
    "float32": Precision(
        torch.float32,
        FLOAT32_TOLERANCE,
        GRADIENT_TOLERANCE,
        partial(torch.backends.cudnn.flags, enabled=True, allow_tf32=False),
    ),
    "float16": Precision(torch.float16, _ROUNDED_TOLERANCE, _ROUNDED_TOLERANCE),
}


def cudnn_version() -> int | None:
    if not (torch.cuda.is_available() and torch.backends.cudnn.is_available()):
        sys.exit(f"torch: expected a build with CUDA and cuDNN, found {torch.__version__}")
    return torch.backends.cudnn.version()


def _arrays(tree: Any) -> list[np.ndarray]:
    if isinstance(tree, tuple) and not isinstance(tree, PackedSequence):
        return [array for branch in tree for array in _arrays(branch)]
    return [pytorch.values(tree).numpy(force=True)]


def _inputs(problem: Problem, dtype: torch.dtype) -> tuple[Any, Any]:
    """x and the initial state. Ragged rows are sorted by length and packed, as cuDNN takes them."""
    if problem.lengths is not None:
        problem = replace(problem, lengths=problem.shape.lengths)
    on_host = pytorch.inputs(problem)
    x: Any = pytorch.values(on_host).to(DEVICE, dtype)
    if isinstance(on_host, PackedSequence):
        x = PackedSequence(x, on_host.batch_sizes)
    states = [torch.from_numpy(state).to(DEVICE, dtype) for state in problem.states]
    return x, states[0] if len(states) == 1 else tuple(states) or None


def _net(problem: Problem, dtype: torch.dtype) -> Contender:
    x, state = _inputs(problem, dtype)
    sizes = x.batch_sizes.numpy() if isinstance(x, PackedSequence) else None
    rounds = dtype == torch.float16 or torch.backends.cudnn.rnn.fp32_precision == "tf32"
    net = ours.network(problem, fpmath="tf32" if rounds else "strict")  # as cuDNN does
    net = net.astype("float16") if dtype == torch.float16 else net
    call = partial(net.to("cuda"), pytorch.values(x), state, batch_sizes=sizes)
    return Contender(call, _arrays)


def forward(problem: Problem, dtype: torch.dtype) -> Field:
    """Each gives y and the final states."""
    field = {"net": _net(problem, dtype)}
    for name, library in _LIBRARIES.items():
        module = pytorch.build(problem, library).to(DEVICE, dtype).eval()
        call = partial(module, *_inputs(problem, dtype))
        field[name] = Contender(call, _arrays, torch.inference_mode)
    return field


def training(problem: Problem, dtype: torch.dtype) -> Field:
    """Each gives y, and the gradients of x and of each parameter for a random gradient of y."""
    x, state = _inputs(problem, dtype)
    values = pytorch.values(x).requires_grad_()
    width = problem.shape.directions * problem.shape.hidden_size
    dy = torch.randn(*values.shape[:-1], width, generator=torch.Generator().manual_seed(0))

    def call(module: torch.nn.Module, leaves: list[torch.Tensor], dy: torch.Tensor) -> Any:
        y = pytorch.values(module(x, state)[0])
        return y, *torch.autograd.grad(y, leaves, dy)

    field = {}
    for name, library in _LIBRARIES.items():
        module = pytorch.build(problem, library).to(DEVICE, dtype)
        leaves = [values, *(parameter for _, parameter in sorted(module.named_parameters()))]
        field[name] = Contender(partial(call, module, leaves, dy.to(DEVICE, dtype)), _arrays)
    return field


def descriptor(problem: Problem, prop_kind: str) -> rp.PrimitiveDesc:
    shape = problem.shape
    desc = replace(ours.network(problem).desc, steps=shape.steps, batch=shape.batch)
    return rp.PrimitiveDesc(desc, prop_kind, "cuda")


def families(problem: Problem, dtype: torch.dtype) -> Field:
    """`net` with each family of recurrent kernels that has room for the weights."""
    field = {}
    for family in ("step", "block", "cluster", "grid"):
        forced = partial(mock.patch.dict, os.environ, RNNPRIMS_CUDA_KERNEL=family)
        try:
            with forced():
                descriptor(problem, "forward_inference")
        except ValueError:
            continue
        field[family] = replace(_net(problem, dtype), setting=forced)
    return field
