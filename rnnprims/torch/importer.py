"""A network from one of PyTorch's recurrent modules, or from our own."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.ao.nn.quantized import dynamic
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from rnnprims.cells import Cell, Gru, Lstm, Rnn
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.parameters import PAIRED
from rnnprims.network.layers import Network, network_of
from rnnprims.network.model import check_equations, stored_model
from rnnprims.torch import blueprint
from rnnprims.torch.recurrent import Recurrent
from rnnprims.torch.trial import trial
from rnnprims.weights import conventions
from rnnprims.weights.plain import PlainWeights

_STACKS = nn.LSTM, nn.GRU, nn.RNN
_CELLS = nn.LSTMCell, nn.GRUCell, nn.RNNCell
_QUANTIZED = dynamic.LSTM, dynamic.GRU, dynamic.LSTMCell, dynamic.GRUCell, dynamic.RNNCell
_STACK_OPTIONS = "num_layers", "bias", "batch_first", "dropout"
# PyTorch's forward pre-hooks that compute a weight.
_WEIGHT_HOOKS = BasePruningMethod, SpectralNorm, WeightNorm
_LIBRARIES = "torch.nn.", "torch.ao.", "rnnprims."  # whose forward is the recurrence alone
_REFUSAL = (
    "module: expected the results of the recurrence alone, but with {} {}. To take only its "
    "weights, load them into a plain module and pass that"
)


def import_module(module: Any) -> Network:
    kind = "Recurrent" if isinstance(module, Recurrent) else _kind(module)
    if isinstance(module, _STACKS) and not _is_from(module.permute_hidden, *_LIBRARIES):
        raise ValueError(_REFUSAL.format("its own permute_hidden", "it may give others"))
    extra = _extra_behaviour(module)
    computes_weights = extra or module._forward_pre_hooks or parametrize.is_parametrized(module)
    with trial(module) if computes_weights else contextlib.nullcontext():
        _apply_weight_hooks(module)
        if extra:
            _check_results_are_the_recurrences(module, extra)
            _run_until_weights_are_set(module)
        return _from_recurrent(module) if kind == "Recurrent" else _from_standard(module, kind)


def _kind(module: object) -> str:
    """The name of the class in torch.nn that the module stands for."""
    for base in (*_STACKS, *_CELLS, *_QUANTIZED):
        if isinstance(module, base):
            return base.__name__
    found = f"{type(module).__module__}.{type(module).__name__}"
    if isinstance(module, torch.jit.ScriptModule):
        name = module.original_name
        if hasattr(module, "weight_hh_l0") and hasattr(module, "mode"):
            return str(module.mode).partition("_")[0]
        whole = hasattr(module, "weight_hh") and hasattr(module, "hidden_size")
        if whole and name in (cell.__name__ for cell in _CELLS):
            return str(name)
        found = (
            f"TorchScript of {name} without their weights and options (a trace keeps no options, "
            "and quantized weights are hidden: pass the module that it was made from)"
        )
    raise TypeError(
        "module: expected torch.nn's LSTM, GRU or RNN, one of their Cell classes, or "
        f"rnnprims.torch.Recurrent, found {found}"
    )


def _is_from(function: object, *packages: str) -> bool:
    return str(getattr(function, "__module__", "")).startswith(packages)


def _has_own_forward(module: Any) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        # The forward of torch.nn's stacks is scripted as two overloads, and a subclass's as one.
        return hasattr(module, "mode") and not hasattr(module, "forward__0")
    is_standard = all(_is_from(f, *_LIBRARIES) for f in (module.forward, module.__call__))
    return "forward" in vars(module) or not is_standard


def _extra_behaviour(module: Any) -> str | None:
    """What a call of the module runs beside the recurrence, if anything. The hooks of FSDP do not
    count: they change no result, and would wait for the other processes."""
    if _has_own_forward(module):
        return "its own forward"
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    known = (isinstance(h, _WEIGHT_HOOKS) or _is_from(h, "torch.distributed.") for h in hooks)
    return None if all(known) else "its hooks"


def _probe(module: Any, scale: float) -> torch.Tensor:
    width = module._desc.input_size if isinstance(module, Recurrent) else module.input_size
    shape = (3, width) if hasattr(module, "weight_hh") else (5, 3, width)
    x = scale * torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return x.to(next(module.parameters(), x))


def _leaves(result: object) -> Iterator[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, Mapping | tuple | list):
        for part in result.values() if isinstance(result, Mapping) else result:
            yield from _leaves(part)


def _check_results_are_the_recurrences(module: Any, extra: str) -> None:
    """Each tensor that a call returns must be the y or a state of the library's own forward. The
    second call shows a state that the module carries, and a limit on its input."""
    if isinstance(module, torch.jit.ScriptModule):
        raise ValueError(_REFUSAL.format(extra, "in TorchScript, that cannot be checked"))
    forwards = (vars(base).get("forward") for base in type(module).__mro__)
    plain: Any = next(forward for forward in forwards if _is_from(forward, *_LIBRARIES))
    expected: list[torch.Tensor] = []
    for scale in 1, 1000:

        def record(*_: Any, scale: float = scale) -> None:  # while an adapter's weights are in
            expected[:] = _leaves(plain(module, _probe(module, scale)))

        try:
            with module.register_forward_hook(record, prepend=True):
                found = list(_leaves(module(_probe(module, scale))))
        except Exception as error:
            cause = f"a call on x alone raises {error!r}"
            raise ValueError(_REFUSAL.format(extra, cause)) from error
        if not found or not all(any(_is_same(a, b) for b in expected) for a in found):
            raise ValueError(_REFUSAL.format(extra, "it gives others"))


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.to(b), b, 0, 0, equal_nan=True)


class _WeightsAreSetError(Exception):
    """Ends a call before its forward hooks, which may take an adapter's weights out again."""


def _run_until_weights_are_set(module: Any) -> None:
    """The module's own code may set its weights for each call."""

    def stop(*_: Any) -> None:
        raise _WeightsAreSetError

    module.register_forward_hook(stop, prepend=True)
    with contextlib.suppress(_WeightsAreSetError):
        module(_probe(module, 1))


def _apply_weight_hooks(module: Any) -> None:
    """What they set is stale until the next forward."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, _WEIGHT_HOOKS):
            hook(module, ())
    if isinstance(module, nn.RNNBase):
        module._update_flat_weights()


def _tensors(module: Any, names: Iterable[str]) -> list[Any]:
    """The weights with which the module computes. Adapters put theirs into `_flat_weights`."""
    found: dict[str, Any] = {}
    if isinstance(module, _QUANTIZED):
        found = module.get_weight() | module.get_bias()
    elif hasattr(module, "_flat_weights"):
        found = dict(zip(module._flat_weights_names, module._flat_weights, strict=True))
    return [found[name] if name in found else getattr(module, name) for name in names]


def _from_recurrent(module: Any) -> Network:
    plan, cell = module._plans[0], copy.copy(module._desc.cell)
    plan.check_values(tensors := _tensors(module, plan.names), "module.")
    # A network holds the user's own cell, which is how it is saved.
    now = replace(plan.desc, cell=cell)
    check_equations(now, now._equations, plan.desc._equations)
    model = plan.model(tensors, cell=cell, batch_first=module.batch_first, dropout=module.dropout)
    return network_of(model, None)


def _from_standard(module: Any, kind: str) -> Network:
    if stacked := not kind.endswith("Cell"):
        own = {name: getattr(module, name) for name in _STACK_OPTIONS}
        own["direction"] = "bi_concat" if module.bidirectional else "l2r"
    else:  # torch.nn's cells go by their parameters, and not by `bias`
        own = {"bias": any(each is not None for each in _tensors(module, ("bias_ih", "bias_hh")))}
    desc = RnnDesc(_cell(module, kind), module.input_size, module.hidden_size, **own)
    plan = blueprint.Blueprint(desc, PAIRED, one_step=not stacked)
    pairs = zip(_tensors(module, plan.names), plan.shapes, strict=True)
    # A cell may lack one of its two biases.
    tensors = [torch.zeros(s) if t is None and not (stacked or s[1:]) else t for t, s in pairs]

    def plain_weights(unpack: Callable[[torch.Tensor], torch.Tensor]) -> PlainWeights:
        reals: Any = [unpack(t) if t is not None and t.is_quantized else t for t in tensors]
        plan.check_values(reals, "module.")
        return conventions.TORCH.plain_weights(desc, blueprint.arrays_of(reals))

    weights, quantized = plain_weights(torch.dequantize), [t for t in tensors if t.is_quantized]
    if quantized and all(_scales(tensor).all() for tensor in quantized):
        desc = replace(desc, weights_dtype="int8")
        for cell, scales in zip(weights, plain_weights(_scales), strict=True):
            for key in "layer", "iter":
                cell[key] = np.rint(cell[key] / scales[key]).astype(np.int8)
                cell[f"{key}_scale"] = scales[key][0]
    desc = replace(desc, dtype=blueprint.dtype_of(tensors))
    return network_of(stored_model(desc, weights), None)


def _cell(module: Any, kind: str) -> Cell:
    if kind.startswith("LSTM"):
        return Lstm(proj_size=getattr(module, "proj_size", None))
    if kind.startswith("GRU"):
        return Gru(linear_before_reset=True)
    if kind == "RNN":  # which reads its `nonlinearity` only when it is made
        return Rnn(activations=str(module.mode).removeprefix("RNN_"))
    return Rnn(activations=module.nonlinearity)


def _scales(tensor: torch.Tensor) -> torch.Tensor:
    """The scale of each entry, or 0 in a row that has a zero point, which our int8 cannot hold."""
    if tensor.qscheme() == torch.per_tensor_affine:
        scales = torch.tensor(tensor.q_scale() * (tensor.q_zero_point() == 0))
    else:
        scales = tensor.q_per_channel_scales() * (tensor.q_per_channel_zero_points() == 0)
    return scales.float().reshape(-1, 1).expand(tensor.shape)
