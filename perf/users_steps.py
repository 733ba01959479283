"""Steps as users and their libraries write them. Each gives a module, its step, init and xs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map


class Loop(NamedTuple):
    module: nn.Module
    step: Callable[[Any, Any], tuple[Any, Any]]
    init: Any
    xs: Any


def plain_loop(step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any) -> tuple[Any, Any]:
    """For xs that are a tensor or a tuple of them, and the same for y."""
    ys = []
    for x in zip(*xs, strict=True) if isinstance(xs, tuple) else xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, tree_map(lambda *each: torch.stack(each), *ys) if len(
        tree_leaves(y)
    ) > 1 else torch.stack(ys)


def lstm(steps: int, batch: int, width: int) -> Loop:
    cell = nn.LSTMCell(width, width)

    def step(state: tuple[Tensor, Tensor], x: Tensor) -> Any:
        h, c = cell(x, state)
        return (h, c), h

    return Loop(cell, step, (torch.zeros(batch, width),) * 2, torch.randn(steps, batch, width))


def ligru(steps: int, batch: int, width: int) -> Loop:
    """The caller has computed the gates' inputs, as after a batch norm."""
    recurrent = nn.Linear(width, 2 * width, bias=False)

    def step(h: Tensor, gates: Tensor) -> Any:
        candidate, update = (gates + recurrent(h)).chunk(2, 1)
        update = torch.sigmoid(update)
        h = update * h + (1 - update) * F.leaky_relu(candidate)
        return h, h

    return Loop(recurrent, step, torch.zeros(batch, width), torch.randn(steps, batch, 2 * width))


def slstm(steps: int, batch: int, width: int) -> Loop:
    recurrent = nn.Linear(width, 4 * width)

    def step(state: tuple[Tensor, ...], gates: Tensor) -> Any:
        h, c, n, m = state
        i, f, z, o = (gates + recurrent(h)).view(batch, 4, width).unbind(1)
        decayed = m + F.logsigmoid(f)
        m = torch.max(i, decayed)
        i, f = torch.exp(i - m), torch.exp(decayed - m)
        c, n = f * c + i * torch.tanh(z), f * n + i
        h = torch.sigmoid(o) * c / n
        return (h, c, n, m), h

    init = (torch.zeros(batch, width),) * 4
    return Loop(recurrent, step, init, torch.randn(steps, batch, 4 * width))


def spiking(steps: int, batch: int, width: int) -> Loop:
    import snntorch

    net = nn.ModuleList(
        [nn.Linear(width, width), snntorch.Leaky(0.9), nn.Linear(width, 10), snntorch.Leaky(0.9)]
    )

    def step(state: tuple[Tensor, Tensor], x: Tensor) -> Any:
        spikes, hidden = net[1](net[0](x), state[0])
        spikes, output = net[3](net[2](spikes.to(x.dtype)), state[1])
        return (hidden, output), (spikes, output)

    init = torch.zeros(batch, width), torch.zeros(batch, 10)
    return Loop(net, step, init, torch.randn(steps, batch, width))


def liquid(steps: int, batch: int, width: int, mode: str = "default") -> Loop:
    from ncps.torch import CfCCell

    cell = CfCCell(width, width, mode, backbone_units=min(2 * width, 128))

    def step(h: Tensor, x: tuple[Tensor, Tensor]) -> Any:
        y, h = cell(x[0], h, x[1])
        return h, y

    xs = torch.randn(steps, batch, width), torch.rand(steps, batch, 1)
    return Loop(cell, step, torch.zeros(batch, width), xs)


def world_model(steps: int, batch: int, width: int) -> Loop:
    """A recurrent state-space model, with a Gaussian latent state."""
    latent, actions = max(width // 8, 3), 4
    net = nn.ModuleDict({
        "into": nn.Sequential(nn.Linear(latent + actions, width), nn.LayerNorm(width), nn.SiLU()),
        "gru": nn.GRUCell(width, width),
        "prior": nn.Sequential(nn.Linear(width, width), nn.ELU(), nn.Linear(width, 2 * latent)),
        "posterior": nn.Sequential(
            nn.Linear(2 * width, width), nn.ELU(), nn.Linear(width, 2 * latent)
        ),
    })  # fmt: skip

    def step(state: tuple[Tensor, Tensor], x: tuple[Tensor, ...]) -> Any:
        (h, z), (seen, action, noise) = state, x
        h = net["gru"](net["into"](torch.cat([z, action], -1)), h)
        mean, spread = net["posterior"](torch.cat([h, seen], -1)).chunk(2, -1)
        z = mean + (F.softplus(spread) + 0.1) * noise
        return (h, z), (h, z, mean, net["prior"](h))

    xs = tuple(torch.randn(steps, batch, size) for size in (width, actions, latent))
    return Loop(net, step, (torch.zeros(batch, width), torch.zeros(batch, latent)), xs)


def forecaster(steps: int, batch: int, width: int) -> Loop:
    """It reads its own last forecast, beside inputs that are known ahead."""
    net = nn.ModuleList([nn.GRUCell(2 + 5, width), nn.Linear(width, 2)])

    def step(state: tuple[Tensor, Tensor], known: Tensor) -> Any:
        h = net[0](torch.cat([state[1], known], 1), state[0])
        forecast = net[1](h)
        return (h, forecast), forecast

    init = torch.zeros(batch, width), torch.zeros(batch, 2)
    return Loop(net, step, init, torch.randn(steps, batch, 5))


def policy(steps: int, batch: int, width: int) -> Loop:
    """A stock nn.LSTM whose state is zeroed where an episode ends, as recurrent PPO has it."""
    memory = nn.LSTM(width, width)

    def step(state: tuple[Tensor, Tensor], x: tuple[Tensor, Tensor]) -> Any:
        goes_on = (1.0 - x[1]).view(1, -1, 1)
        y, (h, c) = memory(x[0][None], (goes_on * state[0], goes_on * state[1]))
        return (h[0], c[0]), y[0]

    xs = torch.randn(steps, batch, width), torch.rand(steps, batch).lt(0.05) * 1.0
    return Loop(memory, step, (torch.zeros(batch, width),) * 2, xs)


LOOPS = {
    make.__name__: make
    for make in (lstm, ligru, slstm, spiking, liquid, world_model, forecaster, policy)
}
