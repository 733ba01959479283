"""What all modules of `rnnprims.torch` share."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from rnnprims.runtime import forks
from rnnprims.torch import context, emitter
from rnnprims.torch.frozen import Freezer, refuse_training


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
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> nn.Module:
        self._warn_of_own_weights()
        return self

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

    def _freezer_for(self, route: str) -> Freezer | None:
        """None if the call does not run on packed weights."""
        if self._freezer and route == context.TRANSFORMED:
            refuse_training()
        if route == context.STANDARD:
            self._warn_of_own_weights()
            return None
        return self._freezer

    def _warn_of_own_weights(self) -> None:
        if self._freezer and self._freezer.dtype not in (None, "float32"):
            warnings.warn(
                "dtype: exports, scripts and traces run on PyTorch's operators, so they have the "
                f"module's own weights and not {self._freezer.dtype} ones",
                stacklevel=2,
            )

    def _fx_node(self, tracer: Any, *arguments: Any, **keywords: Any) -> Any:
        """What torch.fx records for the part of a call that is `_run_kernels`."""
        if self is tracer.root:
            raise TypeError(
                f"root: torch.fx takes a {type(self).__name__} only within another module"
            )
        return tracer.create_proxy("call_method", "_run_kernels", (self, *arguments), keywords)
