"""Turns a model's recurrent modules into ours, and back, by changing their classes."""

from __future__ import annotations

import copyreg
import functools
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from numpy.typing import DTypeLike
from torch import nn
from torch.nn.utils import parametrize

from rnnprims.runtime import options, pickling
from rnnprims.torch import drop_ins, mixers
from rnnprims.torch.base import KernelModule
from rnnprims.torch.frozen import Freezer, Precision, check_precision, checked_dtype
from rnnprims.torch.sample import checked_sample, choose
from rnnprims.torch.watch import unseal

AnyModule = TypeVar("AnyModule", bound=nn.Module)

_NAMES = "LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"
_OURS: dict[type, type] = {getattr(nn, name): getattr(drop_ins, name) for name in _NAMES}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}


def swap_modules(
    model: AnyModule,
    frozen: bool = False,
    dtype: torch.dtype | DTypeLike | None = None,
    sample: torch.Tensor | tuple[object, ...] | Mapping[str, object] | None = None,
) -> AnyModule:
    """Turns every LSTM, GRU, RNN, LSTMCell, GRUCell and RNNCell of torch.nn in `model` into ours,
    in place, and returns `model`.

    Each stays the same object, so its parameters, hooks and optimisers carry on. An instance of a
    subclass keeps its methods, and its `super().forward` becomes ours. It warns if it swaps
    nothing, and of each such module that it has to leave. The Mamba, Mamba-2 and gated delta layers
    of transformers get our kernels too. They have no matrices to freeze.

    Args:
        frozen: for serving. The modules pack their weights once rather than at every call, and
            again after they have changed. They refuse to train.
        dtype: the type in which frozen modules keep their packed matrices: "int8", "int16",
            "bfloat16" or "float16". Inputs and outputs keep the module's own type.
        sample: for "int8" and "int16", an input of the whole model: a tensor, a tuple of arguments
            or a dict of keywords. Each module gets the narrowest types that keep its output within
            2% on what reaches it, as by `Network.quantize`. The model runs once, in evaluation
            mode, and is left as it was.
    """
    modules, frozen, dtype = _modules(model), options.flag("frozen", frozen), checked_dtype(dtype)
    if dtype is not None and not frozen:
        raise ValueError(f"dtype: expected None unless frozen=True, found {dtype!r}")
    arguments = None if sample is None else checked_sample(model, sample, dtype)
    chosen: dict[Any, str] = {}  # the modules to swap, and their names
    layers = []  # of transformers
    for name, module in modules:
        if reason := _obstacle(module):
            warnings.warn(f"{name}: left as it is, since {reason}", stacklevel=2)
        elif dtype not in (None, "float32") and vars(module).get("_chains"):
            raise ValueError(f"dtype: expected None, since the cell of {name} has an inner axis")
        elif isinstance(module, (KernelModule, *_OURS)):
            chosen[module] = name
            for parameter in module.parameters():
                check_precision(dtype, parameter)
        elif mixers.is_mixer(module):
            layers.append(module)
    if layers and dtype is not None and not chosen:
        raise ValueError(f"dtype: expected None for layers of transformers, found {dtype!r}")
    if not (chosen or layers):
        warnings.warn(
            f"model: nothing was swapped, since it has no {', '.join(_NAMES[:-1])} or {_NAMES[-1]} "
            "that can be",
            stacklevel=2,
        )
    classes = [(module, type(module)) for module in chosen]
    precisions: list[Precision | None] = [None] * len(chosen)
    try:
        for module in chosen:
            if not isinstance(module, KernelModule):
                kind = parametrize.type_before_parametrizations(module)
                _change_class(module, _swapped_class(kind))
        if arguments and dtype:
            precisions = choose(model, [*chosen], arguments, dtype)
    except BaseException:
        for module, kind in classes:
            module.__class__ = kind
        raise
    for (module, name), precision in zip(chosen.items(), precisions, strict=True):
        if arguments and not precision:
            warnings.warn(
                f"sample: it does not reach {name}, which is as without one", stacklevel=2
            )
        module._prepare_compiler()
        _unfreeze(module)
        if frozen:
            module._freezer = Freezer(dtype, widens_input=True, chosen=precision)
    for layer in layers:
        mixers.swap_mixer(layer)
    return model


def restore_modules(model: AnyModule) -> AnyModule:
    """Turns every drop-in module in `model` into torch.nn's, in place, and returns `model`.

    It undoes `swap_modules`, so a subclass gets its own class back, and nothing stays frozen.
    """
    for name, module in _modules(model):
        mixers.restore_mixer(module)
        if isinstance(module, KernelModule):
            _unfreeze(module)
            kind = parametrize.type_before_parametrizations(module)
            if original := _THEIRS.get(kind) or vars(kind).get("_swapped_from"):
                _change_class(module, original)
                if isinstance(module, nn.RNNBase):
                    module.flatten_parameters()
            elif isinstance(module, drop_ins.DropIn):
                warnings.warn(
                    f"{name}: left as it is, since {kind.__qualname__} derives from a class of "
                    "rnnprims.torch",
                    stacklevel=2,
                )
    return model


def _unfreeze(module: nn.Module) -> None:
    if vars(module).pop("_freezer", None):
        unseal(module.parameters())


def _modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    options.instance("model", model, nn.Module, "a torch.nn.Module")
    return [(name or "model", module) for name, module in model.named_modules()]


def _obstacle(module: nn.Module) -> str | None:
    """Why a recurrent module cannot be swapped, if it is one and cannot."""
    if mixers.is_mixer(module):
        return mixers.mixer_obstacle(module)
    if isinstance(module, torch.jit.ScriptModule):
        if getattr(module, "original_name", None) in _NAMES:
            return "it is TorchScript; swap the model that it was made from"
    elif isinstance(module, tuple(_OURS)):
        if "forward" in vars(module) and not isinstance(module, KernelModule):
            return "a function has been put in place of its forward; swap before doing that"
        if isinstance(module, nn.RNNBase) and (name := drop_ins.own_step_of(type(module))):
            return f"it has its own {name}, which only torch.nn's forward calls"
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return f"{type(module).__qualname__} derives from none of torch.nn's six classes"
    return None


def _change_class(module: nn.Module, new: type) -> None:
    if parametrize.is_parametrized(module):  # its class is made for it, and holds properties
        new = type(type(module).__name__, (new,), dict(vars(type(module))))
    module.__class__ = new


@functools.cache
def _swapped_class(kind: type) -> type:
    """For a subclass, one that has our class between it and torch.nn's."""
    if kind in _OURS:
        return _OURS[kind]

    ours = next(ours for theirs, ours in _OURS.items() if issubclass(kind, theirs))
    members = {"_swapped_from": kind, "__module__": kind.__module__, "__reduce_ex__": _reduce}
    return type(kind.__name__, (kind, ours), members | {"__doc__": kind.__doc__})


def _new_swapped(kind: type) -> Any:
    """Released pickles name this function."""
    return object.__new__(_swapped_class(kind))


def _reduce(module: Any, protocol: int = 0) -> tuple[Any, ...]:
    """By the class that it is swapped from, since its own has no public name."""
    kind = _THEIRS.get(type(module)) or module._swapped_from
    return pickling.unpickle, ("torch swapped", kind), module.__getstate__()


pickling.MAKERS["torch swapped"] = _new_swapped
# TorchScript reads the source of these classes, so they must name the module that holds it.
for _scripted in (drop_ins.LSTM, drop_ins.GRU, drop_ins.RNN):
    copyreg.pickle(_scripted, _reduce)
