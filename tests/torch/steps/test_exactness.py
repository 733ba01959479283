"""Steps count, pick and compare, so what is exact in the loop must be exact on the kernels."""

import pytest
import torch

from rnnprims.torch import scan
from tests.support import scans
from tests.support.scans import loop, tensors

T, N = 12, 8
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def assert_same(step, init, xs):
    found, expected = (tensors(run(step, init, xs)) for run in (scan, loop))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@DTYPES
@pytest.mark.parametrize("width", [20, 49, 100])
def test_sums_and_what_they_pick(dtype, width):
    def step(carry, x):
        (v, tag, count), (drive, pointers) = carry, x
        v = 0.5 * v + drive
        wins = v == v.max(1, keepdim=True).values
        tag = pointers.gather(1, tag[:, None])[:, 0]  # Viterbi's way back
        return (torch.where(wins, 0, v), tag, count + (v > 0).sum(1)), (wins, tag)

    with scans.default_dtype(dtype):
        init = torch.zeros(N, width), torch.randint(width, (N,)), torch.zeros(N, dtype=torch.long)
        assert_same(step, init, (torch.randn(T, N, width), torch.randint(width, (T, N, width))))


@DTYPES
def test_whole_powers_and_logarithms(dtype):
    def step(carry, x):
        k = x + 0 * carry[0]
        small = k.abs().clamp(max=5)
        tens = 10**small
        return (2**k, k.exp2().log2(), tens, tens.log10(), small**small), None

    with scans.default_dtype(dtype):
        xs = torch.arange(-60.0, 60).view(1, N, -1).repeat(2, 1, 1)
        assert_same(step, (torch.zeros_like(xs[0]),) * 5, xs)
