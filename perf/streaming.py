"""One frame at a time, and cells that a user wrote."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import ModuleType

import numpy as np

from perf import compare, ours, peers, report
from perf.options import Options, progress
from perf.problem import Problem, draw
from perf.report import Report, Row, Table, show
from perf.shapes import SUITE, Shape
from perf.timing import Contender, check_agreement
from perf.user_cells import UserLstm

_STEP = SUITE["vad_step"]
# Its arithmetic is next to nothing, so its time bounds the overhead of a step from above.
_SMALLEST = replace(_STEP, name="smallest", input_size=1, hidden_size=1)
_CHECKED_STEPS = 5


def measure(options: Options) -> Report:
    present, missing = peers.load(peers.ONNX_RUNTIME, peers.PYTORCH)
    steps, lstms, ligrus = [], [], []
    for shape in (_STEP, _SMALLEST):
        for call in ("step", "step, out="):
            enter = partial(_streams, present, "out=" in call)
            steps += _race(replace(shape, name=f"{shape.name}: {call}"), options, enter)
    for shape in progress(options.shapes, "user-defined cells"):
        lstms += _race(replace(shape, name=f"{shape.name}: LSTM", cell="lstm"), options, _lstms)
        if peers.PYTORCH in present:
            from perf import ligru

            sizes = shape.steps, shape.batch, shape.input_size, shape.hidden_size
            layer = Shape(f"{shape.name}: LiGRU", "ligru", 1, *sizes)
            ligrus += _race(layer, options, ligru.contenders)

    def table(title: str, rival: str, rows: list[Row]) -> Table:
        for row in rows:
            compare.rate(row, ours.NAME, [rival])
        times = show(report.seconds, ours.NAME, rival) | show(report.ratio, "ratio")
        columns = show(str, "shape", "sizes", "threads") | times
        return Table(title, columns, compare.by_threads(rows))

    tables = [
        table("A stream's step; the smallest bounds the overhead", peers.ONNX_RUNTIME, steps),
        table("A user-defined LSTM beside the built-in one", "built-in", lstms),
        table("Forward plus backward of a LiGRU beside a PyTorch loop", peers.PYTORCH, ligrus),
    ]
    bars = compare.bars(steps + lstms + ligrus)
    return Report("Speed of streams and user-defined cells", tables, bars, missing, has_mean=False)


def _race(
    shape: Shape, options: Options, enter: Callable[[Problem, int], dict[str, Contender]]
) -> list[Row]:
    return compare.race_rows(shape, options, partial(enter, draw(shape)))


def _streams(
    present: Mapping[str, ModuleType], in_place: bool, problem: Problem, threads: int
) -> dict[str, Contender]:
    net, frame = ours.network(problem), problem.x[0]
    expected, _ = net(np.repeat(problem.x, _CHECKED_STEPS, axis=0))
    stream, out = net.stream(batch=len(frame)), np.empty_like(expected[0])
    step = (lambda: stream.step(frame, out=out)) if in_place else partial(stream.step, frame)
    field = {ours.NAME: Contender(step, lambda y: [y], partial(ours.setting, threads))}
    if peers.ONNX_RUNTIME in present:
        field[peers.ONNX_RUNTIME] = present[peers.ONNX_RUNTIME].stream(problem, threads, in_place)
    for name, contender in field.items():
        found = [contender.outputs()[0] for _ in expected]
        check_agreement(f"{problem.shape.name}, {name} against one call", found, expected)
    return field


def _lstms(problem: Problem, threads: int) -> dict[str, Contender]:
    shape = problem.shape
    user, built_in = (
        ours.inference(net, problem, threads)
        for net in (ours.network(problem, UserLstm()), ours.network(problem))
    )
    check_agreement(f"{shape.name}, against the built-in", user.outputs(), built_in.outputs())
    return {ours.NAME: user, "built-in": built_in}
