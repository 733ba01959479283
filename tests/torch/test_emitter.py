"""The plain operations of a traced cell compute what its kernels do."""

import random

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

from rnnprims import cells
from rnnprims.torch import Recurrent
from tests.support.torch_modules import assert_agree, tensors


class EveryOperation(cells.Cell):
    gates, states = ("a", "b"), ("h", "count")

    def equations(self, step):
        (a,), (gain,) = step.sums(step.h, "a"), step.vectors("gain", 1)
        (b,) = step.sums(gain, "b")
        h = cells.log1p(abs(a)) / cells.sqrt(1 + cells.exp(-b)) + cells.expm1(cells.tanh(a))
        return cells.clamp(h, -1, step.scalar(0.9)) * (-1 if step.reverse else 1), 2.0


CELLS = [
    cells.Lstm(peephole=True, proj_size=19),
    cells.Gru(linear_before_reset=False),
    cells.Gru(attention=True),
    EveryOperation(),
]


@pytest.mark.parametrize("seed", range(32))
def test_both_passes_agree_with_the_kernels_in_every_option(seed):
    rng, cell = random.Random(seed), CELLS[seed % len(CELLS)]
    torch.manual_seed(seed)
    flags = {name: rng.random() < 0.5 for name in ("bias", "skip_input", "batch_first")}
    module = Recurrent(
        cell, 5, 5, rng.randint(1, 3), dropout=rng.choice([0, 0.4]), dtype=torch.float64, **flags,
        direction=rng.choice(["l2r", "r2l", "bi_concat", "bi_sum"]),
        merge=rng.choice(["each_layer", "last_layer"]),
    )  # fmt: skip
    form = rng.choice(["dense", "unbatched", "ragged", "packed"])
    x, lengths = torch.randn(4, 3, 5, dtype=torch.float64), None
    attention = x[..., 0].sigmoid() if getattr(cell, "attention", False) else None
    if form == "unbatched":
        x, attention = x[:, 0], None if attention is None else attention[:, 0]
    elif form == "ragged":
        lengths, x[2:, 0] = [2, 4, 0], torch.nan
    if form == "packed":
        x = pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False)
    elif flags["batch_first"] and form != "unbatched":
        x = x.transpose(0, 1)
    with torch.no_grad():
        state = rng.choice([None, module(x, None, lengths, attention=attention)[1]])
    leaves = [t.requires_grad_() for t in tensors([x, state, attention, *module.parameters()])]

    def run(create_graph=False):
        torch.manual_seed(1)
        outputs = tensors(module(x, state, lengths, attention=attention))
        loss = sum(y.square().sum() for y in outputs)
        return outputs, torch.autograd.grad(
            loss, leaves, create_graph=create_graph, materialize_grads=True
        )

    expected = run()
    assert_agree(run(create_graph=True), expected)
    with torch.autograd.forward_ad.dual_level():  # where forward too is the emitter's
        assert_agree(run(), expected)


@pytest.mark.parametrize(
    "keywords",
    [
        {"state": torch.ones(1, 1, 5)},
        {"lengths": [1]},
        {"lengths": [4, 1]},
        {"attention": torch.ones(2, 3)},
        {"attention": None},
    ],
)
def test_a_mistake_is_named_and_not_broadcast(keywords):
    module = Recurrent(cells.Gru(attention=True), 4, 5)
    call = torch.func.grad(lambda x: module(x, **{"attention": x[..., 0]} | keywords)[0].sum())
    with pytest.raises(ValueError, match=f"^{next(iter(keywords))}: expected"):
        call(torch.ones(3, 2, 4))


def test_no_steps_pass_the_state_through():
    module, state = Recurrent(cells.Gru(), 4, 5), torch.randn(1, 2, 5)
    y, final = torch.vmap(lambda x: module(x, state))(torch.ones(1, 0, 2, 4))
    assert y.shape == (1, 0, 2, 5) and torch.equal(final[0], state)
