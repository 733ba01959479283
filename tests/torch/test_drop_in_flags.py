"""`resets` and `mask` on the drop-ins, against torch.nn's modules called step by step."""

import copy

import pytest
import torch
from torch import nn

from rnnprims.torch import LSTM, swap_modules

T, N, C, H = 6, 3, 4, 5


def problem(kind=nn.LSTM, **options):
    torch.manual_seed(0)
    theirs = kind(C, H, 2, dtype=torch.float64, **options)
    x = torch.randn(T, N, C, dtype=torch.float64, requires_grad=True)
    flags = {"resets": torch.rand(T, N) < 0.3, "mask": torch.rand(T, N) < 0.7}
    return theirs, swap_modules(copy.deepcopy(theirs)), x, flags


def stepwise(module, x, states, resets=None, mask=None):
    ys = []
    for t in range(T):
        if resets is not None:
            states = [torch.where(resets[t, :, None], 0, state) for state in states]
        y, new = module(x[t : t + 1], tuple(states) if len(states) == 2 else states[0])
        runs = torch.ones(N, 1, dtype=torch.bool) if mask is None else mask[t, :, None]
        pairs = zip(new if len(states) == 2 else [new], states, strict=True)
        states = [torch.where(runs, *pair) for pair in pairs]
        ys.append(torch.where(runs, y, 0))
    return torch.cat(ys), *states


@pytest.mark.parametrize("names", [["resets"], ["mask"], ["resets", "mask"]], ids="+".join)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_results_and_gradients_are_those_of_a_loop(kind, names):
    theirs, ours, x, flags = problem(kind)
    flags = {name: flags[name] for name in names}
    states = list(torch.randn(1 + (kind is nn.LSTM), 2, N, H, dtype=x.dtype, requires_grad=True))
    y, final = ours(x, tuple(states) if kind is nn.LSTM else states[0], **flags)
    found = y, *(final if kind is nn.LSTM else [final])
    expected = stepwise(theirs, x, states, **flags)
    torch.testing.assert_close(found, expected)
    slopes = [torch.randn_like(each) for each in found]
    torch.testing.assert_close(
        torch.autograd.grad(found, [x, *states, *ours.parameters()], slopes),
        torch.autograd.grad(expected, [x, *states, *theirs.parameters()], slopes),
    )


def test_flags_are_time_major_when_the_input_is_not():
    _, ours, x, flags = problem()
    expected = ours(x, **flags)[0].transpose(0, 1)
    ours.batch_first = True
    torch.testing.assert_close(ours(x.transpose(0, 1), **flags)[0], expected)


class Policy(nn.Module):
    def __init__(self, memory):
        super().__init__()
        self.memory = memory

    def forward(self, x, resets):
        return self.memory(x, resets=resets)[0]


@pytest.mark.parametrize(
    "convert",
    [
        lambda model, *inputs: torch.export.export(model, inputs).module(),
        lambda model, *inputs: torch.fx.symbolic_trace(model),
        lambda model, *inputs: torch.compile(model, backend="aot_eager", fullgraph=True),
        lambda model, *inputs: swap_modules(model, frozen=True),
    ],
    ids=["export", "fx", "compile", "frozen"],
)
def test_a_converted_model_still_takes_resets_as_an_input(convert):
    theirs, ours, x, flags = problem(nn.GRU)
    converted = convert(Policy(ours), x, flags["mask"])
    expected = stepwise(theirs, x, [x.new_zeros(2, N, H)], flags["resets"])[0]
    torch.testing.assert_close(converted(x, flags["resets"]), expected)


def test_a_misshapen_flag_is_named_even_with_no_steps():
    with pytest.raises(ValueError, match=r"resets: expected shape \(0, 3\)"):
        LSTM(C, H)(torch.zeros(0, N, C), resets=torch.ones(T, N, dtype=torch.bool))


def test_flags_are_never_ignored():
    class Checked(LSTM):
        def check_input(self, input, batch_sizes): ...

    _, ours, x, flags = problem()
    with pytest.raises(TypeError, match=r"mask: expected None, .* its own check_input"):
        Checked(C, H).double()(x, mask=flags["mask"])
    with pytest.raises(torch.jit.Error, match="a script takes neither"):
        torch.jit.script(Policy(ours))(x, flags["resets"])
    with pytest.raises(ValueError, match=r"resets: expected shape \(6, 3\)"):
        ours(x, resets=flags["resets"].T)
