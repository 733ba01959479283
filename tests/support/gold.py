"""The cases of tests/data in our terms.

The translations here use none of the package's importers, so they can be tested against them.
"""

import json
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from rnnprims import RnnDesc, cells

DATA = Path(__file__).parent.parent / "data"


@dataclass(frozen=True)
class Gradients:
    """The gradients that come in, `dy` and `dstate`, and those that are expected."""

    dy: np.ndarray
    dstate: object
    x: np.ndarray
    state: object
    weights: list


@dataclass(frozen=True)
class Quantization:
    """code = round(value * data_scale + data_shift); weight code = round(w * weights_scales).

    `config` gives the types of the initial h, x, the final h and y. `weights_scales` is a scalar
    or (gates, H).
    """

    config: str
    data_scale: float
    data_shift: float
    weights_scales: np.ndarray


@dataclass(frozen=True)
class Case:
    """One problem and its answers. Arrays are float64, or uint8 where they hold codes.

    Sequences are padded with zeros to (T, N, width), and a state is h or (h, c).
    """

    name: str
    arguments: dict  # for RnnDesc and Network alike
    weights: list
    x: np.ndarray
    state: object
    y: np.ndarray | None  # MIGraphX gives either y or the final state
    final_state: object
    tolerance: float  # how far the source's own rounding leaves it from exact arithmetic
    source: dict = field(repr=False)  # the case as it is in the file
    lengths: np.ndarray | None = None
    attention: np.ndarray | None = None
    gradients: Gradients | None = None
    quantization: Quantization | None = None

    def desc(self, **options):
        steps, batch, _ = self.x.shape
        return RnnDesc(**self.arguments | {"steps": steps, "batch": batch} | options)

    def check_forward(self, y, state, tolerance=0.0):
        """Asserts that results are within `tolerance` plus the source's own error."""
        assert self.y is not None or self.final_state is not None
        for found, expected in ((y, self.y), (state, self.final_state)):
            if expected is not None:
                assert_close(found, expected, self.tolerance + tolerance)

    def __str__(self):
        return self.name


def assert_close(found, expected, tolerance):
    """Compares arrays, or tuples, lists and dicts of them, by shape and absolute difference."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair, tolerance)
    else:
        assert np.shape(found) == np.shape(expected)
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, equal_nan=False)


def _load(source):
    """Each case, and all of its arrays by name."""
    for case in json.loads((DATA / f"{source}.json").read_text()):
        given = case["inputs"] | case["outputs"]
        yield case, {name: np.array(value, np.float64) for name, value in given.items()}


@cache
def migraphx():
    return [_migraphx_case(*loaded) for loaded in _load("migraphx")]


@cache
def miopen():
    return [_miopen_case(*loaded) for loaded in _load("miopen")]


@cache
def onednn():
    return [_onednn_case(*loaded) for loaded in _load("onednn")]


def forward_cases():
    """Every floating-point case."""
    return [case for case in migraphx() + miopen() + onednn() if not case.quantization]


def backward_cases():
    return [case for case in miopen() + onednn() if case.gradients]


def int8_cases():
    return [case for case in onednn() if case.quantization]


def _migraphx_case(case, arrays):
    attributes = case["attributes"]
    hidden = attributes["hidden_size"]
    direction = {"forward": "l2r", "reverse": "r2l", "bidirectional": "bi_concat"}
    sides, _, width = arrays["W"].shape
    roles = 2 if case["op"] == "GRU" else 1
    names = attributes.get("activations", [])
    options = {"activations": names[:roles] or None}
    if sides == 2:
        options["reverse_activations"] = names[roles : 2 * roles] or None
    split_bias = bool(attributes.get("linear_before_reset"))
    if case["op"] == "GRU":
        cell = cells.Gru(linear_before_reset=split_bias, **options)
    else:
        cell = cells.Rnn(**options)

    weights = []
    for side in range(sides):
        unit = {
            "layer": arrays["W"][side].T.reshape(width, -1, hidden),
            "iter": arrays["R"][side].T.reshape(hidden, -1, hidden),
        }
        if "B" in arrays:
            first, second = arrays["B"][side].reshape(2, -1, hidden)
            total = first + second
            unit["bias"] = np.stack([*total[:2], first[2], second[2]]) if split_bias else total
        weights.append(unit)
    return Case(
        name=f"migraphx-{case['name']}",
        arguments={
            "cell": cell,
            "input_size": width,
            "hidden_size": hidden,
            "direction": direction[attributes["direction"]],
            "bias": "B" in arrays,
        },
        weights=weights,
        x=arrays["X"],
        state=arrays.get("initial_h"),
        y=np.concatenate(arrays["Y"].swapaxes(0, 1), axis=2) if "Y" in arrays else None,
        final_state=arrays.get("Y_h"),
        tolerance=5e-6,
        source=case,
    )


def _miopen_weights(case, flat, join_biases):
    hidden, sides = case["hidden_size"], 1 + case["bidirectional"]
    units = [{} for _ in range(case["layers"] * sides)]

    def take(*tail):
        nonlocal flat
        block, flat = np.split(flat, [sides * 4 * np.prod((hidden, *tail))])
        return block.reshape(sides, 4, hidden, *tail)[:, [0, 1, 3, 2]]

    def store(layer, name, blocks):
        for side, block in enumerate(blocks):
            units[layer * sides + side][name] = block

    for layer in range(case["layers"]):
        if layer or not case["skip_input"]:
            width = sides * hidden if layer else case["input_size"]
            store(layer, "layer", take(width).transpose(0, 3, 1, 2))
        store(layer, "iter", take(hidden).transpose(0, 3, 1, 2))
    for layer in range(case["layers"] if case["bias"] else 0):
        store(layer, "bias", join_biases(take(), take()))
    assert not flat.size
    return units


def _miopen_case(case, arrays):
    sizes = np.array(case["batch_sizes"])
    real = np.arange(sizes[0]) < sizes[:, None]

    def padded(name):
        result = np.zeros((*real.shape, arrays[name].shape[1]))
        result[real] = arrays[name]
        return result

    return Case(
        name=f"miopen-{case['name']}",
        arguments={
            "cell": cells.Lstm(),
            "num_layers": case["layers"],
            "direction": "bi_concat" if case["bidirectional"] else "l2r",
        }
        | {key: case[key] for key in ("input_size", "hidden_size", "bias", "skip_input")},
        weights=_miopen_weights(case, arrays["w"], np.add),
        x=padded("x"),
        state=(arrays["hx"], arrays["cx"]),
        lengths=real.sum(axis=0),
        y=padded("y"),
        final_state=(arrays["hy"], arrays["cy"]),
        gradients=Gradients(
            dy=padded("dy"),
            dstate=(arrays["dhy"], arrays["dcy"]),
            x=padded("dx"),
            state=(arrays["dhx"], arrays["dcx"]),
            # Each of the two biases has the gradient of their sum.
            weights=_miopen_weights(case, arrays["dw"], lambda first, second: second),
        ),
        tolerance=1e-12,
        source=case,
    )


def _onednn_cell(case, arrays):
    if case["cell"] == "vanilla_rnn":
        return cells.Rnn(activations=case["activation"])
    if case["cell"] == "lstm":
        projection = arrays.get("weights_projection")
        return cells.Lstm(
            peephole="weights_peephole" in arrays,
            proj_size=None if projection is None else projection.shape[-1],
        )
    return cells.Gru(linear_before_reset="lbr" in case["cell"], attention="augru" in case["cell"])


def _onednn_case(case, arrays):
    layers, _, width, gates, hidden = arrays["weights_layer"].shape
    quantization = None
    if given := case.get("quantization"):
        scales = np.array(given["weights_scales"])
        scales = scales.reshape((gates, hidden) if scales.size > 1 else ())
        quantization = Quantization(**given | {"weights_scales": scales})
        types = given["config"].replace("f32", "f").replace("u8", "u")
        for name, kind in zip(
            ("src_iter", "src_layer", "dst_iter", "dst_layer"), types, strict=True
        ):
            if kind == "u":
                arrays[name] = arrays[name].astype(np.uint8)

    def units(name):
        return np.concatenate(arrays[name])  # (L, D, ...) to (L * D, ...)

    def state(name):
        return (units(name), units(f"{name}_c")) if f"{name}_c" in arrays else units(name)

    def weights(prefix):
        names = ["weights_layer", "weights_iter", "bias", "weights_peephole", "weights_projection"]
        found = {n.removeprefix("weights_"): units(prefix + n) for n in names if n in arrays}
        return [dict(zip(found, unit, strict=True)) for unit in zip(*found.values(), strict=True)]

    gradients = None
    if "diff_src_layer" in arrays:
        gradients = Gradients(
            dy=arrays["diff_dst_layer"],
            dstate=state("diff_dst_iter"),
            x=arrays["diff_src_layer"],
            state=state("diff_src_iter"),
            weights=weights("diff_"),
        )
    return Case(
        name=f"onednn-{case['name']}",
        arguments={
            "cell": _onednn_cell(case, arrays),
            "input_size": width,
            "hidden_size": hidden,
            "num_layers": layers,
            "direction": case["direction"],
            "merge": "last_layer",
        },
        weights=weights(""),
        x=arrays["src_layer"],
        state=state("src_iter"),
        attention=arrays["attention"][..., 0] if "attention" in arrays else None,
        y=arrays["dst_layer"],
        final_state=state("dst_iter"),
        gradients=gradients,
        quantization=quantization,
        tolerance=1e-6,
        source=case,
    )
