"""PyTorch's fused attention may read the carry."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend

from rnnprims.cells import TraceError
from tests.support.scans import check, leaf, loop, scan

T, N, HEADS, PLACES, WIDTH = 2, 3, 4, 3, 2
ALLOWED = torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 1]]).bool()  # one query sees nothing
pytestmark = pytest.mark.usefixtures("without_kernels")

# Of the carry and x, both (N, HEADS, PLACES, WIDTH).
ATTENTIONS = {
    "a mask": lambda h, x: attend(h, x, h, ALLOWED),
    "a mask of x": lambda h, x: attend(x, h, h, x.detach()[:, :1, None, :, 0], scale=0.3),
    "a bias of the carry": lambda h, x: attend(h, x, h, h[..., None, :, 0]),
    "causal, with fewer keys": lambda h, x: attend(h, x[:, :, :2], h[:, :, 1:], is_causal=True),
    "grouped heads": lambda h, x: attend(h, x[:, :2], h[:, 2:], enable_gqa=True),
    "dropout": lambda h, x: attend(h, x, h, dropout_p=0.3),
}


def problem():
    return leaf(N, HEADS, PLACES, WIDTH), leaf(T, N, HEADS, PLACES, WIDTH)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_scaled_dot_product_attention(name):
    check(lambda h, x: (ATTENTIONS[name](h, x), h), *problem())


def test_a_memory_that_multihead_attention_updates():
    layer, is_padding = nn.MultiheadAttention(4, 2, batch_first=True), torch.eye(N, 3).bool()

    def step(memory, x):
        both = torch.cat([memory, x], 1)
        return layer(memory, both, both, is_padding, need_weights=False)[0], memory

    check(step, leaf(N, 2, 4), leaf(T, N, 1, 4), layer, lengths=[2, 0, 1])


def test_a_gpus_attention_has_the_same_rule_and_takes_no_dropout():
    """Its operator exists only on CUDA, so this library gives it a kernel for the test."""
    name, bias, (init, xs) = "_scaled_dot_product_efficient_attention", torch.randn(3, 3), problem()

    def fused(dropout):
        def step(h, x):
            return getattr(torch.ops.aten, name)(h, x, h, bias, True, dropout, True, scale=2)[0], h

        return scan(step, init, xs)

    mask = bias.masked_fill(torch.ones(3, 3).triu(1).bool(), -torch.inf)
    expected = loop(lambda h, x: (attend(h, x, h, mask, scale=2), h), init, xs)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, lambda q, *_, **__: tuple(q.clone() for _ in range(4)), "CPU")
        torch.testing.assert_close(fused(0.0), expected, rtol=0, atol=1e-9)
        with pytest.raises(TraceError, match="drops out"):
            fused(0.5)


def test_a_gpus_flash_attention_is_causal_from_the_lower_right():
    """Its operator also returns numbers."""
    name, (init, xs) = "_scaled_dot_product_flash_attention", problem()

    def step(attention):
        return lambda h, x: (attention(h, both := torch.cat([h, x], 2), both), h)

    mask = torch.ones(PLACES, 2 * PLACES).tril(PLACES).bool()
    expected = loop(step(lambda *given: attend(*given, mask)), init, xs)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(
            name, lambda q, *_: tuple(0 if i in (4, 5) else q + 0 for i in range(9)), "CPU"
        )
        found = scan(
            step(lambda *given: getattr(torch.ops.aten, name)(*given, 0, True)[0]), init, xs
        )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)
