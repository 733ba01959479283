"""Trains a recurrent spiking network with a surrogate gradient, through `scan`.

    python examples/spiking_network.py

Each class is a pattern of spike times, with the same number of spikes on every channel, so only
their timing tells the classes apart. At the end, the same step is timed in its plain loop.
"""

import argparse
from typing import Any

import torch
from loops import compare
from torch import Tensor, nn

from rnnprims.torch import scan

STEPS, BATCH, CHANNELS, NEURONS, CLASSES = 100, 24, 20, 64, 5


class Spike(torch.autograd.Function):
    """A step function, with the slope of a fast sigmoid."""

    @staticmethod
    def forward(ctx: Any, excess: Tensor) -> Tensor:
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient / (1 + 5 * ctx.saved_tensors[0].abs()) ** 2


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.into, self.among = (
            nn.Linear(CHANNELS, NEURONS),
            nn.Linear(NEURONS, NEURONS, bias=False),
        )
        self.readout, self.leak = (
            nn.Linear(NEURONS, CLASSES),
            nn.Parameter(torch.full((NEURONS,), 2.0)),
        )

    def step(self, state: tuple[Tensor, Tensor], x: tuple[Tensor]) -> Any:
        potential, spikes = state
        kept = self.leak.sigmoid() * potential * (1 - spikes.detach())
        potential = kept + 4 * self.into(x[0]) + self.among(spikes)
        spikes = Spike.apply(potential - 1)
        return (potential, spikes), (spikes,)

    def forward(self, trains: Tensor, run: Any = scan) -> Tensor:
        rest = trains.new_zeros(trains.shape[1], NEURONS)
        _, (spikes,) = run(self.step, (rest, rest), (trains,))
        return self.readout(5 * spikes.mean(0))


def batch_of(patterns: Tensor) -> tuple[Tensor, Tensor]:
    """Spike trains, (T, N, channels), with each spike up to two steps off; and their classes."""
    labels = torch.randint(CLASSES, (BATCH,))
    times = patterns[:, labels] + torch.randint(5, (len(patterns), BATCH, CHANNELS))
    return torch.zeros(STEPS, BATCH, CHANNELS).scatter_(0, times, 1), labels


def main(arguments: list[str] | None = None) -> tuple[list[float], list[float]]:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("--updates", type=int, default=150)
    if (count := parser.parse_args(arguments).updates) < 1:
        parser.error(f"--updates: expected at least 1, found {count}")

    torch.manual_seed(0)
    network, patterns = Network(), torch.randint(STEPS - 4, (4, CLASSES, CHANNELS))
    optimiser, scores = torch.optim.Adam(network.parameters(), lr=5e-3), []
    for index in range(count):
        trains, labels = batch_of(patterns)
        logits = network(trains)
        optimiser.zero_grad()
        nn.functional.cross_entropy(logits, labels).backward()
        optimiser.step()
        scores.append((logits.argmax(1) == labels).float().mean().item())
        if index % 15 == 14:
            print(f"update {index + 1:4}: {sum(scores[-15:]) / 15:.0%} right")
    return scores, compare(lambda run: nn.functional.cross_entropy(network(trains, run), labels))


if __name__ == "__main__":
    main()
