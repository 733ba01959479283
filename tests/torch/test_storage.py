"""A tensor whose storage was freed or shrunk is refused before anything reads it."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import rnnprims as rp
from rnnprims.torch import GRU, GRUCell, Recurrent, swap_modules

pytestmark = pytest.mark.parametrize("missing", [4, None], ids=["shrunk", "freed"])


def cut(tensor, missing):
    storage = tensor.untyped_storage()
    storage.resize_(storage.nbytes() - missing if missing else 0)
    return tensor


def refused(name):
    return pytest.raises(RuntimeError, match=f"^{name}: expected tensors with memory")


VIEWS = {
    "dense": lambda: torch.zeros(3, 2, 4),
    "at an offset": lambda: torch.zeros(4, 2, 4)[1:],
    "strided": lambda: torch.zeros(3, 2, 8)[..., 1::2],
    "expanded": lambda: torch.zeros(4).expand(3, 2, 4),
}


@pytest.mark.parametrize("view", VIEWS)
def test_an_input(view, missing):
    for batch_first in (False, True):
        module = GRU(4, 5, batch_first=batch_first)
        for _ in ("trainable", "frozen"):
            for mode in (torch.enable_grad, torch.no_grad):
                with mode():
                    module(VIEWS[view]())
                    with refused("input"):
                        module(cut(VIEWS[view](), missing))
            swap_modules(module, frozen=True)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_parameter_or_a_state(frozen, missing):
    x, cell = torch.zeros(3, 2, 4), swap_modules(GRUCell(4, 5), frozen=frozen)
    with refused("state"):
        cell(x[0], cut(torch.zeros(2, 5), missing))
    with refused("state"):
        packed = pack_padded_sequence(x, [1, 3], enforce_sorted=False)
        swap_modules(GRU(4, 5), frozen=frozen)(packed, cut(torch.zeros(1, 2, 5), missing))
    cell(x[0])
    cut(cell.weight_hh, missing)
    with refused("weight_hh"):
        cell(x[0])
    with refused("module.weight_hh"):
        rp.from_torch(cell)


@pytest.mark.parametrize("name", ["lengths", "attention", "resets", "mask"])
def test_the_other_arguments_of_any_cell(name, missing):
    given = {"lengths": torch.tensor([3, 2]), "attention": torch.ones(3, 2)}
    given |= {flags: torch.ones(3, 2, dtype=torch.bool) for flags in ("resets", "mask")}
    cut(given[name], missing)
    with refused(name):
        Recurrent(rp.cells.Gru(attention=True), 4, 5)(torch.zeros(3, 2, 4), **given)


@pytest.mark.parametrize("name", ["input", "weight_hh_l0", "gradient"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_between_forward_and_backward(name, create_graph, missing):
    module, x, dy = GRU(4, 5), torch.zeros(3, 2, 4), torch.ones(3, 2, 5)
    y, _ = module(x)
    cut({"input": x, "weight_hh_l0": module.weight_hh_l0, "gradient": dy}[name], missing)
    with refused(name):
        torch.autograd.grad(y, module.weight_ih_l0, dy, create_graph=create_graph)


def test_under_checkpointing(missing):
    module, x = GRU(4, 5, batch_first=True), torch.zeros(3, 2, 4)
    y, _ = checkpoint(module, x, use_reentrant=False)
    cut(x, missing)
    with refused("input"):
        y.sum().backward()
