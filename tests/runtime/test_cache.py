import ast
import os
import shutil
import zipfile
from pathlib import Path

import pytest

import rnnprims as rp
from rnnprims.runtime import cache, system
from tests.support import isolation

PACKAGE = Path(rp.__file__).parent
# These print a result and the number of compilations. One executor and one generated kernel are
# all kinds of cache entry, and compile much sooner than a whole network.
PRELUDE = "import numpy as np, rnnprims as rp; from rnnprims.runtime import cache\n"
SMALL = f"""{PRELUDE}
from ctypes import CFUNCTYPE, c_int64
from rnnprims.conf.target import host_target
from rnnprims.cpu import gemm, kernels
from rnnprims.jit import executors
from rnnprims.runtime.records import Symbol
ceil_div = CFUNCTYPE(*[c_int64] * 3)(*executors.load(gemm.ceil_div))
add = CFUNCTYPE(*[c_int64] * 5)(kernels.resolve(host_target(), Symbol("rows", "add", "float64")))
total, ones = np.zeros(1), np.ones(9)
add(total.ctypes.data, 0, ones.ctypes.data, ceil_div(9, 2))
print(total.item(), cache.compilations())
"""
RUN = f"""{PRELUDE}
net = rp.RNN(1, 1, activations="relu", bias=False, weights=[{{"layer": [[[2]]], "iter": [[[3]]]}}])
print(net([[1], [1]])[1].item(), cache.compilations())
"""


def fetch(name, key, code):
    return cache.fetch("cpu", name, key, lambda: code)


def start(code, folder, cwd=isolation.ROOT, **env):
    return isolation.start("-c", code, cwd=cwd, env={"RNNPRIMS_CACHE_DIR": folder} | env)


def outcome(process):
    value, compilations = isolation.finish(process).split()
    return float(value), int(compilations)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RNNPRIMS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def install(tmp_path):
    """A folder with a copy of the package, which Python finds first when it is started there."""
    shutil.copytree(PACKAGE, tmp_path / "site/rnnprims", ignore=shutil.ignore_patterns("*.pyc"))
    return tmp_path / "site"


def test_an_entry_is_found_by_its_name_and_key_alone(folder):
    assert fetch("name", "key", b"code") == fetch("name", "key", b"new") == b"code"
    assert fetch("name", "other", b"new") == fetch("other", "key", b"new") == b"new"
    assert cache.fetch("cuda", "name", "key", lambda: b"new") == b"new"
    assert folder.stat().st_mode & 0o077 == 0 or os.name != "posix"


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"code", b"cone")),
        lambda path: shutil.copy(next(path.parent.glob("other-*")), path),
    ],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(damage, folder):
    fetch("name", "key", b"code")
    fetch("other", "key", b"other code")
    damage(next(folder.glob("name-*")))
    assert fetch("name", "key", b"new") == fetch("name", "key", b"newer") == b"new"
    assert len(os.listdir(folder)) == 2


@pytest.mark.linux
def test_the_folder_follows_the_environment(monkeypatch):
    monkeypatch.delenv("RNNPRIMS_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    assert system.cache_folder() == Path("/caches/rnnprims")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("HOME", "/home/somebody")
    assert system.cache_folder() == Path("/home/somebody/.cache/rnnprims")


def test_a_second_process_compiles_nothing():
    outcome(isolation.start("-c", RUN))
    assert outcome(isolation.start("-c", RUN)) == (8, 0)


def test_four_cold_starts_at_once_and_then_a_damaged_cache(folder):
    processes = [start(SMALL, folder) for _ in range(4)]
    assert [outcome(process)[0] for process in processes] == [5] * 4
    assert outcome(start(SMALL, folder)) == (5, 0)
    entries = list(folder.iterdir())
    for entry in entries:
        stored = entry.read_bytes()
        entry.write_bytes(stored[:-900] + bytes(100) + stored[-800:-1])
    assert outcome(start(SMALL, folder)) == (5, len(entries))


def test_nothing_need_be_writable(install, tmp_path):
    # Permissions do not bind root, but nobody can make a folder inside a file.
    (tmp_path / "file").touch()
    before = sorted(tmp_path.rglob("*"))
    env = {"HOME": tmp_path / "file/home", "XDG_CACHE_HOME": None, "PYTHONDONTWRITEBYTECODE": 1}
    assert outcome(start(SMALL, None, install, **env))[0] == 5
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("frozen", [False, True])
def test_a_zipped_or_frozen_package_keeps_its_kernels(frozen, install, folder, tmp_path):
    with zipfile.PyZipFile(tmp_path / "package.zip", "w") as archive:
        if frozen:  # bytecode alone
            archive.writepy(install / "rnnprims")
        for source in () if frozen else install.rglob("*.py"):
            archive.write(source, source.relative_to(install))
    code = f"{SMALL}assert '.zip' in rp.__file__"
    runs = [outcome(start(code, folder, tmp_path, PYTHONPATH=archive.filename)) for _ in range(2)]
    assert runs == [(5, 2), (5, 0)]


def test_a_zip_of_the_package_has_the_fingerprint_of_its_folder(install, folder, tmp_path):
    """So the executors that a wheel brings serve it either way."""
    archive = shutil.make_archive(tmp_path / "package", "zip", install)
    code = "from rnnprims.runtime import cache; print(cache.fingerprint('cpu'), cache.__file__)"
    found, source = isolation.finish(start(code, folder, tmp_path, PYTHONPATH=archive)).split(
        " ", 1
    )
    assert ".zip" in source and found == cache.fingerprint("cpu")


def test_an_edited_executor_takes_effect(install, folder):
    assert outcome(start(SMALL, folder, install))[0] == 5
    source = install / "rnnprims/conf/layout.py"
    unchanged = source.stat()
    source.write_text(source.read_text().replace("(value + divisor - 1) //", "value //"))
    os.utime(source, ns=(unchanged.st_atime_ns, unchanged.st_mtime_ns))
    assert outcome(start(SMALL, folder, install))[0] == 4


def test_prebuilt_executors_serve_any_cpu_and_compiler_but_no_other_source(install, folder):
    assert outcome(start(SMALL, install / "rnnprims/prebuilt", install)) == (5, 2)
    assert outcome(start(SMALL, folder, install)) == (5, 0)
    for change in (
        "import sys; sys.version += '+'",
        "import llvmlite.binding as llvm; llvm.get_host_cpu_name = lambda: 'generic'",
    ):  # the kernel alone is compiled again
        code = f"{change}\n{SMALL}import sys; assert 'numba' not in sys.modules"
        assert outcome(start(code, folder, install)) == (5, 1)
    source = install / "rnnprims/conf/layout.py"
    source.write_text(source.read_text().replace("(value + divisor - 1) //", "value //"))
    assert outcome(start(SMALL, folder, install)) == (4, 2)


@pytest.mark.parametrize("engine", ["cpu", "cuda"])
def test_the_fingerprint_covers_what_compiled_modules_import(engine):
    imported = set()
    for source in (s for name in cache.SOURCES[engine] for s in (PACKAGE / name).rglob("*.py")):
        text = source.read_text()
        if "\n@jit\n" in text or source.parent.name in ("codegen", "kernels"):
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("rnnprims"):
                    imported.add(node.module.split(".")[1])
    assert imported - {"engine"} <= set(cache.SOURCES[engine])  # `engine` has only types


def test_precompiling_leaves_the_usual_programs_only_their_small_cells_to_compile(folder):
    assert "compiled " in isolation.finish(isolation.start("-m", "rnnprims", "--precompile"), 600)
    code = f"""{PRELUDE}
x = np.ones((5, 3, 7))
for net in (rp.LSTM(7, 90, 2, direction="bi_sum"), rp.GRU(7, 80, dtype="float64"), rp.RNN(7, 130)):
    outputs, pullback = net.vjp(x)
    pullback(*outputs), net.quantize()(x), net.astype("bfloat16")(x)
net, x = rp.LSTM(70, 70, fpmath="bf16"), np.ones((5, 9, 70))
outputs, pullback = net.vjp(x)
pullback(*outputs), net.quantize()(x)
mixed = "int8", "float16", "float32"
rp.Primitive(rp.PrimitiveDesc(rp.RnnDesc(rp.cells.Lstm(), 7, 9, 3, weights_dtype=mixed)))
from tests.support import onnx_models as models
fed, stored = models.split(models.random_tensors("GRU", np.random.default_rng(0)))
model = models.make_model([models.make_node("GRU", fed | stored)], fed, stored)
if models.is_supported():
    from rnnprims.onnx import InferenceSession
    InferenceSession(model, dtype="int16").run(None, fed)
before = cache.compilations()
rp.LSTM(70, 11, 2)(x)
print(before, cache.compilations())
"""
    assert outcome(start(code, folder)) == (0, 1)


def test_a_user_without_a_home_folder_compiles_each_time(monkeypatch):
    def homeless():
        raise RuntimeError("could not determine the home directory")

    monkeypatch.setattr(system, "cache_folder", homeless)
    assert [fetch("name", "key", code) for code in (b"code", b"new")] == [b"code", b"new"]
