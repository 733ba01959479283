"""What the conf knows of the machine: vector width, tiles, cache sizes and cores, as data."""

import functools
import os
from dataclasses import dataclass, replace
from typing import Any

from rnnprims.runtime import options, system

LINE = 64  # the width of a weight panel in bytes, on every CPU. A cache's is `memory.CACHE_LINE`
AMX_LINES = 16  # in one of its tile registers
ARM = ("aarch64", "arm64")  # how its triples start


@dataclass(frozen=True)
class Target:
    """An instruction set and the memory around it.

    `tiles[mr - 1]` is NR, in panels, of the micro-kernel for `mr` rows. A tile has at least
    eight accumulators where the registers allow, to cover the latency of two FMA pipes.
    """

    name: str
    vector_bytes: int
    tiles: tuple[int, ...]
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    cores: int = 1
    int8_dot: str = "plain"  # the instruction that multiplies quantized values
    needs: tuple[str, ...] = ()  # an architecture and its features, by LLVM's names
    bf16_dot: str = ""  # the instruction that multiplies pairs of bfloat16, if there is one

    @property
    def registers(self) -> int:
        """For vectors."""
        return 32 if self.vector_bytes == LINE or "aarch64" in self.needs else 16

    @property
    def half_mr(self) -> int:
        """MR of the tiles that take half a panel, or 0 if a vector is wider than that."""
        return min(self.registers * self.vector_bytes // LINE, 8) * (self.vector_bytes < LINE)

    @property
    def has_amx(self) -> bool:
        return "amx-tile" in self.needs

    @property
    def int8_group(self) -> int:
        """How many values of k that instruction sums into each lane."""
        return 2 if self.int8_dot in ("plain", "vpmaddwd") else 4


_AVX2 = Target(
    "avx2", 32, (4, 2, 2, 1, 1, 1), int8_dot="vpmaddwd", needs=("x86_64", "avx2", "fma", "f16c")
)
_AVX512 = Target(
    "avx512",
    64,
    (8, 4, 4, 4, 4, 4, 3, 3),
    int8_dot="vpmaddwd",
    needs=("x86_64", "avx512f", "avx512bw"),
)
_NEON = Target("neon", 16, (4, 2, 1, 1, 1), needs=("aarch64",))


def _with(base: Target, suffix: str, *features: str, **dots: Any) -> Target:
    name = f"{base.name.partition('_')[0]}_{suffix}"
    return replace(base, name=name, needs=(*base.needs, *features), **dots)


_AVX512_VNNI = _with(_AVX512, "vnni", "avx512vnni", int8_dot="vpdpbusd")
_AVX512_BF16 = _with(_AVX512_VNNI, "bf16", "avx512bf16", bf16_dot="vdpbf16ps")
_NEON_DOT = _with(_NEON, "dot", "dotprod", int8_dot="sdot")

# Best first.
INSTRUCTION_SETS = {
    target.name: target
    for target in (
        _with(_AVX512_BF16, "amx", "amx-tile", "amx-bf16", "amx-int8", bf16_dot="tdpbf16ps"),
        _AVX512_BF16,
        _AVX512_VNNI,
        _AVX512,
        _with(_AVX2, "vnni", "avxvnni", int8_dot="vpdpbusd"),
        _AVX2,
        _with(_NEON_DOT, "bf16", "bf16", bf16_dot="bfdot"),
        _NEON_DOT,
        _NEON,
        Target("portable", 16, (2, 1)),
    )
}


def host_target(wants_amx: bool = False) -> Target:
    """This machine. RNNPRIMS_ISA picks another set's tiles, which run here, though slower. Asking
    for AMX changes the whole process, so only a problem that can use it does."""
    name = os.environ.get("RNNPRIMS_ISA") or _best_instruction_set(wants_amx)
    return _on_this_machine(options.choice("RNNPRIMS_ISA", name, INSTRUCTION_SETS))


@functools.cache
def _on_this_machine(name: str) -> Target:
    target = INSTRUCTION_SETS[name]
    caches = system.data_caches()
    return replace(
        target,
        l1_bytes=caches.get(1, target.l1_bytes),
        l2_bytes=caches.get(2, target.l2_bytes),
        cores=system.usable_cores(),
    )


@functools.cache
def host_cpu() -> tuple[str, str, str]:
    """LLVM's names for this machine: the triple, the CPU and its features."""
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name implies them
        features = ""
    triple = llvm.get_process_triple() + system.TRIPLE_SUFFIX
    if triple.startswith(ARM):
        features = ",".join(filter(None, [features, *(f"+{f}" for f in system.arm_features())]))
    return triple, llvm.get_host_cpu_name(), features


def _host_has(*needs: str) -> bool:
    triple, _, features = host_cpu()
    architecture = triple.partition("-")[0].replace("arm64", "aarch64")
    return set(needs) <= {architecture, *(f[1:] for f in features.split(",") if "+" in f)}


def runs_natively(target: Target) -> bool:
    return _host_has(*target.needs) and (not target.has_amx or system.request_amx())


@functools.cache
def _best_instruction_set(wants_amx: bool) -> str:
    # On the CPUs that have AMX, `vdpbf16ps` multiplies half as fast as float32's FMA.
    return next(
        name
        for name, target in INSTRUCTION_SETS.items()
        if (wants_amx or not target.has_amx)
        and not (target is _AVX512_BF16 and _host_has("amx-bf16"))
        and runs_natively(target)
    )
