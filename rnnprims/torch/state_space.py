"""`selective_scan` and `linear_attention`: they check their arguments, and name their axes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnprims.cells import state_space
from rnnprims.cells.matrix import Axes, MatrixPort, matrix_program
from rnnprims.conf.matrix import MatrixSizes
from rnnprims.runtime import arrays, options
from rnnprims.torch import context
from rnnprims.torch.context import ARITHMETIC
from rnnprims.torch.matrix import MatrixCall, run_matrix, zeros_for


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
) -> Any:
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
    y, state = _outside_graphs(_selective_scan)(
        u, delta, A, B, C, D, z, delta_bias, softplus, initial_state
    )
    return (y, state) if gives_state else y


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
    scale = None if scale is None else options.real("scale", scale)
    return _outside_graphs(_linear_attention)(query, key, value, state, decay, beta, scale)


def _outside_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under torch.compile the kernels run between two graphs, unless there must be one."""
    if torch.compiler.is_dynamo_compiling() and not context.needs_one_graph():
        return torch.compiler.disable(function)
    return function


def _selective_scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Any, z: Any, delta_bias: Any,
    softplus: bool, state: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    batch, width, steps = _shape("u", u, "(N, D, T)", 3)
    _shape("delta", delta, "(N, D, T)", 3)
    inner, groups = _shape("A", A, "(D, K)", 2)[1], 1
    for name, factor in ("B", B), ("C", C):
        if len(shape := _shape(name, factor, "(N, K, T), (N, groups, K, T) or (D, K)", 2, 3, 4)) > 3:
            if not shape[1] or width % shape[1]:
                raise ValueError(f"{name}: expected groups that divide {width}, found {shape[1]}")
            groups = math.lcm(groups, shape[1])
    sizes, sequence = MatrixSizes(steps, batch, groups, 1, inner, width // groups), ("n", "gu", "t")
    given = [
        ("initial_state", state, ("n", "gu", "i")), ("u", u, sequence), ("delta", delta, sequence),
        ("A", A, ("gu", "i")), ("B", *_factor("B", B, sizes)), ("C", *_factor("C", C, sizes)),
        ("D", D, ("gu",)), ("z", z, sequence), ("delta_bias", delta_bias, ("gu",)),
    ]  # fmt: skip
    rule = state_space.selective_with_softplus if softplus else state_space.selective
    y, state = _run(rule, sizes, given, [("n", "t", "gu")])
    return y.mT, state


def _factor(name: str, tensor: Tensor, sizes: MatrixSizes) -> tuple[Tensor, Axes]:
    """B or C. Every tile reads all of it, so its inner axis is made adjacent."""
    if tensor.dim() == 2:
        return tensor, ("gu", "i")
    shape = sizes.n, *tensor.shape[1:-2], sizes.i, sizes.t
    if tensor.shape != shape:
        raise ValueError(f"{name}: expected shape {shape}, found {tuple(tensor.shape)}")
    if tensor.dim() == 4 and tensor.shape[1] != sizes.g:
        tensor = tensor.repeat_interleave(sizes.g // tensor.shape[1], 1)
    return tensor.mT.contiguous(), ("n", "g", "t", "i") if tensor.dim() == 4 else ("n", "t", "i")


def _linear_attention(
    query: Tensor, key: Tensor, value: Tensor, state: Any, decay: Any, beta: Any,
    scale: float | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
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
    sizes, count = MatrixSizes(steps, batch, keys, heads // keys, inner, units), queries // keys
    by_key, by_head = ("n", "t", "g", "i"), ("n", "t", "gh")
    given = [("state", state, ("n", "gh", "i", "u")), ("query", query, by_key)]
    if count > 1:
        slices = enumerate(query.unflatten(2, (keys, count)).unbind(3))
        given[1:] = [(f"query{index or ''}", each, by_key) for index, each in slices]
    given += ("key", key, by_key), ("value", value, (*by_head, "u"))
    if decay is not None and len(_shape("decay", decay, "(N, T, heads[, K])", 3, 4)) == 4:
        _check("decay", decay, sizes.shape((*by_head, "i")), query)
        retention = decay.to(ARITHMETIC[decay.dtype]).exp()  # once, and not for each tile
        given.append(("retention", retention, (*by_head, "i")))
    else:
        given.append(("decay", decay, by_head))
    is_shared = beta is not None and _shape("beta", beta, "(N, T, heads)", 3)[2] == 1
    given.append(("beta", beta, ("n", "t", "") if is_shared else by_head))
    scalars = {"scale": 1 / math.sqrt(max(inner, 1)) if scale is None else scale}
    *ys, state = _run(state_space.linear, sizes, given, [(*by_head, "u")] * count, **scalars)
    return torch.stack(ys, 3).flatten(2, 3) if count > 1 else ys[0], state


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


def _run(
    rule: Any, sizes: MatrixSizes, given: list[tuple[str, Any, Axes]],
    outputs: list[Axes], **scalars: float,
) -> Sequence[Tensor]:  # fmt: skip
    """`given` starts with the state, and with the tensor whose type the outputs have."""
    (first, state, axes), like, tensors = given[0], given[1][1], []
    ports = [MatrixPort(first, axes)]
    for name, tensor, each in given[1:]:
        if tensor is not None:
            _check(name, tensor, sizes.shape(each), like)
            ports.append(MatrixPort(name, each))
            tensors.append(tensor)
    if state is None:
        dtype = functools.reduce(torch.promote_types, [t.dtype for t in tensors], torch.float32)
        state = zeros_for(like, sizes.shape(axes), dtype)
    _check(first, state, sizes.shape(axes), like)
    program = matrix_program(rule, tuple(ports), tuple(outputs), tuple(scalars))
    dtypes = *[like.dtype] * len(outputs), state.dtype
    return run_matrix(MatrixCall(program, sizes, dtypes, (*scalars.values(),)), [state, *tensors])
