"""Trains a character-level language model twice, with rnnprims.torch and with torch.nn, and plots
each one's loss against wall time.

    python examples/character_model.py --cell GRU --steps 300 --plot loss.png

The text is the Python language reference that comes with the interpreter. It is by the Python
Software Foundation, under the PSF License.
"""

import argparse
import math
import time
from pathlib import Path
from pydoc_data.topics import topics
from types import ModuleType
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import rnnprims.torch

LIBRARIES = {"rnnprims.torch": rnnprims.torch, "torch.nn": nn}
STEPS_PER_ROW, BATCH, EMBEDDING = 64, 32, 64


class Corpus:
    def __init__(self, text: str) -> None:
        self.alphabet = sorted(set(text))
        index = {character: code for code, character in enumerate(self.alphabet)}
        self.codes = torch.tensor([index[character] for character in text])

    def draw(self, generator: torch.Generator) -> torch.Tensor:
        """Random passages, as (STEPS_PER_ROW + 1, BATCH) codes."""
        starts = torch.randint(len(self.codes) - STEPS_PER_ROW, (BATCH,), generator=generator)
        return self.codes[starts + torch.arange(STEPS_PER_ROW + 1)[:, None]]


class CharacterModel(nn.Module):
    def __init__(self, library: ModuleType, cell: str, symbols: int, hidden_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, EMBEDDING)
        self.recurrent = getattr(library, cell)(EMBEDDING, hidden_size, num_layers=2)
        self.head = nn.Linear(hidden_size, symbols)

    def forward(self, codes: torch.Tensor, state: object = None) -> tuple[torch.Tensor, object]:
        y, state = self.recurrent(self.embedding(codes), state)
        return self.head(y), state

    def loss(self, passages: torch.Tensor) -> torch.Tensor:
        """Of predicting each next character, in bits."""
        logits, _ = self(passages[:-1])
        nats = nn.functional.cross_entropy(logits.flatten(0, 1), passages[1:].flatten())
        return nats / math.log(2)


class Run(NamedTuple):
    model: CharacterModel
    seconds: list[float]
    losses: list[float]


def train(name: str, corpus: Corpus, cell: str, hidden_size: int, steps: int) -> Run:
    """Either library starts from the same weights and sees the same passages."""
    torch.manual_seed(0)
    model = CharacterModel(LIBRARIES[name], cell, len(corpus.alphabet), hidden_size)
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)
    generator = torch.Generator().manual_seed(0)
    model.loss(corpus.draw(generator)).backward()  # loads or compiles kernels, off the clock

    run, started = Run(model, [], []), time.perf_counter()
    for _ in (bar := trange(steps, desc=f"{name:14}", unit="step")):
        optimiser.zero_grad()
        loss = model.loss(corpus.draw(generator))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        run.losses.append(loss.item())
        run.seconds.append(time.perf_counter() - started)
        bar.set_postfix_str(f"{run.losses[-1]:.2f} bits", refresh=False)
    return run


@torch.no_grad()
def write(model: CharacterModel, corpus: Corpus, length: int = 240) -> str:
    """Draws text from the model, one character at a time."""
    code, state, text = corpus.codes[:1], None, ""
    for _ in range(length):
        logits, state = model(code, state)
        code = torch.multinomial((logits[0] / 0.7).softmax(0), 1)
        text += corpus.alphabet[code]
    return text


def plot(runs: dict[str, Run], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    for name, run in runs.items():
        label = f"{name}: {run.losses[-1]:.2f} bits after {run.seconds[-1]:.1f} s"
        axes.plot(run.seconds, run.losses, linewidth=1, marker="o", markevery=[-1], label=label)
    axes.set(title=title, xlabel="wall time (s)", ylabel="training loss (bits per character)")
    axes.set_xlim(left=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path)


def positive(word: str) -> int:
    if int(word) < 1:
        raise ValueError(word)
    return int(word)


def main(arguments: list[str] | None = None) -> dict[str, Run]:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("--cell", choices=["LSTM", "GRU", "RNN"], default="GRU")
    parser.add_argument("--hidden-size", type=positive, default=256)
    parser.add_argument("--steps", type=positive, default=300)
    parser.add_argument("--plot", type=Path, default=Path("loss.png"))
    chosen = parser.parse_args(arguments)

    corpus = Corpus("\n".join(topics.values()))
    runs = {
        name: train(name, corpus, chosen.cell, chosen.hidden_size, chosen.steps)
        for name in LIBRARIES
    }
    title = (
        f"{chosen.steps} steps of a two-layer {chosen.cell} of {chosen.hidden_size} units, "
        f"on {torch.get_num_threads()} thread(s)"
    )
    plot(runs, title, chosen.plot)
    print(write(runs["rnnprims.torch"].model, corpus), end="\n\n")
    for name, run in runs.items():
        print(f"{name:14} {run.losses[-1]:.3f} bits per character after {run.seconds[-1]:.1f} s")
    print(f"The plot is in {chosen.plot}")
    return runs


if __name__ == "__main__":
    main()
