"""The ready cells as a researcher writes them in PyTorch: a loop over time, with all that depends
on the input alone hoisted out of it. Each runs on the parameters of a one-layer `Recurrent`."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear, logsigmoid

from rnnprims.cells import Cell, LayerNormGru, LayerNormLstm, MinGru, SLstm, Sru

_Named = Mapping[str, Tensor]
# From the parameters, x, x W + b for all steps, and a zero state: each step's h.
_Steps = Callable[[_Named, Tensor, Tensor, Tensor], Iterator[Tensor]]


def _normalised(values: Tensor, gain: Tensor, shift: Tensor | None = None) -> Tensor:
    return layer_norm(values, values.shape[-1:], gain, shift)


def _layer_norm_lstm(p: _Named, x: Tensor, inputs: Tensor, h: Tensor) -> Iterator[Tensor]:
    c, recurrent = h, p["weight_hh"].T
    for sums in _normalised(inputs, p["input_gain"], p["shift"]).unbind():
        i, f, candidate, o = (sums + _normalised(h @ recurrent, p["recurrent_gain"])).chunk(4, 1)
        c = torch.addcmul(f.sigmoid() * c, i.sigmoid(), candidate.tanh())
        h = o.sigmoid() * _normalised(c, p["cell_gain"], p["cell_shift"]).tanh()
        yield h


def _layer_norm_gru(p: _Named, x: Tensor, inputs: Tensor, h: Tensor) -> Iterator[Tensor]:
    size, recurrent = h.shape[1], p["weight_hh"].T
    sizes = [2 * size, size]
    gate_shift, input_shift, recurrent_shift = p["shift"].split([*sizes, size])
    input_gains, gains = p["input_gain"].split(sizes), p["recurrent_gain"].split(sizes)
    normalised = map(_normalised, inputs.split(sizes, 2), input_gains, (gate_shift, input_shift))
    for gates, candidate in zip(*(part.unbind() for part in normalised), strict=True):
        for_gates, for_candidate = (h @ recurrent).split(sizes, 1)
        update, reset = (gates + _normalised(for_gates, gains[0])).sigmoid().chunk(2, 1)
        kept = _normalised(for_candidate, gains[1], recurrent_shift)
        h = torch.lerp(h, torch.addcmul(candidate, reset, kept).tanh(), update)
        yield h


def _slstm(p: _Named, x: Tensor, inputs: Tensor, h: Tensor) -> Iterator[Tensor]:
    """Tensors are (head, row, unit) within the loop, so that a step is one batched product."""
    (steps, batch, _), head = inputs.shape, p["weight_hh"].shape[1]
    blocks = p["weight_hh"].view(4, -1, head, head).permute(1, 3, 0, 2).flatten(2)
    inputs = inputs.view(steps, batch, 4, -1, head).permute(0, 3, 1, 2, 4).flatten(3)
    h = c = n = m = h.view(-1, batch, head)
    for step, sums in enumerate(inputs.unbind()):
        i, f, candidate, o = torch.baddbmm(sums, h, blocks).chunk(4, 2)
        decayed = m + logsigmoid(f)
        m = torch.maximum(decayed, i) if step else i
        i, f = (i - m).exp(), (decayed - m).clamp(max=0).exp()
        c, n = torch.addcmul(f * c, i, candidate.tanh()), torch.addcmul(i, f, n)
        h = o.sigmoid() * c / n
        yield h.transpose(0, 1).flatten(1)


def _min_gru(p: _Named, x: Tensor, inputs: Tensor, h: Tensor) -> Iterator[Tensor]:
    updates, candidates = inputs.chunk(2, 2)
    for update, candidate in zip(updates.sigmoid().unbind(), candidates.unbind(), strict=True):
        h = torch.lerp(h, candidate, update)
        yield h


def _sru(p: _Named, x: Tensor, inputs: Tensor, c: Tensor) -> Iterator[Tensor]:
    peep_f, peep_r = p["peephole"].chunk(2)
    for highway, sums in zip(x.unbind(), inputs.unbind(), strict=True):
        candidate, f, r = sums.chunk(3, 1)
        f, r = torch.addcmul(f, peep_f, c).sigmoid(), torch.addcmul(r, peep_r, c).sigmoid()
        c = torch.lerp(candidate, c, f)
        yield torch.lerp(highway, c, r)


CELLS: dict[str, tuple[Cell, _Steps]] = {
    "layer_norm_lstm": (LayerNormLstm(), _layer_norm_lstm),
    "layer_norm_gru": (LayerNormGru(), _layer_norm_gru),
    "slstm": (SLstm(heads=4), _slstm),
    "min_gru": (MinGru(), _min_gru),
    "sru": (Sru(), _sru),
}


class Loop(nn.Module):
    """For a layer whose input is as wide as h."""

    def __init__(self, twin: nn.Module, steps: _Steps) -> None:
        super().__init__()
        self.twin, self.steps = twin, steps

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        named = {
            name.removesuffix("_l0"): p if name.startswith("weight") else p.flatten()
            for name, p in self.twin.named_parameters()
        }
        inputs = linear(x, named["weight_ih"], named["bias"])
        zeros = x.new_zeros(x.shape[1], x.shape[2])
        return torch.stack([*self.steps(named, x, inputs, zeros)]), None
