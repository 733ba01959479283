"""`jax.lax.scan` on our kernels. Needs the `jax` extra.

    carry, ys = scan(step, init, xs)  # under jit, grad, vmap, checkpoint and shard_map

call.py         cuts a step in three. JAX runs the first and the last part over all steps at once
graph.py        the step as one list of nodes
lowering.py     makes a cell of the middle part, by `rules.py` on `values.py`
cell.py         is that cell, and calls it through XLA
primitives.py   tells JAX how to lower, differentiate and batch it
"""

import importlib.util

if importlib.util.find_spec("jax") is None:
    raise ModuleNotFoundError(
        'rnnprims.jax: needs JAX. In the checkout of rnnprims, run: pip install ".[jax]"',
        name="jax",
    )

from rnnprims.jax.call import scan

__all__ = ["scan"]
