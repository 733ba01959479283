"""On PyTorch, a layer runs as our modules do."""

import functools
from typing import Any

from torch import Tensor

from rnnprims.keras.cell import call_of
from rnnprims.torch import blueprint, context, dispatch
from rnnprims.torch.operation import Settings

_registered = functools.lru_cache(256)(functools.partial(blueprint.register, training=False))


def can_run(x: Tensor) -> bool:
    """A trace, an export and a compiled graph get Keras's operators."""
    is_eager = x.is_cpu and context.route([x]) == context.EAGER
    return is_eager and not context.is_any_autocast_enabled()


def run(cell: Any, x: Any, states: list[Any], mask: Any, training: bool) -> tuple[Any, list[Any]]:
    # Keras assigns to a stateful layer's states in place, and autograd would object.
    call = call_of(cell, x, [state.clone() for state in states], mask, training)
    key, _ = _registered(call.desc)
    inputs = [tensor.contiguous() for tensor in (call.x, *call.weights, *call.states)]
    y, *last = dispatch.run(
        context.EAGER, Settings(key, False, 0.0, True), inputs, 1 + len(call.weights),
        None, None, None, side_inputs=call.side_inputs,
    )  # fmt: skip
    return y, [state[0] for state in last[: len(states)]]
