"""A loop over time for torch.jit.trace and the ONNX exporter that rests on it.

A trace unrolls Python's loops, and then serves one T. It keeps those of a TorchScript function.
"""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import GenericAlias
from typing import Any

import torch
from torch import Tensor

Advance = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], list[Tensor]]


def run(
    advance: Advance, shared: list[Tensor], sequences: list[Tensor], states: list[Tensor]
) -> list[Tensor]:
    """y and the final states. `advance` takes the `shared` tensors, a row of each sequence and the
    states, and gives a row of y, shaped as the last of `shared`, and the new states."""
    arguments = tuple(shared), tuple(sequences), tuple(states)
    with ThreadPoolExecutor(1) as other_thread:  # since one thread cannot record two traces
        loop = other_thread.submit(_script, advance, arguments).result()
    y, final = loop((*sequences, *shared), tuple(states))
    return [y, *final]


def _script(advance: Advance, arguments: tuple[tuple[Tensor, ...], ...]) -> Any:
    def advance_at(time: Tensor, given: Any, states: Any) -> Any:
        row = [sequence.index_select(0, time)[0] for sequence in given[: len(sequences)]]
        y, *new = advance(given[len(sequences) :], row, states)
        return y, tuple(new)

    shared, sequences, states = (tuple(t.detach() for t in group) for group in arguments)
    first = torch.zeros(1, dtype=torch.int64, device=states[0].device)
    sequences = tuple(s.new_zeros(1, *s.shape[1:]) for s in sequences)
    # TorchScript's tuples have a fixed length. ONNX would keep lists as sequences.
    Given: Any = GenericAlias(tuple, (Tensor,) * (len(sequences) + len(shared)))
    States: Any = GenericAlias(tuple, (Tensor,) * len(states))

    def loop(given: Given, states: States) -> tuple[Tensor, States]:
        # TorchScript knows only those names that the body uses.
        given, states = torch.jit.annotate(Given, given), torch.jit.annotate(States, states)
        times = torch.arange(given[0].size(0), device=states[0].device).unsqueeze(1)
        rows = [given[-1].unsqueeze(0)[:0]]
        for time in range(times.size(0)):
            y, states = step(times[time], given, states)
            rows.append(y.unsqueeze(0))
        return torch.cat(rows), states

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        step = torch.jit.trace(advance_at, (first, sequences + shared, states), check_trace=False)
        return torch.jit.script(loop)
