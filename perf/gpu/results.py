"""A run's results: gpu.json has every figure, gpu.txt the tables, and gpu.log each job's output."""

import json
import subprocess
from collections import Counter
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from perf import compare, report
from perf.gpu.runner import Record
from perf.report import Report, Row, Table, show

_PACKAGES = ("numpy", "numba", "numba-cuda", "cuda-bindings", "cuda-core", "torch")
_OURS = ("net", "module")
_GROUPS = {
    "T > 1 and N <= 32": lambda row: row["steps"] > 1 and row["batch"] <= 32,
    "all": compare.every,
}
_SHAPE = show(str, "shape", "precision", "kernel")
_TIMES = [f"{name}{how}" for name in (*_OURS, "cuDNN") for how in ("", " event")]
_RATIOS = [f"cuDNN / {name}" for name in _OURS]
_SPEED = _SHAPE | show(report.seconds, *_TIMES) | show(report.ratio, *_RATIOS)
_COLUMNS = {
    "Device": show(str, "name", "architecture", "SMs", "libnvvm"),
    "Forward": _SPEED,
    "Training": _SPEED,
    "Families": _SHAPE | show(report.seconds, "step", "block", "cluster", "grid"),
    "Constants": show(str, "constant", "measures") | show("{:.1f}".format, "value"),
    "Wrong results": show(str, "job", "pass", "precision", "what"),
}


class Results:
    """Each change is on disk at once. `earlier` is the gpu.json of a run that this one resumes."""

    def __init__(self, folder: Path, command: str, earlier: Path | None) -> None:
        document = json.loads(earlier.read_text()) if earlier else {"runs": [], "jobs": {}}
        self._folder, self._runs = folder, [*document["runs"], _describe_run(command)]
        self.records = {name: Record(**fields) for name, fields in document["jobs"].items()}
        folder.mkdir(parents=True, exist_ok=True)
        if not earlier:
            (folder / "gpu.log").write_text("")

    def add(self, records: dict[str, Record], log: str = "") -> None:
        self.records |= records
        with (self._folder / "gpu.log").open("a") as file:
            file.write(log)
        jobs = {name: asdict(record) for name, record in self.records.items()}
        self._replace("gpu.json", json.dumps({"runs": self._runs, "jobs": jobs}, indent=1))
        self._replace("gpu.txt", str(self))

    def _replace(self, name: str, text: str) -> None:
        (temporary := self._folder / f"{name}.tmp").write_text(text + "\n")
        temporary.replace(self._folder / name)

    def __str__(self) -> str:
        """The shortest tables come last, where a terminal keeps them."""
        rows = [row | {"job": name} for name, job in self.records.items() for row in job.rows]
        tables = [
            Table(title, columns, [row for row in rows if row["table"] == title])
            for title, columns in _COLUMNS.items()
        ]
        jobs = [
            {"job": name, "last line": record.summary[:120]} | vars(record)
            for name, record in self.records.items()
        ]
        # A test's last line has its count, and a sanitizer's its warnings.
        tests = [job for job in jobs if job["outcome"] == "passed" and not job["rows"]]
        faults = [job for job in jobs if job["outcome"] not in ("passed", "unfinished")]
        counts = Counter[str](record.outcome for record in self.records.values())
        tables += [
            Table("Tests that passed", show(str, "job", "last line"), tests),
            _summary(rows),
            Table("Faults", show(str, "job", "outcome", "last line"), faults),
            Table("Jobs", show(str, *counts), [dict(counts)]),
        ]
        return str(Report("", tables, []))


def _summary(rows: list[Row]) -> Table:
    lines = []
    for case in dict.fromkeys((row["table"], row.get("precision")) for row in rows):
        # `summary` groups by the count of threads, which means nothing here.
        alike = [r | {"threads": 1} for r in rows if (r["table"], r.get("precision")) == case]
        for name, key in zip(_OURS, _RATIOS, strict=True):
            label = {"pass": case[0], "precision": case[1], "through": name}
            lines += [label | line for line in compare.summary("", alike, _GROUPS, key).rows]
    columns = show(str, "pass", "precision", "through", "shapes", "count")
    columns |= show(report.ratio, "geometric mean", "worst") | show(str, "worst shape")
    return Table("cuDNN's wall time over ours", columns, lines)


def _describe_run(command: str) -> dict[str, Any]:
    """A copy of the tree may have no git, and a missing package is for the probe to report."""
    describe = "git describe --always --dirty"
    git = subprocess.run(describe, shell=True, cwd=report.ROOT, text=True, capture_output=True)
    return {
        "command": command,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": git.stdout.strip(),
        "hardware": report.hardware(),
        "versions": {p: d.version for p in _PACKAGES for d in metadata.distributions(name=p)},
    }
