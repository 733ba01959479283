"""Calls of a few steps and rows through swapped modules, beside torch.nn at its fastest."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from perf import backward, compare, ours, report
from perf.options import Options, progress
from perf.peers import PYTORCH, pytorch
from perf.report import Report, Row, Table, show
from perf.shapes import Shape
from perf.timing import FLOAT32_TOLERANCE, Contender, check_agreement, fastest_form
from rnnprims.torch import swap_modules

FROZEN = "frozen"
_GRID = [
    Shape(f"{cell}_t{steps}n{batch}h{size}", cell, 1, steps, batch, size, size)
    for cell, steps, batch, size in itertools.product(
        ("lstm", "gru", "rnn"), (1, 4), (1, 8), (64, 256, 1024)
    )
]

# From a module, the call that is timed. It gives tensors, in any nesting.
Job = Callable[[nn.Module], Callable[[], Any]]


def measure(options: Options) -> Report:
    shapes = options.shapes or _GRID
    steps = [s for s in shapes if s.steps == s.layers == s.directions == 1]
    parts = {
        "LSTM, GRU and RNN": (shapes, False, False),
        "Cells": (steps, True, False),
        "Cells, forward plus backward": (steps, True, True),
    }
    tables = []
    for title, (chosen, one_step, training) in parts.items():
        rows = []
        for shape in progress(chosen, title):
            module, arguments = _problem(shape, one_step)
            job = partial(_training if training else _inference, arguments)
            rows += race_swapped(shape, options, module, job, training)
        tables += tables_of(title, compare.by_threads(rows))
    bars = compare.bars(tables[0].rows)
    return Report("Short calls: speed of rnnprims.torch over torch.nn", tables, bars)


def race_swapped(
    shape: Shape, options: Options, model: nn.Module, job: Job, training: bool
) -> list[Row]:
    """A model as it is, with oneDNN on or off; after the swap; and in inference, frozen."""
    tolerance = backward.GRADIENT_TOLERANCE if training else FLOAT32_TOLERANCE
    # oneDNN serves convolutions and dense LSTMs, and the latter are gone after the swap.
    uses_onednn = any(isinstance(module, nn.LSTM) for module in model.modules())
    forms = {"oneDNN": True, "native": False} if uses_onednn else {"native": True}

    def contender(threads: int, onednn: bool, swap: Callable[[Any], Any] | None) -> Contender:
        twin = copy.deepcopy(model).train(training)
        setting = partial(_setting, threads, onednn, not training)
        return Contender(job(swap(twin) if swap else twin), _arrays, setting)

    def enter(threads: int) -> dict[str, Contender]:
        field = {ours.NAME: contender(threads, True, swap_modules)}
        expected = field[ours.NAME].outputs()
        if not training:
            field[FROZEN] = contender(threads, True, partial(swap_modules, frozen=True))
            check_agreement(f"{shape.name}, {FROZEN}", field[FROZEN].outputs(), expected)
        theirs = [replace(contender(threads, on, None), form=form) for form, on in forms.items()]
        label = f"{shape.name}, {ours.NAME} against {PYTORCH}"
        return field | {PYTORCH: fastest_form(label, theirs, expected, tolerance)}

    rows = compare.race_rows(shape, options, enter)
    for row in rows:
        compare.rate(row, ours.NAME, [PYTORCH])
        if FROZEN in row:
            row["frozen ratio"] = row[PYTORCH] / row[FROZEN]
    return rows


def tables_of(title: str, rows: list[Row]) -> list[Table]:
    columns = show(str, "shape", "threads") | show(report.seconds, PYTORCH, ours.NAME, FROZEN)
    groups = {"all": compare.every}
    return [
        Table(title, columns | show(report.ratio, "ratio", "frozen ratio"), rows),
        compare.summary(f"{title}: swapped, against torch.nn", rows, groups),
        compare.summary(f"{title}: frozen, against torch.nn", rows, groups, "frozen ratio"),
    ]


@contextmanager
def _setting(threads: int, onednn: bool, inference: bool) -> Iterator[None]:
    with pytorch.setting(threads, onednn, inference), ours.setting(threads):
        yield


def _problem(shape: Shape, one_step: bool) -> tuple[nn.Module, tuple[Any, Any]]:
    """A module, its x, and the state from which it goes on."""
    torch.manual_seed(0)
    name, sizes = shape.cell.upper(), (shape.input_size, shape.hidden_size)
    x = torch.randn(shape.steps, shape.batch, shape.input_size)
    size = shape.layers * shape.directions, shape.batch, shape.hidden_size
    states = [torch.randn(size).tanh() for _ in range(shape.n_states)]
    if one_step:
        module, x, states = getattr(nn, f"{name}Cell")(*sizes), x[0], [s[0] for s in states]
    else:
        module = getattr(nn, name)(*sizes, shape.layers, bidirectional=shape.bidirectional)
    return module, (x, tuple(states) if shape.n_states > 1 else states[0])


def _inference(arguments: tuple[Any, Any], module: nn.Module) -> Callable[[], Any]:
    return partial(module, *arguments)


def _training(arguments: tuple[Any, Any], cell: nn.Module) -> Callable[[], Any]:
    """As within a loop, where every input and output has a gradient."""
    leaves = [tensor.requires_grad_() for tensor in _tensors(arguments)] + list(cell.parameters())
    slopes = [state.detach().cos() for state in _tensors(arguments[1])]
    return lambda: torch.autograd.grad(cell(*arguments), leaves, slopes)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [tree] if torch.is_tensor(tree) else [t for branch in tree for t in _tensors(branch)]


def _arrays(tree: Any) -> list[np.ndarray]:
    return backward.arrays(_tensors(tree))
