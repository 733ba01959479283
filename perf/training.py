"""Training through rnnprims.torch beside torch.nn: the layer, its memory, and a whole model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module

import torch

import rnnprims as rp
from perf import backward, compare, memory, ours, report
from perf.options import Options, progress
from perf.peers import PYTORCH, pytorch
from perf.problem import Problem, draw
from perf.report import Report, Row, Table, show
from perf.shapes import Shape
from perf.timing import Contender, fastest_form

_LIBRARIES = {ours.NAME: "rnnprims.torch", PYTORCH: "torch.nn"}
_AUTOCAST_TOLERANCE = 0.05  # tells two roundings to bfloat16 from two networks
_VOCABULARY = 256
_MODELS = (
    Shape("lstm_model", "lstm", 2, 64, 32, 64, 256),
    Shape("gru_model", "gru", 2, 64, 32, 64, 256),
)

# From a library's name, a problem, a thread count, and whether PyTorch may use oneDNN.
_Job = Callable[[str, Problem, int, bool], Contender]


def measure(options: Options) -> Report:
    layers, mixed, models, peaks = [], [], [], []
    for shape in progress(options.shapes, "training"):
        rows = _race(_layer, shape, options)
        layers += rows
        if shape.batch >= 16 and _has_bf16_products():
            mixed += _race(_layer_under_autocast, shape, options, _AUTOCAST_TOLERANCE)
        if memory.AVAILABLE:
            peaks.append(_peak_memory(shape, rows[-1]))
    for shape in progress(_MODELS, "whole models"):
        models += _race(_model, shape, options)

    layers = compare.by_threads(layers)
    key, ratio = show(str, "shape", "threads"), show(report.ratio, "ratio")
    times = key | show(report.seconds, *_LIBRARIES) | ratio
    sizes = key | show(report.size, *_LIBRARIES) | ratio
    groups = {
        "LSTM": lambda row: row["cell"] == "lstm",
        "GRU and RNN": lambda row: row["cell"] != "lstm",
    }
    tables = [
        Table("Forward plus backward", times, layers),
        compare.summary("Against torch.nn", layers, groups),
        Table("Forward plus backward under bfloat16 autocast", times, compare.by_threads(mixed)),
        compare.summary("Against torch.nn under autocast", mixed, groups),
        Table("Peak memory beyond weights and input", sizes, peaks),
        Table("An optimiser step of a whole model", times | show(str, "sizes"), models),
    ]
    title = "Forward plus backward: speed of rnnprims.torch over torch.nn"
    return Report(title, tables, compare.bars(layers))


def _has_bf16_products() -> bool:
    return rp.PrimitiveDesc(rp.RnnDesc(rp.cells.Lstm(), 1, 1, fpmath="bf16")).conf.has_bf16_products


def _race(
    job: _Job, shape: Shape, options: Options, tolerance: float = backward.GRADIENT_TOLERANCE
) -> list[Row]:
    problem = draw(shape)

    def enter(threads: int) -> dict[str, Contender]:
        mine = job(ours.NAME, problem, threads, True)
        forms = [
            replace(job(PYTORCH, problem, threads, onednn), form=form)
            for form, onednn in pytorch.backends(shape).items()
        ]
        label = f"{shape.name}, {ours.NAME} against {PYTORCH}"
        theirs = fastest_form(label, forms, mine.outputs(), tolerance)
        return {ours.NAME: mine, PYTORCH: theirs}

    rows = compare.race_rows(shape, options, enter)
    for row in rows:
        compare.rate(row, ours.NAME, [PYTORCH])
    return rows


def _layer(library: str, problem: Problem, threads: int, onednn: bool) -> Contender:
    module = pytorch.build(problem, import_module(_LIBRARIES[library]))
    return backward.contender(module, problem, threads, onednn)


def _layer_under_autocast(library: str, problem: Problem, threads: int, onednn: bool) -> Contender:
    module = pytorch.build(problem, import_module(_LIBRARIES[library]))
    module.forward = torch.autocast("cpu", torch.bfloat16)(module.forward)
    return backward.contender(module, problem, threads, onednn)


def _model(library: str, problem: Problem, threads: int, onednn: bool) -> Contender:
    """Embedding, recurrent layers, linear layer, loss and Adam. Gives the loss and gradients."""
    shape = problem.shape
    recurrent = pytorch.build(problem, import_module(_LIBRARIES[library]))
    torch.manual_seed(0)
    embedding = torch.nn.Embedding(_VOCABULARY, shape.input_size)
    linear = torch.nn.Linear(shape.hidden_size, _VOCABULARY)
    tokens = torch.randint(_VOCABULARY, (shape.steps + 1, shape.batch))
    named = torch.nn.ModuleList([embedding, recurrent, linear]).named_parameters()
    parameters = [parameter for _, parameter in sorted(named)]
    # At this rate the one batch is not learnt by heart, which would make gradients denormal.
    optimiser = torch.optim.Adam(parameters, lr=1e-5, fused=True)

    def step() -> torch.Tensor:
        optimiser.zero_grad()
        logits = linear(recurrent(embedding(tokens[:-1]))[0])
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1:].flatten())
        loss.backward()
        optimiser.step()
        return loss

    return Contender(
        step,
        lambda loss: backward.arrays([loss, *(parameter.grad for parameter in parameters)]),
        partial(backward.setting, threads, onednn),
    )


def _peak_memory(shape: Shape, timed: Row) -> Row:
    """Of each library as it was timed in that row."""
    threads, onednn = timed["threads"], pytorch.backends(shape)[timed["forms"][PYTORCH]]
    peaks = {
        library: memory.peak_growth(
            partial(_drawn_layer, library, threads, onednn), shape, [__name__, *_LIBRARIES.values()]
        )
        for library in _LIBRARIES
    }
    ratio = peaks[PYTORCH] / max(peaks[ours.NAME], memory.RESOLUTION)
    return {"shape": shape.name, "threads": threads, **peaks, "ratio": ratio}


def _drawn_layer(library: str, threads: int, onednn: bool, shape: Shape) -> Contender:
    return _layer(library, draw(shape), threads, onednn)
