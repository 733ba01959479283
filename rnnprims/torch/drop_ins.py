"""Subclasses of torch.nn's LSTM, GRU and RNN that differ in nothing but how they compute.

They add no attribute, so a module of torch.nn becomes one of them by a change of class.
"""

import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence

from rnnprims.conf.call import split_state
from rnnprims.torch import blueprint, dispatch
from rnnprims.torch.operation import ARITHMETIC

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def _allow_compilation() -> None:
    """Without this switch, torch.compile refuses every instance of torch.nn's three classes."""
    import torch._dynamo

    torch._dynamo.config.allow_rnn = True


class _DropIn(nn.RNNBase):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        _allow_compilation()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _allow_compilation()

    def flatten_parameters(self) -> None:
        """Does nothing: the weights are packed at each call, from wherever they lie."""

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        # Attributes, unlike the parameters, have pruning and parametrizations applied.
        parameters = [getattr(self, name) for name in self._flat_weights_names]
        dropout = float(self.dropout) if self.training and self.num_layers > 1 else 0.0
        network = blueprint.key_of(self)
        try:
            count = 2 if self.mode == "LSTM" else 1
            states = [] if hx is None else [state for _, state in split_state("hx", hx, count)]
            outputs = dispatch.run(network, self.batch_first, dropout, parameters, input, states)
        except (TypeError, ValueError):
            # PyTorch's fused kernels trust the shapes of the parameters.
            if [parameter.shape for parameter in parameters] == blueprint.find(network).shapes:
                self._raise_as_torch(input, hx)
            raise
        x = input.data if isinstance(input, PackedSequence) else input
        if narrow := dispatch.autocast_dtype(x):
            dtypes = self._autocast_dtypes(narrow, (states or [x])[-1].dtype, x is not input)
            outputs = [
                y.to(narrow if x.is_cuda else t) for y, t in zip(outputs, dtypes, strict=False)
            ]
        elif ARITHMETIC[x.dtype] is not x.dtype:
            outputs = [output.to(x.dtype) for output in outputs]
        return dispatch.module_result(input, outputs)

    def _raise_as_torch(self, input: Any, hx: Any) -> None:
        """Lets torch.nn word the error of a call that we refused, since callers may catch it."""
        if not isinstance(input, PackedSequence):
            super().forward(input, hx)
            return
        # Its LSTM checks no packed call, and would read beyond a state that is too small.
        self._update_flat_weights()
        if hx is None:
            self.check_input(input.data, input.batch_sizes)
        else:
            self.check_forward_args(input.data, hx, input.batch_sizes)

    def _autocast_dtypes(
        self, narrow: torch.dtype, state: torch.dtype, packed: bool
    ) -> Sequence[torch.dtype]:
        """Those of torch.nn's y, h and c on a CPU. What it computes from a product alone is narrow,
        as is all that oneDNN's fused LSTM gives; what it mixes with the old state is promoted."""
        mixed = torch.promote_types(narrow, state)
        if self.proj_size:
            return narrow, narrow, mixed
        return [mixed if self.mode == "GRU" or (self.mode == "LSTM" and packed) else narrow] * 3


class LSTM(_DropIn, nn.LSTM):
    """`torch.nn.LSTM`, with the same arguments, parameters and results."""


class GRU(_DropIn, nn.GRU):
    """`torch.nn.GRU`, with the same arguments, parameters and results."""


class RNN(_DropIn, nn.RNN):
    """`torch.nn.RNN`, with the same arguments, parameters and results."""


_REPLACEMENTS: dict[type, type] = {nn.LSTM: LSTM, nn.GRU: GRU, nn.RNN: RNN}


def swap_modules(model: AnyModule) -> AnyModule:
    """Turns every torch.nn.LSTM, GRU and RNN in `model` into ours, in place, and returns `model`.

    Each stays the same object, so its parameters, hooks and optimisers carry on. An instance of
    another subclass may compute something else, and is left alone with a warning.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, found {type(model).__name__}")
    for name, module in model.named_modules():
        if not isinstance(module, nn.RNNBase) or isinstance(module, _DropIn):
            continue
        kind = type(module)
        ours = _REPLACEMENTS.get(parametrize.type_before_parametrizations(module))
        if ours is None:
            warnings.warn(
                f"{name or 'model'}: left as it is, since {kind.__qualname__} is not torch.nn's "
                "own class; derive it from the one in rnnprims.torch instead",
                stacklevel=2,
            )
            continue
        if parametrize.is_parametrized(module):  # its class is made for it, and holds properties
            ours = type(kind.__name__, (ours,), dict(vars(kind)))
        module.__class__ = ours
        _allow_compilation()
    return model
