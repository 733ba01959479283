"""A stored network refuses a cell that computes something else, and no other."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import rnnprims as rp
from rnnprims import cells
from rnnprims.cells import digest, exp, layer_norm, log, relu, sigmoid, sin, tanh
from rnnprims.conf.desc import cell_digest
from tests.support.general_cells import NAMED, RandomGraph
from tests.support.research_cells import RandomCell
from tests.support.user_cells import USER_CELLS, Leaky


@dataclass
class Namesake(cells.Cell):
    gates = ("a", "b")
    formula: object

    def equations(self, step):
        return self.formula(step, *step.sums(step.h))


def save_and_load(path, saved, loaded):
    rp.Network(saved, 4, 4, direction="bi_sum", seed=0).save(path)
    return rp.load(path, loaded)


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        (lambda s, a, b: tanh(a) * b, lambda s, a, b: relu(a) * b),
        (lambda s, a, b: tanh(a) * b, lambda s, a, b: tanh(b) * a),
        (lambda s, a, b: a + s.scalar(0.5) * b, lambda s, a, b: a + s.scalar(0.5001) * b),
        (lambda s, a, b: cells.clamp(a, -50, 50) + b, lambda s, a, b: cells.clamp(a, -50, 60) + b),
        (lambda s, a, b: layer_norm(a + b)[0], lambda s, a, b: layer_norm(a + b, eps=1e-6)[0]),
        (lambda s, a, b: a + b, lambda s, a, b: a - b if s.reverse else a + b),
        (lambda s, a, b: a * b + s.h, lambda s, a, b: a * b + s.x),
        (lambda s, a, b: s.dropout(a, 0.1) + b, lambda s, a, b: s.dropout(a, 0.2) + b),
        (lambda s, a, b: cells.mean(log(a)) + b, lambda s, a, b: cells.mean(log(a)) - b),
    ],
)
def test_other_equations_are_refused(saved, loaded, tmp_path):
    save_and_load(tmp_path / "net", Namesake(saved), Namesake(saved))
    with pytest.raises(ValueError, match=r"net: cell: expected the equations"):
        save_and_load(tmp_path / "net", Namesake(saved), Namesake(loaded))


def test_another_operand_or_option_is_refused(tmp_path):
    class Squashed(Leaky):
        def equations(self, step):
            charge = step.scalar(self.rate) * step.states[1] + step.sums(tanh(step.h))[0]
            return tanh(charge), charge

    subclass = type("Mine", (cells.Lstm,), {})
    for saved, loaded in ((Leaky(), Squashed()), (subclass(clip=3), subclass())):
        with pytest.raises(ValueError, match="cell: expected the equations"):
            save_and_load(tmp_path / "net", saved, loaded)


def test_the_same_equations_may_be_spelled_otherwise(tmp_path):
    saved = Namesake(lambda s, a, b: sigmoid(a) * s.h + (1 - sigmoid(a)) * tanh(b) * s.scalar(0.1))
    loaded = Namesake(lambda s, a, b: (c := np.float32(0.1) * tanh(b)) + (s.h - c) / (1 + exp(-a)))
    assert save_and_load(tmp_path / "net", saved, loaded).desc.cell == loaded


def test_a_platforms_last_bits_do_not_matter(tmp_path, monkeypatch):
    cell = Namesake(lambda s, a, b: sin(exp(a)) + log(1 - tanh(b)))
    rp.Network(cell, 4, 4).save(tmp_path / "net")
    for name in ("exp", "tanh"):
        function = getattr(np, name)
        monkeypatch.setitem(digest._OPERATIONS, name, lambda x, f=function: np.nextafter(f(x), 0))
    assert rp.load(tmp_path / "net", cell).desc.cell == cell


def test_digests_are_those_that_files_hold():
    found = [sum(cell_digest(rp.RnnDesc(cell, 4, 4))) for cell in USER_CELLS]
    pinned = [-1.005178529, -0.2465927246, 0.1300107548, -0.0178491938, 0.6058746305]
    np.testing.assert_allclose(found, pinned, rtol=0, atol=1e-8)


def test_random_cells_are_told_apart():
    descs = [rp.RnnDesc(RandomCell(seed), 6, 6) for seed in range(12)]
    digests = list(map(cell_digest, descs))
    for desc in descs:
        programs = desc._programs + desc._training_programs
        assert [digest.has_digest(programs, d) for d in digests] == [d is desc for d in descs]


@pytest.mark.parametrize("wrap", [lambda desc: desc, rp.PrimitiveDesc])
def test_a_pickled_descriptor_refuses_other_equations(wrap, monkeypatch):
    data = pickle.dumps(wrap(rp.RnnDesc(Leaky(), 3, 4)))
    monkeypatch.setattr(Leaky, "equations", lambda self, step: step.sums(step.h) * 2)
    with pytest.raises(ValueError, match=r"cell: .* Leaky\(\) have changed"):
        pickle.loads(data)


@dataclass
class General(cells.Cell):
    """Each option changes one thing that a call or its gradient would show."""

    states = ("h", "c")
    change: str = ""

    def equations(self, step):
        def pick(name, usual, other):
            return other if self.change == name else usual

        (h, c), side = step.states, step.side_input(pick("side input", "a", "b"), 4)
        operand = cells.cat(*pick("order", (step.x, h), (h, step.x)))
        a, b = cells.split(step.dense(step.dropout(operand, 0.1), 8, "gates"), 2)
        a, b = pick("halves", (a, b), (b, a))
        (gain,) = step.vectors("gain", 1, width=4)
        a = a * pick("stopped vector", gain, cells.stop_gradient(gain)) + side
        rule = pick("rule", lambda g: g / (1 + a * a), lambda g: g / (1 + 1.01 * a * a))
        rule = pick("clipped rule", rule, lambda g: cells.minimum(g, 5) / (1 + a * a))
        spike = cells.custom_gradient(cells.where(a > 0, 1, 0), (pick("source", a, b), rule))
        c = pick("stop", c, cells.stop_gradient(c)) + spike
        if self.change == "spelling":
            h = cells.cat(*(tanh(piece) for piece in cells.split(b * c, (1, 3))))
        else:
            h = tanh(c * b)
        outputs = h, pick("side output", cells.total(b), cells.mean(b))
        step.output(*pick("count", outputs, (*outputs, c)))
        return h, c


@pytest.mark.parametrize(
    "change",
    [
        "side input", "order", "halves", "stopped vector", "rule", "clipped rule", "source", "stop",
        "side output", "count",
    ],
)  # fmt: skip
def test_a_general_cell_with_other_wiring_or_gradients_is_refused(change, tmp_path):
    rp.Network(General(), 4, 4).save(tmp_path / "net")
    assert rp.load(tmp_path / "net", General("spelling")).desc.output_size == 4
    with pytest.raises(ValueError, match="net: cell: expected the equations"):
        rp.load(tmp_path / "net", General(change))


def test_a_stopped_gradient_among_gates_is_noticed(tmp_path):
    saved = Namesake(lambda s, a, b: a * cells.stop_gradient(b))
    with pytest.raises(ValueError, match="cell: expected the equations"):
        save_and_load(tmp_path / "net", saved, Namesake(lambda s, a, b: a * b))


def test_general_cells_keep_their_digests_and_are_told_apart():
    cells = [General(), *(cell() for cell in NAMED), *map(RandomGraph, range(3))]
    descs = [rp.RnnDesc(cell, getattr(cell, "input_size", 4), 4) for cell in cells]
    digests = list(map(cell_digest, descs))
    pinned = [1.682181251, 0.283277753, 0.158491083, 0.257679729, -0.207556283, -3.306153273]
    np.testing.assert_allclose(np.sum(digests[:6], axis=1), pinned, rtol=0, atol=1e-8)
    for desc in descs:
        programs = desc._programs + desc._training_programs
        assert [digest.has_digest(programs, d) for d in digests] == [d is desc for d in descs]
