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
        k, small = (each + 0 * carry[0] for each in x)
        tens = 10**small
        digits = (tens - 1).clamp(min=1).log10().floor()
        return (2**k, k.exp2().log2(), tens, tens.log10(), digits, (k / 4).round() ** small), None

    with scans.default_dtype(dtype):
        k = torch.arange(-60.0, 60).view(1, N, -1).repeat(2, 1, 1)
        assert_same(step, (torch.zeros_like(k[0]),) * 6, (k, k % 7))


@DTYPES
@pytest.mark.parametrize("shape", [(N, 7), (N, 3, 7)], ids=["flat", "matrix"])
def test_a_straight_through_quantiser_gives_whole_numbers(dtype, shape):
    def step(h, x):
        drive = x[:, None] * x[:, :3, None] if h.dim() > 2 else x
        z = (0.5 * h + drive).clamp(-1, 1) * 3.3
        h = z + (z.round() - z).detach()
        return h, h

    with scans.default_dtype(dtype):
        assert_same(step, torch.zeros(shape), torch.randn(T, N, 7))


@pytest.mark.parametrize("shape", [(N, 7), (N, 3, 7)], ids=["flat", "matrix"])
def test_a_straight_through_value_may_come_from_outside(shape):
    def step(h, x):
        z = (h + 0.7) * (x[0][:, None] if h.dim() > 2 else x[0])
        h = z + (x[1] - z).detach()
        return h, h

    xs = torch.rand(T, N, 7), torch.randint(2, (T, *shape)).double()
    assert_same(step, torch.zeros(shape), xs)
