"""ONNX Runtime's CPU provider, with its workers left to spin as they do by default."""

import logging
import tempfile
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import onnxruntime

from perf.peers import Unsupported, onnx_graph
from perf.problem import Problem
from perf.timing import Contender


def inference(problem: Problem, threads: int) -> list[Contender]:
    model, feed = onnx_graph.build(problem)
    return _forms(problem, model.SerializeToString(), feed, threads)


def int8(problem: Problem, threads: int, reduce_range: bool) -> list[Contender]:
    """The dynamically quantized LSTM. With `reduce_range` its weights have 7 bits."""
    from onnxruntime.quantization import quantize_dynamic

    if problem.shape.cell != "lstm":
        raise Unsupported("its only int8 cell is the LSTM")
    model, feed = onnx_graph.build(problem)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        logging.disable(logging.WARNING)  # it advises a step that this graph does not need
        try:
            quantize_dynamic(model, path, per_channel=True, reduce_range=reduce_range)
        finally:
            logging.disable(logging.NOTSET)
        quantized = path.read_bytes()
    if b"DynamicQuantizeLSTM" not in quantized:
        raise RuntimeError(f"{problem.shape.name}: ONNX Runtime left the network in float32")
    return _forms(problem, quantized, feed, threads)


def stream(problem: Problem, threads: int, in_place: bool) -> Contender:
    """Steps of one layer from a zero state, with `problem.x` as every frame. Gives h as (N, H).

    Two I/O bindings pass the states back and forth, which beats `session.run`.
    """
    model, feed = onnx_graph.build(problem)
    session, (_, *finals) = _session(model.SerializeToString(), threads)  # y is the final h
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy
    x, *initials = feed
    states = [[np.zeros_like(feed[name]) for name in initials] for _ in range(2)]
    bindings = []
    for old, new in (states, states[::-1]):
        binding = session.io_binding()
        binding.bind_cpu_input(x, feed[x])
        for initial, final, source, target in zip(initials, finals, old, new, strict=True):
            binding.bind_cpu_input(initial, source)
            binding.bind_ortvalue_output(final, wrap(target))
        bindings.append((binding, new[0][0]))
    turns = cycle(bindings)

    def step() -> np.ndarray:
        binding, h = next(turns)
        session.run_with_iobinding(binding)
        return h if in_place else h.copy()

    return Contender(step, lambda h: [h])


def _forms(
    problem: Problem, model: bytes, feed: dict[str, np.ndarray], threads: int
) -> list[Contender]:
    """A plain run, and one that binds its inputs once and copies its outputs to fresh arrays."""
    session, names = _session(model, threads)
    read = partial(onnx_graph.read, problem.shape)
    plain = Contender(partial(session.run, names, feed, onnxruntime.RunOptions()), read, form="run")
    if problem.shape.flops > 1e8:  # binding saves microseconds, which the copy would outweigh
        return [plain]
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    for name in names:
        binding.bind_output(name)

    def bound() -> list[np.ndarray]:
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    return [plain, Contender(bound, read, form="I/O binding")]


def _session(model: bytes, threads: int) -> tuple[onnxruntime.InferenceSession, list[str]]:
    """A session and the names of its outputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return session, [output.name for output in session.get_outputs()]
