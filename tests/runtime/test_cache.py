import ast
import os
import shutil
import zipfile
from pathlib import Path

import pytest

import rnnprims as rp
from rnnprims.runtime import cache
from tests.support import isolation

PACKAGE = Path(rp.__file__).parent
# These print a result and the number of compilations. Packing takes all kinds of cache entry: an
# entry point, a task and generated kernels. It compiles much sooner than a whole network.
PRELUDE = "import numpy as np, rnnprims as rp; from rnnprims.runtime import cache\n"
PACK = f"""{PRELUDE}
net = rp.RNN(1, 1, bias=False, weights=[{{"layer": [[[2]]], "iter": [[[3]]]}}])
packed = rp.reorder(net.weights, rp.PrimitiveDesc(net.desc).weights_layout)
print(packed._buffer.view(np.float32).sum(), cache.compilations())
"""
RUN = f"""{PRELUDE}
net = rp.RNN(1, 1, activations="relu", bias=False, weights=[{{"layer": [[[2]]], "iter": [[[3]]]}}])
print(net([[1], [1]])[1].item(), cache.compilations())
"""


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
    cache.store("name", "key", b"code")
    assert cache.load("name", "key") == b"code"
    assert cache.load("name", "other") is cache.load("other", "key") is None
    assert folder.stat().st_mode & 0o077 == 0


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
    cache.store("name", "key", b"code")
    cache.store("other", "key", b"other code")
    damage(next(folder.glob("name-*")))
    assert cache.load("name", "key") is None
    cache.store("name", "key", b"code")
    assert cache.load("name", "key") == b"code"
    assert len(os.listdir(folder)) == 2


def test_the_folder_follows_the_environment(monkeypatch):
    monkeypatch.delenv("RNNPRIMS_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    assert cache.folder() == Path("/caches/rnnprims")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("HOME", "/home/somebody")
    assert cache.folder() == Path("/home/somebody/.cache/rnnprims")


def test_a_second_process_compiles_nothing():
    outcome(isolation.start("-c", RUN))
    assert outcome(isolation.start("-c", RUN)) == (8, 0)


def test_four_cold_starts_at_once_and_then_a_damaged_cache(folder):
    processes = [start(PACK, folder) for _ in range(4)]
    assert [outcome(process)[0] for process in processes] == [5] * 4
    assert outcome(start(PACK, folder)) == (5, 0)
    entries = list(folder.iterdir())
    for entry in entries:
        stored = entry.read_bytes()
        entry.write_bytes(stored[:-900] + bytes(100) + stored[-800:-1])
    assert outcome(start(PACK, folder)) == (5, len(entries))


def test_nothing_need_be_writable(install, tmp_path):
    # Permissions do not bind root, but nobody can make a folder inside a file.
    (tmp_path / "file").touch()
    before = sorted(tmp_path.rglob("*"))
    env = {"HOME": tmp_path / "file/home", "XDG_CACHE_HOME": None, "PYTHONDONTWRITEBYTECODE": 1}
    assert outcome(start(PACK, None, install, **env))[0] == 5
    assert sorted(tmp_path.rglob("*")) == before


def test_a_zipped_package_runs_and_keeps_nothing(folder, tmp_path):
    with zipfile.ZipFile(tmp_path / "package.zip", "w") as archive:
        for source in PACKAGE.rglob("*.py"):
            archive.write(source, source.relative_to(PACKAGE.parent))
    assert outcome(start(PACK, folder, tmp_path, PYTHONPATH=tmp_path / "package.zip"))[0] == 5
    assert not folder.exists()


def test_an_edited_helper_takes_effect(install, folder):
    assert outcome(start(PACK, folder, install))[0] == 5
    source = install / "rnnprims/cpu/threading/pool.py"
    unchanged = source.stat()
    # Work is now handed out from beyond its end, so nothing is packed.
    edit = "\n\n@helper\ndef next_item(counters, previous):\n    return 10**9\n"
    source.write_text(source.read_text() + edit)
    os.utime(source, ns=(unchanged.st_atime_ns, unchanged.st_mtime_ns))
    assert outcome(start(PACK, folder, install))[0] == 0


def test_the_fingerprint_covers_what_compiled_modules_import():
    imported = set()
    for source in (PACKAGE / "cpu").rglob("*.py"):
        text = source.read_text()
        if "rnnprims.cpu.jit import" in text or source.parent.name == "codegen":
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("rnnprims"):
                    imported |= {
                        f"{node.module}.{alias.name}".split(".")[1] for alias in node.names
                    }
    assert imported - {"cpu", "cells"} == set(cache.SHARED_SOURCES)
