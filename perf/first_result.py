"""Run by `startup` in a new process. It imports only what a user's first call would.

Prints a line when it has its first result, and then its counts of compilations as JSON.
"""

import json
import sys

import numpy as np

import rnnprims as rp


def run(cell: str, sizes: list[int], direction: str, lengths: bool = False) -> None:
    layers, steps, batch, input_size, hidden_size = sizes
    net = getattr(rp, cell)(input_size, hidden_size, layers, direction=direction, seed=0)
    x = np.ones((steps, batch, input_size), np.float32)
    y, _ = net(x, lengths=np.arange(batch) % steps + 1 if lengths else None)
    if not np.isfinite(y).all():
        raise RuntimeError(f"y: expected finite values at {sizes}")


def main(threads: int, cell: str, sizes: list[int], direction: str, new_shapes: int) -> None:
    rp.set_num_threads(threads)
    run(cell, sizes, direction)
    print("first result", flush=True)

    from rnnprims.runtime.cache import compilations

    first = compilations()
    rng = np.random.default_rng(0)
    for index in range(new_shapes):  # none is small, which would compile
        sizes = rng.integers([1, 1, 1, 1, 64], [4, 40, 40, 200, 200]).tolist()
        run(cell, sizes, ("l2r", "r2l", "bi_concat", "bi_sum")[index % 4], index % 3 == 0)
    print(json.dumps([first, compilations() - first]))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
