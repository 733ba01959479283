"""What an exported network runs above the entry. Its caller's arrays have no shapes."""

from rnnprims.cpu import cell, chain, entry, grid, job, partition, pipeline, timetable
from rnnprims.cpu.arguments import Tensor, find_overlap, shape_like
from rnnprims.cpu.codegen.c_functions import NULL_POINTER, OVERLAP
from rnnprims.cpu.entry import Binding, Call, execute, most_scratch, open_sized
from rnnprims.cpu.threading import pool, team
from rnnprims.cpu.threading.pool import TaskThread
from rnnprims.cpu.threading.team import Team
from rnnprims.jit import executors, intrinsics
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import local, set_word, word
from rnnprims.runtime.records import Function, Table


@jit
def run_arrays(binding: Binding, tensors: Table[Tensor], data: int, steps: int, batch: int) -> int:
    """`data` has the address of each port's array, and `tensors` has room to describe them."""
    call, ports = local(Call), binding.ports
    open_sized(call, binding, steps, batch)
    for index in range(binding.n_ports):
        tensor, port = tensors[index], ports[index]
        tensor.data = tensor.begin = word(data, index)
        if not tensor.data:
            return NULL_POINTER
        tensor.end = tensor.data + shape_like(tensor, port, call.sizes)
        set_word(call.args, port.role, tensors[index - port.index])
    return OVERLAP if find_overlap(call.args, ports, binding.n_ports) else execute(call)


@jit
def _run_in_callers_mode(function: Function, argument: int) -> None:
    thread = local(TaskThread)
    intrinsics.zero_bytes(thread, intrinsics.size_of(TaskThread))
    thread.is_alone, thread.claimed = 1, -1
    intrinsics.call(function, argument, thread)


@jit
def _next_own_item(alone: Team) -> bool:
    alone.item = -1 - alone.item
    return alone.item == 0


def executors_source() -> str:
    """Their IR, for any machine: it neither waits for threads nor sets the floating-point mode."""
    stand_ins: dict = {pool.run_alone: _run_in_callers_mode, team.next_item: _next_own_item}
    # Leaving out what only ragged calls, training and teams reach halves the code.
    never = (
        timetable.order_rows, timetable.length_of, timetable.row_in_batch, timetable._next_row,
        job.timetable_entry, partition._longer_than, partition.packed_rows_before,
        cell.reset_rows, entry._open_workspace, pipeline.run_pipeline, chain.write_flags,
        chain.run_live_rows,
    )  # fmt: skip
    functions = run_arrays, most_scratch, grid.forward, chain.run_chain
    return executors.source(functions, stand_ins | dict.fromkeys(never))
