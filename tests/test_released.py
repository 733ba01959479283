"""What was stored, or written, against a released version keeps working."""

import gzip
import io
import pickle
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.hosts.onnx_runtime import library
from tests.support import isolation
from tests.support.pickles import through_public_names
from tests.support.problems import assert_close, assert_same_bits
from tests.support.user_cells import Leaky, LiGru, Projected

DATA = Path(__file__).parent / "data"
X = np.random.default_rng(0).standard_normal((4, 3, 5), np.float32)
LENGTHS = [2, 4, 3]
RELEASES = pytest.mark.parametrize("release", ["v1", "v2"])


def tolerance(name):
    """The last bits differ between CPUs and releases. In int16 that may round a value of h the
    other way, by 1 / 32,767 of its row's greatest."""
    return {"int16": 3e-5, "float64": 1e-13}.get(name, 1e-5)


def stored(name, release="v1"):
    path = DATA / f"pickled_{release}/{name}.pickle.gz"
    return pickle.loads(gzip.decompress(path.read_bytes()))


def saved_by_torch(name, weights_only=False):
    torch = pytest.importorskip("torch")
    data = gzip.decompress((DATA / f"pickled_v2/{name}.pt.gz").read_bytes())
    return torch.load(io.BytesIO(data), weights_only=weights_only)


def check_module(name, module, expected):
    import torch

    x = torch.from_numpy(X)
    y = module(x[0] if name.endswith("_cell") else x)[0]
    torch.testing.assert_close(y, expected, rtol=0, atol=tolerance(name), msg=name)
    return y


def test_saved_networks_give_their_results_and_save_again(tmp_path):
    pickled = stored("networks", "v2")
    with np.load(DATA / "saved_v2/expected.npz") as outputs:
        assert len(outputs) == 15
        for name, expected in outputs.items():
            cell = Leaky(0.25) if name.startswith("user") else None
            net = rp.load(DATA / f"saved_v2/{name}.npz", cell)
            y, _ = net(X, lengths=LENGTHS)
            assert_close(y, expected, tolerance(name), name)
            assert_same_bits(net.weights, pickled[name][0].weights)
            net.save(tmp_path / "again.npz")
            assert_same_bits(rp.load(tmp_path / "again.npz", cell)(X, lengths=LENGTHS)[0], y)


@RELEASES
def test_pickled_networks_give_their_results_and_pickle_again(release):
    for name, (net, expected) in stored("networks", release).items():
        assert_close(net(X, lengths=LENGTHS), expected, tolerance(name), name)
        assert_same_bits(through_public_names(net)(X), net(X))


def test_pickled_networks_keep_their_class_and_report():
    networks = stored("networks")
    assert type(networks["gru"][0]) is rp.GRU
    assert [layer.weights_dtype for layer in networks["calibrated"][0].report] == ["int8"] * 2
    report = stored("networks", "v2")["mixed"][0].report
    assert [layer.weights_dtype for layer in report] == ["float16", "int8"]


@RELEASES
def test_pickled_streams_go_on_where_they_stopped(release):
    for name, (stream, expected) in stored("streams", release).items():
        assert_close(np.stack([stream.step(frame) for frame in X[2:]]), expected, tolerance(name))


@RELEASES
def test_pickled_descriptors_primitives_and_packed_weights_run(release):
    for name, case in stored("inference", release).items():
        pd, expected = case["pd"], (case["result"].y, case["result"].state)
        assert pd.desc == case["desc"] == case["conf"].desc
        assert case["conf"].target.name.startswith("avx") and case["conf"].gates_ld == 24
        for forward in (case["forward"], rp.Primitive(pd)):
            for packed in (case["packed"], rp.reorder(case["weights"], case["layout"])):
                if packed.layout == pd.weights_layout:  # int8 is packed for an instruction set
                    result = forward(packed, case["x"])
                    assert_close((result.y, result.state), expected, tolerance(name), name)
        assert name in ("static", "int8") or case["layout"] == pd.weights_layout


@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize("file", [("training",), ("training", "v2"), ("more_training", "v2")])
def test_pickled_results_can_still_be_differentiated(file, again):
    cases = stored(*file)
    for name, case in (through_public_names(cases) if again else cases).items():
        given, both = (case["packed"], case["x"], case["result"]), case["both"]
        found = case["backward"](*given, case["result"].y, case.get("dstate"))
        for field in ("x", "state", "weights", *["attention"] * (name == "attention")):
            assert_close(getattr(found, field), getattr(both, field), tolerance(name), name)
        assert found.side_inputs == both.side_inputs == {}
        later = case["backward"](*given, wrt="weights", gates=case["data"].gates)
        assert_close(later.weights, both.weights, tolerance(name), name)
        assert not case["conf"].is_fwd and case["conf"].merge_gemm_iter


def test_pickled_networks_with_attention_give_their_results_unless_the_cell_changed(monkeypatch):
    for net, attention, expected in stored("more_networks", "v2"):
        assert_close(net(X, attention=attention), expected, 1e-5)
    original = Projected.equations
    monkeypatch.setattr(Projected, "equations", lambda *a: [2 * s for s in original(*a)])
    with pytest.raises(ValueError, match=r"cell: .* have changed"):
        stored("more_networks", "v2")


def test_a_pickled_network_keeps_a_users_activation():
    net, x, expected = stored("activation", "v2")
    for each in net, pickle.loads(pickle.dumps(net)):
        assert_close(each(x), expected, 1e-5)


@pytest.mark.parametrize("file", [("cuda_conf",), ("more_cuda_conf", "v2")])
def test_a_pickled_cuda_conf_opens(file):
    pytest.importorskip("numba_cuda")
    for conf in (stored(*file), through_public_names(stored(*file))):
        assert (conf.weights_layout.engine, conf.problem) == ("cuda", "l1t4mb3sic6slc5dhc6")
        assert conf.kernels.family == "block"


def test_a_saved_torch_module_with_attention_gives_its_results():
    module, attention, expected = saved_by_torch("more_modules")
    y, _ = module(attention.new_tensor(X), attention=attention)
    assert_close(y.detach().numpy(), expected.numpy(), 1e-5)


def test_a_pickled_subclass_of_torch_nn_stays_swapped():
    torch, rt = pytest.importorskip("torch"), pytest.importorskip("rnnprims.torch")
    blank = pickle.loads(b"crnnprims.torch.swap\n_new_swapped\n(ctorch.nn\nGRU\ntR.")
    assert isinstance(blank, rt.GRU) and isinstance(blank, torch.nn.GRU)


def test_saved_torch_modules_give_their_results_and_train():
    torch = pytest.importorskip("torch")
    first = torch.load(DATA / "pickled_v1/modules.pt", weights_only=False)
    for name, (module, expected) in (*first.items(), *saved_by_torch("modules").items()):
        assert type(module).__module__.startswith("rnnprims.torch")
        check_module(name, module, expected).square().sum().backward()
        unused = "weight_hh" if name.endswith("_cell") else None  # it multiplies zeros
        assert all(p.grad.any() for key, p in module.named_parameters() if key != unused)


def test_saved_frozen_modules_keep_their_precision_and_pickle_again():
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        for name, (module, expected) in saved_by_torch("frozen").items():
            check_module(name, module, expected)
            check_module(name, through_public_names(module), expected)


def test_saved_state_dicts_give_their_results():
    names = {"rt": pytest.importorskip("rnnprims.torch"), "cells": rp.cells, "LiGru": LiGru}
    for code, (state, expected) in saved_by_torch("state_dicts", weights_only=True).items():
        module = eval(code, names).eval()
        if re.search(r"cells\.Gru\(.*bias=False", code):  # it has the bytes of an nn.GRU's
            state["cell_gate_order"] = pytest.importorskip("torch").zeros(())
        module.load_state_dict(state)
        check_module(code, module, expected)


@pytest.mark.parametrize(("release", "count"), [("v1", 9), ("v2", 11)])
def test_the_code_of_a_released_manual_runs(release, count, tmp_path):
    pages = sorted((DATA / f"manual_{release}").glob("*.txt"))
    code = """if True:
        import sys
        for page in sys.argv[1:]:
            # The one step of CHANGELOG.md that these programs need: int8 is a little larger.
            text = open(page).read().replace("< 0.28 * net.packed_size", "< 0.34 * net.packed_size")
            exec(compile(text, page, "exec"), {"__name__": "__main__"})
    """
    assert len(pages) == count
    if not library.is_supported():  # that page asserts that a node is ours
        pages = [page for page in pages if page.stem != "onnx"]
    isolation.finish(isolation.start("-c", code, *pages, cwd=tmp_path), 300)


@pytest.mark.parametrize("file", [("public_names",), ("more_public_names", "v2")])
def test_every_public_class_and_function_unpickles_as_itself(file):
    """A user's cell may hold one, such as `cells.tanh`."""
    found = stored(*file)
    assert len(found) > 45
    assert found == {name: pkgutil.resolve_name(name) for name in found}


@pytest.mark.parametrize(
    "name",
    [
        *(f"{folder}importers\nfrom_{x}" for folder in ("", "interop.") for x in ("torch", "onnx")),
        *(f"{folder}keras\nfrom_keras" for folder in ("", "interop.")),
    ],
)
def test_a_pickled_importer_opens(name):
    assert pickle.loads(f"crnnprims.{name}\n.".encode()) is getattr(rp, name.split()[1])
