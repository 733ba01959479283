"""A swapped model trains under FSDP's `fully_shard`."""

import os
import sys

import pytest
import torch
from torch import distributed, nn

from rnnprims.torch import swap_modules
from tests.support import isolation
from tests.support.torch_modules import assert_agree

PROCESSES = 2


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.gru = nn.LSTM(3, 4, 2, bidirectional=True), nn.GRU(8, 5)
        self.cell = nn.GRUCell(5, 5)

    def forward(self, x):
        y, h = self.gru(self.lstm(x)[0])
        return self.cell(y[1], self.cell(y[0], h[0])) - 1


def train(model, rows):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    for x in torch.randn(3, 6, 4, 3, generator=torch.Generator().manual_seed(1)):
        optimiser.zero_grad()
        model(x[:, rows]).square().mean().backward()
        optimiser.step()


def work(rank, meeting_place):
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("gloo", meeting_place, rank=rank, world_size=PROCESSES)
    mesh = distributed.init_device_mesh("cpu", (PROCESSES,))
    model, alone = Encoder(), Encoder()
    fully_shard(model.gru, mesh=mesh)  # one is sharded before the swap, and the others after it
    swap_modules(model)
    for module in (model.lstm, model.cell, model):
        fully_shard(module, mesh=mesh)
    with torch.profiler.profile() as profile:
        train(model, slice(rank, None, PROCESSES))
    assert not any("sigmoid" in event.name for event in profile.events())
    train(alone, slice(None))
    assert_agree([p.full_tensor() for p in model.parameters()], list(alone.parameters()), 1e-6)
    distributed.barrier()
    print("agreed", flush=True)
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down


@pytest.mark.posix
def test_two_processes_train_to_the_result_of_one(tmp_path):
    code = "import runpy, sys; runpy.run_path(sys.argv[1])['work'](int(sys.argv[2]), sys.argv[3])"
    env = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": 1}
    store = (tmp_path / "store").as_uri()
    workers = [isolation.start("-c", code, __file__, r, store, env=env) for r in range(PROCESSES)]
    try:
        assert all("agreed" in isolation.finish(worker) for worker in workers)
    finally:
        for worker in workers:
            worker.family.close()
