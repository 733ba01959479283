"""The options of the built-in cells."""

import dataclasses

import pytest

from rnnprims import cells
from rnnprims.cells import Activation, Gru, Lstm, Rnn
from tests.support.problems import CELLS


@pytest.mark.parametrize("spelling", ["leaky_relu", "LeakyRelu", "leakyrelu"])
def test_onnx_spellings_and_defaults(spelling):
    assert Activation(spelling) == Activation("leaky_relu", 0.01)


def test_one_activation_serves_all_roles():
    assert Lstm(activations="relu") == Lstm(activations=["relu"] * 3)


def test_the_second_direction_follows_the_first_unless_told():
    assert Gru(activations="relu").roles(True) == (Activation("relu"),) * 2
    assert Rnn(reverse_activations="relu").roles(True) == (Activation("relu"),)
    assert Rnn(reverse_activations="relu").roles(False) == (Activation("tanh"),)
    assert Rnn(reverse_activations="tanh") == Rnn()


def test_zero_means_off():
    assert Lstm(clip=0, cell_clip=0, proj_size=0) == Lstm()


@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_a_cell_is_a_value(cell):
    again = eval(repr(cell), vars(cells).copy())
    assert again == cell
    assert hash(again) == hash(cell)
    with pytest.raises(dataclasses.FrozenInstanceError):
        cell.clip = 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Activation("softmax"), "activation: expected one of relu"),
        (lambda: Activation("tanh", 0.5), "alpha: tanh takes none"),
        (lambda: Activation("elu", 1, 2), "beta: elu takes none"),
        (lambda: Activation("elu", float("nan")), "alpha: expected a finite"),
        (lambda: Lstm(activations=["relu"] * 2), r"activations: expected one per role \(3\)"),
        (lambda: Gru(reverse_activations=[]), "reverse_activations: expected one per role"),
        (lambda: Rnn(clip=-1), "clip: expected"),
        (lambda: Lstm(cell_clip="1"), "cell_clip: expected"),
        (lambda: Lstm(proj_size=1.5), "proj_size: expected"),
        (lambda: Lstm(peephole="no"), "peephole: expected"),
        (lambda: Gru(linear_before_reset=None), "linear_before_reset: expected"),
    ],
)
def test_a_bad_option_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_subclass_that_gives_an_option_another_default_keeps_its_check():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Clipped(Lstm):
        cell_clip: float | None = 3.0

    assert Clipped().cell_clip == 3.0
    assert Clipped(cell_clip=0).cell_clip is None
    with pytest.raises(ValueError, match="cell_clip: expected"):
        Clipped(cell_clip=-1)
