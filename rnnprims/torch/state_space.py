"""`selective_scan` and `linear_attention`: they check their arguments, and name their axes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnnprims.cells.matrix import Axes
from rnnprims.conf.matrix import MatrixSizes
from rnnprims.runtime import arrays, options
from rnnprims.torch import context
from rnnprims.torch.context import ARITHMETIC
from rnnprims.torch.matrix import run_named, zeros_for
from rnnprims.torch.storage import check_storage

_Given = tuple[str, Any, Axes]  # a name, a tensor or None, and its axes
_MOST_QUERIES = 8  # each has code and a sum of its own


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_state: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Mamba's recurrence, with the arguments of mamba_ssm's `selective_scan_fn`. At each step,

        state = exp(delta A) state + delta B u
        y = (the sum over K of C state + D u) silu(z)

    Returns y, with the shape and the type of u; or y and the last state.

    Args:
        u, delta, z: (N, D, T).
        A: (D, K).
        B, C: (N, K, T); or (N, groups, K, T), where each group serves a run of D; or (D, K).
        D, delta_bias: (D,). The bias is added to delta, before any softplus.
        initial_state: (N, D, K), or None for zeros. The last state has its type, or else that of
            the arithmetic.
    """
    softplus = options.flag("delta_softplus", delta_softplus)
    gives_state = options.flag("return_last_state", return_last_state)
    batch, width, steps = _shape("u", u, "(N, D, T)", 3)
    _shape("delta", delta, "(N, D, T)", 3)
    inner, groups = _shape("A", A, "(D, K)", 2)[1], 1
    for name, factor in ("B", B), ("C", C):
        shape = _shape(name, factor, "(N, K, T), (N, groups, K, T) or (D, K)", 2, 3, 4)
        if len(shape) == 4 and (not shape[1] or width % shape[1]):
            raise ValueError(f"{name}: expected groups that divide {width}, found {shape[1]}")
        groups = math.lcm(groups, int(shape[1])) if len(shape) == 4 else groups
    sizes = MatrixSizes(steps, batch, groups, 1, inner, width // groups)
    given = [
        ("u", u, "n gu t"), ("delta", delta, "n gu t"),
        ("A", A, "gu i"), _factor("B", B, sizes, u), _factor("C", C, sizes, u), ("D", D, "gu"),
        ("z", z, "n gu t"), ("delta_bias", delta_bias, "gu"),
    ]  # fmt: skip
    rule = "selective_softplus" if softplus else "selective"
    y, state = run_rule(rule, "n gu t", sizes, [("initial_state", initial_state, "n gu i")], given)
    return (y, state) if gives_state else y


def _factor(name: str, tensor: Tensor, sizes: MatrixSizes, like: Tensor) -> _Given:
    """B or C. Every tile reads all of it, so its inner axis is made adjacent."""
    if tensor.dim() == 2:
        return name, tensor, "gu i"
    check_source(name, tensor, (sizes.n, *tensor.shape[1:-2], sizes.i, sizes.t), like)
    if tensor.dim() == 4 and tensor.shape[1] != sizes.g:
        tensor = tensor.repeat_interleave(sizes.g // tensor.shape[1], 1)
    return name, tensor.mT.contiguous(), "n g t i" if tensor.dim() == 4 else "n t i"


def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor | None = None,
    *,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """ONNX's `LinearAttention`, with the heads on an axis of their own. At each step,

        state = exp(decay) state
        value = beta (value - key state)    if there is a beta: the delta rule
        state = state + outer(key, value)
        y = scale query state

    Returns y, (N, T, heads, V) in the type of `query`, and the last state. Either `query` may have
    a multiple of the others' heads, or `value` may. Each of the fewer heads serves a run of those.

    Args:
        query, key: (N, T, heads, K).
        value: (N, T, heads, V). Its heads are those of `state`, `decay` and `beta`.
        state: (N, heads, K, V), or None for zeros. The last state has its type, or else that of the
            arithmetic.
        decay: a logarithm, (N, T, heads) or (N, T, heads, K).
        beta: (N, T, heads) or (N, T, 1).
        scale: 1 / sqrt(K) by default.
    """
    batch, steps, queries, inner = _shape("query", query, "(N, T, heads, K)", 4)
    keys = _shape("key", key, "(N, T, heads, K)", 4)[2]
    _, _, heads, units = _shape("value", value, "(N, T, heads, V)", 4)
    if not (keys and queries) or queries % keys:
        raise ValueError(f"query: expected a multiple of the key's {keys} heads, found {queries}")
    if not heads or heads % keys or keys not in (queries, heads):
        wanted = "a multiple of " * (queries == keys)
        raise ValueError(f"value: expected {wanted}the key's {keys} heads, found {heads}")
    if query.shape[:2] + query.shape[3:] != key.shape[:2] + key.shape[3:]:
        shape = batch, steps, keys, inner
        raise ValueError(f"key: expected shape {shape}, found {tuple(key.shape)}")
    # Those of a state's queries that one run of it answers.
    count = max(n for n in range(1, _MOST_QUERIES + 1) if queries // keys % n == 0)
    sizes = MatrixSizes(steps, batch, keys, max(heads, queries) // keys // count, inner, units)
    # The axes of the query's heads, and of the state's.
    asking, own = (f"gh{count}", "g") if queries > keys else ("g", "gh")
    given: list[_Given] = [("query", query, f"n t {asking} i"), ("key", key, "n t g i")]
    given.append(("value", value, f"n t {own} u"))
    if decay is not None and len(_shape("decay", decay, "(N, T, heads[, K])", 3, 4)) == 4:
        check_source("decay", decay, (batch, steps, heads, inner), query)
        dtype = _arithmetic([query, key, value, state, decay, beta])
        given.append(("retention", decay.to(dtype).exp(), f"n t {own} i"))  # not in each tile
    else:
        given.append(("decay", decay, f"n t {own}"))
    is_shared = beta is not None and _shape("beta", beta, "(N, T, heads)", 3)[2] == 1
    given.append(("beta", beta, "n t 1" if is_shared else f"n t {own}"))
    scale = max(int(inner), 1) ** -0.5 if scale is None else options.real("scale", scale)
    states = [("state", state, f"n {own} i u")]
    y, last = run_rule("linear", f"n t gh{count} u", sizes, states, given, scale)
    return y, last


def _arithmetic(tensors: Sequence[Any]) -> torch.dtype:
    is_wide = any(isinstance(each, Tensor) and each.dtype is torch.float64 for each in tensors)
    return torch.float64 if is_wide else torch.float32


def _shape(name: str, tensor: Any, form: str, *ranks: int) -> Sequence[int]:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: expected a tensor, found {arrays.describe(tensor)}")
    if tensor.dim() not in ranks:
        raise ValueError(f"{name}: expected shape {form}, found {tuple(tensor.shape)}")
    return tensor.shape


def _check(name: str, tensor: Any, shape: Sequence[int], like: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: expected a tensor, found {arrays.describe(tensor)}")
    if tensor.dtype not in ARITHMETIC:
        raise TypeError(f"{name}: expected real floating-point numbers, found {tensor.dtype}")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name}: expected a strided tensor, found {tensor.layout}")
    if tensor.device != like.device:
        raise ValueError(f"{name}: expected a tensor on {like.device}, found {tensor.device}")
    if tensor.shape != shape:
        raise ValueError(f"{name}: expected shape {tuple(shape)}, found {tuple(tensor.shape)}")


def check_source(name: str, tensor: Tensor, shape: Sequence[int], like: Tensor) -> None:
    """Of one that PyTorch's operators read, and not our kernels."""
    _check(name, tensor, shape, like)
    if context.route([tensor]) == context.EAGER:
        check_storage(name, tensor)


def run_rule(
    rule: str, outputs: Axes, sizes: MatrixSizes, states: list[_Given], inputs: list[_Given],
    *scalars: float,
) -> Sequence[Tensor]:  # fmt: skip
    """One of `cells.state_space`. A state that is None is zeros, and such an input is left out."""
    like, ports, tensors = inputs[0][1], [], []
    for name, tensor, axes in inputs:
        if tensor is not None:
            _check(name, tensor, sizes.shape(axes), like)
            ports.append(f"{name}={axes}")
            tensors.append(tensor)
    for name, state, axes in states[::-1]:
        if state is None:
            state = zeros_for(like, sizes.shape(axes), _arithmetic(tensors))
        else:
            _check(name, state, sizes.shape(axes), like)
        ports.insert(0, f"{name}={axes}")
        tensors.insert(0, state)
    return run_named(", ".join([rule, outputs, *ports]), sizes, scalars, tensors)
