"""The state space recurrences as plain loops, with problems for them."""

import torch
import torch.nn.functional as F


def selective_loop(
    u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False,
    return_last_state=True, initial_state=None,
):  # fmt: skip
    batch, width, steps = u.shape

    def by_unit(factor):  # (N, D, K, T)
        if factor.dim() == 2:
            return factor[None, :, :, None].expand(batch, -1, -1, steps)
        factor = factor if factor.dim() == 4 else factor[:, None]
        return factor.repeat_interleave(width // factor.shape[1], 1)

    delta = delta if delta_bias is None else delta + delta_bias[:, None]
    delta = F.softplus(delta) if delta_softplus else delta
    state, states = u.new_zeros(batch, *A.shape) if initial_state is None else initial_state, []
    kept, added = (delta[:, :, None] * A[..., None]).exp(), (delta * u)[:, :, None] * by_unit(B)
    for a, b in zip(kept.unbind(-1), added.unbind(-1), strict=True):
        states.append(state := a * state + b)
    y = (torch.stack(states, -1) * by_unit(C)).sum(2) + (0 if D is None else D[:, None] * u)
    return y if z is None else y * F.silu(z), state


def attention_loop(query, key, value, state=None, decay=None, beta=None, scale=None):
    (batch, steps, heads, units), inner = value.shape, key.shape[3]
    key = key.repeat_interleave(heads // key.shape[2], 2)
    query = query.repeat_interleave(max(heads // query.shape[2], 1), 2)
    state, states = value.new_zeros(batch, heads, inner, units) if state is None else state, []
    decay = decay if decay is None else decay.exp().reshape(batch, steps, heads, -1, 1)
    given = (
        key[..., None],
        value[:, :, :, None],
        decay,
        beta if beta is None else beta[..., None, None],
    )
    rows = [[None] * steps if t is None else t.unbind(1) for t in given]
    for k, v, g, b in zip(*rows, strict=True):
        state = state if g is None else state * g
        v = v if b is None else b * (v - (k * state).sum(2, keepdim=True))
        states.append(state := state + k * v)
    every = torch.stack(states, 1).repeat_interleave(query.shape[2] // heads, 2)
    return (query[..., None] * every).sum(3) * (inner**-0.5 if scale is None else scale), state


def selective_problem(batch=2, width=37, inner=5, steps=11, groups=None, rate=1.0):
    factor = batch, *[groups][: groups is not None], inner, steps
    return {
        **{name: torch.randn(batch, width, steps) for name in ("u", "delta", "z")},
        "A": -rate * (0.1 + torch.rand(width, inner)),
        "B": torch.randn(factor),
        "C": torch.randn(factor),
        "D": torch.randn(width),
        "delta_bias": torch.randn(width),
        "initial_state": torch.randn(batch, width, inner),
        "delta_softplus": True,
        "return_last_state": True,
    }


def attention_problem(batch=2, steps=11, heads=(2, 2, 2), inner=5, units=37, rate=1.0):
    """`heads` are those of the query, the key and the value."""
    return {
        "query": torch.randn(batch, steps, heads[0], inner),
        "key": F.normalize(torch.randn(batch, steps, heads[1], inner), dim=-1),
        "value": torch.randn(batch, steps, heads[2], units),
        "state": torch.randn(batch, heads[2], inner, units),
        "decay": -rate * torch.rand(batch, steps, heads[2]),
        "beta": torch.rand(batch, steps, heads[2]),
    }


def trained(function, problem, *conversion):
    """The results, and the gradients of a fixed sum of them."""
    tensors = {
        name: (value.to(*conversion) if conversion else value).detach().requires_grad_()
        for name, value in problem.items()
        if torch.is_tensor(value)
    }
    results = function(**problem | tensors)
    slopes = [torch.arange(r.numel()).remainder(7).sub(3).view(r.shape).to(r) for r in results]
    return [*results, *torch.autograd.grad(results, [*tensors.values()], slopes)]


def assert_agree(found, expected, tolerance=1e-4):
    """Relative to each tensor's largest element."""
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert ours.shape == theirs.shape, index
        error = (ours.cpu().double() - theirs.cpu().double()).abs().max()
        assert error <= tolerance * theirs.abs().max().item(), index
