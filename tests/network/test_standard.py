"""RNN, LSTM and GRU spell out the keywords of their cell and of `Network`, and pass each one on."""

import inspect

import pytest

import rnnprims as rp
from rnnprims.network import standard

CELLS = {rp.RNN: rp.cells.Rnn, rp.LSTM: rp.cells.Lstm, rp.GRU: rp.cells.Gru}


def parameters(cls):
    return {
        name: (each.kind, each.default, inspect.formatannotation(each.annotation).strip("'"))
        for name, each in inspect.signature(cls).parameters.items()
        if name != "cell"
    }


@pytest.mark.parametrize("network", CELLS)
def test_the_arguments_are_those_of_the_cell_and_of_network(network):
    assert parameters(network) == parameters(CELLS[network]) | parameters(rp.Network)


@pytest.mark.parametrize("network", CELLS)
def test_each_argument_arrives_under_its_own_name(network, monkeypatch):
    arrived, signature = {}, inspect.signature(rp.Network)

    def record(self, *arguments, **keywords):
        arrived.update(signature.bind(*arguments, **keywords).arguments)

    monkeypatch.setattr(standard, CELLS[network].__name__, dict)
    monkeypatch.setattr(rp.Network, "__init__", record)
    given = {name: object() for name in parameters(network)}
    network(**given)
    assert arrived.pop("cell") | arrived == given


def test_another_cells_option_is_refused_by_name():
    with pytest.raises(TypeError, match=r"GRU.* unexpected keyword argument 'peephole'"):
        rp.GRU(4, 4, peephole=True)
