"""Measures rnnprims beside its peers. Prints tables, and writes them as JSON with a chart."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from perf import chart, report
from perf.options import Options
from perf.shapes import SUITE, random_shapes
from perf.timing import Disagreement, Schedule

# Each is a module with `measure(options)`: what it measures, and the shapes that it takes.
_MEASUREMENTS = {
    "inference": ("float32 inference against the fastest peer and the hardware", list(SUITE)),
    "startup": ("time to the first result, compilations, and scratch against T", ["sensor"]),
    "training": (
        "forward plus backward beside torch.nn, peak memory, and a whole model",
        [name for name, shape in SUITE.items() if shape.steps > 1],
    ),
    "short_calls": ("swapped and frozen PyTorch modules on a few steps and rows", []),
    "models": ("whole PyTorch models before and after swap_modules", []),
    "cells": ("the ready cells beside loops in PyTorch, and the cost of resets", []),
    "steps": ("scan beside the plain loop and torch.compile, and a new step's first call", []),
    "state_space": ("Mamba, linear attention and their models beside transformers", []),
    "jax_scan": ("a jitted training step through our scan and through lax.scan", []),
    "keras_layers": ("train_on_batch before and after swap_layers, on KERAS_BACKEND", []),
    "precision": ("int8, int16 and 16-bit weights: speed, error and size", list(SUITE)),
    "streaming": ("single steps, and user-defined cells", ["sensor", "forecast", "tagger"]),
    "export": ("exported networks from C: short calls beside long ones; needs cc", []),
    "session": (
        "whole ONNX models beside plain ONNX Runtime",
        [name for name, shape in SUITE.items() if shape.steps > 1],
    ),
    "ragged": ("a new shape at every call, and streams with idle rows", []),
    "loading": ("memory and time to load ONNX models, beside plain ONNX Runtime", []),
    "baseline": ("this checkout beside the one given with --against", list(SUITE)),
    "small": ("layers with H up to 50 beside the checkout given with --against", []),
    "robustness": (
        "scaling in T and N, denormals, and a busy machine",
        ["deepbench_device", "forecast", "text"],
    ),
}
_FULL = Schedule(rounds=9, turn_seconds=0.015, seconds_each=0.5)
_QUICK = Schedule(rounds=3, turn_seconds=0.005, seconds_each=0.1)


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    asked = parser.parse_args(arguments)
    shapes = [SUITE[name] for name in asked.shapes or _MEASUREMENTS[asked.measurement][1]]
    if asked.random:
        shapes = random_shapes(asked.random, asked.seed or 0)
    elif asked.seed is not None:
        parser.error("--seed: expected --random with it")
    schedule = _QUICK if asked.quick else _FULL
    if asked.rounds:
        schedule = Schedule(asked.rounds, schedule.turn_seconds)
    if (asked.measurement in ("baseline", "small")) != (asked.against is not None):
        parser.error("--against: expected it with baseline or small, and with no other measurement")
    if asked.measurement in ("jax_scan", "keras_layers") and "--threads" in arguments:
        parser.error("--threads: expected none, since these take all cores. Limit them by taskset")
    if asked.against and not (asked.against / "rnnprims").is_dir():
        parser.error(f"--against: expected a checkout of rnnprims, found {asked.against}")
    options = Options(shapes, sorted(set(asked.threads)), schedule, asked.against)
    try:
        results = import_module(f"perf.{asked.measurement}").measure(options)
    except Disagreement as disagreement:
        print(f"Outputs disagree, so the run stops. {disagreement}", file=sys.stderr)
        return 1

    print(results, end="\n\n")
    asked.output.mkdir(parents=True, exist_ok=True)
    path = asked.output / f"{asked.measurement}{'-random' * bool(asked.random)}.json"
    results.save(path, shlex.join(["python", "-m", "perf", *arguments]))
    print(f"Wrote {path}")
    if results.bars:
        chart.draw(results, path.with_suffix(".png"))
        print(f"Wrote {path.with_suffix('.png')}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m perf",
        description=__doc__,
        epilog="measurements:\n"
        + "\n".join(f"  {name:14}{about}" for name, (about, _) in _MEASUREMENTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("measurement", choices=_MEASUREMENTS, metavar="measurement", help="one of those below")
    either("--shapes", nargs="+", choices=SUITE, metavar="NAME", help=", ".join(SUITE))
    either("--random", type=_positive, metavar="COUNT", help="random shapes instead of the suite")
    add("--seed", type=int, help="of the random shapes (default: 0)")
    add(
        "--threads",
        nargs="+",
        type=_positive,
        default=[1, report.cores()],
        metavar="N",
        help="thread counts (default: one, and all cores)",
    )
    add("--rounds", type=_positive, metavar="N", help=f"default: {_FULL.rounds}, more if short")
    add("--against", type=Path, metavar="FOLDER", help="the other checkout, for baseline and small")
    add("--quick", action="store_true", help="fewer rounds of shorter turns")
    add(
        "--output",
        type=Path,
        default=report.ROOT / "perf" / "results",
        metavar="FOLDER",
        help="default: perf/results",
    )
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, found {text!r}")
    return int(text)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
