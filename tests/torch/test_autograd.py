"""The modules keep autograd's contracts."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.autograd.graph import saved_tensors_hooks
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from rnnprims.runtime import memory
from tests.support.torch_modules import KINDS, assert_agree, pair, random_state, results, tensors


@pytest.fixture
def x():
    torch.manual_seed(1)
    return torch.randn(3, 2, 4, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("ragged_with_dropout", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_gradcheck(kind, ragged_with_dropout, x):
    options = {"bidirectional": True, "dropout": 0.3} if ragged_with_dropout else {}
    module, _ = pair(kind, hidden_size=4, **options)
    parameters, states = dict(module.named_parameters()), tensors(random_state(module, 2))

    def function(x, *rest):
        torch.default_generator.manual_seed(2)
        state = rest[:2] if len(states) == 2 else rest[0]
        if ragged_with_dropout:
            x = pack_padded_sequence(x, [2, 3], enforce_sorted=False)
        named = dict(zip(parameters, rest[len(states) :], strict=True))
        return tuple(tensors(functional_call(module, named, (x, state))))

    inputs = (x, *states, *parameters.values())
    assert torch.autograd.gradcheck(function, inputs, fast_mode=ragged_with_dropout)


@pytest.mark.parametrize("loss", [torch.sum, lambda y: y.square().sum()])
def test_a_gradient_penalty_trains_even_where_the_incoming_gradient_is_constant(loss, x):
    def gradients(module):
        y, state = module(x)
        y, _ = module(x, (state[0], state[0]))  # inputs that repeat, and follow from the others
        (slope,) = torch.autograd.grad(loss(y), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), [x, *module.parameters()])

    assert_agree(*map(gradients, pair("lstm")))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forward_mode_tangent_is_carried_through(x):
    def tangent(module):
        with torch.no_grad(), forward_ad.dual_level():
            return forward_ad.unpack_dual(module(forward_ad.make_dual(x, x))[0]).tangent

    assert_agree(*map(tangent, pair("gru")))


def _func_grad(module, x):
    def loss(parameters):
        return functional_call(module, parameters, x)[0].square().sum()

    return list(torch.func.grad(loss)(dict(module.named_parameters())).values())


def _vmap_of_backward(module, x):
    y, _ = module(x)
    pull = torch.vmap(lambda dy: torch.autograd.grad(y, x, dy, retain_graph=True))
    return pull(torch.stack([y, -y.square()]).detach())


DERIVATIVES = {
    "func.grad": _func_grad,
    "func.jacrev": lambda m, x: torch.func.jacrev(lambda x: m(x)[0])(x),
    "vectorized jacobian": lambda m, x: jacobian(lambda x: m(x)[0], x, vectorize=True),
    "vmap of backward": _vmap_of_backward,
    "lazy zeros": lambda m, x: torch.autograd.grad(m(x)[0].sgn().sum(), x),
}


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_other_ways_to_a_derivative_give_torchs(derivative, kind, x):
    assert_agree(*(DERIVATIVES[derivative](module, x) for module in pair(kind)))


def test_vmap_gives_each_samples_gradient(x):
    ours, theirs = pair("lstm")
    found = torch.vmap(lambda row: _func_grad(ours, row), 1)(x)
    for row in range(2):
        assert_agree([gradient[row] for gradient in found], _func_grad(theirs, x[:, row]))


def test_two_forwards_then_each_backward_twice(x):
    def gradients(module):
        losses = [module(value)[0].square().sum() for value in (x, x[1:] * 2)]
        leaves = [x, *module.parameters()]
        return [torch.autograd.grad(loss, leaves, retain_graph=True) for loss in losses * 2]

    assert_agree(*map(gradients, pair("lstm")))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_gradients_share_no_memory_so_they_accumulate_and_clip(kind, x):
    def gradients(module):
        for _ in range(2):
            module(x)[0].sum().backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 0.1)
        return [parameter.grad for parameter in module.parameters()]

    assert_agree(*map(gradients, pair(kind)))


def test_gradients_have_the_strides_of_their_parameters_even_for_one_input(x):
    ours, _ = pair("gru", input_size=1)
    gradients = torch.autograd.grad(ours(x[..., :1])[0].sum(), ours.parameters())
    assert [g.stride() for g in gradients] == [p.stride() for p in ours.parameters()]


def test_changing_an_input_in_place_before_backward_raises(x):
    ours, _ = pair("gru")
    for tensor in (x, ours.weight_hh_l1):
        y, _ = ours(x)
        with torch.no_grad():
            tensor += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


@pytest.mark.parametrize("batch_first", [False, True])
def test_an_input_of_which_torch_saves_a_copy_may_be_changed_in_place(batch_first, x):
    def gradients(module):
        y = 2 * x if batch_first else (2 * x).transpose(0, 1)
        y += module(y)[0]
        return torch.autograd.grad(y.square().sum(), [x, *module.parameters()])

    assert_agree(*map(gradients, pair("gru", 4, 4, batch_first=batch_first)))


def test_the_default_device_may_be_another_than_the_modules(x):
    ours, theirs = pair("gru")
    with torch.device("meta"):
        found = torch.autograd.grad(ours(x)[0].sum(), x)
    assert_agree(found, torch.autograd.grad(theirs(x)[0].sum(), x))


def test_the_output_may_be_changed_in_place(x):
    ours, theirs = pair("gru")
    found = torch.autograd.grad(ours(x)[0].relu_().sum(), x)
    assert_agree(found, torch.autograd.grad(theirs(x)[0].relu().sum(), x))


def _saved_bytes(action):
    """Runs `action`. Returns its result, and a function that counts what its graph still holds."""
    buffers = []

    def pack(tensor):
        if tensor.dtype == torch.uint8:
            buffers.append(weakref.ref(tensor))
        return tensor

    with saved_tensors_hooks(pack, lambda tensor: tensor):
        result = action()
    return result, lambda: sum(
        {t.data_ptr(): t.nbytes for ref in buffers if (t := ref()) is not None}.values()
    )


def test_backward_frees_the_workspace_without_the_garbage_collector(x):
    ours, _ = pair("lstm")
    gc.disable()
    try:
        y, held = _saved_bytes(lambda: ours(x)[0])
        assert held() > 0
        y.sum().backward()
        assert held() == 0
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        y.sum().backward()


def test_forward_leaves_no_packed_weights_to_add_to_the_peak_of_backward():
    ours, _ = pair("lstm", 256, 256, 1, dtype=torch.float32)
    memory.spare_scratch.clear()
    ours(torch.randn(10, 8, 256))
    assert sum(map(len, memory.spare_scratch)) < ours.weight_hh_l0.nbytes


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_only_large_gradients_take_the_place_of_the_packed_weights(kind, is_packed):
    for width, shares in (5, False), (260, kind != "projected"):  # which has two stages
        ours, theirs = pair(kind, width, width, bidirectional=True)
        x = torch.randn(12, 2, width, dtype=torch.float64)
        x = pack_padded_sequence(x, [12, 7]) if is_packed else x
        found = results(ours, x)
        assert_agree(found, results(theirs, x), 1e-11)
        first, *_, last = found[-len([*ours.parameters()]) :]
        distance = last.data_ptr() - first.data_ptr()
        assert first.untyped_storage().resizable() != shares
        assert not shares or 0 < distance < sum(p.nbytes + 64 for p in ours.parameters())


def test_a_loop_over_steps_keeps_one_copy_of_the_weights():
    ours, theirs = pair("gru", 128, 128, 1)
    x = torch.randn(10, 1, 1, 128, dtype=torch.float64)

    def decode(module):
        state = None
        for frame in x:
            _, state = module(frame, state)
        return state

    state, held = _saved_bytes(lambda: decode(ours))
    assert held() < 3 * sum(parameter.nbytes for parameter in ours.parameters())
    assert_agree(
        torch.autograd.grad(state.sum(), ours.parameters()),
        torch.autograd.grad(decode(theirs).sum(), theirs.parameters()),
    )


def test_hooks_may_move_what_is_saved(x):
    ours, theirs = pair("lstm")

    def move(tensor):
        moved = tensor.detach().clone()
        if tensor.dtype == torch.uint8:
            tensor.numpy().fill(255)
        return moved

    with saved_tensors_hooks(move, lambda tensor: tensor):
        found = results(ours, x)
    assert_agree(found, results(theirs, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_with_the_same_dropout(reentrant, x):
    ours, _ = pair("gru", dropout=0.5)

    def gradients(run):
        torch.manual_seed(3)
        ours.zero_grad()
        run(lambda x: ours(x)[0], x).square().sum().backward()
        return [parameter.grad for parameter in ours.parameters()]

    found = gradients(lambda *call: checkpoint(*call, use_reentrant=reentrant))
    assert_agree(found, gradients(lambda function, x: function(x)), 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_threads_may_share_a_module(dtype):
    ours, theirs = pair("lstm", hidden_size=64, dtype=dtype)
    inputs = [torch.randn(steps, 8, 4, dtype=dtype) for steps in (1, 2, 9, 24) for _ in range(4)]
    expected = [results(theirs, x) for x in inputs]
    torch.set_num_threads(2)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: results(ours, x), inputs))
    assert_agree(found, expected, 1e-5 if dtype == torch.float32 else 1e-12)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh"])
def test_a_backward_that_was_interrupted_can_be_tried_again(kind, dtype, error):
    module, _ = pair(kind, 4, 64, dtype=dtype, dropout=0.5)
    x = torch.randn(20, 8, 4, dtype=dtype, requires_grad=True)
    y, _ = module(x)
    given = y, [x, *module.parameters()], torch.randn_like(y)
    expected = torch.autograd.grad(*given, retain_graph=True)

    def interrupt(*_):
        raise error

    with y.grad_fn.register_hook(interrupt):
        for _ in range(2):
            with pytest.raises(error):
                torch.autograd.grad(*given)
    assert_agree(torch.autograd.grad(*given, retain_graph=True), expected, 0)
    assert_agree(torch.autograd.grad(*given), expected, 0)
