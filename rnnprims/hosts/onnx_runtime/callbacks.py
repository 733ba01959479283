"""How the compiled operator calls Python, from any of ONNX Runtime's threads.

A callback takes a kernel's handle and two more integers. It returns an address, or else an
`OrtStatus *` negated. ctypes cannot do this job: if a callback of its own is interrupted, it drops
the exception and returns garbage.
"""

from rnnprims.hosts import cpython
from rnnprims.hosts.onnx_runtime.c_api import CREATE_STATUS, FAIL
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import Words, c_function, call, local, set_word, word
from rnnprims.runtime.records import Constants, Record

malloc, free = c_function("malloc"), c_function("free")
_enter_python = c_function("PyGILState_Ensure", returns_int=True)
_leave_python = c_function("PyGILState_Release")
_fetch_error, _restore_error = c_function("PyErr_Fetch"), c_function("PyErr_Restore")
_add_pending_call = c_function("Py_AddPendingCall", returns_int=True)


class Callbacks(Record):
    """The functions are Python objects: see `kernel.py`."""

    api: int
    interrupted: Constants  # a message
    infer_shapes: int
    attach: int
    explain: int
    note_inputs: int


@jit
def ask_python(python: Callbacks, function: int, handle: int, context: int, size: int) -> int:
    state, arguments, result = _enter_python(), local(Words), 0
    set_word(arguments, 0, cpython.new_integer(handle))
    set_word(arguments, 1, cpython.new_integer(context))
    set_word(arguments, 2, cpython.new_integer(size))
    if word(arguments, 0) and word(arguments, 1) and word(arguments, 2):
        result = cpython.call_object(function, arguments, 3, 0)
    if result:
        answer = cpython.as_integer(result)
    else:
        _postpone_error()
        answer = -call(word(python.api, CREATE_STATUS), FAIL, python.interrupted)
    cpython.drop_reference(result)
    for index in range(3):
        cpython.drop_reference(word(arguments, index))
    _leave_python(state)
    return answer


@jit
def _postpone_error() -> None:
    """A callback lets only the likes of KeyboardInterrupt pass. The main thread raises it again
    once ONNX Runtime has returned."""
    error = malloc(24)  # its type, its value and its traceback
    if error:
        _fetch_error(error, error + 8, error + 16)
        _add_pending_call(_raise_again, error)
    cpython.clear_error()


@jit
def _raise_again(error: int) -> int:
    _restore_error(word(error, 0), word(error, 1), word(error, 2))
    free(error)
    return -1


@jit
def release_object(python_object: int) -> None:
    state = _enter_python()
    cpython.drop_reference(python_object)
    _leave_python(state)
