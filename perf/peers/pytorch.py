"""PyTorch's torch.nn modules. Ragged input is packed beforehand, and y is left packed."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from perf.problem import Problem, stack_gates
from perf.shapes import Shape
from perf.timing import Contender

_GATE_ORDER = {"lstm": (0, 1, 2, 3), "gru": (1, 0, 2), "rnn": (0,)}


def inference(problem: Problem, threads: int) -> list[Contender]:
    shape = problem.shape
    module = build(problem, torch.nn).eval()
    x, states = inputs(problem), [torch.from_numpy(state) for state in problem.states]
    call = partial(module, x, _state(states))
    forms = [
        Contender(call, _read, partial(setting, threads, onednn, inference=True), form)
        for form, onednn in backends(shape).items()
    ]
    if shape.steps == shape.layers == shape.directions == 1:
        cell = getattr(torch.nn, f"{shape.cell.upper()}Cell")(shape.input_size, shape.hidden_size)
        cell.load_state_dict({k.removesuffix("_l0"): v for k, v in module.state_dict().items()})
        call = partial(cell, x[0], _state([state[0] for state in states]))
        forms.append(Contender(call, _read_cell, forms[0].setting, "cell"))
    return forms


def backends(shape: Shape) -> dict[str, bool]:
    """The settings of oneDNN that are worth a try. Only a dense LSTM is ever sent to it."""
    if shape.cell == "lstm" and not shape.ragged:
        return {"oneDNN": True, "native": False}
    return {"native": True}


@contextmanager
def setting(threads: int, onednn: bool = True, inference: bool = False) -> Iterator[None]:
    before = torch.get_num_threads(), torch.backends.mkldnn.enabled
    torch.set_num_threads(threads)
    torch.backends.mkldnn.enabled = onednn  # type: ignore[assignment]
    try:
        with torch.inference_mode(inference):
            yield
    finally:
        torch.set_num_threads(before[0])
        torch.backends.mkldnn.enabled = before[1]


def build(problem: Problem, library: ModuleType) -> torch.nn.Module:
    """The problem's network from torch.nn, or from a library that stands in for it."""
    shape = problem.shape
    module = getattr(library, shape.cell.upper())(
        shape.input_size, shape.hidden_size, shape.layers, bidirectional=shape.bidirectional
    )
    parameters = {}
    for index, weights in enumerate(problem.weights):
        layer, reverse = divmod(index, shape.directions)
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        for name, array in zip(names, stack_gates(weights, _GATE_ORDER[shape.cell]), strict=True):
            parameters[f"{name}_l{layer}" + "_reverse" * reverse] = torch.from_numpy(array)
    module.load_state_dict(parameters)
    return module


def inputs(problem: Problem) -> Any:
    return pack(problem, torch.from_numpy(problem.x))


def pack(problem: Problem, padded: torch.Tensor) -> Any:
    """`padded` as it is, or as a PackedSequence if the problem is ragged."""
    if problem.lengths is None:
        return padded
    return pack_padded_sequence(padded, torch.from_numpy(problem.lengths), enforce_sorted=False)


def values(sequence: Any) -> torch.Tensor:
    return sequence.data if isinstance(sequence, PackedSequence) else sequence


def _state(tensors: list[torch.Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors) or None


def _arrays(state: Any) -> list[np.ndarray]:
    return [tensor.numpy() for tensor in (state if isinstance(state, tuple) else [state])]


def _read(result: Any) -> list[np.ndarray]:
    y, state = result
    if isinstance(y, PackedSequence):
        y, _ = pad_packed_sequence(y)
    return [y.numpy(), *_arrays(state)]


def _read_cell(state: Any) -> list[np.ndarray]:
    states = [array[None] for array in _arrays(state)]
    return [states[0], *states]
