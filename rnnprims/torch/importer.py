"""A network from one of torch.nn's recurrent modules."""

from typing import Any

import numpy as np
import torch
from torch import nn

from rnnprims.cells import Cell, Gru, Lstm, Rnn
from rnnprims.conf.desc import RnnDesc
from rnnprims.network.layers import Network
from rnnprims.weights import conventions, flat


def cell_of(module: nn.Module) -> Cell:
    if isinstance(module, nn.LSTM | nn.LSTMCell):
        return Lstm(proj_size=getattr(module, "proj_size", None))
    if isinstance(module, nn.GRU | nn.GRUCell):
        return Gru(linear_before_reset=True)
    if isinstance(module, nn.RNN | nn.RNNCell):
        return Rnn(activations=module.nonlinearity)
    kind = type(module)
    raise TypeError(
        "module: expected torch.nn's LSTM, GRU or RNN, or one of their Cell classes, "
        f"found {kind.__module__}.{kind.__name__}"
    )


def attribute_name(parameter: flat.Parameter) -> str:
    """What a torch.nn.LSTM, GRU or RNN calls the parameter."""
    return f"{parameter.name}_l{parameter.layer}" + "_reverse" * parameter.direction


def import_module(module: Any) -> Network:
    cell, stacked = cell_of(module), isinstance(module, nn.RNNBase)
    first = module.weight_ih_l0 if stacked else module.weight_ih
    arguments = {
        "cell": cell,
        "input_size": module.input_size,
        "hidden_size": module.hidden_size,
        "bias": module.bias,
        "dtype": "float64" if first.dtype == torch.float64 else "float32",
    }
    if stacked:
        arguments |= {
            "num_layers": module.num_layers,
            "direction": "bi_concat" if module.bidirectional else "l2r",
            "batch_first": module.batch_first,
            "dropout": module.dropout,
        }
    desc = RnnDesc(**arguments)
    units: dict[tuple[int, int], dict[str, np.ndarray]] = {}
    for parameter in flat.torch_parameters(desc):
        # Attributes, unlike the state_dict, have pruning and parametrizations applied.
        name = attribute_name(parameter) if stacked else parameter.name
        values = _values(name, getattr(module, name), parameter.shape, desc.dtype)
        units.setdefault((parameter.layer, parameter.direction), {})[parameter.name] = values
    weights = [conventions.TORCH.plain_weights(cell, unit) for unit in units.values()]
    return Network(**arguments, weights=weights)


def _values(name: str, tensor: torch.Tensor, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    if not tensor.is_floating_point():
        raise TypeError(f"module.{name}: expected real numbers, found {tensor.dtype}")
    if tensor.is_meta:
        raise ValueError(f"module.{name}: expected values, found a tensor on the meta device")
    if tensor.shape != shape:
        raise ValueError(f"module.{name}: expected shape {shape}, found {tuple(tensor.shape)}")
    return tensor.detach().to("cpu", getattr(torch, dtype)).numpy()
