"""A jitted training step through `rnnprims.jax.scan`, beside the same step through `lax.scan`."""

from functools import partial
from typing import Any

import equinox
import jax
import jax.numpy as jnp
import numpy as np

from perf.frameworks import OURS, race_on_all_cores
from perf.options import Options
from perf.report import Report
from perf.shapes import Shape
from perf.timing import Contender, check_agreement
from rnnprims.jax import scan


def measure(options: Options) -> Report:
    return race_on_all_cores("JAX: a training step", "lax.scan", options, _contenders)


def _contenders(shape: Shape, threads: int) -> dict[str, Contender]:
    """Equinox's cell under `vmap`: the loss, the gradients, and a step of SGD."""
    kind = equinox.nn.LSTMCell if shape.cell == "lstm" else equinox.nn.GRUCell
    cell = kind(shape.input_size, shape.hidden_size, key=jax.random.key(0))
    xs = jax.random.normal(jax.random.key(1), (shape.steps, shape.batch, shape.input_size))

    def loss(loop: Any, cell: Any, xs: jax.Array) -> jax.Array:
        def step(carry: Any, x: jax.Array) -> Any:
            carry = jax.vmap(cell)(x, carry)
            return carry, jax.tree.leaves(carry)[0]

        zeros = jnp.zeros((shape.batch, shape.hidden_size))
        return jnp.square(
            loop(step, (zeros, zeros) if shape.cell == "lstm" else zeros, xs)[1]
        ).mean()

    def update(loop: Any, cell: Any, xs: jax.Array) -> Any:
        value, slopes = jax.value_and_grad(partial(loss, loop))(cell, xs)
        return value, slopes, jax.tree.map(lambda weight, slope: weight - 0.1 * slope, cell, slopes)

    def contender(loop: Any) -> Contender:
        jitted = jax.jit(partial(update, loop))
        return Contender(
            lambda: jax.block_until_ready(jitted(cell, xs)),
            lambda found: [*map(np.asarray, jax.tree.leaves(found))],
        )

    field = {OURS: contender(scan), "lax.scan": contender(jax.lax.scan)}
    check_agreement(shape.name, *(each.outputs() for each in field.values()), 2e-4)
    return field
