"""How equations become stages, and what is refused."""

import copy
import math

import numpy as np
import pytest
import torch

import rnnprims as rp
from rnnprims import cells
from rnnprims.cells import Cell, Gru, Lstm, Rnn, TraceError, custom_gradient, tanh, where
from rnnprims.cells.base import trace
from tests.support.user_cells import FourStates, Projected


def cell_of(equations, gates=("a", "b"), states=("h",)):
    body = {"gates": gates, "states": states, "equations": lambda self, step: equations(step)}
    return type("Mine", (Cell,), body)()


@pytest.mark.parametrize(
    ("cell", "parts", "stages"),
    [
        (Rnn(), ["input"], 1),
        (Lstm(), ["input"], 1),
        (Lstm(peephole=True, proj_size=2), ["input", "projection", "operand", "vectors"], 2),
        (Gru(), ["input", "recurrent"], 1),
        (
            Gru(linear_before_reset=False, attention=True),
            2 * ["input"] + ["operand", "side"],
            2,
        ),
        (FourStates(), 3 * ["input"] + ["recurrent", "operand", "operand"], 3),
    ],
)
def test_each_product_is_a_stage(cell, parts, stages):
    program = trace(cell, False)
    assert [part.kind for part in program.parts] == parts
    assert len(program.stages) == stages


def test_weights_follow_from_the_equations():
    assert rp.RnnDesc(FourStates(), 3, 5).weight_shapes(0)["bias"] == (5, 5)
    assert rp.RnnDesc(Projected(size=2), 3, 5).weight_shapes(0) == {
        "layer": (3, 2, 5),
        "iter": (2, 2, 5),
        "bias": (2, 5),
        "gain": (1, 5),
        "gain_scale": (2, 5),
        "projection": (5, 2),
    }


def test_the_listing_has_the_equations_but_no_run_time_value():
    listing = trace(Lstm(clip=1, proj_size=2), False).listing
    assert trace(Lstm(clip=3, proj_size=7), False).listing == listing
    assert trace(Lstm(cell_clip=1, proj_size=2), False).listing != listing


def long_chain(a, b):
    for _ in range(50_000):
        a = a + b
    return a


UNTRACEABLE = {
    "branching": [lambda a, b: a if a > 0 else b, max, lambda a, b: a or b, lambda a, b: 0 < a < b],
    "== or !=": [
        lambda a, b: where(a == b, a, b),
        lambda a, b: a if a != 0 else b,
        lambda a, b: (a == 0) * b,
    ],
    "combining conditions": [
        lambda a, b: where((a > 0) & (b > 0), a, b),
        lambda a, b: where(~(a > 0), a, b),
    ],
    "math module": [lambda a, b: math.exp(a), lambda a, b: float(a), lambda a, b: math.floor(a)],
    "rounding": [
        lambda a, b: round(a),
        lambda a, b: int(a),
        lambda a, b: a // 2,
        lambda a, b: 2 % a,
    ],
    "exponent": [lambda a, b: 2**a, lambda a, b: a**b, lambda a, b: a**0.5, lambda a, b: a**-1],
    "indexing": [lambda a, b: a[0], lambda a, b: sum(a), lambda a, b: len(a) * b],
    "matrix product": [lambda a, b: a @ b, lambda a, b: [[1.0]] @ a],
    r"numpy\.": [
        lambda a, b: np.tanh(a),
        lambda a, b: np.sum(a),
        lambda a, b: np.where(a > 0, a, b),
        lambda a, b: np.eye(2) @ a,
        lambda a, b: np.float32(0) == a,
    ],
    "making an array": [lambda a, b: np.asarray(a)],
    "PyTorch's": [lambda a, b: torch.sigmoid(a), lambda a, b: torch.nn.functional.gelu(a)],
    "attribute": [lambda a, b: a.tanh(), lambda a, b: a.shape, lambda a, b: a.mean()],
    "a value of type": [
        lambda a, b: a * np.ones(3),
        lambda a, b: np.ones(3) * a,
        lambda a, b: a + 1j,
        lambda a, b: tanh("a"),
    ],
    "tuple .* unpack it": [
        lambda a, b: cells.layer_norm(a) * b,
        lambda a, b: tanh(cells.layer_norm(a)),
        lambda a, b: cells.mean((a, b)),
    ],
    "at least one to take the mean of": [
        lambda a, b: cells.mean(),
        lambda a, b: cells.layer_norm(),
    ],
    "comparison used as a number": [
        lambda a, b: (a > 0) * b,
        lambda a, b: a < b,
        lambda a, b: cells.mean(a > 0),
    ],
    "this condition": [lambda a, b: where(a, a, b), lambda a, b: where(True, a, b)],
    "at most 2000 values and operations, found 50002": [long_chain],
    "must return the 1 new state": [lambda a, b: None, lambda a, b: (a, b)],
}


@pytest.mark.parametrize(
    ("message", "function"), [(key, f) for key, group in UNTRACEABLE.items() for f in group]
)
def test_what_cannot_be_traced_is_named(message, function):
    with pytest.raises(TraceError, match=message):
        rp.RnnDesc(cell_of(lambda step: function(*step.sums(step.h))), 2, 2)


def two_sums_and_a_projection(step):
    (a,) = step.sums(step.h, "a")
    return step.project(*step.sums(a, "b"), 2)


@pytest.mark.parametrize(
    ("equations", "message"),
    [
        (lambda s: s.sums(s.h, "a")[0], r"\['b'\] are never summed"),
        (lambda s: s.sums(s.h, "a", "a"), "'a' is summed twice"),
        (lambda s: s.sums(s.h, "c"), "'c' is not one of them"),
        (lambda s: s.split_sums(s.h, "a", biased=["b"]), "biased: expected gates among"),
        (lambda s: s.project(s.h, 2), "must follow a single"),
        (two_sums_and_a_projection, "must follow a single"),
        (lambda s: s.sums(s.project(*s.sums(s.h, "a"), 2), "b"), "must be the last product"),
        (lambda s: s.project(s.sums(s.h)[0] * s.h, 2), "with step.project"),
        (lambda s: s.project(a := s.sums(s.h)[0], 2) + a, "with step.project"),
        (lambda s: s.inputs("a")[0], r"\['b'\] are never summed"),
        (lambda s: s.inputs("a") + s.sums(s.h), "'a' is summed twice"),
        (lambda s: s.inputs(s.h), "gates: expected names, found Expr"),
        (lambda s: s.sums(s.h, ["a", "b"]), "gates: expected names, found a list of 2"),
        (lambda s: s.project(s.inputs()[0], 2), "must follow a single"),
        (lambda s: s.project(s.sums(s.h, heads=2)[0], 2), "with one head"),
        (lambda s: s.sums(*s.sums(s.h, "a", heads=2), "b"), "heads: expected 2, as in the first"),
        (lambda s: s.project(s.sums(s.h)[0] + s.x, 2), "with step.project"),
        (lambda s: s.project(a := s.sums(s.h)[0], 2) + cells.mean(a), "with step.project"),
        (lambda s: s.project(s.sums(s.inputs("a")[0], "b")[0], 2), "with step.project"),
        (lambda s: s.dropout(s.sums(s.h), 0.5), "unpack it"),
        (lambda s: s.dropout(s.h > 0, 0.5), "comparison used as a number"),
        (lambda s: s.vectors("bias", 1), "expected a new name"),
        (lambda s: s.vectors("iter_scale", 1), "expected a new name"),
        (lambda s: s.vectors("v_scale", 1) + s.vectors("v_scale", 1), "expected a new name"),
        (lambda s: s.vectors("a/b", 1), "expected an identifier"),
    ],
)
def test_a_misused_step_is_explained(equations, message):
    with pytest.raises(TraceError, match=message):
        rp.RnnDesc(cell_of(equations), 2, 2)


def leaks_a_gradient(step):
    seen = []
    return custom_gradient(step.h, (step.h, lambda g: seen.append(g) or g)) + seen[0]


@pytest.mark.parametrize(
    ("equations", "message"),
    [
        (lambda s: s.dense(s.h, 0, "a"), "width: expected 1 to"),
        (lambda s: s.dense(s.h, "a", 4), "width: expected an integer"),
        (lambda s: s.dense(s.h, 4, ["a"]), "name: expected an identifier"),
        (lambda s: s.dense(s.h, 4, "a", None), "bias: expected True or False"),
        (lambda s: s.dense(s.h, 4, "a") + s.dense(s.h, 1, "a"), "width: expected 4, as 'a'"),
        (lambda s: s.dense(s.h, 4, "a") + s.dense(s.x, 4, "a"), "a: expected an operand of width"),
        (lambda s: s.dense(s.h, 4, "a") + s.vectors("a_bias", 1)[0], "expected a new name"),
        (lambda s: s.vectors("a", 1, width=-1), "width: expected 1 to"),
        (lambda s: s.side_input("a", 4.0), "width: expected an integer"),
        (lambda s: s.side_input("a", 4) + s.side_input("a"), "width: expected 4, as 'a'"),
        (lambda s: s.output(), "called once"),
        (lambda s: s.output(s.h) or s.output(s.h), "called once"),
        (lambda s: s.sums(s.h), "gates: expected the cell to name some"),
        (lambda s: s.h + s.x, r"one width, found \[3, 4\]"),
        (lambda s: s.x, "new state of width 4, found 3"),
        (lambda s: cells.cat(), "at least one"),
        (lambda s: cells.cat([s.h, s.x]), "unpack it"),
        (lambda s: cells.split(s.h, ()), "sizes: expected"),
        (lambda s: cells.split(s.h, (5, -1)), "sizes: expected 1 to"),
        (lambda s: cells.split(s.h, 3)[0], "a count that divides 4"),
        (lambda s: cells.split(s.h, (1, 2))[0], "sizes that add up to 4"),
        (lambda s: custom_gradient(s.h, s.h, abs), "rules: expected pairs"),
        (lambda s: custom_gradient(s.h, (cells.total(s.h), abs)), "input and a rule of width 4"),
        (lambda s: custom_gradient(1, (2, lambda g: g * s.h)), "input and a rule of width 1"),
        (lambda s: custom_gradient(s.h, (s.h, cells.mean)), "unit by unit"),
        (leaks_a_gradient, "only in its own rule"),
    ],
)
def test_a_misused_general_step_is_explained(equations, message):
    with pytest.raises(TraceError, match=message):
        rp.RnnDesc(cell_of(equations, gates=()), 3, 4)


@pytest.mark.parametrize(
    ("equations", "error", "name"),
    [
        (lambda s: s.sums(s.h, heads=0), ValueError, "heads"),
        (lambda s: s.split_sums(s.h, heads=2.0), TypeError, "heads"),
        (lambda s: s.sums(s.h, heads=4)[0], ValueError, "hidden_size"),
        (lambda s: s.inputs()[0] + s.x, ValueError, "input_size"),
        (lambda s: s.dropout(s.h, 1.5), ValueError, "p"),
        (lambda s: s.dropout(s.h, s.h), TypeError, "p"),
        (lambda s: s.dropout(s.h, 0.5, per_step="no"), TypeError, "per_step"),
        (lambda s: s.vectors("v", 1, init=[1.0]), TypeError, "init"),
        (lambda s: cells.layer_norm(s.h, eps=-1), ValueError, "eps"),
    ],
)
def test_a_wrong_number_is_named(equations, error, name):
    with pytest.raises(error, match=f"^{name}: expected"):
        rp.RnnDesc(cell_of(equations), 2, 6)


def test_every_layer_of_a_cell_that_reads_x_needs_an_input_as_wide_as_h():
    with pytest.raises(ValueError, match=r"^direction: expected .* found 12 in layer 1"):
        rp.RnnDesc(cells.Sru(), 6, 6, 2, direction="bi_concat")


@pytest.mark.parametrize(
    "in_training",
    [
        lambda s: s.inputs()[0],
        lambda s: s.sums(s.h, heads=2)[0],
        lambda s: s.sums(s.h)[0] + s.x,
        lambda s: s.sums(s.h)[0] + s.vectors("v", 1)[0],
    ],
)
def test_training_and_inference_need_the_same_weights(in_training):
    with pytest.raises(ValueError, match="training and inference must have the same"):
        rp.RnnDesc(cell_of(lambda s: in_training(s) if s.training else s.sums(s.h)[0]), 2, 2)


@pytest.mark.parametrize(
    "keep", [lambda s: s.h, lambda s: s.scalar(1), lambda s: tanh(*s.vectors("v", 1))]
)
def test_a_value_from_another_trace_is_refused(keep):
    kept = []

    def equations(step):
        kept.append(keep(step))
        return step.sums(step.h)[0] + kept[0]

    rp.RnnDesc(cell_of(equations), 2, 2)
    with pytest.raises(TraceError, match="another trace"):
        rp.RnnDesc(cell_of(equations), 2, 2)


@pytest.mark.parametrize("names", ["ab", ("a", "a"), (1, 2), None, {1: 2}])
@pytest.mark.parametrize("attribute", ["gates", "states"])
def test_names_must_be_distinct_strings(attribute, names):
    with pytest.raises(TraceError, match=f"Mine.{attribute} to be a tuple of distinct names"):
        rp.RnnDesc(cell_of(None, **{attribute: names}), 2, 2)


@pytest.mark.parametrize("states", [(), {}, {"h": 0}, {"h": "wide"}])
def test_a_cell_needs_a_state_with_a_width(states):
    with pytest.raises(TraceError, match="states"):
        rp.RnnDesc(cell_of(lambda step: step.h, (), states), 2, 2)


def test_a_cell_needs_equations():
    with pytest.raises(TraceError, match="Empty does not define equations"):
        rp.RnnDesc(type("Empty", (Cell,), {"gates": ("a",)})(), 2, 2)


def test_both_directions_need_the_same_weights():
    cell = cell_of(lambda s: s.sums(s.h)[0] + (s.vectors("v", 1)[0] if s.reverse else 0))
    with pytest.raises(ValueError, match="both directions must have the same"):
        rp.RnnDesc(cell, 2, 2, direction="bi_sum")


def test_a_traced_program_can_be_copied():
    program = trace(cells.Lstm(), False)
    assert copy.deepcopy(program).listing == program.listing
