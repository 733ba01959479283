"""*Ports*: the arrays that a pass reads and writes, as one table.

Checks, messages, hosts, autograd and both engines iterate over it. No size of a call is in it: an
axis is either a constant or a `Size`, which x decides.
"""

import enum
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rnnprims.conf.desc import RnnDesc, interface_of, programs_of
from rnnprims.conf.layout import WeightsLayout, dtype_of
from rnnprims.conf.parameters import PLAIN, parameters_of
from rnnprims.conf.regions import kept_gradient_bytes
from rnnprims.conf.rnn import RnnConf
from rnnprims.runtime.backend import Array, Shape

# How a pass uses a port.
REQUIRED = 1
WRITTEN = 2
RESULT = 4  # it is returned, and allocated if it is None
STRIDED = 8  # it need not be in C order
FINITE = 16  # it will be quantized, so it may hold no NaN or infinity
BUFFER = 32  # it may have any dtype, and more bytes than are needed
OPAQUE = 64  # it is not searched for overlaps
NARROW = 128  # int32 will do for int64
COLUMN = 256  # it may have one more axis, of size 1
ABSENT = 512  # in this form of call

# A *receipt* ties a backward call to its forward call. It holds the dropout seed, and a stamp that
# the forward call also writes to the start of the workspace, where backward looks for it. Forward
# adds where the regions start, and into how many groups it dealt the rows.
SEED, STAMP, OFFSET, GROUPS = range(4)

UNWANTED: Any = object()  # in place of a result that is not to be computed
MAX_SIZE = 2**31 - 1  # of T and N

_BYTE, _BOOL, _INT64 = map(np.dtype, ("uint8", "bool", "int64"))


class Size(enum.IntEnum):
    """An axis whose length each call decides. Size -1 - i is field i of the call's sizes."""

    T = -1
    N = -2
    ROWS = -3  # of a packed x
    WORKSPACE = -4  # bytes
    SCRATCHPAD = -5


class Sizes(NamedTuple):
    """Of one call. An axis that its x lacks has the length 1."""

    steps: int
    batch: int
    rows: int
    workspace: int = 0
    scratchpad: int = 0

    def of(self, axes: Shape) -> Shape:
        return tuple([axis if axis >= 0 else self[-1 - axis] for axis in axes])


class Arguments(NamedTuple):
    """What an entry takes, by *role*: None, an array, or a tuple of them. Backward takes the rows'
    lengths, batch sizes, resets and mask as forward had them."""

    x: Array = None
    weights: Array = (
        None  # packed. With `parameters`, bytes in which to pack those, if they suffice
    )
    y: Array = None
    state: Any = None
    state_out: Any = None  # may be the same arrays
    lengths: Any = None  # this and the three after the next are on the host
    side_inputs: Any = None  # the program's further inputs
    batch_sizes: Any = None
    resets: Any = None
    mask: Any = None
    parameters: Any = None  # weights that the call packs: see `parameters`
    scratchpad: Array = None
    workspace: Array = None
    receipt: Any = None  # on the host
    dy: Array = None  # None stands for zeros, here and in the next
    dstate_out: Any = None
    gates: Array = None  # an earlier call's `gates_out`, in place of those two
    dx: Array = None
    dstate: Any = None
    dside_inputs: Any = None
    dparameters: Any = None
    gates_out: Array = None  # keeps the gate gradients of all layers
    side_outputs: Any = None  # the program's further outputs
    dside_outputs: Any = None  # None stands for zeros
    seed: Array = None  # on a GPU, in place of the receipt's: a graph's replay reads it anew


POSITION = Arguments._fields.index
ON_HOST = ("lengths", "batch_sizes", "resets", "mask", "receipt")  # whatever the engine


class Port(NamedTuple):
    role: str
    name: str  # in errors
    dtype: np.dtype
    axes: Shape
    usage: int = 0
    # In its role's tuple; None if the role takes a bare array.
    index: int | None = None  # type: ignore[assignment]


class Form(NamedTuple):
    """How a call's arrays are shaped: the axes that come before each one's width."""

    sequence: Shape  # of x and y
    state: Shape
    by_step: Shape  # all axes of a side input, of resets and of a mask

    @property
    def is_packed(self) -> bool:
        """x holds the active rows of each step, step after step."""
        return Size.ROWS in self.sequence

    def sizes(self, shape: Shape) -> Sizes:
        """As far as an x of this shape tells them."""
        lengths = [1, 1, 1]
        for axis, length in zip(self.sequence, shape, strict=False):
            lengths[-1 - axis] = length
        return Sizes(*lengths)


class Convention(NamedTuple):
    """What a kind of caller gives to a pass, and asks of it."""

    forms: tuple[Form, ...]  # the first that fits a call applies
    parameters: str = ""  # the order of weights that each call packs; empty if they come packed
    has_capacity: bool = False  # buffers lie as the conf says, and no call is larger than it
    converts: bool = False  # any real input will do, and y may be strided or in 16 bits
    accumulates: bool = False  # backward adds to the parameters' gradients
    overwrites: bool = False  # backward may use up the workspace: see `has_backward_aliases`
    is_stream: bool = False  # booleans, named `active`, stand for lengths of 0 and T
    names: tuple[tuple[str, tuple[str, ...]], ...] = ()  # the caller's own for a role's ports
    # With `parameters` on a GPU, the dtypes of the factors, the parameters and the data, where they
    # are not the descriptor's: see `cuda.conf.for_one_pass`.
    narrow: tuple[str, str, str] = ("", "", "")


Ports: TypeAlias = tuple[Port, ...]


def sequence_forms(desc: RnnDesc) -> tuple[Form, ...]:
    """Of a batch, of a single sequence, and of packed input."""
    cells, time_major = desc.num_layers * desc.num_directions, (Size.T, Size.N)
    return (
        Form(time_major[:: -1 if desc.batch_first else 1], (cells, Size.N), time_major),
        Form((Size.T,), (cells,), (Size.T,)),
        Form((Size.ROWS,), (cells, Size.N), time_major),
    )


def data_ports(desc: RnnDesc, form: Form, forward: bool = True, dtype: str = "") -> list[Port]:
    """Those that follow from the descriptor, so that a framework can know its shapes with no conf.
    `dtype` is that of x, y and the states, if it is not the descriptor's."""
    interface, result = interface_of(desc), WRITTEN | RESULT
    dtypes = [dtype or desc.dtype] * (2 + len(desc.state_sizes))
    if scheme := desc.quantization:
        dtypes[:3] = "uint8", scheme.output_dtype, scheme.state_dtype
    elif desc.data_dtype:  # gradients stay wide
        dtypes[: 3 if forward else 1] = [desc.data_dtype] * (3 if forward else 1)
    x_dtype, y_dtype, *state_dtypes = map(dtype_of, dtypes)
    x_axes, y_axes = (*form.sequence, desc.input_size), (*form.sequence, desc.output_size)
    rows = form.sequence and form.by_step  # of what has a width and is neither x nor y

    def states(role: str, name: str, usage: int) -> Iterator[Port]:
        for index, (kind, width) in enumerate(zip(state_dtypes, desc.state_sizes, strict=True)):
            place = (f"{name}[{index}]", index) if len(state_dtypes) > 1 else (name, None)
            yield Port(role, place[0], kind, (*form.state, width), usage, place[1])

    def side_inputs(role: str, usage: int) -> Iterator[Port]:
        named = zip(programs_of(desc)[0].side_inputs, interface.side_input_sizes, strict=True)
        for index, (name, width) in enumerate(named):
            axes, flags = ((*rows, width), usage) if width else (form.by_step, usage | COLUMN)
            yield Port(role, name, np.dtype(desc.dtype), axes, flags, index)

    def side_outputs(role: str, name: str, usage: int) -> Iterator[Port]:
        for index, width in enumerate(interface.output_sizes[1:]):
            axes = *rows, width
            yield Port(role, f"{name}[{1 + index}]", np.dtype(desc.dtype), axes, usage, index)

    sizes_usage, lengths_usage = (REQUIRED, ABSENT) if form.is_packed else (ABSENT, OPAQUE)
    ports = [
        Port("x", "x", x_dtype, x_axes, REQUIRED),
        Port("resets", "resets", _BOOL, form.by_step, OPAQUE),
        Port("mask", "mask", _BOOL, form.by_step, OPAQUE),
        Port("batch_sizes", "batch_sizes", _INT64, (Size.T,), sizes_usage | OPAQUE),
        Port("lengths", "lengths", _INT64, (Size.N,), lengths_usage | NARROW),
    ]
    if forward:
        ports += [
            Port("y", "out", y_dtype, y_axes, result),
            *side_outputs("side_outputs", "out", result),
            *states("state", "state", FINITE * bool(scheme)),
            *states("state_out", "state_out", result),
            *side_inputs("side_inputs", REQUIRED),
        ]
    else:
        ports += [
            Port("dy", "dy", y_dtype, y_axes),
            *side_outputs("dside_outputs", "dy", 0),
            *states("dstate_out", "dstate", 0),
            Port("dx", "dx", y_dtype, x_axes, result),
            *states("dstate", "dstate", result),
            *side_inputs("dside_inputs", result),
        ]
    return ports


def ports_of(conf: RnnConf, convention: Convention, form: Form) -> Ports:
    """With the weights and the buffers, and in the order of their roles."""
    layout, forward, result = conf.weights_layout, conf.is_fwd, WRITTEN | RESULT
    _, own_dtype, data_dtype = convention.narrow
    parameters = functools.partial(parameter_ports, layout, convention.parameters, own_dtype)

    def buffer(role: str, name: str, size: int, usage: int) -> Port:
        return Port(role, name, _BYTE, (size,), usage | BUFFER)

    sizes: Shape = Size.WORKSPACE, Size.SCRATCHPAD
    if convention.has_capacity:
        sizes = conf.workspace_bytes, conf.scratchpad_bytes
    ports = data_ports(conf.desc, form, forward, data_dtype)
    ports += [buffer("scratchpad", "scratchpad", sizes[1], WRITTEN)]
    if convention.parameters:
        ports += [buffer("weights", "packed", 0, WRITTEN | OPAQUE)]
        ports += parameters("parameters", REQUIRED | OPAQUE, "weights")
    else:
        ports += [buffer("weights", "packed", layout.size, REQUIRED | OPAQUE)]
    if conf.is_training:
        name, usage = ("workspace", result) if forward else ("result.workspace", REQUIRED)
        ports += [
            buffer("workspace", name, sizes[0], usage | WRITTEN * convention.overwrites),
            Port("receipt", "receipt", _INT64, (GROUPS + 1,), REQUIRED | OPAQUE),
        ]
        ports += [Port("seed", "seed", _INT64, (), OPAQUE)] * (forward and layout.engine == "cuda")
    if not forward:
        ports += parameters("dparameters", result if convention.parameters else WRITTEN, "out")
        if convention.has_capacity:
            kept = kept_gradient_bytes(conf)
            ports += [buffer("gates", "gates", kept, OPAQUE)]
            ports += [buffer("gates_out", "gates", kept, OPAQUE)]
    names = dict(convention.names)
    for index, port in enumerate(ports):
        if port.role == "lengths" and convention.is_stream:
            ports[index] = Port("lengths", "active", _BOOL, port.axes, port.usage & ~NARROW)
        elif port.role in names:
            ports[index] = port._replace(name=names[port.role][port.index or 0])
    return tuple(sorted(ports, key=lambda port: POSITION(port.role)))


def parameter_ports(
    layout: WeightsLayout, order: str, dtype: str, role: str, usage: int, name: str
) -> Iterator[Port]:
    """By default plain ones, which may have any strides, in the layout's dtype."""
    for index, (cell, key, shape) in enumerate(parameters_of(layout, order or PLAIN).arrays):
        label, flags = f"{name}[{cell}][{key!r}]", STRIDED * (order in ("", PLAIN))
        yield Port(role, label, dtype_of(dtype or layout.dtype), shape, usage | flags, index)


def packing_ports(layout: WeightsLayout) -> Ports:
    """Of a pass that only packs plain weights."""
    packed = Port("weights", "packed", _BYTE, (layout.size,), REQUIRED | WRITTEN | BUFFER)
    return packed, *parameter_ports(layout, PLAIN, "", "parameters", REQUIRED, "weights")


def results_of(conf: RnnConf) -> tuple[str, ...]:
    """The roles that an entry returns. One that has no ports, or is `UNWANTED`, gives None."""
    if conf.is_fwd:
        sides = ("side_outputs",) * (len(conf.interface.output_sizes) > 1)
        return ("y", "state_out", "workspace")[: 2 + conf.is_training] + sides
    return "dx", "dstate", "dside_inputs", "dparameters"


class UnknownInputError(TypeError, ValueError):
    """A keyword that is either misspelt, or meant for another cell."""


def side_arguments(desc: RnnDesc, others: dict[str, Any], **listed: Any) -> tuple[Any, ...] | None:
    """A call's keywords as `Arguments.side_inputs`: those that it has `listed`, and `others`."""
    names, given = programs_of(desc)[0].side_inputs, listed | others
    for name, value in given.items():
        if name not in names and (value is not None or name in others):
            raise UnknownInputError(f"{name}: expected None, since this cell takes no {name}")
    return tuple([given.get(name) for name in names]) or None


def by_name(desc: RnnDesc, values: tuple[Any, ...] | None) -> dict[str, Any]:
    """The reverse of that."""
    return dict(zip(programs_of(desc)[0].side_inputs, values or (), strict=False))


def join_state(states: Any) -> Any:
    """A cell with one state takes and gives it bare."""
    return states[0] if len(states) == 1 else tuple(states)
