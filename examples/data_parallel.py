"""Trains an LSTM to add up a sequence, in two DistributedDataParallel processes.

    python examples/data_parallel.py --save weights.pt

The processes meet through a file and talk over the loopback interface. Started by torchrun, the
script instead joins the processes that torchrun gives it, on any number of machines.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import distributed, nn

import rnnprims.torch

PROCESSES, STEPS, BATCH = 2, 40, 48


class Adder(nn.Module):
    """Written for torch.nn, as an existing model would be."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.recurrent = nn.LSTM(1, 24, num_layers=2, batch_first=True)
        self.head = nn.Linear(24, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        _, (h, _) = self.recurrent(x)
        return self.head(h[-1])


def batches(rank: int, processes: int) -> Iterator[torch.Tensor]:
    """This process's share of each batch."""
    if BATCH % processes:
        raise ValueError(f"processes: expected a divisor of {BATCH}, found {processes}")
    generator = torch.Generator().manual_seed(0)
    for _ in range(STEPS):
        yield torch.randn(BATCH, 6, 1, generator=generator)[rank::processes] / 2


def train(model: nn.Module, rank: int = 0, processes: int = 1) -> list[float]:
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.8), []
    for x in batches(rank, processes):
        optimiser.zero_grad()
        loss = nn.functional.mse_loss(model(x), x.sum(dim=1))
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def work(rank: int, processes: int, meeting_place: str, save: Path | None) -> None:
    distributed.init_process_group("gloo", meeting_place, rank=rank, world_size=processes)
    model = rnnprims.torch.swap_modules(Adder())
    losses = train(nn.parallel.DistributedDataParallel(model), rank, processes)
    print(f"process {rank} of {processes}: loss {losses[0]:.3f} to {losses[-1]:.3f}")
    if rank == 0 and save:
        torch.save(model.state_dict(), save)
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("--save", type=Path, help="where to save the trained state_dict")
    save = parser.parse_args().save
    if distributed.is_torchelastic_launched():
        work(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), "env://", save)
        return
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    # Both libraries read this, so the processes share the cores out.
    os.environ["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // PROCESSES))
    with tempfile.TemporaryDirectory() as folder:
        meeting_place = Path(folder, "store").as_uri()
        torch.multiprocessing.spawn(work, (PROCESSES, meeting_place, save), PROCESSES)


if __name__ == "__main__":
    main()
