"""Trains a memory with a rule of its own, through `scan`.

    python examples/matrix_memory.py

A sequence binds keys to values, and binds some keys again. Each step must recall the latest value
of its key before it sees the new one. At the end, the same step is timed in its plain loop.
"""

import argparse
from typing import Any

import torch
from loops import compare
from torch import Tensor, nn

from rnnprims.torch import scan

STEPS, BATCH, SYMBOLS, HEADS, WIDTH = 64, 8, 16, 2, 32


def step(memory: Tensor, x: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor]]:
    """A delta rule whose correction saturates, and whose rate differs from unit to unit. The memory
    is (N, heads, keys, values)."""
    key, value, rate = x
    recalled = torch.einsum("nhk,nhkv->nhv", key, memory)
    correction = rate * torch.tanh(value - recalled)
    return memory + key[..., None] * correction[..., None, :], (recalled,)


class Recall(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.keys, self.values = (nn.Embedding(SYMBOLS, n * HEADS * WIDTH) for n in (1, 2))
        self.readout = nn.Linear(HEADS * WIDTH, SYMBOLS)

    def forward(self, keys: Tensor, values: Tensor, run: Any = scan) -> Tensor:
        key = nn.functional.normalize(self.keys(keys).unflatten(2, (HEADS, WIDTH)), dim=-1)
        value, rate = self.values(values).unflatten(2, (2, HEADS, WIDTH)).unbind(2)
        empty = torch.zeros(BATCH, HEADS, WIDTH, WIDTH)
        _, (recalled,) = run(step, empty, (key, value, rate.sigmoid()))
        return self.readout(recalled.flatten(2))


def new_batch() -> tuple[Tensor, Tensor, Tensor]:
    """Keys, values and answers, each (T, N). A key's first step has the answer -100, for none."""
    keys, values = torch.randint(SYMBOLS, (2, STEPS, BATCH))
    latest, answers = torch.full((BATCH, SYMBOLS), -100), []
    for key, value in zip(keys[..., None], values[..., None], strict=True):
        answers.append(latest.gather(1, key)[:, 0])
        latest.scatter_(1, key, value)
    return keys, values, torch.stack(answers)


def loss_of(logits: Tensor, answers: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), answers.flatten())


def main(arguments: list[str] | None = None) -> tuple[list[float], list[float]]:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("--updates", type=int, default=150)
    if (count := parser.parse_args(arguments).updates) < 1:
        parser.error(f"--updates: expected at least 1, found {count}")

    torch.manual_seed(0)
    model, scores = Recall(), []
    optimiser = torch.optim.Adam(model.parameters(), lr=2e-2)
    for index in range(count):
        keys, values, answers = new_batch()
        logits = model(keys, values)
        optimiser.zero_grad()
        loss_of(logits, answers).backward()
        optimiser.step()
        scores.append((logits.argmax(2) == answers)[answers >= 0].float().mean().item())
        if index % 15 == 14:
            print(f"update {index + 1:4}: {sum(scores[-15:]) / 15:.0%} recalled")
    return scores, compare(lambda run: loss_of(model(keys, values, run), answers))


if __name__ == "__main__":
    main()
