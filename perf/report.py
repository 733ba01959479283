"""A measurement's results, as tables for the terminal and as JSON."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

import rnnprims

Row = dict[str, Any]
Columns = dict[str, Callable[[Any], str]]  # the keys of a row that are printed, and how

ROOT = Path(__file__).parent.parent
_PACKAGES = ("numba", "llvmlite", "numpy", "onnxruntime", "openvino", "torch")
_FEATURES = ("avx2", "fma", "avxvnni", "avx512f", "avx512vnni", "avx512bf16", "neon", "dotprod")


def seconds(value: float) -> str:
    scale, unit = (1e6, "us") if value < 1e-3 else (1e3, "ms") if value < 1 else (1, "s")
    return f"{value * scale:#.3g}".rstrip(".") + f" {unit}"


def size(value: float) -> str:
    return f"{value / 1e3:.1f} kB" if value < 1e6 else f"{value / 1e6:.1f} MB"


def ratio(value: float) -> str:
    return f"{value:.2f}x"


def share(value: float) -> str:
    return f"{value:.0%}"


def error(value: float) -> str:
    return f"{value:.2%}"


def fine_error(value: float) -> str:
    return f"{value:.3%}"


def giga(value: float) -> str:
    return f"{value / 1e9:.0f} G"


def thread_count(threads: int) -> str:
    return f"{threads} thread" + "s" * (threads > 1)


def show(how: Callable[[Any], str], *keys: str) -> Columns:
    return dict.fromkeys(keys, how)


@dataclass
class Table:
    """The JSON holds every key of the rows, printed or not, in seconds and bytes."""

    title: str
    columns: Columns
    rows: list[Row]

    def __str__(self) -> str:
        columns = []
        for key, how in self.columns.items():
            if values := [row[key] for row in self.rows if key in row]:
                cells = [key, *(how(row[key]) if key in row else "-" for row in self.rows)]
                pad = str.ljust if isinstance(values[0], str) else str.rjust
                columns.append([pad(cell, max(map(len, cells))) for cell in cells])
        lines = ("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))
        return "\n".join([self.title, *lines])


@dataclass(frozen=True)
class Bar:
    """One ratio for the chart; above 1, rnnprims is ahead of `rival`."""

    panel: str
    name: str
    detail: str
    ratio: float
    rival: str


@dataclass
class Report:
    title: str
    tables: list[Table]
    bars: list[Bar]
    missing: list[str] = field(default_factory=list)
    has_mean: bool = True  # whether the bars of a panel are alike enough to be averaged

    def __str__(self) -> str:
        missing = [f"{name}: missing (not installed)" for name in self.missing]
        return "\n\n".join([*(str(table) for table in self.tables if table.rows), *missing])

    def save(self, path: Path, command: str) -> None:
        document = {
            "command": command,
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "hardware": hardware(),
            "versions": versions(),
            "missing": self.missing,
            "tables": {table.title: table.rows for table in self.tables},
        }
        path.write_text(json.dumps(document, indent=1) + "\n")


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def hardware() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    features = llvm.get_host_cpu_features()
    caches = sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    return {
        "cpu": next(models, platform.machine()),
        "microarchitecture": llvm.get_host_cpu_name(),
        "features": [name for name in _FEATURES if features.get(name)],
        "cores": cores(),
        "caches": [cache.read_text().strip() for cache in caches],
        "system": platform.platform(),
    }


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "rnnprims": rnnprims.__version__}
    for package in _PACKAGES:
        for distribution in metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    # oneDNN is no Python package. It is listed only by a measurement that has looked for it.
    if (finder := sys.modules.get("perf.peers.one_dnn.library")) and (onednn := finder.find()):
        found["onednn"] = onednn.version
    if (ROOT / ".git").exists():
        describe = ["git", "--no-optional-locks", "rev-parse", "--short", "HEAD"]
        found["commit"] = subprocess.check_output(describe, cwd=ROOT, text=True).strip()
    return found
