"""What all modules of `rnnprims.torch` share."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from rnnprims.runtime import forks
from rnnprims.torch import context, emitter
from rnnprims.torch.frozen import Freezer, refuse_training

# PyTorch's forward pre-hooks that compute a weight from tensors whose names start with its own.
WEIGHT_HOOKS = BasePruningMethod, SpectralNorm, WeightNorm


class KernelModule(nn.Module):
    """A module that runs on our kernels, and can be frozen.

    `swap_modules` mixes this class into users' classes without calling `__init__`. So it needs no
    attribute on the instance, and its private names are long enough not to clash with theirs.
    """

    __jit_ignored_attributes__ = ("_freezer",)
    _freezer: Freezer | None = None

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._prepare_compiler()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._prepare_compiler()

    def __setattr__(self, name: str, value: Any) -> None:
        # PyTorch's quantizers set this on every module, and then pass over those of other types.
        if name == "qconfig" and not (self._freezer and self._freezer.dtype):
            warnings.warn(
                f"model: PyTorch cannot quantize rnnprims's {type(self).__name__}, which stays in "
                "floating point. Call restore_modules(model) first, or use "
                "swap_modules(model, frozen=True, dtype='int8')",
                stacklevel=2,
            )
        # No version counter shows these changes: a new parameter may be another view of the old
        # one's memory, and a parametrization may depend on the mode.
        is_unseen = isinstance(value, nn.Parameter) or name == "training"
        if is_unseen and self._freezer and value is not getattr(self, name, None):
            self._freezer.forget()
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> nn.Module:
        self._warn_of_own_weights()
        return self

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        if self._freezer:  # not every tensor has a version counter
            self._freezer.forget()

    def _prepare_compiler(self) -> None:
        """The compiler cannot read the emitter's code, but can record what it runs."""
        with forks.uninterrupted():  # the first call imports the compiler
            torch.compiler.allow_in_graph([emitter.forward, emitter.step])
        if isinstance(self, nn.RNNBase):
            context.allow_compilation()

    def _current_weights(self, names: Sequence[str]) -> list[Any]:
        """With pruning and parametrizations applied, which turn a parameter into an attribute."""
        own = self._parameters  # ten times as fast as `getattr`
        return [own[name] if name in own else getattr(self, name) for name in names]

    def _frozen_weights(
        self, route: str, names: Sequence[str], weights: Sequence[Tensor]
    ) -> tuple[Freezer, Sequence[Tensor]] | None:
        """The packed weights, and the tensors whose changes make them stale. None if the call
        does not run on packed weights."""
        if self._freezer is None:
            return None
        if route == context.TRANSFORMED:
            refuse_training()
        if route == context.STANDARD:
            self._warn_of_own_weights()
            return None
        own = self._parameters
        for name in names:
            if name not in own:
                pairs = zip(names, weights, strict=True)
                return self._freezer, [t for n, w in pairs for t in self._sources_of(n) or [w]]
        return self._freezer, weights

    def _warn_of_own_weights(self) -> None:
        if self._freezer and self._freezer.dtype not in (None, "float32"):
            warnings.warn(
                "dtype: exports, scripts and traces run on PyTorch's operators, so they have the "
                f"module's own weights and not {self._freezer.dtype} ones",
                stacklevel=2,
            )

    def _fx_node(self, tracer: Any, *arguments: Any) -> Any:
        """What torch.fx records for the part of a call that is `_run_kernels`."""
        if self is tracer.root:
            raise TypeError(
                f"root: torch.fx takes a {type(self).__name__} only within another module"
            )
        return tracer.create_proxy("call_method", "_run_kernels", (self, *arguments), {})

    def _sources_of(self, name: str) -> list[Tensor]:
        """The tensors from which PyTorch's pruning, norms or parametrizations compute this weight,
        or none if other code sets it. The list is repeated for each parametrization, so that
        adding or removing one changes it."""
        chains: Any = self._modules.get("parametrizations") or ()
        count = len(chains[name]) if name in chains else 0
        hooks = self._forward_pre_hooks.values()
        if not (count or any(isinstance(hook, WEIGHT_HOOKS) for hook in hooks)):
            return []
        prefixes = f"{name}_", f"parametrizations.{name}."
        return [
            tensor
            for key, tensor in (*self.named_parameters(), *self.named_buffers())
            if key.startswith(prefixes) and not key.startswith(f"{name}_reverse")
        ] * (1 + count)
