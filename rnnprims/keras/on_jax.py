"""On JAX, Keras's own cell is the step of our `scan`."""

from typing import Any

import jax
import jax.numpy as jnp

from rnnprims.jax import scan


def can_run(x: Any) -> bool:
    return jax.default_backend() == "cpu"


def run(cell: Any, x: Any, states: list[Any], mask: Any, training: bool) -> tuple[Any, list[Any]]:
    def step(old: list[Any], inputs: Any) -> tuple[list[Any], Any]:
        _, new = cell.call(inputs[0], old, training=training)
        if mask is not None:
            new = [jnp.where(inputs[1], *pair) for pair in zip(new, old, strict=True)]
        return new, new[0]

    states, y = scan(step, states, (x, mask))
    return y, states
