"""A float32 call of a few steps and rows reads the parameters where they lie."""

import sys

import numpy as np
import pytest
import torch

from rnnprims.conf.blocking import reads_in_place
from rnnprims.conf.target import host_target
from rnnprims.runtime import memory
from tests.support.torch_modules import assert_agree, pair, random_state, results, tensors

MANY_ROWS = 70


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("kind", ["lstm", "projected", "gru", "tanh"])
def test_a_row_has_the_bits_of_a_long_call_that_packs_in_both_passes(kind, threads):
    torch.set_num_threads(threads)
    module, _ = pair(kind, 35, 150, dtype=torch.float32, bidirectional=True)
    x, state = torch.randn(2, MANY_ROWS, 35, requires_grad=True), random_state(module, MANY_ROWS)

    def first_rows(batch):
        given = [tensor[:, :batch].contiguous() for tensor in tensors([x, state])]
        outputs = tensors(module(given[0], given[1] if len(given) == 2 else given[1:]))
        return [*outputs, *torch.autograd.grad(sum(y.square().sum() for y in outputs), given)]

    assert not reads_in_place(len(host_target().tiles), 2, MANY_ROWS)
    expected = first_rows(MANY_ROWS)
    for batch in (1, 3, 7):  # the kernels differ with the number of rows
        assert reads_in_place(len(host_target().tiles), 2, batch)
        assert_agree(first_rows(batch), [tensor[:, :batch] for tensor in expected], 0)


def _misaligned(tensor):
    array = np.ndarray(tensor.shape, np.float32, bytearray(tensor.nbytes + 1), offset=1)
    array[...] = tensor.numpy()
    return torch.from_numpy(array)


LAYOUTS = {
    "misaligned": _misaligned,
    "within a flat buffer": lambda t: torch.cat([torch.ones(1), t.flatten()])[1:].view(t.shape),
    "strided": lambda t: torch.stack([t, -t], -1)[..., 0],
    "transposed": lambda t: t.t().contiguous().t(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_parameters_may_lie_anywhere(layout):
    module, _ = pair("projected", 35, 33, dtype=torch.float32)
    x = torch.randn(1, 2, 35, requires_grad=True)
    expected = results(module, x)
    for parameter in module.parameters():
        parameter.data = LAYOUTS[layout](parameter.data)
    assert_agree(results(module, x), expected, 0)


def test_tied_parameters_get_the_sum_of_their_gradients():
    modules, x = pair("gru", 20, 20, dtype=torch.float32), torch.randn(2, 2, 20)
    for module in modules:
        module.weight_hh_l0 = module.weight_ih_l1 = module.weight_ih_l0
        module.bias_hh_l0 = module.bias_ih_l0
    assert_agree(*(results(module, x) for module in modules), 1e-5)


def test_no_call_keeps_or_loses_a_reference():
    module, _ = pair("gru", dtype=torch.float32)
    x, strided = torch.randn(1, 2, 4), torch.randn(1, 2, 8)[..., ::2]

    def counts():
        module(x)[0].sum().backward()
        with torch.no_grad():
            module(strided)  # which the compiled entry refuses at first
            module(x.repeat(1, 2000, 1))  # which needs a larger scratchpad
        held = x, strided, *module.parameters(), memory.spare_scratch[-1]
        return [sys.getrefcount(value) for value in held]

    assert counts() == counts() == counts()
