"""Exported networks from C: short calls beside a long sequence, and the size of the object."""

import subprocess
import tempfile
from pathlib import Path

import rnnprims as rp
from perf import report
from perf.options import Options, progress
from perf.report import Report, Row, Table, show
from perf.shapes import Shape
from perf.timing import Disagreement

_LENGTHS = {"long": 4096, "1": 1, "4": 4, "16": 16, "64": 64}  # of a call, in samples
_SIZES = (1, 8), (1, 12), (1, 16), (5, 21), (1, 24), (1, 32), (1, 40), (40, 40)  # C and H


def measure(options: Options) -> Report:
    shapes = [Shape(f"C={c} H={h}", "lstm", 1, _LENGTHS["long"], 1, c, h) for c, h in _SIZES]
    with tempfile.TemporaryDirectory() as folder:
        rounds = 10 * options.schedule.rounds
        rows = [_row(shape, Path(folder), rounds) for shape in progress(shapes, "export")]
    columns = show(str, "LSTM") | show(report.seconds, "long", "1")
    columns |= show(report.ratio, *(f"{name} over long" for name in _LENGTHS))
    columns |= show(report.size, "object less weights")
    title = "Time of a sample, by the samples in a call"
    return Report("Exported networks", [Table(title, columns, rows)], [])


def _row(shape: Shape, folder: Path, rounds: int) -> Row:
    net = rp.LSTM(shape.input_size, shape.hidden_size, seed=0)
    net.export(folder, "net")
    sources, program = [Path(__file__).with_suffix(".c"), folder / "net.o"], folder / "program"
    subprocess.run(["cc", "-O2", "-I", folder, *sources, "-o", program], check=True)
    arguments = map(str, (rounds, *_LENGTHS.values()))
    done = subprocess.run([program, *arguments], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise Disagreement(f"{shape.name}: the C program ended with status {done.returncode}")
    times = dict(zip(_LENGTHS, (1e-9 * float(word) for word in done.stdout.split()), strict=True))
    ratios = {f"{name} over long": times[name] / times["long"] for name in [*times][1:]}
    extra = (folder / "net.o").stat().st_size - net.packed_size
    return {"LSTM": shape.name, **times, **ratios, "object less weights": extra}
