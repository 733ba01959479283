"""Our modules beside torch.nn's, and the outputs and gradients of either."""

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

import rnnprims.torch

KINDS = {
    "lstm": ("LSTM", {}),
    "projected": ("LSTM", {"proj_size": 3}),
    "gru": ("GRU", {}),
    "tanh": ("RNN", {}),
    "relu": ("RNN", {"nonlinearity": "relu"}),
}


def pair(kind, input_size=4, hidden_size=5, num_layers=2, dtype=torch.float64, **keywords):
    """Ours and theirs, made apart from one seed."""
    name, fixed = KINDS[kind]
    modules = []
    for library in (rnnprims.torch, nn):
        torch.manual_seed(0)
        arguments = fixed | keywords | {"dtype": dtype}
        modules.append(getattr(library, name)(input_size, hidden_size, num_layers, **arguments))
    return modules


def module_of(net):
    """A float64 `Recurrent` with this network's weights."""
    desc = net.desc
    names = ("direction", "merge", "bias", "skip_input", "batch_first")
    module = rnnprims.torch.Recurrent(
        desc.cell, desc.input_size, desc.hidden_size, desc.num_layers, dtype=torch.float64,
        **{name: getattr(desc, name) for name in names},
    )  # fmt: skip
    matrices = {"layer": "weight_ih", "iter": "weight_hh", "projection": "weight_hr"}
    loaded = {}
    for index, cell in enumerate(net.weights):
        layer, reverse = divmod(index, desc.num_directions)
        for name, array in cell.items():
            value = array.reshape(len(array), -1).T if name in matrices else array
            loaded[f"{matrices.get(name, name)}_l{layer}{'_reverse' * reverse}"] = torch.tensor(
                value
            )
    module.load_state_dict(loaded | dict(module.named_buffers()))
    return module


def tensors(tree):
    """The tensors in nested tuples. A packed sequence counts as its rows."""
    if isinstance(tree, PackedSequence):
        return [tree.data]
    if isinstance(tree, tuple | list):
        return [tensor for branch in tree for tensor in tensors(branch)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def random_state(module, *batch):
    dtype = module.weight_hh_l0.dtype
    cells = module.num_layers * (1 + module.bidirectional)
    h = torch.randn(cells, *batch, module.proj_size or module.hidden_size, dtype=dtype)
    c = torch.randn(cells, *batch, module.hidden_size, dtype=dtype)
    return (h.requires_grad_(), c.requires_grad_()) if module.mode == "LSTM" else h.requires_grad_()


def results(module, *arguments, used=None):
    """The outputs, and the gradients of all that requires one for a fixed random loss on the
    outputs that are `used`."""
    outputs = tensors(module(*arguments))
    leaves = [t for t in [*tensors(arguments), *module.parameters()] if t.requires_grad]
    if not leaves:
        return outputs
    generator = torch.Generator().manual_seed(0)
    chosen = outputs if used is None else [outputs[index] for index in used]
    loss = sum((y * torch.randn(y.shape, generator=generator).to(y.dtype)).sum() for y in chosen)
    return [*outputs, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


def assert_agree(found, expected, tolerance=1e-12, note=None):
    """Relative to the largest expected value of each tensor, where that is above 1."""
    for ours, theirs in zip(tensors(found), tensors(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), note
        error = (ours - theirs).abs().max() / theirs.abs().max().clamp(min=1)
        assert error <= tolerance, (error, note)
