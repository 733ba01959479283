"""A right call with a few arguments replaced by anything at all. What comes of it is a right
result or an error that names an argument."""

import dataclasses
import fractions
import re
import warnings

import numpy as np

import rnnprims as rp
from rnnprims import reference
from tests.support import isolation
from tests.support.problems import assert_close, leaves, tree_map

T, N, C, H = 3, 2, 4, 5
TRIALS = 1000
ODD_VALUES = [
    *(None, True, False, 0, 1, 2, -1, 2**31, 2**63, -(2**70), 10**400, 0.5, 2.0, 1e300, 1j),
    *(float("nan"), float("inf"), fractions.Fraction(1, 2), np.int8(1), np.float16(2), np.True_),
    *("", "l2r", "tanh", "float64", "int8", "data", "weights", b"12", ..., object(), int, len),
    *(np.ndarray, np.float32, np.dtype("f8"), rp.cells.Lstm, rp.cells.Gru(), range(2), {1, 2}),
    *((), [], {}, [[]], [None], [1, 2], [2, 1], (1, 2.5), [[1, 2], [3]], ["a", "b"], {"x": 1}),
    *([{}], [{}, {}], (None, None), np.array(1), np.array("a"), np.array([None, 1])),
    memoryview(b"1"),
    *(np.zeros(2, "i4, f4"), np.ma.ones((T, N, C)), np.array([True, False]), np.ones(2, "m8[s]")),
]  # fmt: skip
ARRAY_CHANGES = [
    *(lambda a, kind=kind: a.astype(kind) for kind in ("f2", "f8", "g", ">f4", "i1", "u8", "?")),
    *(lambda a: a[1:], lambda a: a[:0], lambda a: a[..., :1], lambda a: a[:, None], np.ravel),
    *(lambda a: a.T, lambda a: a[::-1], lambda a: a[0], np.asfortranarray, np.ndarray.tolist),
    *(lambda a: np.concatenate([a, a]), lambda a: np.broadcast_to(a, a.shape), lambda a: a * 1j),
    *(lambda a: a * -1.5, lambda a: a + 1, lambda a: (a,), lambda a: (a, a)),
    lambda a: a.view(np.recarray),
]  # fmt: skip
NAMED = re.compile(r"[a-z_.]+(\[\S+\])*: ")


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def spoiled(rng, value, others):
    """Something near `value`, another argument, or something else entirely."""
    draw = rng.random()
    if draw < 0.1:
        return pick(rng, others)
    if draw < 0.7 and isinstance(value, np.ndarray):
        with warnings.catch_warnings(action="ignore"):
            return pick(rng, ARRAY_CHANGES)(value)
    if draw < 0.7 and isinstance(value, tuple | list | dict) and value:
        parts = dict(value) if isinstance(value, dict) else dict(enumerate(value))
        key = pick(rng, list(parts))
        parts[key] = spoiled(rng, parts[key], others)
        if draw < 0.2:
            del parts[key]
        return parts if isinstance(value, dict) else list(parts.values())
    return pick(rng, ODD_VALUES)


def floats(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def check_outputs(net, y, final, x, state=None, lengths=None, attention=None, **others):
    """Against the reference, on what the arguments mean as plain numbers."""
    x, state = np.asarray(x, np.float32), state and [np.asarray(s, np.float32) for s in state]
    if state:  # a primitive also takes ldnc
        state, final = tree_map(lambda s: s[:, 0] if s.ndim == 4 else s, (state, final))
        if x.ndim == 2 and others.get("batch_sizes") is None:
            state, final = tree_map(lambda s: s.reshape(len(s), -1), (state, final))
    if others.get("batch_sizes") is not None:
        real = np.arange(final[0].shape[1]) < np.asarray(others["batch_sizes"])[:, None]
        x, rows, lengths = np.zeros((*real.shape, C)), x, real.sum(axis=0)
        x[real] = rows
    unbatched = x.ndim == 2
    if unbatched:
        x, state = x[:, None], tree_map(lambda s: s[:, None], state)
    lengths = None if lengths is None else np.ravel(lengths)
    expected = reference.forward(net.desc, net.weights, x, state, lengths, attention)
    expected_y, expected_state = tree_map(lambda a: a[:, 0], expected) if unbatched else expected
    if others.get("batch_sizes") is not None:
        expected_y = expected_y[real]
    if np.abs(x).max(initial=0) < 1e3 and np.abs(leaves(state)).max(initial=0) < 1e3:
        assert_close(final, expected_state, 1e-4)
        assert y is None or np.allclose(y, expected_y, atol=1e-4 if y.itemsize > 2 else 2e-3)


def calls():
    """name: (a function that checks its own result, a maker of right arguments for it)"""
    net = rp.LSTM(C, H, 2, seed=0)
    desc = dataclasses.replace(net.desc, steps=T, batch=N)
    pd = rp.PrimitiveDesc(desc, "forward_training")
    forward, backward = rp.Primitive(pd), rp.Primitive(pd.backward())
    packed = rp.reorder(net.weights, pd.weights_layout)

    def state():
        return floats(2, N, H), floats(2, N, H) / 2

    def inputs():
        given = {"x": floats(T, N, C), "state": state(), "lengths": np.array([3, 1])}
        return given | {"attention": None, "batch_sizes": None}

    def outputs():
        return {"return_sequence": True, "out": floats(T, N, H)}

    def packed_inputs():
        return inputs() | {"x": floats(5, C), "lengths": None, "batch_sizes": np.array([2, 2, 1])}

    def run_network(**given):
        check_outputs(net, *net(**given), **given)

    def run_vjp(dy, dstate, **given):
        results, pullback = net.vjp(**given)
        check_outputs(net, *results, **given)
        assert pullback(dy, dstate).x.shape == np.shape(given["x"])

    def run_forward(**given):
        initial = tree_map(lambda s: s.copy() if isinstance(s, np.ndarray) else s, given["state"])
        result = forward(**given)  # whose state_out may be the state
        check_outputs(net, result.y, result.state, **given | {"state": initial})

    def run_backward(**given):
        grads = backward(**given)
        assert all(np.isfinite(a).all() for a in leaves((grads.x, grads.state, grads.weights)))

    def run_stream(batch, state, rows, **given):
        stream = net.stream(batch)
        stream.step(np.zeros((stream.batch, C)))
        stream.state = state
        stream.reset(rows)
        assert np.isfinite(stream.step(**given)).all()

    def use(made):
        assert made(np.zeros((N, N, made.desc.input_size)))[0].shape[-1] == made.desc.output_size

    sizes = {"input_size": C, "hidden_size": H, "num_layers": 2, "direction": "l2r", "bias": True}
    sizes |= {"merge": "each_layer", "skip_input": False, "batch_first": False, "dropout": 0.0}
    sizes |= {"dtype": "float32"}
    cell = {"activations": ["sigmoid", "tanh", "tanh"], "reverse_activations": None, "clip": None}
    cell |= {"peephole": False, "proj_size": 0, "coupled": False, "cell_clip": None}
    extras = {"weights": net.weights, "seed": None, "initial_state": state(), "flip_output": False}
    extras |= {"merge_output": None}
    capacities = {"steps": T, "batch": N, "weights_dtype": None, "quantization": None}
    scratch = pd.backward().scratchpad_size
    return {
        "network": (run_network, lambda: inputs() | outputs()),
        "packed input": (run_network, packed_inputs),
        "vjp": (run_vjp, lambda: inputs() | {"seed": 0, "dy": floats(T, N, H), "dstate": state()}),
        "stream": (
            run_stream,
            lambda: {"batch": N, "state": state(), "rows": np.array([0]), "x": floats(N, C)}
            | {"out": floats(N, H), "active": np.array([True, False]), "attention": None},
        ),
        "forward": (
            run_forward,
            lambda: inputs() | outputs() | {"packed": packed, "seed": 0, "state_out": state()}
            | {"workspace": np.zeros(pd.workspace_size, np.uint8)}
            | {"scratchpad": np.zeros(pd.scratchpad_size, np.uint8)},
        ),
        "backward": (
            run_backward,
            lambda: {"packed": packed, "x": floats(T, N, C), "dy": floats(T, N, H), "wrt": "both"}
            | {"result": forward(packed, floats(T, N, C)), "dstate": state(), "accumulate": True}
            | {"gates": None, "out": tree_map(np.zeros_like, net.weights)}
            | {"scratchpad": np.zeros(scratch, np.uint8)},
        ),
        "constructor": (lambda **given: use(rp.LSTM(**given)), lambda: sizes | extras),
        "cell": (lambda **given: rp.RnnDesc(rp.cells.Lstm(**given), C, H), lambda: cell),
        "descriptor": (
            lambda prop_kind, **given: str(rp.PrimitiveDesc(rp.RnnDesc(**given), prop_kind)),
            lambda: sizes | capacities | {"cell": desc.cell, "prop_kind": "forward_inference"},
        ),
        "reorder": (rp.reorder, lambda: {"weights": net.weights, "layout": pd.weights_layout}),
        "conversions": (
            lambda dtype, engine, **given: use(net.astype(dtype).to(engine).quantize(**given)),
            lambda: {"dtype": "float32", "engine": "cpu", "sample": inputs(), "tolerance": 0.1},
        ),
        "quantization": (
            rp.Quantization,
            lambda: {"config": "u8u8u8u8", "data_scale": 1, "data_shift": 0}
            | {"weights_scales": np.ones((4, H))},
        ),
        "get_good_ld": (rp.get_good_ld, lambda: {"dim": 5, "elem_bytes": 4}),
    }  # fmt: skip


def try_wrong_arguments():
    warnings.simplefilter("error")
    unclear = {}
    for seed, (name, (function, right_arguments)) in enumerate(calls().items()):
        rng, refused = np.random.default_rng(seed), 0
        function(**right_arguments())
        for _ in range(trials := TRIALS // (5 if name == "conversions" else 1)):
            given = right_arguments()
            others = list(given.values())
            changed = {str(key) for key in rng.choice(list(given), pick(rng, [1, 1, 2]))}
            given = given | {key: spoiled(rng, given[key], others) for key in sorted(changed)}
            try:
                function(**given)
            except Exception as error:
                refused += 1
                clear = isinstance(error, TypeError | ValueError | MemoryError)
                if not (clear and NAMED.match(str(error))):
                    unclear[f"{name}: {error!r:.150}"] = {key: given[key] for key in changed}
        assert 0 < refused < trials, name
    assert not unclear, "\n".join(
        f"{error} from {given!r:.200}" for error, given in unclear.items()
    )


def test_wrong_arguments_give_a_right_result_or_a_clear_error():
    isolation.run(try_wrong_arguments)
