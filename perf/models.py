"""Whole PyTorch models before and after `swap_modules`: inference, and an optimiser step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from perf import compare
from perf.options import Options, progress
from perf.report import Report
from perf.shapes import Shape
from perf.short_calls import race_swapped, tables_of


class Segmenter(nn.Module):
    """A convolutional front end and bidirectional LSTM layers, as in speaker segmentation."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, hidden = shape.input_size, shape.hidden_size
        self.input_shape = shape.batch, 1, 270 * shape.steps + 721
        layers: list[nn.Module] = []
        for sizes in ((1, 80, 251, 10), (80, width, 5), (width, width, 5)):
            layers += nn.Conv1d(*sizes, bias=False), nn.AvgPool1d(3)
            layers += nn.InstanceNorm1d(sizes[1]), nn.GELU()
        self.front = nn.Sequential(*layers)
        self.lstm = nn.LSTM(width, hidden, shape.layers, bidirectional=True, batch_first=True)
        self.head = nn.Sequential(nn.Linear(2 * hidden, hidden), nn.GELU(), nn.Linear(hidden, 7))

    def forward(self, wave: Tensor) -> Tensor:
        return self.head(self.lstm(self.front(wave).transpose(1, 2))[0])


class DualPath(nn.Module):
    """Bidirectional LSTMs that run within chunks and across them by turns, as in separation."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, hidden = shape.input_size, shape.hidden_size
        self.input_shape = shape.batch, shape.steps, width
        self.paths = nn.ModuleList(
            nn.ModuleList(
                [
                    nn.LSTM(width, hidden, bidirectional=True, batch_first=True),
                    nn.Linear(2 * hidden, width),
                    nn.LayerNorm(width),
                ]
            )
            for _ in range(shape.layers)
        )

    def forward(self, chunks: Tensor) -> Tensor:
        for lstm, linear, norm in self.paths:
            chunks = (chunks + norm(linear(lstm(chunks)[0]))).transpose(0, 1)
        return chunks


class Denoiser(nn.Module):
    """GRU layers that are called once for each frame of a spectrum, and give its mask."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        bins, hidden = shape.input_size, shape.hidden_size
        self.input_shape = shape.steps, shape.batch, bins
        self.encode, self.decode = nn.Linear(bins, hidden), nn.Linear(hidden, bins)
        self.gru = nn.GRU(hidden, hidden, shape.layers)

    def forward(self, spectrum: Tensor) -> Tensor:
        frames, state = [], None
        for frame in spectrum.split(1):
            y, state = self.gru(self.encode(frame).tanh(), state)
            frames.append(frame * self.decode(y).sigmoid())
        return torch.cat(frames)


MODELS: dict[Shape, Any] = {
    Shape("segmenter", "lstm", 4, 293, 4, 60, 128, bidirectional=True): Segmenter,
    Shape("dual_path", "lstm", 4, 100, 40, 64, 128, bidirectional=True): DualPath,
    Shape("frame_denoiser", "gru", 2, 50, 1, 161, 256): Denoiser,
}


def measure(options: Options) -> Report:
    if options.shapes:
        raise SystemExit("--shapes, --random: expected neither, since the models have their own")
    tables = []
    for title, job in (("Inference", _inference), ("An optimiser step", _optimiser_step)):
        rows = []
        for shape in progress(list(MODELS), title):
            torch.manual_seed(0)
            model = MODELS[shape](shape)
            x = torch.randn(model.input_shape)
            rows += race_swapped(shape, options, model, partial(job, x), job is _optimiser_step)
        tables += tables_of(title, compare.by_threads(rows))
    bars = compare.bars(tables[0].rows)
    return Report("Whole models: speed after swap_modules over that before", tables, bars)


def _inference(x: Tensor, model: nn.Module) -> Callable[[], Any]:
    return partial(model, x)


def _optimiser_step(x: Tensor, model: nn.Module) -> Callable[[], Any]:
    """Gives the loss and the gradients."""
    # At this rate the one batch is not learnt by heart, which would make gradients denormal.
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)

    def step() -> list[Any]:
        optimiser.zero_grad()
        loss = (model(x) - 1).square().mean()
        loss.backward()
        optimiser.step()
        return [loss, *(parameter.grad for parameter in model.parameters())]

    return step
