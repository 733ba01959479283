"""The caller may use its tensors as it would after the loop."""

import pytest
import torch
from torch import nn

from rnnprims.torch import scan
from tests.support.scans import assert_close, leaf, loop, tensors

T, N, H = 5, 3, 6
OUTPUTS = {
    "twice": lambda h, head: (h, h),
    "a part": lambda h, head: (out := head(h), out[:, :1], out.detach()),
    "halves": lambda h, head: head(h).chunk(2, -1),
    "saved by autograd": lambda h, head: (h, head(h).softmax(-1)),
    "spread": lambda h, head: head(h)[:, None].expand(-1, 2, -1).mT,
}


@pytest.mark.parametrize("lengths", [None, [5, 2, 0]])
@pytest.mark.parametrize("name", OUTPUTS)
def test_each_y_is_dense_and_may_be_changed_in_place(name, lengths):
    cell, head, xs = nn.RNNCell(H, H), nn.Linear(H, 4), leaf(T, N, H)

    def step(h, x):
        return (h := cell(x, h)), OUTPUTS[name](h, head)

    def changed(run):
        ys = tensors(run(step, torch.zeros(N, H), xs, lengths=lengths)[1])
        for factor, y in enumerate(ys, 2):
            y.view(-1)[::2] *= factor
        loss = sum(y.square().sum() for y in ys)
        return ys, torch.autograd.grad(loss, [xs, *head.parameters()], materialize_grads=True)

    assert_close(changed(scan), changed(loop), 1e-9)


def test_the_last_carry_may_be_stored_in_init_before_backward():
    layer, xs = nn.Linear(H, H), torch.randn(T, N, H)

    def gradient(run):
        state = torch.ones(N, H)
        last, ys = run(lambda v, x: (0.9 * v + layer(x), (v + 0).sin()), state, xs)
        state.copy_(last.detach())
        return torch.autograd.grad(ys.sum(), layer.weight)

    assert_close(gradient(scan), gradient(loop), 1e-9)
