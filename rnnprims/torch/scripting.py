"""The drop-ins' calls as TorchScript compiles them, on PyTorch's own operators.

TorchScript takes the `forward` of LSTM, GRU and RNN only in torch.nn's own classes. Its hook for
standing another module in for ours would put that one into the caller's model for good.
"""

from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

# How torch.nn gives TorchScript two signatures for one method. There is no public way.
overload = torch._jit_internal._overload_method


def renamed(method: Any, name: str) -> Any:
    """A copy of a method of torch.nn's. TorchScript files each under its own name."""
    twin = FunctionType(method.__code__, method.__globals__, name, method.__defaults__)
    twin.__annotations__ = method.__annotations__
    return twin


class ScriptedStack:
    """For LSTM, GRU and RNN. The states are a list, which is empty if none is given."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _script_without_flags(self, resets: Tensor | None, mask: Tensor | None) -> None:
        if resets is not None or mask is not None:
            raise ValueError("resets, mask: a script takes neither; use torch.export or a trace")

    def _script_dense(self, input: Tensor, states: list[Tensor]) -> list[Tensor]:
        if input.dim() != 2:
            return self._script_operator(input, None, states)
        axis = 0 if self.batch_first else 1
        states = [state.unsqueeze(1) for state in states]
        outputs = self._script_operator(input.unsqueeze(axis), None, states)
        return [outputs[0].squeeze(axis)] + [state.squeeze(1) for state in outputs[1:]]

    def _script_packed(
        self, input: PackedSequence, states: list[Tensor]
    ) -> tuple[PackedSequence, list[Tensor]]:
        x, batch_sizes, order, inverse = input
        if order is not None:
            states = [state.index_select(1, order) for state in states]
        outputs = self._script_operator(x, batch_sizes, states)
        final = outputs[1:]
        if inverse is not None:
            final = [state.index_select(1, inverse) for state in final]
        return PackedSequence(outputs[0], batch_sizes, order, inverse), final

    def _script_operator(self, x: Tensor, sizes: Tensor | None, hx: list[Tensor]) -> list[Tensor]:
        h = x.new_zeros(self.get_expected_hidden_size(x, sizes)) if len(hx) == 0 else hx[0]
        weights = self._flat_weights
        options = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
        if hasattr(self, "get_expected_cell_size"):  # an LSTM, which TorchScript knows beforehand
            c = x.new_zeros(self.get_expected_cell_size(x, sizes)) if len(hx) == 0 else hx[1]
            self.check_forward_args(x, (h, c), sizes)
            if sizes is None:
                y, h, c = torch.lstm(x, [h, c], weights, *options, self.batch_first)
            else:
                y, h, c = torch.lstm(x, sizes, [h, c], weights, *options)
            return [y, h, c]
        self.check_forward_args(x, h, sizes)
        if sizes is None:
            if self.mode == "GRU":
                y, h = torch.gru(x, h, weights, *options, self.batch_first)
            elif self.mode == "RNN_TANH":
                y, h = torch.rnn_tanh(x, h, weights, *options, self.batch_first)
            else:
                y, h = torch.rnn_relu(x, h, weights, *options, self.batch_first)
        elif self.mode == "GRU":
            y, h = torch.gru(x, sizes, h, weights, *options)
        elif self.mode == "RNN_TANH":
            y, h = torch.rnn_tanh(x, sizes, h, weights, *options)
        else:
            y, h = torch.rnn_relu(x, sizes, h, weights, *options)
        return [y, h]
