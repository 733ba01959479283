"""`jax.lax.scan` on our kernels. Needs the `jax` extra.

`carry, ys = scan(step, init, xs)` works under jit, grad, vmap, checkpoint and shard_map.
"""

import importlib.util

if importlib.util.find_spec("jax") is None:
    raise ModuleNotFoundError(
        'rnnprims.jax: needs JAX. In the checkout of rnnprims, run: pip install ".[jax]"',
        name="jax",
    )

from rnnprims.jax.call import scan

__all__ = ["scan"]
