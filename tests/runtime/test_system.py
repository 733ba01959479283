import os
from unittest import mock

import llvmlite.binding as llvm
import psutil
import pytest

import rnnprims as rp
from rnnprims.runtime import system as host
from rnnprims.runtime.system import data_caches, usable_cores, usable_memory
from tests.support import isolation

pytestmark = pytest.mark.linux

NEW, OLD = "sys/fs/cgroup", "sys/fs/cgroup/cpu"


def system(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("cores", "files"),
    [
        (16, {}),
        (16, {f"{NEW}/cpu.max": "max 100000"}),
        (16, {f"{NEW}/cpu.max": "6400000 100000"}),
        (2, {f"{NEW}/cpu.max": "250000 100000"}),
        (1, {f"{NEW}/cpu.max": "20000 100000"}),
        (16, {f"{NEW}/cpu.max": "nonsense", "proc/self/cgroup": "nonsense"}),
        (3, {"proc/self/cgroup": "0::/pod/box", f"{NEW}/pod/box/cpu.max": "300000 100000"}),
        (3, {"proc/self/cgroup": "0::/pod/box", f"{NEW}/pod/cpu.max": "300000 100000"}),
        (16, {"proc/self/cgroup": "0::/pod/box", f"{NEW}/other/cpu.max": "300000 100000"}),
        (16, {f"{OLD}/cpu.cfs_quota_us": "-1", f"{OLD}/cpu.cfs_period_us": "100000"}),
        (
            4,
            {
                "proc/self/cgroup": "5:memory:/elsewhere\n4:cpu,cpuacct:/box",
                f"{OLD}/box/cpu.cfs_quota_us": "200000",
                f"{OLD}/box/cpu.cfs_period_us": "50000",
            },
        ),
    ],
)
def test_a_containers_quota_limits_the_cores(cores, files, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert usable_cores(system(tmp_path, files)) == cores


@pytest.mark.parametrize(
    ("limit", "files"),
    [
        (None, {f"{NEW}/memory.max": "max"}),
        (None, {f"{NEW}/memory/memory.limit_in_bytes": str(2**63 - 4096)}),
        (5000, {"proc/self/cgroup": "0::/pod/box", f"{NEW}/pod/memory.max": "5000"}),
        (
            7000,
            {"proc/self/cgroup": "5:memory:/a", f"{NEW}/memory/a/memory.limit_in_bytes": "7000"},
        ),
    ],
)
def test_a_containers_limit_bounds_the_memory(limit, files, tmp_path):
    physical = psutil.virtual_memory().total
    assert usable_memory(system(tmp_path, files)) == (limit or physical)


def test_cache_sizes_are_those_of_the_data_caches(tmp_path):
    caches = [("1", "Data", "48K"), ("1", "Instruction", "32K"), ("2", "Unified", "2048K")]
    files = {
        f"index{index}/{name}": text
        for index, cache in enumerate([*caches, ("3", "Unified", "0K"), ("", "", "")])
        for name, text in zip(("level", "type", "size"), cache, strict=True)
    }
    assert data_caches(system(tmp_path, files)) == {1: 48 << 10, 2: 2 << 20}


@pytest.mark.parametrize(
    ("numbers", "cores", "caches"),
    [
        (  # an M1 Pro
            {"hw.nperflevels": 2, "hw.perflevel0.logicalcpu": 6, "hw.perflevel0.cpusperl2": 3}
            | {"hw.perflevel0.l1dcachesize": 128 << 10, "hw.perflevel0.l2cachesize": 12 << 20},
            6,
            {1: 128 << 10, 2: 4 << 20},
        ),
        ({"hw.l1dcachesize": 32 << 10, "hw.l2cachesize": 1 << 18}, 8, {1: 32 << 10, 2: 1 << 18}),
    ],
)
def test_macos_counts_its_performance_cores(numbers, cores, caches, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "IS_LINUX", False)
    monkeypatch.setattr(host, "IS_MACOS", True)
    monkeypatch.setattr(host, "_sysctl", lambda name: numbers.get(name, 0))
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert (usable_cores(tmp_path), data_caches(tmp_path)) == (cores, caches)


def choose_on_arm(hardware_capabilities):
    """LLVM lists the features of an Arm CPU without its dot product."""
    llvm.get_host_cpu_name()  # which loads LLVM
    libc = mock.Mock(getauxval=dict(zip((16, 26), hardware_capabilities, strict=True)).get)
    with (
        mock.patch.object(llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu"),
        mock.patch.object(llvm, "get_host_cpu_features", lambda: llvm.FeatureMap(neon=True)),
        mock.patch("ctypes.CDLL", lambda _: libc),
    ):
        print(rp.PrimitiveDesc(rp.RnnDesc(rp.cells.Lstm(), 1, 1)).conf.target.name)


@pytest.mark.parametrize(
    ("capabilities", "name"),
    [((0x8FF, 0), "neon"), ((0x10119FFF, 0), "neon_dot"), ((0x10119FFF, 0x1F201), "neon_bf16")],
)
def test_arm_picks_its_dot_product_if_it_has_one(capabilities, name):
    assert isolation.run(choose_on_arm, hardware_capabilities=capabilities).strip() == name
