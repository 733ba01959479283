"""Swaps the recurrences in transformers' *mixers*: its Mamba, Mamba-2 and gated delta layers.

A mixer keeps its own wrapper of each function that transformers lets a kernel replace. Ours become
the `forward` of those wrappers, so its class, its cache and every other model stay as they are.
Each has the arguments of the function that it is named after.
"""

import math
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rnnprims.conf.matrix import MatrixSizes
from rnnprims.runtime import pickling
from rnnprims.torch import context
from rnnprims.torch.context import COMPILED, EAGER
from rnnprims.torch.projection import restore_projection, swap_projection
from rnnprims.torch.state_space import linear_attention, run_rule, selective_scan

VERSION = "5.27"  # of transformers, whose functions these stand for


def _kept(state: Tensor | None) -> Tensor | None:
    """In float32. The cache overwrites its own, which backward may need."""
    return None if state is None else state.to(torch.float32, copy=torch.is_grad_enabled())


def _causal_conv1d_fn(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Any = None,
    dilation: int = 1, **_: Any,
) -> Tensor | None:  # fmt: skip
    """Its result has the units side by side, which is how the recurrence reads them fastest."""
    (batch, width, steps), taps = hidden_states.shape, weight.shape[1]
    if dilation != 1 or activation not in ("silu", "swish") or not 2 <= taps <= 8:
        return None
    states = [(f"x{index}", None, "n u") for index in range(taps - 1)]
    weights = [(f"w{index}", column, "u") for index, column in enumerate(weight.unbind(1))]
    inputs = [("x", hidden_states, "n u t"), *weights, ("bias", bias, "u")]
    sizes = MatrixSizes(steps, batch, 1, 1, 1, width)
    return run_rule("convolution", "n t u", sizes, states, inputs)[0].mT


def _mamba_selective_scan(
    hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Any = None,
    z: Any = None, delta_bias: Any = None, delta_softplus: bool = False,
    return_last_state: bool = False, **_: Any,
) -> Any:  # fmt: skip
    given = hidden_states, dt, A, B, C, D, z, delta_bias
    return selective_scan(*given, delta_softplus, return_last_state)


def _mamba2_chunk_scan(
    hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int = 0,
    D: Any = None, dt_bias: Any = None, initial_states: Any = None, dt_softplus: bool = False,
    dt_limit: Any = (0.0, math.inf), return_final_states: bool = False, **_: Any,
) -> Any:  # fmt: skip
    """Mamba's rule, with one delta and one A for each head. Its results are float32."""
    (batch, steps, heads, units), (groups, inner) = hidden_states.shape, B.shape[2:]
    dt = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit).float()
    inputs = [
        ("delta", dt, "n t gh"), ("u", hidden_states, "n t gh u"), ("A", A, "gh"),
        ("B", B, "n t g i"), ("C", C, "n t g i"), ("D", D, "gh"),
    ]  # fmt: skip
    sizes = MatrixSizes(steps, batch, groups, heads // groups, inner, units)
    states = [("initial_state", _kept(initial_states), "n gh u i")]
    y, state = run_rule("selective", "n t gh u", sizes, states, inputs)
    return (y, state) if return_final_states else y


def _mamba2_selective_state_update(
    state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Any = None, dt_bias: Any = None, dt_softplus: bool = False, z: Any = None, **_: Any,
) -> Tensor | None:  # fmt: skip
    """Mixers give it each head's numbers expanded over the units."""
    if z is not None or D is None or dt_bias is None or torch.is_grad_enabled():
        return None
    y, last = _mamba2_chunk_scan(
        hidden_states[:, None], dt[:, None, :, 0], A[:, 0, 0], B[:, None], C[:, None], 0, D[:, 0],
        dt_bias[:, 0], state, dt_softplus, (-math.inf, math.inf), True,
    )  # fmt: skip
    state.copy_(last)
    return y[:, 0].to(hidden_states.dtype)


def _torch_chunk_gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, *,
    initial_state: Any = None, output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False, **_: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    dtype, pair = query.dtype, [query.float(), key.float()]
    if use_qk_l2norm_in_kernel:
        pair = [x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt() for x in pair]
    y, state = linear_attention(pair[0], pair[1], value, _kept(initial_state), decay=g, beta=beta)
    return y.to(dtype), state if output_final_state else None


# Each gives None for a call that it leaves to transformers.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _causal_conv1d_fn,
    "selective_scan_fn": _mamba_selective_scan,
    "mamba_chunk_scan_combined": _mamba2_chunk_scan,
    "selective_state_update": _mamba2_selective_state_update,
    "chunk_gated_delta_rule": _torch_chunk_gated_delta_rule,
    "fused_recurrent_gated_delta_rule": _torch_chunk_gated_delta_rule,
}
_SCANS = {"selective_scan_fn", "mamba_chunk_scan_combined", "chunk_gated_delta_rule"}


@dataclass(frozen=True)
class _WrapperForward:
    """Packed sequences and exports stay with transformers. So do GPUs, where it is faster."""

    name: str

    def __call__(self, wrapper: Any, x: Tensor, *args: Any, **keywords: Any) -> Any:
        is_packed = keywords.get("cu_seqlens") is not None or keywords.get("seq_idx") is not None
        is_ours = x.is_cpu and not is_packed and context.route([x]) in (EAGER, COMPILED)
        result = _FUNCTIONS[self.name](x, *args, **keywords) if is_ours else None
        # Given a wrapper that it knows, that method would come back here.
        return type(wrapper).forward(None, x, *args, **keywords) if result is None else result


pickling.register("torch mixer function", _WrapperForward)


def _wrappers(module: nn.Module) -> dict[str, Any]:
    found = vars(module).get("_kernel_funcs", {})
    is_mambas = "selective_scan_fn" in found  # whose single steps are as quick as ours
    names = _FUNCTIONS.keys() - ["selective_state_update"] * is_mambas
    return {name: wrapper for name, wrapper in found.items() if name in names}


def _is_ours(wrapper: nn.Module) -> bool:
    return isinstance(getattr(vars(wrapper).get("forward"), "__func__", None), _WrapperForward)


def is_mixer(module: nn.Module) -> bool:
    """Known to us or not. They all name their decay alike."""
    return "A_log" in module._parameters or not _SCANS.isdisjoint(_wrappers(module))


def mixer_obstacle(module: nn.Module) -> str | None:
    """Why a mixer cannot be swapped, if it cannot."""
    wrappers, version = (
        _wrappers(module),
        getattr(sys.modules.get("transformers"), "__version__", ""),
    )
    homes = [type(each).__module__ for each in (*wrappers.values(), module)]
    if homes[-1].startswith("transformers.") and not version.startswith(f"{VERSION}."):
        return f"it is from transformers {version}, and we know the layers of {VERSION}"
    if _SCANS.isdisjoint(wrappers) or not all(h.startswith("transformers.models.") for h in homes):
        return f"{type(module).__qualname__} is not a layer of transformers that we know"
    if any("forward" in vars(each) and not _is_ours(each) for each in wrappers.values()):
        return "other kernels have been put into it"
    return None


def swap_mixer(module: nn.Module) -> None:
    for name, wrapper in _wrappers(module).items():
        wrapper.forward = types.MethodType(_WrapperForward(name), wrapper)
    for layer in module.children():
        swap_projection(layer)


def restore_mixer(module: nn.Module) -> None:
    restore_projection(module)
    for wrapper in filter(_is_ours, _wrappers(module).values()):
        del wrapper.forward
