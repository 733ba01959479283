"""Seeded random problems with awkward sizes, and checks of them against the reference."""

from dataclasses import dataclass, field

import numpy as np

import rnnprims as rp
from rnnprims import reference
from rnnprims.cells import Activation, Gru, Lstm, Rnn, dropout

# Few enough to compile quickly, and between them every option.
CELLS = [
    Rnn(),
    Rnn(activations=Activation("elu", 0.7), clip=1.5),
    Lstm(),
    Lstm(peephole=True, proj_size=19),
    Lstm(peephole=True, coupled=True, clip=0.9, cell_clip=0.6),
    Lstm(proj_size=3, activations=["hard_sigmoid", "softsign", "softplus"]),
    Gru(),
    Gru(linear_before_reset=False),
    Gru(attention=True),
    Gru(attention=True, linear_before_reset=False, clip=1.1),
]
TOLERANCE = {"float32": 1e-5, "float64": 1e-12}


@dataclass
class Problem:
    net: rp.Network
    x: np.ndarray
    state: object = None
    lengths: object = None
    attention: object = None
    seed: int = 0
    rng: np.random.Generator = field(default=None, repr=False)

    def __repr__(self):
        return f"seed {self.seed}: {self.net.desc}, x {self.x.shape}, lengths {self.lengths}"

    @property
    def sizes(self):
        return self.x.shape[1::-1] if self.net.desc.batch_first else self.x.shape[:2]

    @property
    def is_real(self):
        """Where x is not padding, in x's order of axes."""
        steps, batch = self.sizes
        lengths = np.full(batch, steps) if self.lengths is None else self.lengths
        real = np.arange(steps)[:, None] < lengths
        return real.T if self.net.desc.batch_first else real

    def run(self, **keywords):
        return self.net(self.x, self.state, self.lengths, attention=self.attention, **keywords)

    def vjp(self, **keywords):
        return self.net.vjp(
            self.x, self.state, self.lengths, attention=self.attention, seed=self.seed, **keywords
        )

    def expected(self, training=False, **changed):
        given = {"weights": self.net.weights, "x": self.x, "state": self.state}
        given |= {"attention": self.attention} | changed
        masks = dropout_masks(self.net.desc, *self.sizes, self.seed) if training else None
        return reference.forward(self.net.desc, lengths=self.lengths, masks=masks, **given)


def dropout_masks(desc, steps, batch, seed):
    width = (
        desc.output_size if desc.merge == "each_layer" else desc.num_directions * desc.state_size
    )
    step, row, unit = np.ix_(*(np.arange(n, dtype=np.uint64) for n in (steps, batch, width)))
    keys = [
        dropout.row_key(seed & 0xFFFFFFFF, seed >> 32, layer, step, row)
        for layer in range(desc.num_layers - 1)
    ]
    kept = [dropout.draw(key, unit) >= dropout.threshold(desc.dropout) for key in keys]
    return [mask * dropout.scale(desc.dropout) for mask in kept]


def random_problem(seed, dtype="float32", cells=CELLS, **fixed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    cell = pick(*cells)
    hidden = pick(1, 2, 5, 8, 15, 16, 17, 31, 33, 48, 70, 100)
    skip = rng.random() < 0.15
    keywords = {
        "direction": pick("l2r", "r2l", "bi_concat", "bi_sum"),
        "merge": pick("each_layer", "last_layer"),
        "bias": rng.random() < 0.8,
        "skip_input": skip,
        "batch_first": rng.random() < 0.3,
        "dropout": pick(0, 0, 0.3),
    }
    width = hidden if skip else pick(1, 3, 4, 7, 16, 35, 67)
    net = rp.Network(
        cell, width, hidden, pick(1, 1, 2, 3, 4), dtype=dtype, seed=seed, **keywords | fixed
    )
    steps, batch = pick(
        (1, 1), (2, 3), (7, 1), (5, 7), (3, 13), (37, 4), (9, 26), (2, 101), (130, 1)
    )
    desc = net.desc
    shape = (batch, steps) if desc.batch_first else (steps, batch)
    problem = Problem(net, rng.standard_normal((*shape, width)).astype(dtype), seed=seed, rng=rng)
    if rng.random() < 0.7:
        cells_ = desc.num_layers * desc.num_directions
        states = [rng.uniform(-1, 1, (cells_, batch, n)).astype(dtype) for n in desc.state_sizes]
        problem.state = tuple(states) if len(states) > 1 else states[0]
    if rng.random() < 0.5:
        problem.lengths = rng.integers(0, steps + 1, batch)
        problem.x[~problem.is_real] = np.nan
    if getattr(cell, "attention", False):
        problem.attention = rng.random((steps, batch)).astype(dtype)
    return problem


def leaves(tree):
    """The arrays in nested tuples, lists and dicts."""
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [] if tree is None else [tree]


def tree_map(function, tree, *others):
    if isinstance(tree, dict):
        return {key: tree_map(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, tuple | list):
        return type(tree)(
            tree_map(function, *branches) for branches in zip(tree, *others, strict=True)
        )
    return None if tree is None else function(tree, *others)


def assert_close(found, expected, tolerance, note=None):
    """Relative to the largest expected value of each array, where that is above 1."""
    for ours, theirs in zip(leaves(found), leaves(expected), strict=True):
        assert ours.shape == theirs.shape, note
        error = np.abs(ours - theirs).max(initial=0) / np.abs(theirs).max(initial=1)
        assert error <= tolerance, (error, note)


def assert_same_bits(found, expected, note=None):
    for ours, theirs in zip(leaves(found), leaves(expected), strict=True):
        assert ours.shape == theirs.shape, note
        assert ours.tobytes() == theirs.tobytes(), note


def check_forward(problem):
    y, state = problem.run()
    assert_close((y, state), problem.expected(), TOLERANCE[problem.net.desc.dtype], problem)
    assert not y[~problem.is_real].any(), problem


def check_backward(problem):
    """In float64: each gradient against the reference's slope along a random direction."""
    rng = problem.rng
    outputs, pullback = problem.vjp()
    assert_close(outputs, problem.expected(training=True), TOLERANCE["float64"], problem)
    dy, dstate = cotangents = tree_map(lambda a: rng.standard_normal(a.shape), outputs)
    grads = pullback(np.where(problem.is_real[..., None], dy, np.nan), dstate)
    assert not grads.x[~problem.is_real].any(), problem

    def dot(first, second):
        return sum(np.vdot(a, b) for a, b in zip(leaves(first), leaves(second), strict=True))

    values = {"x": problem.x, "state": problem.state, "attention": problem.attention}
    values["state"] = (
        problem.state if problem.state is not None else tree_map(np.zeros_like, dstate)
    )
    for name, value in (values | {"weights": problem.net.weights}).items():
        if value is None:
            continue
        way = tree_map(lambda a: rng.standard_normal(a.shape), value)
        found = dot(getattr(grads, name), way)

        def slope(h, name=name, value=value, way=way):
            ends = [tree_map(lambda a, d, s=s: a + s * d, value, way) for s in (h, -h)]
            up, down = (dot(problem.expected(True, **{name: end}), cotangents) for end in ends)
            return (up - down) / (2 * h)

        # A step that crosses the corner of a clip gives a wrong slope; a shorter one does not.
        assert any(
            abs(slope(h) - found) <= 2e-5 * max(1, abs(found)) for h in (1e-6, 1e-7, 1e-8)
        ), (name, found, slope(1e-7), problem)


def gradients(problem, **keywords):
    """Of x, the state, the attention and the weights, for cotangents that the seed fixes."""
    rng = np.random.default_rng(problem.seed)
    outputs, pullback = problem.vjp(**keywords)
    grads = pullback(*tree_map(lambda a: rng.standard_normal(a.shape), outputs))
    return grads.x, grads.state, grads.attention, grads.weights
