"""Mamba, Mamba-2 and the gated delta rule beside the fastest CPU code that transformers has for
each, as layers and as whole models; and a user's rule through `scan`, beside its loop.

The sizes are those of mamba-130m, mamba2-130m and Qwen3.5-0.8B, at a batch of 1.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
import transformers
from onnx import TensorProto, helper
from transformers.models.mamba import modeling_mamba
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_5 import modeling_qwen3_5

from perf import backward, compare, report
from perf.options import Options, progress
from perf.report import Report, Table, show
from perf.shapes import Shape
from perf.timing import Contender, check_agreement, fastest_form
from perf.users_steps import plain_loop
from rnnprims.onnx import InferenceSession
from rnnprims.torch import linear_attention, scan, selective_scan, swap_modules

_OURS, _THEIRS, _RUNTIME, _SESSION = "rnnprims", "rival", "ONNX Runtime", "our session"
_JOBS = {"reading": 512, "training": 256, "one token": 1}  # and their steps
_CHUNKS = 16, 32, 64, 128, 256

# Ours and each of the rival's forms, as functions that give y; and the tensors that train.
Case = tuple[Callable[[], Any], dict[str, Callable[[], Any]], list[torch.Tensor]]


def _mamba(steps: int) -> Case:
    u, delta, z = (torch.randn(1, 1536, steps) for _ in range(3))
    B, C = (torch.randn(1, steps, 16).mT for _ in range(2))
    given = [u, delta, -torch.rand(1536, 16), B, C, torch.randn(1536), z, torch.randn(1536)]
    theirs = partial(modeling_mamba.mamba_selective_scan, *given, True)
    forms = {"loop": theirs, "mambapy": partial(theirs, use_mambapy=True)}
    return partial(selective_scan, *given, True), forms, given


def _mamba2(steps: int) -> Case:
    x, dt, A = torch.randn(1, steps, 24, 64), torch.rand(1, steps, 24) / 10, -torch.rand(24)
    B, C, D = torch.randn(1, steps, 1, 128), torch.randn(1, steps, 1, 128), torch.randn(24)

    def ours() -> torch.Tensor:
        return linear_attention(C, B, x * dt[..., None], decay=A * dt, scale=1)[0] + D[:, None] * x

    theirs = partial(modeling_mamba2.mamba2_chunk_scan, x, dt, A, B, C, D=D)
    return ours, {f"chunks of {n}": partial(theirs, n) for n in _CHUNKS}, [x, dt, A, B, C, D]


def _gated_delta(steps: int) -> Case:
    q, k, v = (F.normalize(torch.randn(1, steps, 16, 128), dim=-1) for _ in range(3))
    given = [q, k, v, -torch.rand(1, steps, 16), torch.rand(1, steps, 16)]

    def theirs(chunk: int) -> torch.Tensor:
        return modeling_qwen3_5.torch_chunk_gated_delta_rule(*given, chunk)[0]

    forms: Any = {f"chunks of {n}": partial(theirs, n) for n in _CHUNKS}
    if steps == 1:
        forms = {"step": lambda: modeling_qwen3_5.torch_recurrent_gated_delta_rule(*given)[0]}
    return lambda: linear_attention(q, k, v, decay=given[3], beta=given[4])[0], forms, given


def _model(config: Any, setting: str, values: Any, steps: int) -> Case:
    """Its forms differ in this attribute of each mixer. It has no output layer."""
    model = transformers.AutoModel.from_config(config).eval()
    swapped = swap_modules(copy.deepcopy(model, {id(p): p for p in model.parameters()}))
    tokens = torch.randint(config.vocab_size, (1, steps))

    def form(model: Any, value: Any) -> Callable[[], Any]:
        with torch.no_grad():
            prompt = model(tokens.repeat(1, 8), use_cache=True) if steps == 1 else {}
        cache = next((each for each in prompt.values() if not torch.is_tensor(each)), None)

        def call() -> torch.Tensor:
            for mixer in mixers:
                setattr(mixer, setting, value)
            return model(tokens, use_cache=steps == 1, cache=cache)[0]

        mixers = [module for module in model.modules() if hasattr(module, setting)]
        return call

    forms = {f"{setting} {v}": form(model, v) for v in values[: 1 if steps == 1 else None]}
    return form(swapped, values[0]), forms, [*model.parameters()]


def _own_rule(steps: int) -> Case:
    def step(memory: torch.Tensor, x: Any) -> Any:
        key, value, rate = x
        recalled = torch.einsum("nhk,nhkv->nhv", key, memory)
        correction = rate * torch.tanh(value - recalled)
        return memory + key[..., None] * correction[..., None, :], recalled

    key, value, rate = (torch.rand(steps, 4, 4, 32) for _ in range(3))
    xs, init = (F.normalize(key - 0.5, dim=-1), value, rate), torch.zeros(4, 4, 32, 32)
    return lambda: scan(step, init, xs)[1], {"loop": lambda: plain_loop(step, init, xs)[1]}, [*xs]


def _cases() -> dict[str, tuple[Callable[[int], Case], list[str]]]:
    sizes = {"vocab_size": 1000, "hidden_size": 768, "num_hidden_layers": 2}
    mamba = transformers.MambaConfig(**sizes)
    mamba2 = transformers.Mamba2Config(**sizes, num_heads=24, n_groups=1)
    return {
        "selective scan": (_mamba, ["reading", "training"]),
        "Mamba-2": (_mamba2, ["reading", "training"]),
        "gated delta rule": (_gated_delta, [*_JOBS]),
        "Mamba model": (partial(_model, mamba, "use_mambapy", [False, True]), [*_JOBS]),
        "Mamba-2 model": (partial(_model, mamba2, "chunk_size", _CHUNKS), [*_JOBS]),
        "a user's rule": (_own_rule, ["training"]),
    }


def _contender(call: Any, leaves: list[torch.Tensor], threads: int, form: str = "") -> Contender:
    """With leaves, it gives their gradients too."""
    slopes: list[torch.Tensor] = []

    def run() -> list[torch.Tensor]:
        with torch.set_grad_enabled(bool(leaves)):
            y = call()
        if leaves and not slopes:
            slopes.append(torch.randn(y.shape, generator=torch.Generator().manual_seed(0)))
        return [y, *(torch.autograd.grad(y, leaves, slopes) if leaves else ())]

    return Contender(run, backward.arrays, partial(backward.setting, threads), form)


def _session(kind: Any, given: list[torch.Tensor], threads: int) -> Contender:
    """ONNX Runtime has a kernel for this operator of its own, and none for ONNX's."""
    names = ["query", "key", "value", "decay", "beta"]
    feeds = {name: t.flatten(2).numpy() for name, t in zip(names, given, strict=True)}
    feeds["state"] = np.zeros((1, 16, 128, 128), np.float32)
    node = helper.make_node(
        "LinearAttention", [*names[:3], "state", *names[3:]], ["y", "last"],
        domain="com.microsoft", q_num_heads=16, kv_num_heads=16,
    )  # fmt: skip
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in each]
        for each in (feeds, node.output)
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "layer", inputs, outputs)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    run = partial(kind(model.SerializeToString(), options).run, None, feeds)
    return Contender(run, lambda results: [results[0].reshape(given[2].shape)])


def _contenders(shape: Shape, make: Any, trains: bool, threads: int) -> dict[str, Contender]:
    torch.manual_seed(0)
    call, forms, tensors = make(shape.steps)
    leaves = [tensor.requires_grad_() for tensor in tensors] if trains else []
    field = {_OURS: _contender(call, leaves, threads)}
    expected, tolerance = field[_OURS].outputs(), backward.GRADIENT_TOLERANCE if trains else 1e-4
    rivals = [_contender(form, leaves, threads, name) for name, form in forms.items()]
    field[_THEIRS] = fastest_form(shape.name, rivals, expected, tolerance)
    if make is _gated_delta and not trains:
        for name, kind in (_RUNTIME, onnxruntime.InferenceSession), (_SESSION, InferenceSession):
            field[name] = _session(kind, tensors, threads)
            check_agreement(f"{shape.name} {name}", field[name].outputs(), expected)
    return field


def measure(options: Options) -> Report:
    transformers.logging.set_verbosity_error()
    rows, cases = [], _cases()
    jobs = {
        Shape(f"{name}, {job}", name, 1, _JOBS[job], 1, 0, 0): (make, job == "training")
        for name, (make, own) in cases.items()
        for job in own
    }
    for shape in progress([*jobs], "state space"):
        rows += compare.race_rows(shape, options, partial(_contenders, shape, *jobs[shape]))
    for row in rows:
        compare.rate(row, _OURS, [_THEIRS])
        row |= {"form": row["forms"][_THEIRS], "sizes": f"T = {row['steps']}"}
        if _SESSION in row:
            row["over ONNX Runtime"] = row[_RUNTIME] / row[_SESSION]
    rows = compare.by_threads(rows)
    columns = show(str, "shape", "threads") | show(report.seconds, _OURS, _THEIRS)
    columns |= show(str, "form") | show(report.ratio, "ratio")
    columns |= show(report.seconds, _SESSION, _RUNTIME) | show(report.ratio, "over ONNX Runtime")
    table = Table("Time of a call", columns, rows)
    return Report(
        "State space: speed over transformers", [table], compare.bars(rows), has_mean=False
    )
