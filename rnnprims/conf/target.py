"""What the conf knows of the machine: vector width, tiles, cache sizes and cores, as data."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from rnnprims.runtime import options

__all__: list[str] = []

LINE = 64  # bytes in a cache line, and in one row of a weight panel on every CPU


@dataclass(frozen=True)
class Target:
    """An instruction set and the memory around it.

    `tiles[m - 1]` is how many panels wide the micro-kernel for m rows is. A tile has at least
    eight accumulators where the registers allow, to cover the latency of two FMA pipes.
    """

    name: str
    vector_bytes: int
    tiles: tuple[int, ...]
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    cores: int = 1
    int8_dot: str = "plain"  # the instruction that multiplies codes
    needs: tuple[str, ...] = ()  # an architecture and its features, by LLVM's names

    @property
    def int8_group(self) -> int:
        """How many values of k that instruction sums into each lane."""
        return 2 if self.int8_dot in ("plain", "vpmaddwd") else 4


_AVX2 = Target(
    "avx2", 32, (4, 2, 2, 1, 1, 1), int8_dot="vpmaddwd", needs=("x86_64", "avx2", "fma", "f16c")
)
_AVX512 = Target(
    "avx512", 64, (8, 4, 4, 4, 4, 4), int8_dot="vpmaddwd", needs=("x86_64", "avx512f", "avx512bw")
)
_NEON = Target("neon", 16, (4, 2, 1, 1, 1), needs=("aarch64",))


def _with_dot(base: Target, suffix: str, instruction: str, feature: str) -> Target:
    name, needs = f"{base.name}_{suffix}", (*base.needs, feature)
    return replace(base, name=name, int8_dot=instruction, needs=needs)


# Best first.
INSTRUCTION_SETS = {
    target.name: target
    for target in (
        _with_dot(_AVX512, "vnni", "vpdpbusd", "avx512vnni"),
        _AVX512,
        _with_dot(_AVX2, "vnni", "vpdpbusd", "avxvnni"),
        _AVX2,
        _with_dot(_NEON, "dot", "sdot", "dotprod"),
        _NEON,
        Target("portable", 16, (2, 1)),
    )
}


def host_target() -> Target:
    """This machine. RNNPRIMS_ISA picks another set's tiles, which run here, though slower."""
    name = os.environ.get("RNNPRIMS_ISA") or _best_instruction_set()
    return _on_this_machine(options.choice("RNNPRIMS_ISA", name, INSTRUCTION_SETS))


@functools.cache
def _on_this_machine(name: str) -> Target:
    target = INSTRUCTION_SETS[name]
    caches = _data_caches(Path("/sys/devices/system/cpu/cpu0/cache"))
    return replace(
        target,
        l1_bytes=caches.get(1, target.l1_bytes),
        l2_bytes=caches.get(2, target.l2_bytes),
        cores=usable_cores(),
    )


@functools.cache
def host_cpu() -> tuple[str, str, str]:
    """LLVM's names for this machine: the triple, the CPU and its features."""
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name implies them
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def runs_natively(target: Target) -> bool:
    triple, _, features = host_cpu()
    architecture = triple.partition("-")[0].replace("arm64", "aarch64")
    return set(target.needs) <= {architecture, *(f[1:] for f in features.split(",") if "+" in f)}


@functools.cache
def _best_instruction_set() -> str:
    return next(name for name, target in INSTRUCTION_SETS.items() if runs_natively(target))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _data_caches(folder: Path) -> dict[int, int]:
    """Bytes by level, as far as Linux reports them."""
    sizes = {}
    for cache in folder.glob("index*"):
        level, kilobytes = _read(cache / "level"), _read(cache / "size").removesuffix("K")
        if _read(cache / "type") != "Instruction" and level.isdigit() and kilobytes.isdigit():
            sizes[int(level)] = int(kilobytes) << 10
    return {level: size for level, size in sizes.items() if size}


def usable_cores(root: Path = Path("/")) -> int:
    """The cores in this process's affinity mask, or its container's CPU quota if that is less."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([allowed or 1, *_cgroup_quotas(root)]))


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's bytes, or its container's limit if that is less."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for new, old in _cgroup_folders(root, "memory"):
        texts = _read(new / "memory.max"), _read(old / "memory.limit_in_bytes")
        limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


def _cgroup_quotas(root: Path) -> Iterator[int]:
    """Whole cores."""
    for new, old in _cgroup_folders(root, "cpu"):
        for quota in (
            _read(new / "cpu.max").split(),
            [_read(old / "cpu.cfs_quota_us"), _read(old / "cpu.cfs_period_us")],
        ):
            if len(quota) == 2 and all(map(str.isdigit, quota)) and int(quota[1]):
                yield int(quota[0]) // int(quota[1])


def _cgroup_folders(root: Path, controller: str) -> Iterator[tuple[Path, Path]]:
    """Each control group above this process: where version 2 and version 1 would keep it."""
    groups = {Path()}
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            groups |= {own, *own.parents}
    mount = root / "sys/fs/cgroup"
    return ((mount / group, mount / controller / group) for group in groups)
