"""A swapped layer's `inner_loop`. Keras has already made the initial states and dropout's masks,
and afterwards keeps the states of a `stateful` layer."""

import warnings
from typing import Any

import keras
from keras import layers, ops

from rnnprims.keras.importer import ACTIVATIONS


class FusedLoop:
    """Args:
    backend: a module with `can_run(x)` and `run(cell, x, states, mask, training)`. That takes x
        of (T, N, C) and a boolean mask of (T, N, 1) or None. It gives h at each step, and the
        last states. A masked step keeps its states.
    """

    def __init__(self, layer: Any, backend: Any) -> None:
        self._layer, self._backend = layer, backend

    def __call__(
        self, sequences: Any, initial_state: Any, mask: Any, training: Any = False
    ) -> tuple[Any, Any, list[Any]]:
        layer = self._layer
        is_ours = len(sequences.shape) == 3 and self._backend.can_run(sequences)
        if reason := is_ours and obstacle(layer):  # its options may have changed since the swap
            warnings.warn(f"{layer.name}: left as it is, since {reason}", stacklevel=2)
        if reason or not is_ours:
            return type(layer).inner_loop(layer, sequences, initial_state, mask, training)

        def in_order(sequence: Any) -> Any:
            sequence = ops.swapaxes(sequence, 0, 1)
            return ops.flip(sequence, 0) if layer.go_backwards else sequence

        if (mask := keras.tree.flatten(mask)[0]) is not None:
            mask = in_order(ops.cast(mask if len(mask.shape) == 3 else mask[..., None], "bool"))
        x = in_order(ops.cast(sequences, layer.cell.compute_dtype))
        y, states = self._backend.run(layer.cell, x, list(initial_state), mask, bool(training))
        if mask is not None and layer.zero_output_for_mask:
            y = ops.where(mask, y, 0)
        elif mask is not None and keras.backend.backend() != "jax":
            # A masked step repeats the last output, which starts as 0. On JAX it starts as h.
            y = ops.where(ops.cumsum(ops.cast(mask, "int32"), 0) > 0, y, 0)
        outputs = ops.swapaxes(y if layer.return_sequences else y[-1:], 0, 1)
        return y[-1], outputs, states


def is_swapped(layer: Any) -> bool:
    return isinstance(vars(layer).get("inner_loop"), FusedLoop)


def obstacle(layer: Any) -> str | None:
    cell = layer.cell
    if type(cell) not in (layers.LSTMCell, layers.GRUCell, layers.SimpleRNNCell):
        return f"its cell is a {type(cell).__name__}"
    loops = [kind.inner_loop for kind in (layers.RNN, layers.LSTM, layers.GRU)]
    if not (is_swapped(layer) or getattr(layer.inner_loop, "__func__", None) in loops):
        return "it has an inner_loop of its own"
    # The cell's weights are read in the layer's scope, which casts them.
    policies = {layer.dtype_policy.name, cell.dtype_policy.name}
    if policies not in ({"float32"}, {"float64"}):
        return f"its dtype policy is {' and '.join(sorted(policies))}"
    if cell.activity_regularizer is not None:
        return "its cell has an activity_regularizer"
    if layer.unroll or getattr(layer, "use_cudnn", None) is True:
        return f"it asks for {'unroll' if layer.unroll else 'use_cudnn'}=True"
    if max(cell.dropout, cell.recurrent_dropout) >= 1:
        return "its dropout is 1"
    for function in (cell.activation, getattr(cell, "recurrent_activation", cell.activation)):
        name = getattr(function, "__name__", type(function).__name__)
        if name not in ACTIVATIONS or keras.activations.get(name) is not function:
            return f"we lack its activation, {name}"
    return None
