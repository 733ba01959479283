"""Exported networks, linked into C and C++ programs."""

import os
import platform
import re
import shutil
import subprocess

import numpy as np
import pytest

import rnnprims as rp
from rnnprims import cells
from rnnprims.conf import small
from rnnprims.conf.target import INSTRUCTION_SETS, host_cpu, host_target
from rnnprims.cpu.codegen import cpu_check
from tests.support import c_programs, small_cells
from tests.support.c_programs import C99, needs, run
from tests.support.general_cells import WorldModel
from tests.support.inner_axis import Memory
from tests.support.problems import assert_same_bits

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
pytestmark = pytest.mark.linux
FUNCTIONS = "is_supported", "reset", "run", "scratch_size", "state_size"
RNG = np.random.default_rng(0)
START = RNG.random((2, 1, 3)), RNG.random((2, 1, 11))
NETS = {
    "amp": rp.LSTM(2, 11, 2, proj_size=3, clip=0.7, initial_state=START, seed=0),
    "wide": rp.GRU(9, 70, 2, attention=True, batch_first=True, seed=0).quantize(),
    "exact": rp.RNN(3, 5, dtype="float64", initial_state=RNG.random((1, 3, 5)), seed=0),
    "half": rp.LSTM(7, 20, 2, seed=0).astype("float16"),
    "world": rp.Network(WorldModel(), 5, 7, seed=0).quantize(dtype="int16"),
    "memory": rp.Network(Memory(2, 3, 37), 4, 4, 2, batch_first=True, seed=0),
}


def export(folder, nets, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(small, "is_small", small_cells.IS_SMALL)
        for name, net in nets.items():
            net.export(folder, name, **options)
    return folder


def check_bits(program, nets, *arguments):
    supported, pairs = c_programs.run_beside_streams(program, nets, *arguments)
    assert all(supported.values())
    for name, pair in pairs.items():
        assert np.isfinite(pair[0]).all()
        assert_same_bits(*pair, name)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return export(tmp_path_factory.mktemp("exported") / "new", NETS)


# In one test, so that one process exports them.
@needs("cc", "c++", "nm", "readelf")
def test_networks_link_into_one_program_and_give_pythons_bits(folder):
    for compiler in (("cc", *C99), ("c++", "-std=c++11", "-pedantic", "-x", "c++")):
        check_bits(c_programs.build(folder, NETS, *compiler), NETS)
    for name, net in NETS.items():
        path = folder / f"{name}.o"
        assert path.stat().st_size <= net.packed_size + 100_000
        symbols = [line.split()[-2:] for line in run("nm", "-g", path).splitlines()]
        assert {s for kind, s in symbols if kind == "U"} <= {"memcpy", "memset"}
        assert [s for kind, s in symbols if kind != "U"] == [f"{name}_{f}" for f in FUNCTIONS]
        flags = re.findall(r" [0-9a-f]{2} +([A-Z]+) +\d", run("readelf", "-SW", path))
        assert "AX" in flags and "W" not in "".join(flags)
    strict = "-Wl,-z,text,-z,defs,--fatal-warnings"  # position-independent, with no stack of code
    run("cc", "-shared", strict, *folder.glob("*.o"), "-o", folder / "plugin.so")


@on_x86
@needs("cc")
def test_each_x86_set_runs_where_it_says_that_it_is_supported(tmp_path):
    sets = [name for name, target in INSTRUCTION_SETS.items() if "aarch64" not in target.needs]
    nets = dict.fromkeys(sets, rp.RNN(70, 70, seed=0).quantize(np.ones((2, 1, 70)), 1.0))
    for isa, net in nets.items():
        export(tmp_path, {isa: net}, isa=isa)
        assert (tmp_path / f"{isa}.o").stat().st_size <= net.packed_size + 100_000
    here = {"x86_64", *(name[1:] for name in host_cpu()[2].split(",") if name[0] == "+")}
    absent = [isa for isa in sets if not here.issuperset(INSTRUCTION_SETS[isa].needs)]
    program = c_programs.build(tmp_path, nets, "cc", *C99)
    supported, pairs = c_programs.run_beside_streams(program, nets, skip=absent)
    assert supported == {isa: isa not in absent for isa in sets}
    for isa, (found, expected) in pairs.items():
        if "portable" in (isa, host_target().name):  # a last bit can move a quantized value by 1
            assert np.median(abs(found - expected)) < 1e-6 and abs(found - expected).max() < 0.02
        else:
            assert_same_bits(found, expected, isa)
    if qemu := shutil.which("qemu-x86_64"):
        old = [qemu, "-cpu", "Nehalem"]
        supported, _ = c_programs.run_beside_streams(program, nets, old, skip=sets[:-1])
        assert supported == {isa: isa == "portable" for isa in sets}


def test_every_feature_can_be_asked_for():
    for target in INSTRUCTION_SETS.values():
        assert set(target.needs[1:]) <= {*cpu_check._CPUID, *cpu_check._WINDOWS_FEATURES}


@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
def test_on_emulated_arm_they_give_the_same_bits(tmp_path):
    export(tmp_path, NETS, target="aarch64-linux")
    nets = NETS | {"dot": NETS["wide"], "bf16": NETS["half"].astype("bfloat16")}
    for name in ("dot", "bf16"):
        nets[name].export(tmp_path, name, isa=f"neon_{name}")
    program = c_programs.build(tmp_path, nets, "aarch64-linux-gnu-gcc", "-static", *C99)
    check_bits(program, nets, [shutil.which("qemu-aarch64"), "-cpu", "max"])
    old = [shutil.which("qemu-aarch64"), "-cpu", "cortex-a53"]
    supported, _ = c_programs.run_beside_streams(program, nets, old, skip=nets)
    assert supported == {name: name in NETS for name in nets}


class ManyStates(cells.Cell):
    """Describing them takes pages of the stack."""

    gates, states = ("only",), tuple(f"s{index}" for index in range(50))

    def equations(self, step):
        return cells.tanh(*step.sums(step.states[-1])), *step.states[:-1]


@on_x86
@needs("x86_64-w64-mingw32-gcc", "wine", "wineserver")
def test_on_emulated_windows_they_give_the_same_bits(tmp_path):
    nets = NETS | {"many": rp.Network(ManyStates(), 2, 3, seed=0)}
    export(tmp_path, nets, target="x86_64-pc-windows-msvc")
    program = c_programs.build(tmp_path, nets, "x86_64-w64-mingw32-gcc", *C99)
    env = {"WINEPREFIX": str(tmp_path / "wine"), "WINEDEBUG": "-all", "PATH": os.environ["PATH"]}
    env["WINEDLLOVERRIDES"] = "mscoree,mshtml,winemenubuilder.exe,winedbg.exe="
    try:
        check_bits(program, nets, [shutil.which("wine")], env)
    finally:
        subprocess.run(["wineserver", "--kill"], env=env)  # that of this prefix


@pytest.mark.parametrize(
    ("target", "isa", "start", "link"),
    [
        ("arm64-apple-darwin", "neon_bf16", "cffaedfe0c000001", "darwin -arch arm64"),
        ("x86_64-macos", None, "cffaedfe07000001", "darwin -arch x86_64"),
        ("aarch64-windows", "neon_dot", "64aa", "link"),
        ("amd64-windows", None, "6486", "link"),
    ],
)
def test_other_systems_get_their_own_format(tmp_path, target, isa, start, link):
    path = export(tmp_path, {"net": rp.RNN(1, 2, seed=0)}, target=target, isa=isa) / "net.o"
    assert path.read_bytes().hex().startswith(start)
    if not shutil.which("lld"):
        return
    # With no C library of these systems, its functions stay undefined.
    if link == "link":
        link += " /dll /noentry /force:unresolved /export:net_run /out:net.dll"
    elif "darwin" in link:
        link += " -dylib -platform_version macos 11 11 -undefined dynamic_lookup"
    run("lld", "-flavor", *link.split(), "net.o", cwd=tmp_path)


class Heads(cells.Cell):
    gates = ("only",)

    def equations(self, step):
        return cells.tanh(*step.sums(step.h, heads=32))


def test_many_layers_add_little_to_the_object(tmp_path):
    nets = {"small": rp.LSTM(8, 8, 52), "heads": rp.Network(Heads(), 1, 512, num_layers=32)}
    export(tmp_path, nets, isa="avx2")
    for name, net in nets.items():
        assert (tmp_path / f"{name}.o").stat().st_size <= net.packed_size + 100_000


class OddNames(cells.Cell):
    gates = ("only",)

    def equations(self, step):
        (total,) = step.inputs()
        return step.h + total * step.side_input("int") * step.side_input("größe", 2)


@needs("cc")
def test_a_side_input_may_have_a_name_that_c_cannot(tmp_path):
    rp.Network(OddNames(), 1, 2).quantize().export(tmp_path, "odd")
    run("cc", *C99, "-Wall", "-Werror", "-fsyntax-only", "-x", "c", tmp_path / "odd.h")
    _, shapes = c_programs.sequences_of(tmp_path, "odd")
    assert [*shapes] == ["x", "x_int", "x2", "y"]
    assert (shapes["x_int"], shapes["x2"]) == (["steps", "batch"], ["steps", "batch", "2"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"name": name}, "name: expected a C identifier") for name in ("", "1a", "a-b", "é")),
        *(({"name": name}, "name: expected a C identifier") for name in ("int", "a\n", "../a")),
        ({"name": None}, "name: expected a string"),
        ({"folder": None}, "folder: expected a path"),
        ({"isa": "sse2"}, "isa: expected"),
        ({"isa": "avx2", "target": "arm64-macos"}, "isa: expected one of aarch64"),
        ({"target": 64}, "target: expected a string"),
        *(
            ({"target": target}, "target: expected 64-bit")
            for target in ("i686-linux", "armv7-linux-gnueabihf", "x86_64-linux-gnux32", "wasm32")
        ),
        ({"target": "aarch64_be-linux"}, "target: expected 64-bit"),
        ({"direction": "bi_sum"}, "direction: expected l2r"),
        ({"flip_output": True}, "flip_output: "),
        *(
            (
                {"initial_state": [np.ones((1, n, 2)) for n in batches]},
                "initial_state: expected one",
            )
            for batches in ((2, 3), (0, 0))
        ),
    ],
)
def test_what_cannot_be_exported_says_why_and_writes_nothing(tmp_path, options, message):
    options = {"folder": tmp_path / "new", "name": "net"} | options
    kinds = {key: options.pop(key) for key in options.keys() - {"folder", "name", "isa", "target"}}
    net = rp.LSTM(1, 2, **kinds)
    with pytest.raises((TypeError, ValueError), match=message):
        net.export(**options)
    assert not list(tmp_path.iterdir())


def test_a_failed_export_leaves_both_earlier_files_whole(tmp_path, monkeypatch):
    for name in ("net.h", "net.o"):
        (tmp_path / name).write_text("earlier")
    synced = []

    def fill_the_disk(descriptor):
        if synced:
            raise OSError(28, "No space left on device")
        synced.append(descriptor)

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(OSError, match=r"No space left.*net\.h"):
        rp.RNN(1, 2).export(tmp_path, "net")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"] * 2
