"""`from_torch` and `from_onnx`, which load their libraries only when they are called."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rnnprims.runtime import forks

if TYPE_CHECKING:
    import torch

    from rnnprims.network.layers import Network
    from rnnprims.onnx.model import Source


def from_torch(module: torch.nn.Module) -> Network:
    """A network with a copy of the weights of a torch.nn.LSTM, GRU or RNN, or of their Cells.

    The module may be scripted or dynamically quantized, or be an `rnnprims.torch.Recurrent`. The
    network keeps its `batch_first` and `dropout`. A float64 module gives a float64 network, and
    any other a float32 one. Its x, y and states have the module's shapes. Needs the `torch` extra.

    A module with its own forward or hooks is called on made-up x, and refused unless all that it
    returns is the recurrence's own y or state. A trace and a scripted quantized module are refused,
    since they hide their options or weights. `quantize_dynamic`'s int8 weights give an int8 network
    with the same scales, unless they have a zero point.
    """
    with forks.uninterrupted():
        import rnnprims.torch  # noqa: F401  (first: another thread may be importing it too)
        from rnnprims.torch.importer import import_module

    return import_module(module)


def from_onnx(model: Source, node: str | int | None = None) -> Network:
    """A network from one RNN, LSTM or GRU node of an ONNX model. Needs the `onnx` extra.

    It takes the node's X, (T, N, C), and gives y as (T, N, D * H), where ONNX's Y is (T, D, N, H).
    With `layout=1` it is `batch_first`. States are (D, N, H) in either layout.

    The node's attributes:
        input_forget, P: the cell's `coupled` and `peephole`.
        activations: a direction with too few repeats its last, a second direction with none copies
            the first, and a surplus is unused. `ThresholdedRelu` passes x = alpha, as ONNX says for
            these operators. ONNX Runtime, and so the session, gives 0 there.
        activation_alpha, activation_beta: go in order to the activations that take one.

    Args:
        model: a path, the bytes of a file, or an `onnx.ModelProto`.
        node: a name or a position in `rnnprims.onnx.recurrent_nodes(model)`. It may be left out
            if there is only one.
    """
    with forks.uninterrupted():
        from rnnprims.onnx.importer import import_node

    return import_node(model, node)
