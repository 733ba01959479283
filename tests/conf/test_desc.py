import pickle

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.cells import Gru, Lstm, Rnn
from tests.support.user_cells import Leaky

SCHEME = rp.Quantization("u8u8u8u8", 63.0, 64.0, 100.0)


@pytest.mark.parametrize(
    ("error", "name", "changed"),
    [
        (TypeError, "cell", {"cell": Lstm}),
        (TypeError, "cell", {"cell": "lstm"}),
        (ValueError, "input_size", {"input_size": 0}),
        (TypeError, "input_size", {"input_size": 3.0}),
        (TypeError, "hidden_size", {"hidden_size": True}),
        (ValueError, "hidden_size", {"hidden_size": 2**31}),
        (ValueError, "num_layers", {"num_layers": 0}),
        (ValueError, "num_layers", {"num_layers": 10**6}),
        (ValueError, "direction", {"direction": "both"}),
        (ValueError, "merge", {"merge": None}),
        (ValueError, "steps", {"steps": -1}),
        (TypeError, "batch", {"batch": None}),
        (TypeError, "bias", {"bias": "no"}),
        (TypeError, "batch_first", {"batch_first": 2}),
        (ValueError, "skip_input", {"skip_input": True}),
        (ValueError, "dropout", {"dropout": 1.5}),
        (ValueError, "dropout", {"dropout": float("nan")}),
        (ValueError, "dropout", {"dropout": 10**400}),
        (ValueError, "dtype", {"dtype": np.float16}),
        (ValueError, "dtype", {"dtype": "float64", "weights_dtype": "int8"}),
        (ValueError, "weights_dtype", {"weights_dtype": "int4"}),
        (ValueError, "weights_dtype", {"weights_dtype": ["int8", "int8"]}),
        (ValueError, "weights_dtype", {"weights_dtype": "int8", "input_size": 2**17}),
        (ValueError, "weights_dtype", {"weights_dtype": "float16", "quantization": SCHEME}),
        (TypeError, "quantization", {"quantization": "u8u8u8u8"}),
        (ValueError, "quantization", {"quantization": SCHEME, "cell": Rnn()}),
        (ValueError, "reverse_activations", {"cell": Rnn(reverse_activations="relu")}),
    ],
)
def test_a_wrong_option_is_refused_by_name(error, name, changed):
    with pytest.raises(error, match=f"^{name}: "):
        rp.RnnDesc(**{"cell": Lstm(), "input_size": 3, "hidden_size": 5} | changed)


def test_numpys_spellings_give_an_equal_descriptor():
    plain = rp.RnnDesc(Gru(), 3, 5, bias=False, dtype="float64")
    spelled = rp.RnnDesc(Gru(), np.int8(3), np.uint64(5), bias=np.False_, dtype=np.float64)
    assert plain == spelled == pickle.loads(pickle.dumps(plain))
    assert hash(plain) == hash(spelled)
    assert type(spelled.hidden_size) is int


@pytest.mark.parametrize(
    ("direction", "merge", "second_input", "output"),
    [
        ("r2l", "each_layer", 4, 4),
        ("bi_concat", "each_layer", 8, 8),
        ("bi_concat", "last_layer", 4, 8),
        ("bi_sum", "each_layer", 4, 4),
    ],
)
def test_shapes_follow_from_the_options(direction, merge, second_input, output):
    cell = Lstm(peephole=True, proj_size=4)
    desc = rp.RnnDesc(cell, 5, 5, 2, direction=direction, merge=merge, skip_input=True)
    shared = {"iter": (4, 4, 5), "bias": (4, 5), "peephole": (3, 5), "projection": (5, 4)}
    assert desc.weight_shapes(0) == shared
    assert desc.weight_shapes(1) == shared | {"layer": (second_input, 4, 5)}
    assert (desc.state_sizes, desc.output_size) == ((4, 5), output)


def test_descriptors_of_a_cell_that_has_changed_in_between_differ():
    cell = Leaky()
    before = rp.RnnDesc(cell, 3, 4)
    assert before == rp.RnnDesc(cell, 3, 4)
    cell.rate = 0.987
    assert before != rp.RnnDesc(cell, 3, 4)
