"""The drop-ins run on PyTorch's threads, and leave them as they were."""

import torch

import rnnprims as rp
import rnnprims.torch
from tests.support.isolation import isolated


@isolated
def test_workers_that_a_drop_in_starts_keep_their_denormals():
    torch.set_num_threads(1)
    lstm, x = rnnprims.torch.LSTM(256, 256), torch.ones(20, 16, 256)
    torch.set_num_threads(2)
    rp.set_num_threads(2)
    lstm(x)
    assert (torch.full((10**6,), 1e-40) * 1.0).view(torch.int32).all()
