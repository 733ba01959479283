"""`entry.execute` as a builtin that takes a framework's tensors, and may first pack weights.

All that the entry and the packer are told is prepared by `tensor_call`, except for the addresses.
A call only checks that each tensor is as expected, and fills those in.
"""

from rnnprims.conf.rnn import PAGE
from rnnprims.conf.signature import Arguments
from rnnprims.cpu import cpython, dlpack
from rnnprims.cpu.arguments import ExecArgs, Expected, Tensor, is_acceptable, itemsize_of
from rnnprims.cpu.codegen import intrinsics
from rnnprims.cpu.codegen.intrinsics import address_of, at, call, local, set_word, size_of, word
from rnnprims.cpu.cpython import Interpreter, call_object, drop_reference, item_of
from rnnprims.cpu.jit import jit
from rnnprims.runtime.records import Constants, Function, Pointer, Record, Table

# The builtin's closure is a tuple, which starts with the address of a `PreparedCall`.
_PREPARED, _TAKE_SCRATCH, _GIVE_BACK, _IS_UNREADABLE, _STORAGE_OFFSET = range(5)
_N_FIELDS = len(Arguments._fields)
_FIRST_SIZE = 2  # the word of an expected form at which its shape starts
_LARGEST_OFFSET = 2**39  # bytes into a storage. Nearly all real addresses are above it

SCRATCH = -1  # as the position of a tensor: the call's own memory
PACKED_ROWS = -1  # as the expected size of a first axis: that of x, which is the first tensor


class Location(Record):
    position: int  # of a tensor among the builtin's arguments
    offset: int


class Transfer(Record):
    function: Function  # a row kernel of `codegen/rows`. If it is null, the target is zeroed
    target: Location
    source: Location
    count: int


class PreparedCall(Record):
    python: Pointer[Interpreter]
    describe: Function  # the framework's, for DLPack
    expected: Table[Expected]  # by position
    n_tensors: int
    views: Table[Tensor]  # those of the packer, if there is one, and then those of the entry
    places: Table[Location]  # of their data
    n_views: int
    fields: Constants  # for each of `ExecArgs`, its first view, or -1
    transfers: Table[Transfer]
    n_before: int  # so many transfers run before the packing, and the others after the entry
    n_transfers: int
    itemsize: int
    pack: Function
    packer: Constants
    execute: Function
    binding: Constants


@jit
def execute_on_tensors(closure: int, values: int, count: int) -> int:
    """Python's 0, or 1 if it refuses the call."""
    prepared = at(PreparedCall, cpython.integer_in(closure, _PREPARED))
    size, refusal = prepared.n_views * size_of(Tensor), 1
    views = cpython.allocate(size + 8 * (1 + count))
    if not views:
        return cpython.raise_no_memory()
    addresses = views + size + 8  # by position, after that of the scratch
    if count == prepared.n_tensors and _find_tensors(prepared, closure, values, addresses):
        refusal = _run_with_scratch(prepared, closure, views, addresses)
    else:
        cpython.clear_error()
    cpython.free(views)
    return cpython.new_integer(min(refusal, 1)) if refusal >= 0 else 0


@jit
def _run_with_scratch(prepared: PreparedCall, closure: int, views: int, addresses: int) -> int:
    """The entry's refusal, or -1 if the allocation has raised."""
    scratch, found = call_object(item_of(closure, _TAKE_SCRATCH), 0, 0, 0), local(Tensor)
    if not scratch:
        return -1
    cpython.describe(prepared.python, scratch, found)
    set_word(addresses, SCRATCH, found.data + -found.data % PAGE)
    thread = cpython.release_gil()
    refusal = _run(prepared, intrinsics.table_at(Tensor, views), addresses)
    cpython.take_gil(thread)
    set_word(addresses, SCRATCH, scratch)  # as a list of one argument
    drop_reference(call_object(item_of(closure, _GIVE_BACK), addresses + 8 * SCRATCH, 1, 0))
    drop_reference(scratch)
    return refusal


@jit
def _find_tensors(prepared: PreparedCall, closure: int, values: int, addresses: int) -> bool:
    """False if one is not as expected. Asking about it may then have raised."""
    python, tensor, expected, rows = prepared.python, local(Tensor), local(Expected), 0
    for position in range(prepared.n_tensors):
        cpython.describe(python, word(values, position), tensor)
        if not tensor.dtype:
            if not dlpack.describe(prepared.describe, word(values, position), tensor):
                return False
            answer = call_object(item_of(closure, _IS_UNREADABLE), values + 8 * position, 1, 0)
            drop_reference(answer)
            if answer != python.false or _is_freed(closure, values + 8 * position, tensor):
                return False
        rows = rows if position else tensor.axes[0].size
        intrinsics.copy_bytes(expected, prepared.expected[position], size_of(Expected))
        if word(expected.first, _FIRST_SIZE) == PACKED_ROWS:
            set_word(expected.first, _FIRST_SIZE, rows)
        if not is_acceptable(tensor, expected):
            return False
        set_word(addresses, position, tensor.data)
    return True


@jit
def _is_freed(closure: int, argument: int, tensor: Tensor) -> bool:
    """A freed storage is at address 0, so the address of a tensor in it is only its offset."""
    if not 0 <= tensor.data < _LARGEST_OFFSET:
        return False
    for axis in range(tensor.rank):
        if not tensor.axes[axis].size:
            return False
    answer = call_object(item_of(closure, _STORAGE_OFFSET), argument, 1, 0)
    is_freed = not answer or tensor.data == cpython.as_integer(answer) * itemsize_of(tensor)
    drop_reference(answer)
    return is_freed


@jit
def _address(place: Location, addresses: int) -> int:
    return word(addresses, place.position) + place.offset


@jit
def _transfer(prepared: PreparedCall, addresses: int, first: int, last: int) -> None:
    for index in range(first, last):
        transfer, item = prepared.transfers[index], prepared.itemsize
        target, source = _address(transfer.target, addresses), _address(transfer.source, addresses)
        if transfer.function:
            call(transfer.function, target, item, source, transfer.count)
        else:
            intrinsics.zero_bytes(target, transfer.count * item)


@jit
def _run(prepared: PreparedCall, views: Table[Tensor], addresses: int) -> int:
    args = local(ExecArgs)
    intrinsics.copy_bytes(views, prepared.views, prepared.n_views * size_of(Tensor))
    for index in range(prepared.n_views):
        views[index].data = _address(prepared.places[index], addresses)
    for field in range(_N_FIELDS):
        first = word(prepared.fields, field)
        set_word(args, field, address_of(views[first]) if first >= 0 else 0)
    _transfer(prepared, addresses, 0, prepared.n_before)
    if prepared.packer:
        call(prepared.pack, prepared.packer, views)
    refusal = call(prepared.execute, prepared.binding, args, 0)
    _transfer(prepared, addresses, prepared.n_before, 0 if refusal else prepared.n_transfers)
    return refusal
