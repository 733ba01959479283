"""How the compiled operator calls Python, from any of ONNX Runtime's threads.

A callback is a method of the kernel that has a handle. It returns an address, or else an
`OrtStatus *` negated. ctypes cannot do this job: if a callback of its own is interrupted, it drops
the exception and returns garbage.
"""

from rnnprims.hosts import cpython
from rnnprims.hosts.onnx_runtime.c_api import CREATE_STATUS, FAIL
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import Words, c_function, call, free, local, malloc, set_word, word
from rnnprims.runtime.records import Constants, Record

METHODS = "infer_shapes", "attach", "explain", "note_inputs"
INFER_SHAPES, ATTACH, EXPLAIN, NOTE_INPUTS = range(len(METHODS))
_enter_python = c_function("PyGILState_Ensure", returns_int=True)
_leave_python = c_function("PyGILState_Release")
_fetch_error, _restore_error = c_function("PyErr_Fetch"), c_function("PyErr_Restore")
_add_pending_call = c_function("Py_AddPendingCall", returns_int=True)


class Callbacks(Record):
    api: int
    interrupted: Constants  # a message
    dispatch: int  # a Python function: see `kernel.py`


@jit
def ask_python(python: Callbacks, method: int, handle: int, context: int, argument: int) -> int:
    """`argument` is the method's own: an element type, or a scratchpad's bytes."""
    state, arguments = _enter_python(), local(Words)
    for index, value in enumerate((method, handle, context, argument)):
        set_word(arguments, index, value)
    result = cpython.call_with_integers(python.dispatch, 0, arguments, 4)
    if result:
        answer = cpython.as_integer(result)
    else:
        _postpone_error()
        answer = -call(word(python.api, CREATE_STATUS), FAIL, python.interrupted)
    cpython.drop_reference(result)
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
