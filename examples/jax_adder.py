"""Trains Equinox's GRU cell on the adding problem, through `rnnprims.jax.scan` and `jax.lax.scan`.

Two of a sequence's numbers are marked, and the network is to give their sum. Needs equinox.
"""

import argparse
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from rnnprims.jax import scan

STEPS, BATCH, HIDDEN = 20, 32, 32


def predict(loop: Any, model: Any, sequence: jax.Array) -> jax.Array:
    """For one sequence of (T, 2). `vmap` makes the batch."""
    cell, head = model
    h, _ = loop(lambda h, x: (cell(x, h), None), jnp.zeros(HIDDEN), sequence)
    return head(h)


def update(loop: Any, model: Any, velocity: Any, key: jax.Array) -> tuple[Any, Any, jax.Array]:
    numbers, order = jax.random.uniform(key, (2, BATCH, STEPS), minval=-1)
    marks = order >= jnp.sort(order)[:, -2:-1]

    def loss(model: Any) -> jax.Array:
        sums = jax.vmap(partial(predict, loop, model))(jnp.stack([numbers, marks], -1))
        return jnp.square(sums - (numbers * marks).sum(1)).mean()

    value, slopes = jax.value_and_grad(loss)(model)
    velocity = jax.tree.map(lambda v, slope: 0.9 * v + slope, velocity, slopes)
    return jax.tree.map(lambda weight, v: weight - 0.05 * v, model, velocity), velocity, value


def main(arguments: Sequence[str] | None = None) -> list[list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=1000)
    count, curves = parser.parse_args(arguments).updates, []
    for name, loop in {"rnnprims": scan, "lax.scan": jax.lax.scan}.items():
        first, second, *keys = jax.random.split(jax.random.key(0), 2 + count)
        model = eqx.nn.GRUCell(2, HIDDEN, key=first), eqx.nn.Linear(HIDDEN, "scalar", key=second)
        velocity, losses = jax.tree.map(jnp.zeros_like, model), []
        step = jax.jit(partial(update, loop)).lower(model, velocity, first).compile()
        start = time.perf_counter()
        for key in keys:
            model, velocity, loss = step(model, velocity, key)
            losses.append(float(loss))
        seconds = time.perf_counter() - start
        print(f"{name}: loss {losses[0]:.3f} to {losses[-1]:.3f} in {seconds:.2f} s")
        curves.append(losses)
    return curves


if __name__ == "__main__":
    main()
