"""The arguments of an engine's entry, and what each must be in a given call."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rnnprims.conf.call import Call
from rnnprims.conf.layout import dtype_of
from rnnprims.conf.regions import has_backward_aliases, kept_gradient_bytes
from rnnprims.conf.rnn import RnnConf
from rnnprims.conf.usage import BUFFER, FINITE, OPAQUE, REQUIRED, RESULT, STRIDED, WRITTEN
from rnnprims.runtime.backend import Array, Shape

# A *receipt* ties a backward call to its forward call. It holds the dropout seed, and a random
# stamp that the forward call also writes to the start of the workspace, where backward looks for
# it. Forward adds where the regions start, and into how many groups it dealt the rows.
SEED, STAMP, OFFSET, GROUPS = range(4)

UNWANTED = object()  # in place of a result that is not to be computed

_BYTE, _INT32, _INT64 = map(np.dtype, ("uint8", "int32", "int64"))


class Arguments(NamedTuple):
    """Of one call; None where absent. Backward takes the gradients of y and of the final state as
    `y` and `state`, and gives those of the attention and of the initial state in their places."""

    weights: Array
    x: Array
    y: Array
    state: Any  # h, or a tuple of all states
    state_out: Any  # may be the same arrays
    lengths: Any = None  # on the host, as `describe_call` and `with_timetable` give them
    attention: Array = None
    scratchpad: Array = None
    workspace: Array = None
    receipt: Any = None  # on the host
    dx: Array = None
    diff_gates: Array = None  # keeps the gate gradients of all layers. It may be the workspace
    diff_weights: tuple[Array, ...] | None = None  # cell after cell


POSITION = Arguments._fields.index


class ArgumentSpec(NamedTuple):
    """What one array must be. With no `forms`, it must be absent."""

    name: str  # in errors
    usage: int = 0
    forms: tuple[tuple[np.dtype, Shape], ...] = ()  # the usual one, and perhaps another


Signature: TypeAlias = dict[str, list[ArgumentSpec]]  # by the field of `Arguments`, in their order


def timetable_size(conf: RnnConf, call: Call) -> int:
    return conf.n_dir * (call.steps + 1) * call.batch


def signature_of(conf: RnnConf, call: Call, half: str = "") -> Signature:
    """`half` is the dtype of x, y, the states and all their gradients, if a GPU's have 16 bits."""
    layout, forward, real = conf.weights_layout, conf.is_fwd, np.dtype(conf.desc.dtype)
    dtypes, result = [half or conf.desc.dtype] * (2 + conf.n_states), WRITTEN | RESULT
    if scheme := conf.desc.quantization:
        dtypes[:3] = "uint8", scheme.output_dtype, scheme.state_dtype
    elif narrow := conf.desc.data_dtype:  # gradients stay wide
        dtypes[: 3 if forward else 1] = [narrow] * (3 if forward else 1)
    x_dtype, y_dtype, *state_dtypes = map(dtype_of, dtypes)

    def array(name: str, usage: int, dtype: np.dtype, *shapes: Shape) -> list[ArgumentSpec]:
        return [ArgumentSpec(name, usage, tuple((dtype, shape) for shape in shapes))]

    def buffer(name: str, usage: int, nbytes: int) -> list[ArgumentSpec]:
        return array(name, usage | BUFFER, _BYTE, (nbytes,))

    def states(name: str, usage: int) -> list[ArgumentSpec]:
        names = [f"{name}[{i}]" for i in range(conf.n_states)] if conf.n_states > 1 else [name]
        return [
            ArgumentSpec(label, usage, ((dtype, shape),))
            for label, dtype, shape in zip(names, state_dtypes, call.state_shapes, strict=True)
        ]

    tables = call.steps * call.packed + call.has_timetable * timetable_size(conf, call)
    lengths, scores = (call.batch + tables,), call.attention_shape
    has_tables = call.packed or call.has_timetable
    forms = ((_INT64, lengths), (_INT64 if has_tables else _INT32, lengths))
    signature = {
        "weights": buffer("packed", REQUIRED | OPAQUE, layout.size - layout.start),
        "x": array("x", REQUIRED, x_dtype, call.x_shape),
        "y": array("out" if forward else "dy", result * forward, y_dtype, call.y_shape),
        "state": states("state" if forward else "dstate", FINITE * bool(conf.desc.quantization)),
        "state_out": states("state_out", result),
        "lengths": [ArgumentSpec("lengths", REQUIRED * has_tables | OPAQUE, forms)],
        "attention": [ArgumentSpec("attention")],
        "scratchpad": buffer("scratchpad", WRITTEN, conf.scratchpad_bytes),
    } | {name: [ArgumentSpec(name)] for name in ("workspace", "receipt", "dx", "diff_gates")}
    if layout.program.takes_attention:
        usage = REQUIRED if forward else result
        signature["attention"] = array("attention", usage, real, scores, (*scores, 1))
    if conf.is_training:
        name, usage = "workspace" if forward else "result.workspace", REQUIRED | WRITTEN * forward
        signature["workspace"] = buffer(name, usage | RESULT * forward, conf.workspace_bytes)
        signature["receipt"] = array("receipt", usage | OPAQUE, _INT64, (GROUPS + 1,))
    if not forward:
        signature["dx"] = array("dx", result, y_dtype, call.x_shape)
        kept = kept_gradient_bytes(conf)
        if has_backward_aliases(conf):  # in the workspace, only the gate rows are replaced
            kept = min(kept, conf.workspace_bytes)
        signature["diff_gates"] = buffer("gates", OPAQUE, kept)
    signature["diff_weights"] = [
        ArgumentSpec(f"out[{index}][{name!r}]", WRITTEN | STRIDED, ((real, shape),))
        for index, cell in enumerate(() if forward else layout.shapes)
        for name, shape in cell
    ]
    return signature


def results_of(signature: Signature) -> list[str]:
    """The fields that an entry returns."""
    return [field for field, specs in signature.items() if specs and specs[0].usage & RESULT]
