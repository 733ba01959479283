"""One shape: each contender is checked against PyTorch in float64, and then timed."""

import statistics
import sys
from collections import Counter
from collections.abc import Callable, Iterator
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
from rnnprims.cuda.runtime.driver import Device

SCHEDULE = Schedule(rounds=5, turn_seconds=0.02)
EVENT_SAMPLES = 15

# Each pass's contenders, those that give its expected results, and its precisions.
_PASSES = {
    "Forward": (contenders.forward, contenders.forward, list(PRECISIONS)),
    "Training": (contenders.training, contenders.training, list(PRECISIONS)),
    "Families": (contenders.families, contenders.forward, ["float32"]),
}
_FAMILY_OF = {
    "recurrent_step": "step",
    "recurrence_on_one_block": "block",
    "recurrence_on_a_grid": "grid",
}


def measure(shape: Shape, timed: bool) -> None:
    """Emits a row for each pass and precision. If any result is wrong, exits with an error after
    the last row. A contender whose results are wrong is not timed."""
    if not torch.get_device_module(contenders.DEVICE).is_available():
        sys.exit(f"torch: expected a build that can use the GPU, found {torch.__version__}")
    problem, wrong, raced = draw(shape), 0, []
    for prop_kind in ("forward_inference", "forward_training", "backward"):
        print(contenders.descriptor(problem, torch.float32, prop_kind))
    for title, (enter, oracle, precisions) in _PASSES.items():
        expected = oracle(problem, torch.float64)[CUDNN].outputs()
        for name in precisions:
            precision, case = PRECISIONS[name], {"shape": shape.name, "precision": name}
            tolerance = precision.gradient_tolerance if title == "Training" else precision.tolerance
            with precision.setting():
                field = enter(problem, precision.dtype)
                row, faults = _check(field, expected, tolerance)
                for fault in faults.values():
                    emit("Wrong results", case | {"pass": title, "what": fault})
                wrong += len(faults)
                field = {name: c for name, c in field.items() if name not in faults}
                row = case | {"sizes": str(shape), "steps": shape.steps, "batch": shape.batch} | row
                if timed and field:
                    emit(title, row | _times(field))
                    raced.append((case | {"pass": title}, precision, field))
                else:
                    emit("Checks", row | {"pass": title})
    # Last, since the profiler slows all later launches of its process.
    for case, precision, field in raced:
        with precision.setting():
            emit("Profiles", case | {name: _profile(c) for name, c in field.items()})
    if wrong:
        sys.exit(f"{wrong} wrong result(s)")


@contextmanager
def _counting_launches() -> Iterator[Counter[str]]:
    """Counts our launches by kernel. The conf's choice may have given way to the self-check."""
    counts: Counter[str] = Counter()
    launch = Device.launch

    def counted(device: Device, kernel: Any, *arguments: Any) -> None:
        counts[kernel.name] += 1
        launch(device, kernel, *arguments)

    with mock.patch.object(Device, "launch", counted):
        yield counts


def _check(
    field: Field, expected: list[np.ndarray], tolerance: float
) -> tuple[Row, dict[str, str]]:
    """What each contender launches and its worst error, and a message for each that is wrong."""
    errors, launches, faults = {}, {}, {}
    for name, contender in field.items():
        contender.outputs()  # compiles, packs weights and runs the self-check
        with _counting_launches() as launches[name]:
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


def _times(field: Field) -> Row:
    rounds = race({name: replace(c, call=_waiting(c.call)) for name, c in field.items()}, SCHEDULE)
    wall = medians(rounds)
    events = {f"{name} event": _event_seconds(contender) for name, contender in field.items()}
    rated = [name for name in wall if name != CUDNN and CUDNN in wall]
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
