"""A new pickle names public names only, and gives back what it was given."""

import copy
import importlib
import pickle
import typing
from dataclasses import replace

import numpy as np
import pytest

import rnnprims as rp
from rnnprims import cells
from tests.support import isolation
from tests.support.pickles import private_names, through_public_names
from tests.support.problems import assert_same_bits
from tests.support.user_cells import Leaky

X = np.random.default_rng(0).standard_normal((4, 3, 5), np.float32)


def test_the_check_finds_a_private_name():
    assert private_names(pickle.dumps(cells.base.trace, 2)) == {("rnnprims.cells.base", "trace")}


@pytest.mark.parametrize("module", ["rnnprims", "rnnprims.cells"])
def test_exported_classes_and_functions_are_named_as_exported(module):
    module = importlib.import_module(module)
    for value in filter(callable, map(vars(module).get, module.__all__)):
        assert through_public_names(value) is value
        if isinstance(value, type):  # this looks in the module that the class names
            assert set(typing.get_type_hints(value)) >= set(value.__annotations__)


def test_cells_and_descriptors_come_back_equal():
    scheme = rp.Quantization("u8u8u8u8", 2, 3, 4)
    desc = rp.RnnDesc(cells.Lstm(), 5, 6, steps=4, quantization=scheme)
    conf = rp.PrimitiveDesc(desc).conf
    values = [cell() for cell in cells.BUILT_IN.values()]
    values += [cells.Activation("elu", 0.5), scheme, desc, conf, conf.target, conf.regions]
    assert through_public_names(values) == values == copy.deepcopy(values)
    assert through_public_names(rp.PrimitiveDesc(desc)).conf == conf


@pytest.mark.parametrize("dtype", [None, "bfloat16", "int8"])
def test_a_layout_packs_as_it_did_and_its_weights_run(dtype):
    net = rp.LSTM(5, 6, seed=0)
    pd = rp.PrimitiveDesc(replace(net.desc, steps=4, batch=3, weights_dtype=dtype))
    given = rp.Primitive(pd), pd.weights_layout, rp.reorder(net.weights, pd.weights_layout)
    expected = given[0](given[2], X)
    forward, layout, packed, result = through_public_names((*given, expected))
    for weights in (packed, rp.reorder(net.weights, layout)):
        assert_same_bits([forward(weights, X).y, result.y], [expected.y] * 2)


def test_networks_keep_their_class_options_report_and_attributes():
    plain = rp.GRU(5, 6, initial_state=np.ones((1, 1, 6)), flip_output=True, seed=0)
    plain.label = "mine"
    for net in (plain, plain.astype("bfloat16"), plain.quantize(X), rp.Network(Leaky(0.3), 5, 6)):
        other = through_public_names(net)
        assert (type(other), other.report) == (type(net), net.report)
        assert vars(other).get("label") == vars(net).get("label")
        assert_same_bits((other(X), other.weights), (net(X), net.weights))


def test_a_network_and_its_streams_share_the_arrays_of_its_file(tmp_path):
    net = rp.GRU(5, 6, seed=0).quantize()
    streams = [net.stream(3) for _ in range(2)]
    streams[0].step(X)
    other, *others = through_public_names([net, *streams])
    assert other._model is others[0]._model is others[1]._model
    assert copy.copy(net)._model is copy.copy(streams[0])._model is net._model
    assert_same_bits([s.step(X) for s in others], [s.step(X) for s in streams])
    net.save(tmp_path / "net.npz")
    with np.load(tmp_path / "net.npz") as file:
        data = pickle.dumps(net)
        assert all(n.encode() in data and file[n].tobytes() in data for n in {*file} - {"header"})


def test_a_kind_of_a_later_release_is_refused():
    with pytest.raises(ValueError, match="'quantum cell', which needs a newer rnnprims"):
        rp.unpickle("quantum cell")


def test_reports_of_onnx_open_in_a_process_that_has_imported_nothing(tmp_path):
    ours = pytest.importorskip("rnnprims.onnx")
    node = ours.importer.RecurrentNode("first", "LSTM", ())
    placed = importlib.import_module("rnnprims.onnx.placement").NodePlacement(node, None, "why")
    values = [placed, ours.Backend, ours.recurrent_nodes]
    assert through_public_names(values) == values
    (tmp_path / "placed").write_bytes(pickle.dumps(placed))
    code = "import pickle; print(pickle.load(open('placed', 'rb')))"
    assert isolation.finish(isolation.start("-c", code, cwd=tmp_path)).strip() == str(placed)
