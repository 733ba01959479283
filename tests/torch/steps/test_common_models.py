"""Kinds of step that users have, written as their libraries write them."""

import math

import pytest
import torch
from torch import distributions, nn
from torch.nn import functional as F

from tests.support.scans import check, leaf, without_kernels

T, N, H = 3, 3, 8


def attending_decoder():
    """Additive attention over a padded memory, with coverage and a convolution over it."""
    size, net = 7, nn.ModuleDict()
    net.update({name: nn.Linear(H, H) for name in ("query", "key")})
    net.update({"score": nn.Linear(H, 1), "cell": nn.LSTMCell(2 * H, H), "out": nn.Linear(H, 11)})
    net.update({"location": nn.Conv1d(2, H, 3, padding=1), "words": nn.Embedding(11, H)})
    net.memory = nn.Parameter(leaf(N, size, H))
    is_padding = torch.arange(size) >= torch.tensor([7, 2, 4])[:, None]

    def step(state, token):
        h, c, weights, coverage = state
        location = net["location"](torch.stack([weights, coverage], 1)).transpose(1, 2)
        energies = net["query"](h).unsqueeze(1) + net["key"](net.memory) + location
        scores = net["score"](torch.tanh(energies)).squeeze(-1)
        weights = F.softmax(scores.masked_fill_(is_padding, -float("inf")), dim=1)
        context = torch.bmm(weights.unsqueeze(1), net.memory).squeeze(1)
        h, c = net["cell"](torch.cat([net["words"](token), context], -1), (h, c))
        return (h, c, weights, coverage + weights), F.log_softmax(net["out"](h), -1)

    init = leaf(N, H), leaf(N, H), torch.zeros(N, size), torch.zeros(N, size)
    return step, init, torch.randint(11, (T, N)), net


def runge_kutta():
    """An ODE-RNN on irregular times, which updates only the rows that have an observation."""
    field = nn.Sequential(nn.Linear(H + 1, 13), nn.Softplus(), nn.Linear(13, H))
    cell = nn.GRUCell(2, H)

    def slope(t, h):
        return field(torch.cat([h, t.expand(len(h), 1)], 1))

    def step(h, x):
        t, dt, seen, is_seen = x
        k1 = slope(t, h)
        k2 = slope(t + dt / 2, h + dt * k1 / 2)
        k3 = slope(t + dt / 2, h + dt * k2 / 2)
        k4 = slope(t + dt, h + dt * k3)
        h = h + (k1 + 2 * (k2 + k3) + k4) * dt * (1 / 6)
        h = torch.where(is_seen.unsqueeze(-1), cell(seen, h), h)
        return h, h

    dt = torch.rand(T)
    xs = dt.cumsum(0), dt, leaf(T, N, 2), torch.rand(T, N) < 0.6
    return step, leaf(N, H), xs, nn.ModuleList([field, cell])


def kalman_filter():
    """With a full covariance, two measurements, and the likelihood of each."""
    a, c, q, r = leaf(3, 3), leaf(2, 3), leaf(3), leaf(2)

    def step(state, z):
        mean, covariance = state
        mean, covariance = mean @ a.T, a @ covariance @ a.T + torch.diag(q.exp())
        innovation = c @ covariance @ c.T + torch.diag(r.exp())
        gain = covariance @ c.T @ torch.linalg.inv(innovation)
        predicted = distributions.MultivariateNormal(mean @ c.T, innovation)
        mean = mean + (gain @ (z - mean @ c.T).unsqueeze(-1)).squeeze(-1)
        covariance = (torch.eye(3) - gain @ c) @ covariance
        return (mean, covariance), predicted.log_prob(z)

    return step, (leaf(N, 3), torch.eye(3).repeat(N, 1, 1)), leaf(T, N, 2), [a, c, q, r]


def solving_filter():
    """The same kind, with a solve in the place of the inverse."""
    a, noise = leaf(3, 3), leaf(3)

    def step(state, z):
        mean, covariance = state
        covariance = a @ covariance @ a.T + torch.eye(3)
        innovation = covariance + noise.exp().diag()
        mean = mean + (covariance @ torch.linalg.solve(innovation, z - mean)[..., None])[..., 0]
        return (mean, covariance - covariance @ torch.linalg.solve(innovation, covariance)), mean

    return step, (leaf(N, 3), torch.eye(3).repeat(N, 1, 1)), leaf(T, N, 3), [a, noise]


def hidden_markov():
    """Forward and Viterbi recursions of a chain in which some transitions cannot happen."""
    scores, means = leaf(6, 6), leaf(6)
    allowed = torch.ones(6, 6).triu().tril(2).bool()

    def step(state, x):
        transitions = scores.masked_fill(~allowed, -math.inf).log_softmax(1)
        emissions = distributions.Normal(means, 1.0).log_prob(x.unsqueeze(1))
        alpha = torch.logsumexp(state[0].unsqueeze(2) + transitions, dim=1) + emissions
        best, pointers = (state[1].unsqueeze(2) + transitions).max(dim=1)
        return (alpha, best + emissions), (alpha.logsumexp(1), pointers)

    return step, (leaf(N, 6), leaf(N, 6)), leaf(T, N), [scores, means]


def clockwork_with_zoneout():
    inward, recurrent = nn.Linear(2, H), nn.Linear(H, H, bias=False)
    periods, slower = 2 ** torch.arange(4).repeat_interleave(2), torch.ones(H, H).triu()

    def step(state, x):
        h, tick = state
        new = torch.tanh(inward(x) + F.linear(h, recurrent.weight * slower))
        keeps = h.new_empty(h.shape).bernoulli_(0.2)
        new = keeps * h + (1 - keeps) * new
        h = torch.where(tick.unsqueeze(1) % periods == 0, new, h)
        return (h, tick + 1), h

    init = leaf(N, H), torch.zeros(N, dtype=torch.long)
    return step, init, leaf(T, N, 2), nn.ModuleList([inward, recurrent])


class Triangular(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scaled):
        ctx.save_for_backward(scaled)
        return scaled.gt(0).type_as(scaled)

    @staticmethod
    def backward(ctx, gradient):
        (scaled,) = ctx.saved_tensors
        return gradient * 0.3 * torch.max(1 - scaled.abs(), torch.zeros_like(scaled))


def adaptive_neurons():
    """Their thresholds rise with each spike, and they are refractory for two steps."""
    net = nn.ModuleList([nn.Linear(2, H), nn.Linear(H, H, bias=False)])
    net.tau = nn.Parameter(5 + torch.rand(H))

    def step(state, x):
        spikes, potential, adaptation, rest = state
        decay = torch.exp(-1 / net.tau)
        adaptation = decay * adaptation + (1 - decay) * spikes
        threshold = 0.1 + 1.8 * adaptation
        recurrent = net[1].weight.clone().fill_diagonal_(0)
        potential = 0.9 * potential + net[0](x) + spikes @ recurrent.T - spikes.detach() * threshold
        spikes = Triangular.apply((potential - threshold) / threshold) * (rest == 0)
        rest = torch.clamp(rest + 3 * spikes.int() - 1, 0, 2)
        return (spikes, potential, adaptation, rest), spikes

    init = torch.zeros(N, H), leaf(N, H), torch.zeros(N, H), torch.zeros(N, H, dtype=torch.int32)
    return step, init, leaf(T, N, 2), net


def addressed_memory():
    """A neural Turing machine's head: content, a circular shift, sharpening, and a write."""
    slots, width = 6, 4
    head, mix = nn.Linear(2 + width, 2 * width + 5), nn.Bilinear(width, 2, width)

    def step(state, x):
        memory, weights, read = state
        key, add, shift, gate, sharp = head(torch.cat([x, read], 1)).split([4, 4, 3, 1, 1], 1)
        content = F.cosine_similarity(memory, key.unsqueeze(1), dim=-1).softmax(1)
        weights = torch.lerp(weights, content, gate.sigmoid())
        rolled = torch.stack([weights.roll(k, 1) for k in (-1, 0, 1)], 2)
        weights = (rolled @ shift.softmax(1).unsqueeze(2)).squeeze(2) ** (1 + F.softplus(sharp))
        weights = F.normalize(weights, p=1, dim=1)
        free = torch.cumprod(1 - weights, 1) * (1 - weights).prod(1, keepdim=True)
        memory = memory * free.unsqueeze(2) + weights.unsqueeze(2) * add.tanh().unsqueeze(1)
        read = mix(torch.einsum("ns,nsw->nw", weights, memory), x)
        return (memory, weights, read), read

    init = leaf(N, slots, width), torch.full((N, slots), 1 / slots), leaf(N, width)
    return step, init, leaf(T, N, 2), nn.ModuleList([head, mix])


MODELS = (
    attending_decoder, runge_kutta, solving_filter, hidden_markov, clockwork_with_zoneout,
    addressed_memory,
)  # fmt: skip


@pytest.mark.parametrize("make", MODELS, ids=lambda make: make.__name__)
def test_the_program_of_a_model_agrees_with_its_loop(make):
    with without_kernels():
        check(*make(), lengths=[3, 0, 2])


@pytest.mark.parametrize("make", [kalman_filter, adaptive_neurons])
def test_a_model_on_the_kernels(make):
    check(*make())
