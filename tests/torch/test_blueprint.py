"""Parameters as plain weights: in NumPy for the CPU engine, and as tensors for the CUDA engine."""

import numpy as np
import pytest
import torch

from rnnprims.torch import blueprint
from rnnprims.weights import conventions
from tests.support import problems
from tests.support.torch_modules import pair


@pytest.mark.parametrize(
    ("convert", "concatenate"), [(torch.detach, torch.cat), (torch.Tensor.numpy, np.concatenate)]
)
@pytest.mark.parametrize("kind", ["projected", "gru", "tanh"])
def test_views_follow_torchs_convention_and_copy_no_matrix(kind, convert, concatenate):
    module = pair(kind, num_layers=1)[0].requires_grad_(False)
    plan = blueprint.find(blueprint.key_of(module))
    named = {name.removesuffix("_l0"): p.numpy() for name, p in module.named_parameters()}
    assert plan.names == list(module.state_dict())

    (plain,) = plan.plain_weights([convert(p) for p in module.parameters()], concatenate)
    (expected,) = conventions.TORCH.plain_weights(plan.desc, named.values())
    problems.assert_same_bits([np.asarray(plain[name]) for name in expected], expected)
    assert np.shares_memory(plain["iter"], named["weight_hh"])


def test_an_option_is_checked_after_its_trip_through_a_key():
    with pytest.raises(TypeError, match="num_layers: expected an integer, found True"):
        blueprint.find(blueprint.key_of(torch.nn.GRU(3, 4, True)))
