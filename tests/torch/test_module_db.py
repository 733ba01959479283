"""PyTorch's own samples, references and error inputs for its six recurrent modules."""

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call

import rnnprims.torch
from tests.support.isolation import isolated
from tests.support.torch_modules import assert_agree, results, tensors

NAMES = "LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"


def build(library, name, sample):
    torch.manual_seed(0)
    given = sample.constructor_input
    return getattr(library, name)(*given.args, **given.kwargs).double()


def check_sample(name, sample, thoroughly):
    ours, theirs = (build(library, name, sample) for library in (rnnprims.torch, nn))
    arguments = sample.forward_input.args
    assert not sample.forward_input.kwargs
    assert_agree(results(ours, *arguments), results(theirs, *arguments))
    if isinstance(arguments[0], torch.Tensor):  # the references take no packed sequence
        expected = sample.reference_fn(ours, *arguments)
        assert_agree(ours(*arguments), expected)

    given, named = tensors(arguments), dict(ours.named_parameters())

    def function(*leaves):
        parameters = dict(zip(named, leaves[len(given) :], strict=True))
        return tuple(tensors(functional_call(ours, parameters, rebuilt(arguments, iter(leaves)))))

    leaves = [leaf.detach().requires_grad_() for leaf in (*given, *named.values())]
    checks = {"check_batched_grad": thoroughly, "check_undefined_grad": thoroughly}
    assert gradcheck(function, leaves, fast_mode=True, **checks)
    if thoroughly:
        assert gradgradcheck(function, leaves, fast_mode=True, check_undefined_grad=False)


def rebuilt(tree, leaves):
    if isinstance(tree, nn.utils.rnn.PackedSequence):
        return tree._replace(data=next(leaves))
    return tuple(rebuilt(b, leaves) for b in tree) if isinstance(tree, tuple) else next(leaves)


def check_error(name, error):
    sample = error.module_error_input
    with pytest.raises(error.error_type, match=error.error_regex):
        given = sample.constructor_input
        module = getattr(rnnprims.torch, name)(*given.args, **given.kwargs)
        assert error.error_on.name == "FORWARD_ERROR"
        module(*sample.forward_input.args, **sample.forward_input.kwargs)


@pytest.mark.slow
@isolated  # importing PyTorch's test library freezes the flags of torch.backends
def test_the_samples_and_error_inputs_of_all_six_classes():
    from torch.testing._internal.common_modules import module_db

    torch.set_num_threads(1)
    infos, options = {info.module_cls: info for info in module_db}, {"requires_grad": True}
    options |= {"device": "cpu", "training": True}
    for name in NAMES:
        info = infos[getattr(nn, name)]
        samples = info.module_inputs_func(
            info, dtype=torch.float64, with_packed_sequence=True, **options
        )
        errors = info.module_error_inputs_func(info, dtype=torch.float32, **options)
        assert samples and errors
        for index, sample in enumerate(samples):
            # The options of the samples repeat in even periods, so an odd one meets them all.
            check_sample(name, sample, thoroughly=len(samples) < 5 or index % 5 == 0)
        for error in errors:
            check_error(name, error)
