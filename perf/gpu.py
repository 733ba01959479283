"""On a GPU: runs the parity tests, and then times the suite beside cuDNN. Writes JSON.

    python -m perf.gpu

cuDNN runs through torch.nn, with TF32 off, so both sides compute in float32. Input is on the GPU
beforehand, and each timed call ends by waiting for its results.
"""

import argparse
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

import rnnprims as rp
import rnnprims.torch
from perf import backward, compare, ours, report
from perf.options import Options, progress
from perf.peers import pytorch
from perf.problem import Problem, draw
from perf.report import Report, Row, Table, show
from perf.shapes import SUITE
from perf.timing import FLOAT32_TOLERANCE, Contender, Disagreement, Schedule, check_agreement

CUDNN = "cuDNN"
_SCHEDULE = Schedule(rounds=5, turn_seconds=0.02, seconds_each=0.3)
# Most of the tests' time goes to compiling, so they run in several processes.
_SHARDS = [
    (f"test_{name}.py", selection)
    for name in ("parity", "gold_cases")
    for selection in ("grid", "block and not grid", "not block and not grid")
] + [("test_device_arrays.py", "")]
_TEST_SECONDS = 270
_GROUPS = {
    "T > 1 and N <= 32": lambda row: row["steps"] > 1 and row["batch"] <= 32,
    "all": compare.every,
}


def run_tests(shards: Sequence[tuple[str, str]], seconds: float) -> list[Row]:
    deadline = time.monotonic() + seconds

    def run(file: str, selection: str) -> Row:
        command = [sys.executable, "-m", "pytest", "-q", f"tests/cuda/{file}", "-k", selection]
        row = {"file": file, "selection": selection}
        try:
            left = max(deadline - time.monotonic(), 0)
            done = subprocess.run(command, cwd=report.ROOT, capture_output=True, timeout=left)
        except subprocess.TimeoutExpired:
            return row | {"passed": False, "summary": "out of time"}
        output = (done.stderr + done.stdout).decode().strip()
        if done.returncode:
            print(output, file=sys.stderr)
        return row | {"passed": not done.returncode, "summary": output.rpartition("\n")[2]}

    with ThreadPoolExecutor(report.cores()) as pool:
        return list(pool.map(run, *zip(*shards, strict=True)))


def _waiting(call: Callable[[], Any], device: torch.device) -> Contender:
    def call_and_wait() -> Any:
        result = call()
        torch.get_device_module(device).synchronize()
        return result

    return Contender(call_and_wait, _arrays)


def _arrays(tree: Any) -> list[np.ndarray]:
    if isinstance(tree, tuple) and not isinstance(tree, PackedSequence):
        return [array for branch in tree for array in _arrays(branch)]
    return [torch.as_tensor(pytorch.values(tree)).numpy(force=True)]


def _forward(problem: Problem, device: torch.device) -> dict[str, Contender]:
    """Both hold their weights ready. Ragged rows come packed, and sorted by length."""
    if problem.lengths is not None:
        problem = replace(problem, lengths=problem.shape.lengths)
    x = pytorch.inputs(problem).to(device)
    sizes = None
    if isinstance(x, PackedSequence):
        x, sizes = PackedSequence(x.data, x.batch_sizes), x.batch_sizes.numpy()
    states = [torch.from_numpy(state).to(device) for state in problem.states]
    state = states[0] if len(states) == 1 else tuple(states) or None
    net = ours.network(problem).to(device.type)
    module = pytorch.build(problem, torch.nn).to(device).eval()
    calls = {
        ours.NAME: partial(net, pytorch.values(x), state, batch_sizes=sizes),
        CUDNN: partial(module, x, state),
    }
    return {
        name: replace(_waiting(call, device), setting=torch.inference_mode)
        for name, call in calls.items()
    }


def _training(problem: Problem, device: torch.device) -> dict[str, Contender]:
    """Forward and backward through each library's module. Ours packs its weights on each call."""
    x = pytorch.inputs(problem).to(device)
    values = pytorch.values(x).requires_grad_()
    width = problem.shape.directions * problem.shape.hidden_size
    dy = torch.randn(*values.shape[:-1], width, generator=torch.Generator().manual_seed(0))

    def call(module: torch.nn.Module, leaves: list[torch.Tensor], dy: torch.Tensor) -> Any:
        y = pytorch.values(module(x)[0])
        return y, *torch.autograd.grad(y, leaves, dy)

    field = {}
    for name, library in ((ours.NAME, rnnprims.torch), (CUDNN, torch.nn)):
        module = pytorch.build(problem, library).to(device)
        leaves = [values, *(parameter for _, parameter in sorted(module.named_parameters()))]
        field[name] = _waiting(partial(call, module, leaves, dy.to(device)), device)
    return field


def measure(options: Options, device: torch.device) -> list[Table]:
    tables = []
    columns = show(str, "shape", "sizes") | show(report.seconds, ours.NAME, CUDNN)
    for title, enter, tolerance in (
        ("Forward", _forward, FLOAT32_TOLERANCE),
        ("Forward plus backward", _training, backward.GRADIENT_TOLERANCE),
    ):
        rows = []
        for shape in progress(options.shapes, title):
            field = enter(draw(shape), device)
            found, expected = (field[name].outputs() for name in (ours.NAME, CUDNN))
            check_agreement(f"{title}, {shape.name}", found, expected, tolerance)
            (row,) = compare.race_rows(shape, options, {1: field}.__getitem__)
            compare.rate(row, ours.NAME, [CUDNN])
            rows.append(row | {"steps": shape.steps})
        tables.append(Table(title, columns | show(report.ratio, "ratio"), rows))
        tables.append(compare.summary(f"{title}, against cuDNN", rows, _GROUPS))
    return tables


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m perf.gpu", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--shapes", nargs="+", choices=SUITE, default=list(SUITE), metavar="NAME")
    add("--no-tests", action="store_true", help="only time the suite")
    add("--output", type=Path, default=report.ROOT / "perf" / "results", metavar="FOLDER")
    asked = parser.parse_args(arguments)
    try:
        rp.RNN(1, 1, engine="cuda")
    except RuntimeError as error:
        parser.exit(1, f"{error}\n")
    if not (torch.cuda.is_available() and torch.backends.cudnn.is_available()):
        parser.exit(1, "torch: expected a build with CUDA and cuDNN\n")
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False

    machine = {"gpu": torch.cuda.get_device_name(), "cuda": torch.version.cuda, "tf32": False}
    machine["cudnn"] = torch.backends.cudnn.version()
    tests = [] if asked.no_tests else run_tests(_SHARDS, _TEST_SECONDS)
    tables = [
        Table("Device", show(str, *machine), [machine]),
        Table("Parity tests", show(str, "file", "selection", "summary"), tests),
    ]
    passed = all(row["passed"] for row in tests)
    try:
        options = Options([SUITE[name] for name in asked.shapes], [1], _SCHEDULE)
        tables += measure(options, torch.device("cuda"))
    except Disagreement as disagreement:
        passed = False
        tables.append(Table("Disagreement", show(str, "what"), [{"what": str(disagreement)}]))

    results = Report("Speed of rnnprims over cuDNN", tables, [])
    asked.output.mkdir(parents=True, exist_ok=True)
    results.save(asked.output / "gpu.json", shlex.join(["python", "-m", "perf.gpu", *arguments]))
    print(f"{results}\n\nWrote {asked.output / 'gpu.json'}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
