"""Running a user's model without leaving a trace in it."""

import contextlib
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

_CONTAINERS = dict, OrderedDict, defaultdict, list, deque, set


@contextlib.contextmanager
def trial(model: nn.Module) -> Iterator[None]:
    """Within it, the model is in evaluation mode and needs no gradients. Afterwards the random
    generators and each module's attributes, hooks and buffers are as they were."""
    modules = [vars(m) for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]
    held = [value for own in modules for value in own.values()]
    containers: list[tuple[Any, Any]]
    containers = [(c, c.copy()) for c in (*modules, *held) if type(c) in _CONTAINERS]
    # A module may also carry its state in a tensor that is no buffer.
    tensors = [*model.buffers(), *(value for value in held if type(value) is torch.Tensor)]
    values = [(t, t.detach().clone()) for t in tensors if not nn.parameter.is_lazy(t)]
    gpus = {t.get_device() for t in (*model.parameters(), *tensors) if t.device.type == "cuda"}
    generators = random.getstate(), np.random.get_state()
    try:
        with torch.no_grad(), torch.random.fork_rng(gpus):
            for own in modules:
                own["training"] = False
            yield
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        for container, content in containers:
            container.clear()
            (container.extend if type(container) in (list, deque) else container.update)(content)
        for tensor, value in values:
            if tensor.shape != value.shape:
                tensor.data = value
            elif tensor.layout is torch.strided and not tensor.is_meta and not tensor.equal(value):
                tensor.data.copy_(value)
