"""The one way into the CPU engine, for every host and every T and N.

    int64_t admit(Call *call, int64_t checks_overlap);
    int64_t execute(Call *call);

A host describes the arrays that it was given, and `admit` checks them against the ports. That
finds T and N, and with them the sizes of all results and buffers, which the host then provides.
A host whose arrays have no shapes sets T and N itself, and calls `measure` instead.

Each returns 0, or 1 plus the position of a role that it refuses. None allocates, and on one thread
none needs anything of Python's.
"""

from rnnprims.conf import blocking
from rnnprims.conf.extents import PAGE, Extents
from rnnprims.conf.plan import Plan
from rnnprims.conf.ports import BUFFER, GROUPS, MAX_SIZE, OFFSET, POSITION, SEED, STAMP
from rnnprims.conf.target import LINE
from rnnprims.cpu import arguments
from rnnprims.cpu.arguments import CallSizes, ExecArgs, PortSpec, Tensor, data_of, itemsize_of
from rnnprims.cpu.job import Job, address, open_rings, start_job
from rnnprims.cpu.regions import RegionStarts, chain_bytes, next_page, place_regions, set_extents
from rnnprims.cpu.threading.autotune import Tuner
from rnnprims.cpu.threading.pool import Pool, on_host
from rnnprims.cpu.timetable import RowOrder, SortedRow, count_rows, order_rows
from rnnprims.jit import intrinsics
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import address_of, at, local, set_word, size_of, table_at, word
from rnnprims.runtime.records import Constants, Function, Pointer, Record, Table

NO_MEMORY = -1
_X, _LENGTHS, _WORKSPACE = (1 + POSITION(role) for role in ("x", "lengths", "workspace"))
_reads_in_place = jit(blocking.reads_in_place)


class Binding(Record):
    """An executable, as one kind of caller sees it: see `Convention`. Nothing writes to it."""

    plan: Pointer[Plan]
    kernels: Constants  # the address of each of the plan's, by its number
    tuner: Pointer[Tuner]
    ports: Table[PortSpec]  # form after form
    n_ports: int
    n_forms: int
    most_steps: int  # -1 without a capacity
    most_batch: int
    accumulates: int
    overwrites: int


class Call(Record):
    # From the host.
    binding: Pointer[Binding]
    args: ExecArgs
    threads: int  # the most. If it is 1, the next two are not read
    pool: Pointer[Pool]
    borrows: int  # the threads, from OpenMP
    tables: int  # room for `tables_bytes`

    # From `admit`.
    ports: Table[PortSpec]  # of the form that fits
    sizes: CallSizes
    tables_bytes: int
    plan: Pointer[Plan]
    packed_at: int  # in the scratchpad, where the parameters are packed; or -1
    order: RowOrder
    extents: Extents
    offsets: RegionStarts


@jit
def open_call(call: Call, binding: Binding) -> None:
    """With no arguments, on one thread."""
    call.binding, call.threads, call.tables = binding, 1, 0
    intrinsics.zero_bytes(call.args, size_of(ExecArgs))


@jit
def admit(call: Call, checks_overlap: int) -> int:
    binding, refusal = call.binding, 0
    for form in range(binding.n_forms):
        call.ports = table_at(PortSpec, address_of(binding.ports[form * binding.n_ports]))
        found = _admit_form(call, checks_overlap)
        if not found:
            return 0
        refusal = max(refusal, found)
    return refusal


@jit
def _admit_form(call: Call, checks_overlap: int) -> int:
    args, ports, count = call.args, call.ports, call.binding.n_ports
    if not _read_sizes(call):
        return _X
    for buffers in range(2):  # their sizes follow from the other arguments
        for index in range(count):
            is_due = (ports[index].usage & BUFFER != 0) == buffers
            if is_due and not arguments.is_acceptable(args, ports[index], call.sizes):
                return 1 + ports[index].role
        refusal = 0 if buffers else measure(call)
        if refusal:
            return refusal
    return arguments.find_overlap(args, ports, count) if checks_overlap else 0


@jit
def _read_sizes(call: Call) -> bool:
    """From x, which is the first port, and from the batch sizes."""
    sizes, x, port, given = call.sizes, call.args.x, call.ports[0], call.args.batch_sizes
    sizes.steps = sizes.batch = sizes.rows = 1
    if not address_of(x):
        return True
    if x.rank != port.rank:
        return False
    for index in range(port.rank):
        axis = arguments.axis_of(port, index)
        if axis < 0:
            set_word(sizes, -1 - axis, x.axes[index].size)
    if address_of(given):
        if given.rank != 1 or itemsize_of(given) != 8 or not given.axes[0].size:
            return False
        sizes.steps, sizes.batch = given.axes[0].size, word(given.data, 0)
    return True


@jit
def measure(call: Call) -> int:
    """Places the regions for `sizes.steps` and `sizes.batch`, and sizes the buffers."""
    binding, sizes, order, plan = call.binding, call.sizes, call.order, call.binding.plan
    steps, batch, has_capacity = sizes.steps, sizes.batch, binding.most_steps >= 0
    if has_capacity and (steps > binding.most_steps or batch > binding.most_batch):
        return _X
    if not batch and not address_of(call.args.batch_sizes):
        steps = 0
    if not (0 <= steps <= MAX_SIZE and 0 <= batch <= MAX_SIZE):
        return _X
    if plan.short_mr and _reads_in_place(plan.short_mr, steps, batch):
        plan = plan.short
    call.plan, order.steps, order.batch = plan, steps, batch
    _describe_rows(call)
    if not count_rows(order) or (order.batch_sizes and order.rows != sizes.rows):
        return _LENGTHS
    order.starts = order.ragged and plan.layers.count and not has_capacity
    order.timetable = plan.n_directions * (steps + 1) * batch if order.resets | order.mask else 0
    call.tables_bytes = 8 * (
        steps * (order.batch_sizes != 0) + batch * order.starts + order.timetable
    )

    if has_capacity:
        steps, batch = binding.most_steps, binding.most_batch
        set_extents(call.extents, plan.limits, steps, batch, steps * batch)
    else:
        set_extents(call.extents, plan.limits, steps, order.live, order.rows)
    workspace, scratchpad = place_regions(plan, call.extents, call.offsets, 0)
    if plan.chain.n_phases:
        scratchpad += chain_bytes(plan, order)
    call.packed_at, room = -1, call.args.weights
    if plan.packer.function and not (address_of(room) and room.axes[0].size >= plan.packer.size):
        call.packed_at = next_page(scratchpad)
        scratchpad = call.packed_at + plan.packer.size
    sizes.workspace, sizes.scratchpad = workspace + LINE + PAGE, scratchpad + PAGE
    return 0


@jit
def open_sized(call: Call, binding: Binding, steps: int, batch: int) -> None:
    open_call(call, binding)
    call.sizes.steps, call.sizes.batch = steps, batch
    measure(call)


@jit
def most_scratch(binding: Binding, steps: int, batch: int) -> int:
    """Of all calls up to this size that are not ragged. A smaller batch may fill a chunk better."""
    call, most = local(Call), 0
    for rows in range(min(batch, binding.plan.limits.chunk_rows) + 1):
        open_sized(call, binding, steps, rows or batch)
        most = max(most, call.sizes.scratchpad)
    return most


@jit
def _describe_rows(call: Call) -> None:
    args, order, plan = call.args, call.order, call.plan
    order.n_directions, order.first_rows = plan.n_directions, 0
    order.reverses = plan.n_directions and plan.cells[0].reverse
    order.lengths, order.batch_sizes = data_of(args.lengths), data_of(args.batch_sizes)
    order.resets, order.mask = data_of(args.resets), data_of(args.mask)
    order.length_bytes = itemsize_of(args.lengths) if order.lengths else 0
    # An idle row has nothing to do if its state stays where it is, and as it is.
    stays = address_of(args.state) != 0 and address_of(args.state_out) != 0
    stays &= order.lengths != 0 and not (
        plan.training | plan.caller.read_h | order.resets | order.mask
    )
    for state in range(plan.n_states):
        stays = stays and args.state[state].data == args.state_out[state].data
    order.skips_idle = stays


@jit
def execute(call: Call) -> int:
    job, plan, args = local(Job), call.plan, call.args
    job.plan, job.kernels, job.args, job.extents = plan, call.binding.kernels, args, call.extents
    job.accumulates, job.overwrites = call.binding.accumulates, call.binding.overwrites
    job.groups, job.tuner, job.earlier_steps = 1, call.binding.tuner, 0
    job.limit, job.pool, job.borrows = call.threads, call.pool, call.borrows
    job.threads = job.directions = job.team_size = job.gradient_threads = job.pack_threads = 1
    scratchpad = next_page(data_of(args.scratchpad))
    packed = scratchpad + call.packed_at if call.packed_at >= 0 else args.weights.data
    job.weights, job.pipeline_steps = packed - plan.packer.start, 0
    workspace = _open_workspace(job, call.order.live) if plan.training else scratchpad
    if plan.training and not workspace:
        return _WORKSPACE
    for index in range(plan.n_regions):
        base = workspace if plan.regions[index].in_workspace else scratchpad
        set_word(job.regions, index, base + word(call.offsets, index))
    if not _open_rows(job, call):
        return _LENGTHS
    if address_of(job.tuner):
        job.earlier_steps = job.tuner.steps
        job.tuner.steps += job.steps
    start_job(job)
    return 0


@jit
def execute_on_host(call: Call, threads: int, parallel_for: Function, context: int) -> int:
    """`execute`, on a host's own threads and in a new scratchpad; or else `NO_MEMORY`."""
    pool, scratchpad = on_host(threads, parallel_for, context, call.sizes.scratchpad), local(Tensor)
    if not address_of(pool):
        return NO_MEMORY
    call.threads, call.borrows, call.pool = threads, 0, pool
    call.args.scratchpad, scratchpad.data = scratchpad, pool.host.room
    refusal = execute(call)
    intrinsics.free(pool.host.memory)
    return refusal


@jit
def _open_workspace(job: Job, batch: int) -> int:
    """Where its regions start, or 0 if a backward pass finds that it no longer holds its forward's
    values. A copy at any address will do."""
    buffer, receipt = job.args.workspace.data, job.args.receipt.data
    if job.plan.is_forward:
        set_word(buffer, 0, word(receipt, STAMP))
        set_word(receipt, OFFSET, LINE + -buffer % LINE)
        set_word(receipt, GROUPS, 1)
    job.seed, job.groups, offset = word(receipt, SEED), word(receipt, GROUPS), word(receipt, OFFSET)
    is_sound = 0 <= offset <= LINE + PAGE and 1 <= job.groups <= max(batch, 1)
    return buffer + offset if is_sound and word(buffer, 0) == word(receipt, STAMP) else 0


@jit
def _open_rows(job: Job, call: Call) -> bool:
    plan, order = job.plan, at(RowOrder, job)
    intrinsics.copy_bytes(order, call.order, size_of(RowOrder))
    if plan.grid:
        open_rings(job, job.ragged and plan.training and call.binding.most_steps < 0)
    if not job.ragged:
        return True
    order.sorted_rows, room = table_at(SortedRow, address(job, plan.sorted_rows)), call.tables
    if order.batch_sizes:
        order.first_rows, room = room, room + 8 * job.steps
    if order.starts:
        order.starts, room = room, room + 8 * job.batch
    if order.timetable:
        order.timetable = room
    return order_rows(order)
