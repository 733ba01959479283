"""`entry.execute` as a builtin of Python's, which takes the fields of `Arguments`."""

from rnnprims.conf.signature import POSITION, Arguments
from rnnprims.conf.usage import RESULT, WRITTEN
from rnnprims.cpu import cpython
from rnnprims.cpu.arguments import ExecArgs, Expected, Tensor
from rnnprims.cpu.codegen.intrinsics import address_of, at, local, set_word, size_of, table_at, word
from rnnprims.cpu.cpython import Interpreter, call_object, drop_reference, item_of
from rnnprims.cpu.entry import Binding, execute
from rnnprims.cpu.jit import jit
from rnnprims.runtime.records import Pointer, Record, Table, Trailing

# The builtin's closure is a tuple. The first two are addresses, and `_ALLOCATORS` has a function
# for each expected array of a result. A call that the entry refuses is passed to `_REFUSED`.
_INTERPRETER, _BINDING, _CHECKS_OVERLAP, _TAKE_SCRATCH, _GIVE_BACK, _REFUSED, _ALLOCATORS = range(7)
_SCRATCHPAD, _DIFF_WEIGHTS = POSITION("scratchpad"), POSITION("diff_weights")
_N_FIELDS = len(Arguments._fields)
_ROOM = 32 * Tensor.alignment  # on the stack, so that a forward call need not wait for `malloc`


class _PythonCall(Record):
    alignment = _ROOM + 512

    python: Pointer[Interpreter]
    closure: int
    results: int  # a tuple, which is filled as the arguments are described
    n_results: int
    has_outputs: int  # of the caller's, which may overlap its other arrays
    objects: ExecArgs  # each field's Python object
    args: ExecArgs
    room: Trailing[Tensor]


@jit
def execute_from_python(closure: int, values: int, count: int) -> int:
    call, binding = local(_PythonCall), at(Binding, cpython.integer_in(closure, _BINDING))
    call.python, call.closure = at(Interpreter, cpython.integer_in(closure, _INTERPRETER)), closure
    for field in range(_N_FIELDS):
        set_word(call.objects, field, word(values, field) if field < count else call.python.none)
    spare, refusal, size = 0, -1, binding.n_expected * size_of(Tensor)
    call.has_outputs = word(call.objects, _SCRATCHPAD) != call.python.none
    if not call.has_outputs:
        spare = call_object(item_of(closure, _TAKE_SCRATCH), 0, 0, 0)
        if not spare:
            return 0
        set_word(call.objects, _SCRATCHPAD, spare)
    on_heap = cpython.allocate(size) if size > _ROOM else 0
    tensors = table_at(Tensor, on_heap if size > _ROOM else address_of(call.room))
    call.results = cpython.new_tuple(binding.n_results)
    if not address_of(tensors):
        cpython.raise_no_memory()
    elif call.results and _describe_arguments(call, binding, tensors):
        checks_overlap = call.has_outputs and cpython.integer_in(closure, _CHECKS_OVERLAP)
        thread = cpython.release_gil()
        refusal = execute(binding, call.args, checks_overlap)
        cpython.take_gil(thread)
    cpython.free(on_heap)
    if spare and refusal >= 0:
        argument = address_of(call.objects) + 8 * _SCRATCHPAD
        drop_reference(call_object(item_of(closure, _GIVE_BACK), argument, 1, 0))
    drop_reference(spare)
    if not refusal:
        return call.results
    drop_reference(call.results)
    return call_object(item_of(closure, _REFUSED), values, count, 0) if refusal > 0 else 0


@jit
def _describe_arguments(call: _PythonCall, binding: Binding, tensors: Table[Tensor]) -> bool:
    """False if an allocation has raised."""
    python, call.n_results = call.python, 0
    set_word(call.args, _DIFF_WEIGHTS, 0)  # the loop does not set it in a forward call
    for index in range(binding.n_expected):
        expected = binding.expected[index]
        value = word(call.objects, expected.field)
        if value != python.none and expected.field != _SCRATCHPAD:
            call.has_outputs |= expected.usage & WRITTEN
        if expected.usage & RESULT:
            value = _result(call, expected, index, value)
            if not value:
                return False
        is_given = value != python.none and value != python.unwanted
        set_word(call.args, expected.field, address_of(tensors[index - expected.index]) * is_given)
        if is_given:
            if expected.count > 1 or expected.field == _DIFF_WEIGHTS:
                is_whole = cpython.is_tuple(python, value, expected.count)
                value = item_of(value, expected.index) if is_whole else python.none
            cpython.describe(python, value, tensors[index])
    return True


@jit
def _result(call: _PythonCall, expected: Expected, index: int, given: int) -> int:
    """The object that is returned for this field, or null if an allocation has raised."""
    if expected.index == 0:  # the field's first array: add its object to the results
        if given != call.python.none:
            is_wanted = given != call.python.unwanted
            result = cpython.new_reference(given if is_wanted else call.python.none)
        elif expected.count > 1:
            result = cpython.new_tuple(expected.count)
        else:
            result = _new_array(call, index)
        cpython.set_item(call.results, call.n_results, result)
        call.n_results += 1
    result = item_of(call.results, call.n_results - 1)
    if result and given == call.python.none and expected.count > 1:  # fill the new tuple
        cpython.set_item(result, expected.index, _new_array(call, index))
        return result if item_of(result, expected.index) else 0
    return result


@jit
def _new_array(call: _PythonCall, index: int) -> int:
    return call_object(item_of(item_of(call.closure, _ALLOCATORS), index), 0, 0, 0)
