"""A framework's tensors as compiled code reads them, through DLPack's C exchange API."""

import ctypes

from rnnprims.cpu.arguments import MAX_RANK, Tensor
from rnnprims.hosts.cpython import capsule_pointer
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import call, local, word
from rnnprims.runtime.records import Function, Record

_MAJOR_VERSION, _CPU, _N_KINDS = 1, 1, 3
_KINDS = int.from_bytes(b"iuf", "little")  # NumPy's letters for DLPack's first type codes


class _DlTensor(Record):
    data: int
    device: int  # two C ints: its type and its number
    form: int  # from the low end: the rank (4 bytes), the type's code (1), bits (1) and lanes (2)
    shape: int
    strides: int  # in elements
    byte_offset: int


def describer_of(tensor_class: type) -> int:
    """The address of the class's `dltensor_from_py_object_no_sync`."""
    capsule = tensor_class.__dlpack_c_exchange_api__  # type: ignore[attr-defined]
    table = capsule_pointer(capsule, b"dlpack_exchange_api")
    # A table has its version, the table of an earlier version, and then the functions.
    while table and ctypes.c_uint32.from_address(table).value != _MAJOR_VERSION:
        table = ctypes.c_void_p.from_address(table + 8).value
    if not (function := table and ctypes.c_void_p.from_address(table + 8 * 5).value):
        raise RuntimeError(f"{tensor_class}: expected DLPack's C exchange API of version 1")
    return function


@jit
def describe(describer: Function, value: int, tensor: Tensor) -> bool:
    """False, perhaps with an error set, for anything but numbers in the host's memory."""
    theirs = local(_DlTensor)
    if call(describer, value, theirs) & 0xFFFFFFFF or theirs.device & 0xFFFFFFFF != _CPU:
        return False
    rank, code, bits = theirs.form & 0xFFFFFFFF, theirs.form >> 32 & 0xFF, theirs.form >> 40 & 0xFF
    if rank > MAX_RANK or code >= _N_KINDS or theirs.form >> 48 != 1:
        return False
    tensor.data, tensor.rank, tensor.writable = theirs.data + theirs.byte_offset, rank, 1
    tensor.dtype = (_KINDS >> 8 * code & 0xFF) << 8 | bits >> 3
    for index in range(rank):
        axis = tensor.axes[index]
        axis.size, axis.stride = word(theirs.shape, index), word(theirs.strides, index) * bits >> 3
    return True
