"""An RNN as ONNX's own node, for PyTorch's newer exporter, which would unroll it."""

from typing import Any

import torch
from torch import Tensor, nn

from rnnprims.torch import context


def is_wanted(module: nn.RNN, x: object) -> bool:
    """ONNX's node has no dropout, and ONNX Runtime has it for float32 alone."""
    exporting = context.is_exporting() and torch.onnx.is_in_onnx_export()
    drops = module.training and module.dropout > 0
    return exporting and not drops and isinstance(x, Tensor) and x.dtype is torch.float32


def forward(module: nn.RNN, x: Tensor, hx: Tensor | None) -> tuple[Tensor, Tensor]:
    """The module's flat weights must be up to date."""
    if x.dim() == 2:
        axis = 0 if module.batch_first else 1
        y, h = forward(module, x.unsqueeze(axis), None if hx is None else hx.unsqueeze(1))
        return y.squeeze(axis), h.squeeze(1)
    hx = x.new_zeros(module.get_expected_hidden_size(x, None)) if hx is None else hx
    module.check_forward_args(x, hx, None)
    directions, finals = 1 + module.bidirectional, []
    attributes: dict[str, Any] = {
        "hidden_size": module.hidden_size,
        "direction": "bidirectional" if module.bidirectional else "forward",
        "activations": [module.mode.removeprefix("RNN_").capitalize()] * directions,
    }
    flat: list[Any] = module._flat_weights
    count = 4 if module.bias else 2
    weights = [flat[first : first + count] for first in range(0, len(flat), count)]
    y = x.transpose(0, 1) if module.batch_first else x
    for first in range(0, len(weights), directions):
        w, r, *biases = map(torch.stack, zip(*weights[first : first + directions], strict=True))
        h = hx[first : first + directions]
        y, h = torch.onnx.ops.symbolic_multi_out(
            "RNN", (y, w, r, torch.cat(biases, 1) if biases else None, None, h), attributes,
            dtypes=(x.dtype, x.dtype), shapes=((y.shape[0], *h.shape), h.shape),
        )  # fmt: skip
        y = y.transpose(1, 2).flatten(2)
        finals.append(h)
    return y.transpose(0, 1) if module.batch_first else y, torch.cat(finals)
