"""What was stored, or written, against a released version keeps working."""

import gzip
import pickle
import pkgutil
from pathlib import Path

import numpy as np
import pytest

import rnnprims as rp
from tests.support import isolation
from tests.support.problems import assert_close, assert_same_bits

DATA = Path(__file__).parent / "data"
X = np.random.default_rng(0).standard_normal((4, 3, 5), np.float32)
TOLERANCE = 1e-5  # the bits were those of another CPU


def stored(name):
    return pickle.loads(gzip.decompress((DATA / f"pickled_v1/{name}.pickle.gz").read_bytes()))


def test_pickled_networks_give_their_results_and_pickle_again():
    networks = stored("networks")
    for net, expected in networks.values():
        assert_close(net(X, lengths=[2, 4, 3]), expected, TOLERANCE)
        assert_same_bits(pickle.loads(pickle.dumps(net))(X), net(X))
    assert type(networks["gru"][0]) is rp.GRU
    assert [layer.weights_dtype for layer in networks["calibrated"][0].report] == ["int8"] * 2


def test_pickled_streams_go_on_where_they_stopped():
    for stream, expected in stored("streams").values():
        assert_close(np.stack([stream.step(frame) for frame in X[2:]]), expected, TOLERANCE)


def test_pickled_descriptors_primitives_and_packed_weights_run():
    for case in stored("inference").values():
        pd, expected = case["pd"], (case["result"].y, case["result"].state)
        assert pd.desc == case["desc"] == case["conf"].desc
        assert case["conf"].target.name == "avx2" and case["conf"].gates_ld == 24
        for forward in (case["forward"], rp.Primitive(pd)):
            for packed in (case["packed"], rp.reorder(case["weights"], case["layout"])):
                if packed.layout == pd.weights_layout:  # int8 is packed for an instruction set
                    result = forward(packed, case["x"])
                    assert_close((result.y, result.state), expected, TOLERANCE)
        assert case["desc"].quantization or case["layout"] == pd.weights_layout


def test_pickled_results_can_still_be_differentiated():
    for case in stored("training").values():
        given, both = (case["packed"], case["x"], case["result"]), case["both"]
        found = case["backward"](*given, case["result"].y)
        expected = both.x, both.state, both.weights
        assert_close((found.x, found.state, found.weights), expected, TOLERANCE)
        later = case["backward"](*given, wrt="weights", gates=case["data"].gates)
        assert_close(later.weights, both.weights, TOLERANCE)
        assert not case["conf"].is_fwd and case["conf"].merge_gemm_iter


def test_a_pickled_cuda_conf_opens():
    pytest.importorskip("numba_cuda")
    conf = stored("cuda_conf")
    assert (conf.weights_layout.engine, conf.problem) == ("cuda", "l1t4mb3sic6slc5dhc6")
    assert conf.kernels.family == "block"


def test_saved_torch_modules_give_their_results_and_train():
    torch = pytest.importorskip("torch")
    for module, expected in torch.load(DATA / "pickled_v1/modules.pt", weights_only=False).values():
        assert type(module).__module__.startswith("rnnprims.torch")
        y, _ = module(torch.from_numpy(X))
        torch.testing.assert_close(y, expected, rtol=0, atol=TOLERANCE)
        y.sum().backward()
        assert all(parameter.grad.any() for parameter in module.parameters())


def test_the_code_of_the_released_manual_runs(tmp_path):
    pages = sorted((DATA / "manual_v1").glob("*.txt"))
    code = """if True:
        import sys
        for page in sys.argv[1:]:
            exec(compile(open(page).read(), page, "exec"), {"__name__": "__main__"})
    """
    assert len(pages) == 9
    isolation.finish(isolation.start("-c", code, *pages, cwd=tmp_path), 300)


def test_every_public_class_and_function_unpickles_as_itself():
    """A user's cell may hold one, such as `cells.tanh`."""
    found = stored("public_names")
    assert len(found) > 45
    assert found == {name: pkgutil.resolve_name(name) for name in found}
