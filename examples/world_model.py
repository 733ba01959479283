"""Trains a recurrent state-space model of a pushed pendulum, through `scan`.

    python examples/world_model.py

The model has a deterministic state h and a Gaussian one z. It sees noisy positions, and learns to
imagine them from the pushes alone. At the end, the same step is timed in its plain loop.
"""

import argparse
from typing import Any

import torch
from loops import compare
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from rnnprims.torch import scan

STEPS, BATCH, HIDDEN, LATENT = 64, 24, 48, 6
SEEN = 16  # steps, before the model has to imagine the rest


def episodes() -> tuple[Tensor, Tensor]:
    """The pushes, (T, N, 1), and the positions that follow them, (T, N, 2)."""
    pushes, angle, speed = torch.randn(STEPS, BATCH, 1), torch.randn(BATCH, 1), 0
    positions = []
    for push in pushes:
        speed = 0.95 * speed + 0.1 * (push - 2 * angle.sin())
        angle = angle + 0.5 * speed
        positions.append(torch.cat([angle.sin(), angle.cos()], 1))
    return pushes, torch.stack(positions) + 0.03 * torch.randn(STEPS, BATCH, 2)


def gaussian(parameters: Tensor) -> Normal:
    mean, spread = parameters.chunk(2, -1)
    return Normal(mean, nn.functional.softplus(spread) + 0.05, validate_args=False)


class WorldModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.into = nn.Sequential(nn.Linear(LATENT + 1, HIDDEN), nn.LayerNorm(HIDDEN), nn.SiLU())
        self.memory, self.decoder = nn.GRUCell(HIDDEN, HIDDEN), nn.Linear(HIDDEN + LATENT, 2)
        self.prior, self.posterior = (
            nn.Linear(HIDDEN, 2 * LATENT),
            nn.Linear(HIDDEN + 2, 2 * LATENT),
        )

    def observe(self, state: tuple[Tensor, Tensor], x: tuple[Tensor, Tensor]) -> Any:
        (h, z), (push, position) = state, x
        h = self.memory(self.into(torch.cat([z, push], 1)), h)
        belief = self.posterior(torch.cat([h, position], 1))
        z = gaussian(belief).rsample()
        return (h, z), (h, z, belief)

    def imagine(self, state: tuple[Tensor, Tensor], push: Tensor) -> Any:
        h = self.memory(self.into(torch.cat([state[1], push], 1)), state[0])
        z = gaussian(self.prior(h)).mean
        return (h, z), self.decoder(torch.cat([h, z], 1))

    def loss(self, pushes: Tensor, positions: Tensor, run: Any = scan) -> Tensor:
        _, (h, z, beliefs) = run(self.observe, start(), (pushes, positions))
        error = (self.decoder(torch.cat([h, z], 2)) - positions).square().sum(2)
        surprise = kl_divergence(gaussian(beliefs), gaussian(self.prior(h))).sum(2)
        return (50 * error + surprise).mean()

    @torch.no_grad()
    def imagined_error(self, pushes: Tensor, positions: Tensor) -> float:
        state, _ = scan(self.observe, start(), (pushes[:SEEN], positions[:SEEN]))
        _, imagined = scan(self.imagine, state, pushes[SEEN:])
        return (imagined - positions[SEEN:]).square().mean().sqrt().item()


def start() -> tuple[Tensor, Tensor]:
    return torch.zeros(BATCH, HIDDEN), torch.zeros(BATCH, LATENT)


def main(arguments: list[str] | None = None) -> tuple[list[float], list[float]]:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("--updates", type=int, default=300)
    if (count := parser.parse_args(arguments).updates) < 1:
        parser.error(f"--updates: expected at least 1, found {count}")

    torch.manual_seed(0)
    model, held_out = WorldModel(), episodes()
    optimiser, errors = (
        torch.optim.Adam(model.parameters(), lr=1e-2),
        [model.imagined_error(*held_out)],
    )
    for index in range(count):
        optimiser.zero_grad()
        model.loss(*episodes()).backward()
        optimiser.step()
        if index % 30 == 29 or index == count - 1:
            errors.append(model.imagined_error(*held_out))
            print(f"update {index + 1:4}: imagined positions are {errors[-1]:.3f} off")
    return errors, compare(lambda run: model.loss(*held_out, run))


if __name__ == "__main__":
    main()
