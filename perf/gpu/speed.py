"""One shape: each contender is checked against PyTorch in float64, and then timed."""

import re
import statistics
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch

from perf.gpu import contenders
from perf.gpu.contenders import CUDNN, PRECISIONS, Field
from perf.gpu.runner import emit
from perf.problem import draw
from perf.report import Row
from perf.shapes import Shape
from perf.timing import (
    Contender,
    Disagreement,
    Schedule,
    check_agreement,
    medians,
    race,
    relative_error,
)
from rnnprims.cuda.runtime import driver

SCHEDULE = Schedule(rounds=5, turn_seconds=0.02)
EVENT_SAMPLES = 15

# Each pass's contenders, those that give its expected results, and its precisions.
_PASSES = {
    "Forward": (contenders.forward, contenders.forward, list(PRECISIONS)),
    "Training": (contenders.training, contenders.training, list(PRECISIONS)),
    "Families": (contenders.families, contenders.forward, ["default", "float32"]),
}
_SELF_CHECK = "the (persistent|tensor-core)"  # starts the warning that a kernel has failed it
_FAMILY_OF = {
    "recurrent_step": "step",
    "recurrent_step_gemm": "step GEMM",
    "recurrence_on_one_block": "block",
    "recurrence_on_a_cluster": "cluster",
    "recurrence_on_a_grid": "grid",
}


def measure(shape: Shape, timed: bool) -> None:
    """Emits a row for each pass and precision. If a result is wrong, exits with an error after
    the last row."""
    about = {"sizes": str(shape), "steps": shape.steps, "batch": shape.batch}
    about["cuDNN version"] = contenders.cudnn_version()
    problem, wrong, raced = draw(shape), 0, []
    for prop_kind in ("forward_inference", "forward_training", "backward"):
        print(contenders.descriptor(problem, prop_kind))
    for title, (enter, oracle, precisions) in _PASSES.items():
        expected = oracle(problem, torch.float64)[CUDNN].outputs()
        for label in precisions:
            precision = PRECISIONS[label]
            case = {"shape": shape.name, "pass": title, "precision": label}
            tolerance = precision.gradient_tolerance if title == "Training" else precision.tolerance
            with precision.setting():
                field = enter(problem, precision.dtype)
                row, faults = _check(field, expected, tolerance)
                for fault in faults.values():
                    emit("Wrong results", case | {"what": fault})
                wrong += len(faults)
                if timed:
                    row |= _times(field, right=field.keys() - faults.keys())
                    raced.append((case, precision, field))
                emit(title if timed else "Checks", case | about | row)
    # Last, since the profiler may slow all later launches of its process.
    for case, precision, field in raced:
        with precision.setting():
            emit("Profiles", case | {name: _profile(c) for name, c in field.items()})
    if wrong:
        sys.exit(f"{wrong} wrong result(s)")


@contextmanager
def _counting_launches() -> Iterator[Counter[str]]:
    counts: Counter[str] = Counter()
    kind = type(driver.current_device())
    launch = kind.launch

    def counted(device: driver.Device, kernel: Any, *arguments: Any) -> None:
        counts[kernel.name] += 1
        launch(device, kernel, *arguments)

    with mock.patch.object(kind, "launch", counted):
        yield counts


@contextmanager
def poisoning_new_tensors() -> Iterator[None]:
    """In this mode `torch.empty` gives NaN. Otherwise it may give the memory of the previous
    contender's results, and a kernel that wrote nothing would pass."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def _check(
    field: Field, expected: list[np.ndarray], tolerance: float
) -> tuple[Row, dict[str, str]]:
    """What each contender launches and its worst error, and a message for each that is wrong."""
    errors, launches, faults = {}, {}, {}
    for name, contender in field.items():
        with warnings.catch_warnings(record=True) as warned:
            warnings.filterwarnings("always", _SELF_CHECK)
            contender.outputs()  # compiles, packs weights and runs the self-check
        for warning in warned:
            print(message := f"{name}: {warning.message}")
            if re.match(_SELF_CHECK, str(warning.message)):
                faults[name] = message
        with _counting_launches() as launches[name], poisoning_new_tensors():
            found = contender.outputs()
        try:
            check_agreement(name, found, expected, tolerance)
            errors[name] = max(map(relative_error, found, expected))
        except Disagreement as disagreement:
            faults[name] = str(disagreement)
    ran = [_FAMILY_OF[k] for counts in launches.values() for k in counts if k in _FAMILY_OF]
    return {"kernel": "+".join(dict.fromkeys(ran)), "errors": errors, "launches": launches}, faults


def _waiting(call: Callable[[], Any]) -> Callable[[], None]:
    synchronize = torch.get_device_module(contenders.DEVICE).synchronize

    def call_and_wait() -> None:
        call()
        synchronize()

    return call_and_wait


def _event_seconds(contender: Contender) -> float:
    """The median time between events around one call on an idle GPU. It includes the gaps in which
    the GPU waits for the host's next launch."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    samples = []
    with contender.setting():
        for _ in range(EVENT_SAMPLES):
            start.record()
            contender.call()
            stop.record()
            stop.synchronize()
            samples.append(start.elapsed_time(stop) / 1e3)
    return statistics.median(samples)


def _times(field: Field, right: Set[str]) -> Row:
    """All are timed, but only those whose results are `right` get a ratio."""
    rounds = race({name: replace(c, call=_waiting(c.call)) for name, c in field.items()}, SCHEDULE)
    wall = medians(rounds)
    events = {f"{name} event": _event_seconds(contender) for name, contender in field.items()}
    rated = [name for name in wall if name != CUDNN and {name, CUDNN} <= right]
    ratios = {f"{CUDNN} / {name}": wall[CUDNN] / wall[name] for name in rated}
    return wall | events | ratios | {"rounds": rounds}


def _profile(contender: Contender) -> list[Row]:
    """The kernels of one call as CUPTI sees them, cuDNN's included, with their time on the GPU."""
    with contender.setting(), torch.profiler.profile() as profile:
        _waiting(contender.call)()
    return [
        {"kernel": event.key[:200], "count": event.count, "seconds": event.device_time_total / 1e6}
        for event in profile.key_averages()
        if event.device_type == torch.profiler.DeviceType.CUDA
    ]
