"""Saving, loading and pickling networks."""

import copy
import dataclasses
import errno
import io
import json
import multiprocessing
import os
import pickle
import re
import tempfile
import tracemalloc
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.cells import BUILT_IN, Activation, Lstm
from rnnprims.network import storage
from tests.support import gold, problems
from tests.support.isolation import isolated
from tests.support.problems import assert_close, assert_same_bits
from tests.support.user_activation import Doubled
from tests.support.user_cells import USER_CELLS, Leaky, LiGru, Projected, name_of, user_problem

VERSION_1 = gold.DATA / "saved_v1"
X = np.random.default_rng(0).standard_normal((4, 2, 3)).astype(np.float32)
PRECISIONS = {
    "float32": lambda net: net,
    "float64": lambda net: net.astype("float64"),
    "float16": lambda net: net.astype("float16"),
    "bfloat16": lambda net: net.astype("bfloat16"),
    "int8": lambda net: net.quantize(),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.npz"


@pytest.fixture
def saved(path):
    state = np.ones((2, 2, 1, 4))
    rp.LSTM(3, 4, 2, seed=0, initial_state=tuple(state)).quantize(X, 10).save(path)
    return path


def assert_same_network(found, expected):
    assert type(found) is type(expected)
    assert (found.desc, found.flip_output) == (expected.desc, expected.flip_output)
    assert_same_bits(
        (found.weights, found.initial_state), (expected.weights, expected.initial_state)
    )


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_loaded_network_gives_the_same_bits(precision, path):
    for seed in range(15):
        problem = problems.random_problem(seed, flip_output=seed % 3 == 0)
        net = problem.net = PRECISIONS[precision](problem.net)
        expected = problem.run()
        net.save(path)
        problem.net = rp.load(path)
        assert_same_network(problem.net, net)
        assert_same_bits(problem.run(), expected, problem)


@pytest.mark.parametrize("kind", [rp.RNN, rp.LSTM, rp.GRU])
@pytest.mark.parametrize("batch", [1, 2])
def test_the_class_and_the_initial_state_are_kept(kind, batch, path):
    options = {"direction": "bi_sum", "reverse_activations": "softsign", "seed": 0}
    net = kind(3, 4, initial_state=kind(3, 4, **options)(X[:, :batch])[1], **options)
    net.save(str(path))
    assert_same_network(rp.load(str(path)), net)
    assert_same_bits(rp.load(path)(X), net(X))


def test_a_subclass_of_a_network_loads_as_its_base(path):
    type("Mine", (rp.GRU,), {})(3, 4).save(path)
    assert type(rp.load(path)) is rp.GRU


@pytest.mark.parametrize("precision", ["float64", "int8"])
@pytest.mark.parametrize("cell", USER_CELLS, ids=name_of)
def test_a_user_cell_is_given_to_load(cell, precision, path):
    problem = user_problem(cell, 3)
    problem.net = PRECISIONS[precision](problem.net)
    problem.net.save(path)
    expected, problem.net = problem.run(), rp.load(path, cell=cell)
    assert_same_bits(problem.run(), expected)


def refused(path, cause, **keywords):
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}: .*{cause}"):
        rp.load(path, **keywords)


class Preset(Activation):
    def __init__(self):
        super().__init__("leaky_relu", 0.25)


@pytest.mark.parametrize("activation", [Doubled("tanh"), Preset()], ids=["own", "preset"])
def test_a_subclass_of_an_activation_is_not_lost(activation, path):
    net = rp.RNN(3, 5, direction="bi_sum", reverse_activations=activation, seed=0)
    net.save(path)
    cell = net.desc.cell if isinstance(activation, Doubled) else None
    for loaded in pickle.loads(pickle.dumps(net)), rp.load(path, cell=cell):
        assert_same_bits(loaded(X), net(X))
    if cell:
        with pytest.raises(ValueError, match="cell: expected an instance"):
            rp.load(path)
        with pytest.raises(ValueError, match="cell: expected the equations"):
            rp.load(path, cell=rp.cells.Rnn())


def test_the_cell_must_be_the_right_one(path):
    rp.Network(Projected(size=2), 3, 4).save(path)
    refused(path, r"user-defined cell 'Projected', as in load\(path, cell=")
    refused(path, r"cell: expected the gates \['keep', 'value'\]", cell=LiGru())
    refused(path, "weights/0/iter: expected shape", cell=Projected(size=3))
    with pytest.raises(TypeError, match="cell: expected an instance"):
        rp.load(path, cell=Projected)
    rp.LSTM(3, 4).save(path)
    refused(path, "cell: expected None", cell=Lstm())
    rp.Network(type("Lstm", (Lstm,), {})(), 3, 4).save(path)
    refused(path, "user-defined cell 'Lstm'")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("lstm_mixed", rp.LSTM),
        ("gru_float64", rp.GRU),
        ("rnn_flipped", rp.RNN),
        ("user_cell", None),
    ],
)
def test_version_1_files_open(name, kind, path):
    net = rp.load(VERSION_1 / f"{name}.npz", cell=None if kind else Projected())
    assert type(net) is (kind or rp.Network)
    with np.load(VERSION_1 / "expected.npz") as expected:
        y, _ = net(expected["x"], attention=None if kind else expected["attention"])
        assert y.dtype == expected[name].dtype
        assert_close(y, expected[name], 1e-6)
    net.save(path)
    with np.load(path) as now, np.load(VERSION_1 / f"{name}.npz") as then:
        assert now.files == then.files
        names = [name for name in now.files if kind or name != "header"]  # which gains a digest
        assert_same_bits([now[name] for name in names], [then[name] for name in names])


def test_the_format_has_every_option():
    def options(kind):
        return {field.name for field in dataclasses.fields(kind) if field.init}

    # A network sets none of these but the first.
    unsaved = {"cell", "steps", "batch", "quantization", "data_dtype"}
    assert {*storage.NETWORK_KEYS, "fpmath", "input_weights_dtype"} == options(rp.RnnDesc) - unsaved
    for name, cell in BUILT_IN.items():
        assert set(storage.CELL_KEYS[name]) == options(cell)


def rewrite(path, change, save=np.savez):
    """`change(header, arrays)` edits the file, as anyone can with NumPy alone."""
    with np.load(path, allow_pickle=False) as file:
        arrays = dict(file)
    header = json.loads(arrays.pop("header").tobytes())
    change(header, arrays)
    save(path, **{"header": np.frombuffer(json.dumps(header).encode(), np.uint8)} | arrays)


def test_numpy_alone_can_read_and_write_the_file(saved):
    net = rp.load(saved)

    def to_fortran_order(header, arrays):
        values = arrays["weights/1/iter"] * arrays["weights/1/iter_scale"]
        assert_same_bits(values, net.weights[1]["iter"])
        arrays.update({name: np.asfortranarray(array) for name, array in arrays.items()})

    rewrite(saved, to_fortran_order)
    assert_same_bits(rp.load(saved)(X), net(X))


def text(content):
    return np.frombuffer(content, np.uint8)


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        ("version", 4, "version: expected at most 3, found 4, which needs a newer"),
        ("version", "1", "version: expected an integer"),
        ("format", "other", "the header of another format"),
        ("class", "GRU", "class: expected one of Network, LSTM"),
        ("flip_output", "all_steps", "version: expected 2 for flip_output='all_steps', found 1"),
        ("merge_output", None, "header: expected the keys"),
        ("cell.activations", [["silu"]], "version: expected 2 for silu, found 1"),
        ("surplus", 1, "header: expected the keys"),
        (
            "initial_state",
            False,
            "only the arrays that the header implies, found 'initial_state/0'",
        ),
        ("cell.type", "os.system", "cell type: expected one of"),
        ("cell.peephole", True, "weights/0/peephole: expected an array of this name"),
        ("cell.activations", ["tanh"], "activations: expected a name and its parameters"),
        (
            "network.hidden_size",
            5,
            r"weights/0/layer: expected shape \(3, 4, 5\), found \(3, 4, 4\)",
        ),
        ("network.hidden_size", 2**31, "hidden_size: expected 1 to"),
        ("network.num_layers", 10**9, "num_layers: expected 1 to 4096"),
        ("network.weights_dtype", None, "weights/0/layer: expected dtype float32, found int8"),
        ("network.steps", 1, "network: expected the keys"),
    ],
)
def test_a_bad_header_is_explained(saved, place, value, cause):
    def change(header, arrays):
        section, _, key = place.rpartition(".")
        (header[section] if section else header)[key] = value

    rewrite(saved, change)
    refused(saved, cause)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("header", text(b"{"), "header: expected JSON"),
        ("header", text(b"[" * 100_000), "header: expected JSON"),
        ("header", text(b" " * 2**20), "header: expected at most 1048576 bytes"),
        ("header", text(b'{"format": "rnnprims", "version": 7}'), "needs a newer rnnprims"),
        (
            "weights/1/bias",
            np.array([print]),
            "weights/1/bias: expected dtype float32, found object",
        ),
        ("weights/1/bias", np.zeros((4, 5), "f"), "weights/1/bias: expected shape"),
        ("weights/1/iter_scale", np.zeros((4, 4), "f"), "expected positive scales"),
        ("weights/1/iter_scale", np.full((4, 4), np.nan, "f"), "finite"),
        ("weights/2/bias", np.zeros((4, 4), "f"), "found 'weights/2/bias'"),
        ("initial_state/1", np.zeros((1, 1, 4), "f"), r"expected shape \(2, any, 4\)"),
    ],
)
def test_a_bad_array_is_explained(saved, name, value, cause):
    rewrite(saved, lambda header, arrays: arrays.update({name: value}))
    refused(saved, cause)


def test_a_file_of_another_kind_is_refused(path):
    for content in (pickle.dumps(rp.GRU(3, 4)), b"some text"):
        path.write_bytes(content)
        refused(path, "expected an .npz file, found another format")
    np.savez(path, weights=X)
    refused(path, "found an archive without its header")
    refused(path.parent, "something other than a file")
    with pytest.raises(FileNotFoundError, match="absent"):
        rp.load(path.with_name("absent"))
    with pytest.raises(TypeError, match="path: expected a str or a Path"):
        rp.load(io.BytesIO())


def test_a_truncated_file_is_refused(saved):
    content = saved.read_bytes()
    for size in [0, 1, *range(4, len(content), 37), len(content) - 1]:
        saved.write_bytes(content[:size])
        refused(saved, f"{size} bytes that are truncated")


def replace_member(path, name, content, declared_size=None):
    with zipfile.ZipFile(path) as old:
        members = {member: old.read(member) for member in old.namelist()}
    with zipfile.ZipFile(path, "w") as new:
        for member, data in (members | {name: content}).items():
            new.writestr(member, data)
        new.getinfo(name).file_size = declared_size or len(content)


def declaring(shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return header.getvalue()


def compressed_zeros(path):
    bomb = {"initial_state/0": np.zeros((2, 2**19, 4), np.float32)}
    rewrite(path, lambda header, arrays: arrays.update(bomb), np.savez_compressed)


def huge_network(path):
    sizes = {"hidden_size": 2**30, "weights_dtype": None}
    rewrite(path, lambda header, arrays: header["network"].update(sizes))
    replace_member(path, "weights/0/layer.npy", declaring((3, 4, 2**30)))


def huge_member(path):
    header = declaring((2, 2**25, 4))
    replace_member(path, "initial_state/0.npy", header, len(header) + 2**30)


@pytest.mark.parametrize(
    ("inflate", "cause"),
    [
        (compressed_zeros, "expected no compression"),
        (huge_network, f"weights/0/layer: expected {48 * 2**30} bytes .* found 0"),
        (huge_member, r"expected arrays within the file's \d+ bytes"),
    ],
)
def test_a_small_file_cannot_claim_much_memory(saved, inflate, cause):
    inflate(saved)
    tracemalloc.start()
    try:
        refused(saved, cause)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def loaded_or_refused(path):
    try:
        return rp.load(path)
    except ValueError as error:
        assert str(error).startswith(f"{path}: ")
        return None


def test_damaged_bytes_are_refused_or_harmless(saved):
    net, content, rng = rp.load(saved), saved.read_bytes(), np.random.default_rng(0)
    refusals = 0
    for _ in range(900):
        damaged, start, size = bytearray(content), rng.integers(len(content)), rng.integers(1, 5)
        damaged[start : start + size] = rng.bytes(rng.choice([size, size, size, 0, 9]))
        saved.write_bytes(damaged)
        if found := loaded_or_refused(saved):
            assert_same_network(found, net)
        refusals += found is None
    assert refusals > 600


def test_any_value_anywhere_in_the_header_is_refused_or_runs(saved):
    values = [None, True, 0, -1, 2, 0.5, 10**400, np.nan, "", "r2l", "Gru", "user", [], [[]], {}]
    values += [{"type": []}, ["int8", "float16"], [["relu", 1]], [[None]], [["elu", "x"]]]
    content, rng, loads = saved.read_bytes(), np.random.default_rng(0), 0

    def mutate(header, arrays):
        section = [header, header["cell"], header["network"]][rng.integers(3)]
        key = rng.choice(list(section))
        section[key] = values[rng.integers(len(values))]
        if rng.random() < 0.1:
            del section[key]

    for _ in range(250):
        saved.write_bytes(content)
        rewrite(saved, mutate)
        if net := loaded_or_refused(saved):
            assert np.isfinite(net(X)[0]).all()
            loads += 1
    assert 0 < loads < 60


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", [(np.lib.format, "write_array"), (os, "fsync"), (Path, "replace")])
def test_a_failed_save_leaves_the_old_file_whole(saved, step, error, monkeypatch):
    def fail(*arguments, **keywords):
        raise error

    before = saved.read_bytes()
    monkeypatch.setattr(*step, fail)
    with pytest.raises(type(error)) as raised:
        rp.GRU(3, 4).save(saved)
    assert not isinstance(error, OSError) or raised.value.filename == str(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.posix
def test_saving_keeps_the_name_a_link_and_the_mode(tmp_path):
    file, link = tmp_path / "model", tmp_path / "link"
    rp.GRU(3, 4).save(file)
    file.chmod(0o600)
    link.symlink_to(file)
    rp.RNN(3, 4).save(link)
    assert link.is_symlink()
    assert (type(rp.load(file)), file.stat().st_mode & 0o777) == (rp.RNN, 0o600)


def test_a_bad_destination_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.+net\.npz"):
        rp.GRU(3, 4).save(tmp_path / "absent" / "net.npz")
    with pytest.raises(ValueError, match="expected a place for a file"):
        rp.GRU(3, 4).save(tmp_path)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_network_that_has_run_can_be_copied(clone, precision):
    net = PRECISIONS[precision](rp.GRU(3, 4, flip_output=True, initial_state=np.ones((1, 1, 4))))
    expected, twin = net(X), clone(net)
    assert_same_network(twin, net)
    assert_same_bits(twin(X), expected)
    assert not any(a.flags.writeable for a in problems.leaves((twin.weights, twin.initial_state)))


def test_a_pickle_has_the_report_but_no_packed_weights():
    net = rp.GRU(3, 64, seed=0).quantize(X)
    size = len(pickle.dumps(net))
    net(X)
    assert len(pickle.dumps(net)) == size
    assert pickle.loads(pickle.dumps(net)).report == net.report


@pytest.mark.parametrize("method", ["spawn", pytest.param("fork", marks=pytest.mark.posix)])
def test_networks_and_streams_run_in_other_processes(method):
    nets = [rp.LSTM(3, 4, seed=0).quantize(), rp.Network(Leaky(0.3), 3, 4, seed=0)]
    stream = nets[0].stream(2)
    stream.step(X[0])
    tasks = [*nets, stream.step]
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        results = [pool.submit(task, X).result(timeout=120) for task in tasks]
    assert_same_bits(results, [task(X) for task in tasks])


NOBODY = 65534
needs_root = pytest.mark.skipif(os.name != "posix" or os.geteuid(), reason="needs root")


@isolated
def test_a_read_only_file_is_not_replaced():
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "model")).write_text("old")
        file.chmod(0o444)
        with pytest.raises(PermissionError, match=r"read-only.*model"):
            rp.RNN(1, 1).save(file)
        assert (file.read_text(), os.listdir(folder)) == ("old", ["model"])
        file.chmod(0o666)


def test_a_failed_copy_into_another_users_file_leaves_the_draft(saved, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("rnnprims.runtime.system.copy_owner", lambda *_: False)
    monkeypatch.setattr("shutil.copyfileobj", full_disk)
    with pytest.raises(OSError, match="No space left") as raised:
        (net := rp.GRU(3, 4)).save(saved)
    (draft,) = set(saved.parent.iterdir()) - {saved}
    assert draft.name in str(raised.value)
    assert_same_bits(rp.load(draft).weights, net.weights)


@needs_root
@pytest.mark.parametrize(("owner", "user"), [(NOBODY, 0), (0, NOBODY)])
@isolated
def test_saving_over_another_users_file_keeps_its_owner(owner, user):
    net = rp.RNN(1, 1)
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        net.save(file := Path(folder, "model"))
        file.write_text("old")
        os.chown(file, owner, owner)
        file.chmod(0o666)
        os.seteuid(user)
        net.save(file)
        os.seteuid(0)
        assert (file.stat().st_uid, file.stat().st_gid) == (owner, owner)
        assert os.listdir(folder) == ["model"]
        assert_same_bits(rp.load(file).weights, net.weights)


@pytest.mark.parametrize(
    ("dtype", "of_input", "version"),
    [("int8", "int8", 1), ("int16", "int16", 2), ("int8", "int16", 3), ("int16", "float32", 3)],
)
def test_a_file_has_the_lowest_version_that_can_hold_it(dtype, of_input, version, tmp_path):
    net, x = rp.LSTM(5, 7, 2, proj_size=3, direction="bi_sum", seed=0), np.ones((3, 2, 5))
    net = net._with_model(net._model.with_dtypes("float32", dtype, of_input))
    net.save(path := tmp_path / "net.npz")
    with np.load(path) as members:
        assert json.loads(members["header"].tobytes())["version"] == version
        assert members["weights/1/projection"].dtype == dtype
        assert [members[f"weights/{i}/layer"].dtype for i in (1, 2)] == [of_input, dtype]
    assert_same_bits(rp.load(path)(x), net(x))


@pytest.mark.parametrize(
    ("option", "value", "version"),
    [
        ("flip_output", True, 1),
        ("flip_output", "all_steps", 2),
        ("merge_output", "product", 2),
        ("activations", "elu", 1),
        ("activations", "silu", 2),
        ("reverse_activations", "silu", 2),
    ],
)
def test_an_option_that_version_1_lacks_raises_the_version(option, value, version, tmp_path):
    net, x = rp.RNN(5, 7, direction="bi_concat", seed=0, **{option: value}), np.ones((3, 2, 5))
    net.save(path := tmp_path / "net.npz")
    with np.load(path) as members:
        header = json.loads(members["header"].tobytes())
    assert (header["version"], "merge_output" in header) == (version, version == 2)
    assert_same_bits(rp.load(path)(x, lengths=[1, 3]), net(x, lengths=[1, 3]))
