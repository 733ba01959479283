"""The functions that an exported network's header declares. They refuse bad sizes, describe the
arrays to the executors, and hold the kernels' floating-point mode for the length of a call.

Addresses are taken as they run, so the object has no data that a loader must write to.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir

from rnnprims.conf.layout import round_up
from rnnprims.conf.plan import Plan
from rnnprims.conf.ports import MAX_SIZE, Port, Ports
from rnnprims.conf.target import LINE
from rnnprims.cpu.arguments import Tensor
from rnnprims.cpu.codegen.recurrence import Stretch, Walk
from rnnprims.cpu.codegen.vector import I8, I32, I64, POINTER, Kernel, Operand, Value, intrinsic
from rnnprims.cpu.entry import Binding
from rnnprims.jit import intrinsics
from rnnprims.jit.intrinsics import declare
from rnnprims.runtime.records import Record, Symbol, layout_of

BAD_SIZE, NULL_POINTER, OVERLAP = 1, 2, 3
MOST_ROWS = 2**36  # steps * batch. No size in bytes then overflows
FUNCTIONS = "state_size", "scratch_size", "is_supported", "reset", "run"
_FEW_STEPS = 16  # of one row. From then on the entry's fixed cost pays
_FEW_LAYERS = 16  # the shortcut has code for each
_ONE_STEP = "rnnprims.one_step"


class Exported(NamedTuple):
    name: str
    plan: Plan
    ports: Ports
    kernels: dict[Symbol, str]  # their names, in the plan's order
    initial_rows: int  # of the initial state: 0 for zeros. More than one fix the batch

    @property
    def sequences(self) -> list[Port]:
        """The first arguments of `run`."""
        roles = "x", "side_inputs", "y", "side_outputs"
        return [port for role in roles for port in self.ports if port.role == role]

    @property
    def states(self) -> list[Port]:
        """They lie one after another."""
        return [port for port in self.ports if port.role == "state"]


def row_elements(port: Port) -> int:
    """Of one row, at one step."""
    return math.prod(axis for axis in port.axes if axis >= 0)


def _row_bytes(port: Port) -> int:
    return row_elements(port) * port.dtype.itemsize


def _symbol(kernel: Kernel, name: str, is_function: bool = False) -> Value:
    if is_function:
        declare(kernel.builder, name, ir.VoidType(), POINTER)
    module = kernel.builder.module
    symbol = module.globals.get(name) or ir.GlobalVariable(module, I8, name)
    address = Value(kernel.builder, kernel.builder.ptrtoint(symbol, I64))
    return address.convert("inttoptr", POINTER)


def _fill(address: Value, record: type[Record], /, **fields: Value | int) -> None:
    for name, value in fields.items():
        (address + layout_of(record)[0][name].offset).store(address.like(value))


def _binding(kernel: Kernel, net: Exported, room: Value, **fields: Value) -> Value:
    blank = dict.fromkeys(layout_of(Binding)[0], 0) | {"most_steps": -1, "n_ports": len(net.ports)}
    _fill(room, Binding, **blank | fields | {"plan": _symbol(kernel, "rnnprims.plan")})
    return room


def _check_sizes(kernel: Kernel, net: Exported, steps: Value, batch: Value, otherwise: int) -> None:
    fits = ((steps | batch) & ~MAX_SIZE).compare("==", 0) & (steps * batch <= MOST_ROWS)
    if net.initial_rows > 1:
        fits &= batch.compare("==", net.initial_rows)
    kernel.return_unless(fits, otherwise)


def _state_starts(net: Exported, state: Value, batch: Value) -> list[Value]:
    starts = itertools.accumulate(map(_row_bytes, net.states[:-1]), initial=0)
    return [state + batch * start for start in starts]


def _word(address: Value) -> Value:
    return address.convert("ptrtoint", I64)


@contextlib.contextmanager
def _float_mode(kernel: Kernel, is_x86: bool) -> Iterator[None]:
    """The flags of exceptions are restored too. x86 has them in the same word, where they start
    raised, so that no operation has to change it."""
    builder, mode = kernel.builder, I64(intrinsics.float_mode(is_x86) | 0x3F * is_x86)
    if not is_x86:
        flags = Value(builder, builder.call(declare(builder, "llvm.aarch64.get.fpsr", I64), []))
    callers = intrinsics.swap_float_mode(builder, mode, is_x86)
    yield
    intrinsics.swap_float_mode(builder, callers, is_x86)
    if not is_x86:
        intrinsic("llvm.aarch64.set.fpsr", ir.VoidType(), flags)


def emit_sizes_and_reset(module: ir.Module, net: Exported, most_scratch: str) -> None:
    """They run on any CPU. For sizes that `run` refuses, they give 0 or do nothing."""
    with Kernel(module, f"{net.name}_state_size", "batch", I64) as kernel:
        (batch,) = kernel.args
        _check_sizes(kernel, net, batch.like(1), batch, 0)
        kernel.result = batch * sum(map(row_elements, net.states))
    with Kernel(module, f"{net.name}_scratch_size", "steps batch", I64) as kernel:
        room, (steps, batch) = kernel.local(layout_of(Binding)[1]), kernel.args
        _check_sizes(kernel, net, steps, batch, 0)
        kernel.result = intrinsic(most_scratch, I64, _binding(kernel, net, room), steps, batch)
    with Kernel(module, f"{net.name}_reset", "*state batch") as kernel:
        state, batch = kernel.args
        _check_sizes(kernel, net, batch.like(1), batch, 0)
        kernel.return_unless(_word(state).compare("!=", 0), 0)
        if not net.initial_rows:
            size = batch * sum(map(_row_bytes, net.states))
            intrinsics.zero_bytes(kernel.builder, _word(state).ir, size.ir)
            return
        source, rows = _symbol(kernel, "rnnprims.initial_state"), net.initial_rows
        for port, start in zip(net.states, _state_starts(net, state, batch), strict=True):
            width = port.axes[-1] * port.dtype.itemsize
            with kernel.loop(0, batch * port.axes[0]) as row:  # of all layers
                own = row.index // batch * rows + row.index % rows
                pair = (_word(at).ir for at in (start + row.index * width, source + own * width))
                intrinsics.copy_bytes(kernel.builder, *pair, I64(width))
            source += rows * _row_bytes(port)


def emit_run(module: ir.Module, net: Exported, run_arrays: str, is_x86: bool) -> None:
    names = "*sequence " * len(net.sequences) + "*state steps batch *scratch"
    with Kernel(module, f"{net.name}_run", names, I32) as kernel:
        *sequences, state, steps, batch, scratch = kernel.args
        count = len(net.ports)
        sizes = layout_of(Binding)[1], 8 + 8 * len(net.kernels), 8 * count, count * Tensor.alignment
        binding, table, data, tensors = map(kernel.local, sizes)
        if takes_shortcut(net):
            _emit_shortcut(kernel, net, is_x86)
        _check_sizes(kernel, net, steps, batch, BAD_SIZE)
        kernel.return_unless(steps * batch > 0, 0)
        for number, name in enumerate(net.kernels.values(), start=1):
            (table + 8 * number).store(_symbol(kernel, name, True))
        table.store(steps.like(0))  # for no kernel
        states = _state_starts(net, state, batch)
        given = dict(zip(net.sequences, sequences, strict=True))
        others = {"scratchpad": scratch, "weights": _symbol(kernel, "rnnprims.weights")}
        for index, port in enumerate(net.ports):
            is_state = port.role.startswith("state")
            address = states[port.index or 0] if is_state else given.get(port) or others[port.role]
            (data + 8 * index).store(address)
        _binding(kernel, net, binding, kernels=table, ports=_symbol(kernel, "rnnprims.ports"))
        with _float_mode(kernel, is_x86):
            refusal = intrinsic(run_arrays, I64, binding, tensors, _word(data), steps, batch)
        kernel.result = refusal.convert("trunc", I32)


def takes_shortcut(net: Exported) -> bool:
    """Whether each of a few layers is one small cell's function, from x to y."""
    plan = net.plan
    needs_entry = plan.n_inputs or plan.n_outputs or plan.keys >= 0 or net.initial_rows > 1
    is_small = all(cell.recurrence and cell.layer_gemm.k for cell in plan.cells)
    return is_small and not needs_entry and plan.n_layers <= _FEW_LAYERS


def _shortcut_layout(plan: Plan) -> list[int]:
    """Where its scratch has two slots of h, two of the other states, the gate row and the
    temporaries; and their end."""
    cell = plan.cells[0]
    sizes = 2 * cell.h.stride, 2 * cell.c.stride, cell.gates.stride, cell.temporaries.stride
    return [*itertools.accumulate(sizes, initial=0)]


def _emit_shortcut(kernel: Kernel, net: Exported, is_x86: bool) -> None:
    """A few steps of one row, one at a time. A bad call goes on, for the entry to refuse."""
    x, y, state, steps, batch, scratch = kernel.args
    x_bytes, y_bytes = map(_row_bytes, net.sequences)
    sizes: list[Operand] = [steps * x_bytes, steps * y_bytes, sum(map(_row_bytes, net.states))]
    sizes.append(_shortcut_layout(net.plan)[-1] + LINE)
    spans = list(zip(map(_word, (x, y, state, scratch)), sizes, strict=True))
    most = _FEW_STEPS if all(cell.rows_to_fuse == 1 for cell in net.plan.cells) else 1
    fits = batch.compare("==", 1) & (steps > 0) & (steps <= most)
    for start, _ in spans:
        fits &= start.compare("!=", 0)
    for (first, first_size), (second, second_size) in itertools.combinations(spans, 2):
        fits &= (first + first_size <= second) | (second + second_size <= first)
    with kernel.when(fits):
        scratch += -_word(scratch) & (LINE - 1)
        with _float_mode(kernel, is_x86), kernel.loop(0, steps) as step:
            frames = x + step.index * x_bytes, y + step.index * y_bytes
            intrinsic(_ONE_STEP, ir.VoidType(), *frames, state, scratch)
        kernel.builder.ret(I32(0))


def emit_one_step(module: ir.Module, net: Exported) -> None:
    """Fills in each layer's `Stretch` as the executors would, but from constants."""
    plan, item = net.plan, net.plan.itemsize
    h_stride, c_stride = plan.cells[0].h.stride, plan.cells[0].c.stride
    with Kernel(module, _ONE_STEP, "*x *y *state *scratch") as kernel:
        stretch, (x, y, state, scratch) = kernel.local(layout_of(Stretch)[1]), kernel.args
        h, c, gates, temporaries = (scratch + start for start in _shortcut_layout(plan)[:-1])
        weights = _symbol(kernel, "rnnprims.weights")
        states = _state_starts(net, state, kernel.constant(I64, 1))

        def aim(walk: str, address: Value, step: int = 0) -> None:
            record = stretch + layout_of(Stretch)[0][walk].offset
            _fill(record, Walk, address=address, mask=1, step=step, stride=0)

        _fill(stretch, Stretch, first_step=0, steps=1, rows=1, temporaries=temporaries)
        _fill(stretch, Stretch, scalars=_symbol(kernel, "rnnprims.scalars"))
        for walk in ("h", h, h_stride), ("c", c, c_stride), ("gates", gates), ("y", y):
            aim(*walk)
        for layer, cell in enumerate(plan.cells):
            pieces = []
            for index, link in enumerate(plan.states):
                column = layer * net.states[link.array].axes[-1] + link.column
                theirs = states[link.array] + column * item
                ours, slot = (c + link.offset, c_stride) if index else (h, h_stride)
                kind = ir.VectorType(I32, link.width * item // 4)
                # In whole lines, since a load cannot take its value from several recent stores.
                lanes = (min(lane, kind.count) for lane in range(round_up(kind.count, LINE // 4)))
                ours.store(theirs.load(kind).shuffle([*lanes], kernel.constant(kind, 0)))
                pieces.append((theirs, ours + slot, kind))
            aim("x", y if layer else x)  # y is written last
            _fill(
                stretch, Stretch, layer=weights + cell.layer_gemm.b, k=cell.layer_gemm.k,
                panel_bytes=cell.layer_gemm.panel_bytes, bias=weights + cell.bias,
                matrices=weights + cell.stages[0].gemm.b, vectors=weights + cell.vectors,
            )  # fmt: skip
            intrinsic(net.kernels[cell.recurrence], ir.VoidType(), stretch)
            for theirs, ours, kind in pieces:
                theirs.store(ours.load(kind))
