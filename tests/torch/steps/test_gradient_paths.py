"""What the loss does not reach has no gradient, as in the loop."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

from rnnprims.torch import context, scan
from tests.support.scans import assert_close, leaf, loop, tensors

T, N, H = 5, 3, 6


class Stacked(nn.Module):
    """The lower layer does not hear from the upper one, and y hears from that a step late."""

    def __init__(self):
        super().__init__()
        self.lower, self.upper = nn.RNNCell(H, H), nn.RNNCell(H, H)
        self.gain, self.head = nn.Parameter(leaf(H)), nn.Linear(H, 2)
        self.init = nn.ParameterList([leaf(N, H) for _ in range(3)])

    def forward(self, carry, x):
        low = self.lower(x, carry[0])
        new = low, self.upper(low, carry[1]), 2 * low
        return new, (low * self.gain, self.head(low), carry[1])


class Memory(nn.Module):
    """The carry is a matrix, which does not hear from the query."""

    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(H, 4), nn.Linear(H, 4)
        self.init = nn.ParameterList([leaf(N, 4, H)])

    def forward(self, carry, x):
        memory = 0.9 * carry[0] + self.key(x)[..., None] * x[:, None]
        return (memory,), (self.query(x)[..., None] * memory).sum(1)


@pytest.mark.parametrize("lengths", [None, [5, 0, 3]])
@pytest.mark.parametrize("kind", [Stacked, Memory])
def test_the_gradients_of_each_result_alone(kind, lengths):
    net, xs = kind(), leaf(T, N, H)

    def gradients(run):
        found = tensors(run(net, tuple(net.init), xs, lengths=lengths))
        leaves = xs, *net.parameters()
        return [
            torch.autograd.grad(each.sin().sum(), leaves, retain_graph=True, allow_unused=True)
            for each in found
        ]

    found, expected = gradients(scan), gradients(loop)
    missing = [[[g is None for g in each] for each in every] for every in (found, expected)]
    assert missing[0] == missing[1]
    assert any(map(any, missing[0]))
    assert_close(found, expected, 1e-9)


def test_an_optimiser_does_not_decay_what_the_loss_does_not_reach():
    first, xs = Stacked(), torch.randn(T, N, H)

    def trained(run):
        net = copy.deepcopy(first)
        optimiser = torch.optim.AdamW(net.parameters(), lr=0.1, weight_decay=0.5)
        for _ in range(3):
            optimiser.zero_grad()
            run(net, tuple(net.init), xs)[1][1].square().sum().backward()
            optimiser.step()
        return net

    net = trained(scan)
    assert net.upper.weight_hh.equal(first.upper.weight_hh)
    assert_close(net.state_dict(), trained(loop).state_dict(), 1e-9)


def test_another_weights_hook_and_earlier_chunks_change_nothing():
    net = Stacked()
    net.lower.bias_hh.register_hook(lambda gradient: 2 * gradient)
    carry = tuple(net.init)
    for chunk in torch.randn(20, 2, N, H):
        carry, _ = scan(net, carry, chunk)
    with mock.patch.object(context, "has_gradient_hooks", wraps=context.has_gradient_hooks) as ask:
        carry[0].sum().backward()
    assert net.upper.weight_hh.grad is None
    assert ask.call_count < 20 * 10  # each chunk looks only at its own weights


def with_hooks(net, loss):
    for weight in net.parameters():
        weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    loss().backward()


def with_later_hooks(net, loss):
    total = loss()
    for weight in net.parameters():
        weight.register_post_accumulate_grad_hook(lambda w: [w.grad.clamp_(-1, 1), None][1])
    total.backward()


def with_a_hook_on_an_encoder(net, loss):
    encoder = nn.Tanh()
    encoder.register_full_backward_hook(lambda _, __, found: [found[0].norm(), None][1])
    loss(encoder).backward()


def compiled(net, loss):
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda total: total.backward(), backend="eager")(loss())


@pytest.mark.parametrize(
    "backward", [with_hooks, with_later_hooks, with_a_hook_on_an_encoder, compiled]
)
def test_what_cannot_take_none_gets_zeros(backward):
    first, xs = Stacked(), torch.randn(T, N, H)

    def gradients(run):
        net = copy.deepcopy(first)
        low, high, last = net.init
        backward(net, lambda encode=abs: run(net, (low, encode(high), last), xs)[0][0].sum())
        return [torch.zeros_like(w) if w.grad is None else w.grad for w in net.parameters()]

    assert_close(gradients(scan), gradients(loop), 1e-9)
