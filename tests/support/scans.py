"""`scan` beside the Python loop that it stands for."""

import contextlib
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from rnnprims.torch import context, dispatch, scan

TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-9}


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if leaf is not None]


def loop(step, carry, xs, reverse=False, lengths=None):
    def select(runs, new, old=None):
        runs = runs.view(-1, *[1] * (new.dim() - 1))
        return torch.where(runs, new, torch.zeros_like(new) if old is None else old)

    ys, times = {}, range(len(tensors(xs)[0]))
    for t in reversed(times) if reverse else times:
        new, y = step(carry, tree_map_only(torch.Tensor, lambda x, t=t: x[t], xs))
        if lengths is not None:
            runs = t < torch.as_tensor(lengths)
            new = tree_map(lambda a, b, runs=runs: select(runs, a, b), new, carry)
            y = tree_map_only(torch.Tensor, lambda a, runs=runs: select(runs, a), y)
        carry, ys[t] = new, y
    return carry, tree_map(lambda *y: y[0] if y[0] is None else torch.stack(y), *map(ys.get, times))


def results(run, step, init, xs, weights, **options):
    """The outputs, the generator's next number, and the gradients of a fixed random loss."""
    torch.manual_seed(1)
    outputs = run(step, init, xs, **options)
    next_number = torch.rand(())
    leaves = [t for t in [*tensors((init, xs)), *weights] if t.requires_grad]
    terms = [(y * torch.randn(y.shape)).sum() for y in tensors(outputs) if y.is_floating_point()]
    if not (loss := sum(terms, torch.zeros(()))).requires_grad:
        return outputs, next_number
    slopes = torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)
    return outputs, next_number, slopes


def assert_close(found, expected, tolerance):
    assert len(tensors(found)) == len(tensors(expected))
    for ours, theirs in zip(tensors(found), tensors(expected), strict=True):
        scale = (
            float(theirs.detach().double().nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0
        )
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=tolerance * max(scale, 1), equal_nan=True
        )


def check(step, init, xs, weights=(), tolerance=None, **options):
    """Twice, since the second call may be served by a rehearsal."""
    weights = list(weights.parameters()) if isinstance(weights, torch.nn.Module) else weights
    expected = results(loop, step, init, xs, weights, **options)
    for _ in range(2):
        found = results(scan, step, init, xs, weights, **options)
        assert_close(found, expected, tolerance or TOLERANCES[torch.get_default_dtype()])


@contextlib.contextmanager
def default_dtype(dtype):
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def without_kernels():
    """The cell's program runs as PyTorch's operators, which saves compiling it."""
    run = dispatch.run
    return mock.patch.object(dispatch, "run", lambda _, *a, **k: run(context.TRANSFORMED, *a, **k))


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)
