"""The driver's C interface on top of an emulated device, so that `rnnprims.cuda.runtime.driver` and
NVIDIA's bindings run for real. It takes a process of its own, since the bindings load it once.

The bindings find every function through cuGetProcAddress, so only that one is written in C.
"""

import ctypes
import functools
import subprocess
from ctypes import CFUNCTYPE, c_char_p, c_int, c_uint64

from rnnprims.cuda.codegen import compiler
from rnnprims.cuda.runtime import driver
from tests.cuda.emulator.device import EmulatedDevice

_SHIM = """
void *(*find)(const char *);
int cuGetProcAddress_v2(const char *name, void **function) { *function = find(name); return 0; }
"""
_INVALID_VALUE, _OUT_OF_MEMORY, _INVALID_CONTEXT = 1, 2, 201
_COOPERATIVE_LAUNCH_TOO_LARGE = 720
_CAPTURE_UNSUPPORTED, _CAPTURE_IMPLICIT = 900, 906
_GLOBAL, _RELAXED = 0, 2
_CONTEXT, _POOL, _EVENT = 0xC0, 0xB0, 0xE0
_WITHOUT_CONTEXT = ("Init", "Driver", "Device", "CtxPush")


def _build(folder):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o"]
    subprocess.run([*command, folder / "libcuda.so.1"], input=_SHIM, text=True, check=True)


@functools.cache  # which keeps its callbacks alive
def start(folder, compiles=False):
    """Puts the emulator behind the bindings of this process. It runs the kernels' source, so
    their machine code is not needed."""
    kernels = {}

    def machine_code(kernel, architecture):
        kernels[entry := f"kernel_{len(kernels)}"] = kernel
        return entry, compiler.machine_code(kernel, architecture)[1] if compiles else b"\x7fELF"

    _build(folder)
    driver.machine_code = machine_code
    library = Driver(kernels)
    library.install(folder)
    return library


def _put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def _int(word):
    return word & 0xFFFFFFFF  # the rest of its register is undefined


class Driver:
    """Each method is the function of its name. Every argument arrives as a 64-bit word."""

    def __init__(self, kernels):
        """`kernels` gives the kernel of each entry's name, once it is compiled."""
        self.device, self.depth, self.errors = EmulatedDevice(), 0, []
        self._kernels, self._functions, self._limits, self._kept = kernels, [None], {}, []
        self.device.__enter__()
        self.mode, self.captures_apart = _GLOBAL, False  # on a stream that waits for no other

    def install(self, folder):
        library = ctypes.CDLL(folder / "libcuda.so.1")
        self._kept.append(CFUNCTYPE(c_uint64, c_char_p)(self._find))
        ctypes.c_void_p.in_dll(library, "find").value = self._address(self._kept[-1])

    @staticmethod
    def _address(function):
        return ctypes.cast(function, ctypes.c_void_p).value

    def _find(self, name):
        if (method := getattr(self, name.decode()[2:], None)) is None:
            return 0

        def call(*arguments):
            if not (self.depth or method.__name__.startswith(_WITHOUT_CONTEXT)):
                return _INVALID_CONTEXT
            try:
                return method(*arguments) or 0
            except Exception as error:
                self.errors.append(error)
                return _INVALID_VALUE

        self._kept.append(CFUNCTYPE(c_int, *[c_uint64] * (method.__code__.co_argcount - 1))(call))
        return self._address(self._kept[-1])

    def Init(self, flags):
        assert not _int(flags)

    def DriverGetVersion(self, result):
        _put(result, 13000, c_int)

    def DeviceGet(self, result, ordinal):
        _put(result, _int(ordinal), c_int)

    def DeviceGetAttribute(self, result, attribute, device):
        target = self.device.target
        known = {
            16: target.cores,
            38: target.l2_bytes,
            75: 9,
            76: 0,
            95: 1,
            97: target.shared_bytes + 1024,
        }
        _put(result, known[_int(attribute)], c_int)

    def DeviceGetName(self, result, size, device):
        name = self.device.target.device_name.encode() + b"\0"
        ctypes.memmove(result, name, len(name))

    def DeviceTotalMem(self, result, device):
        _put(result, self.device.target.memory_bytes)

    def DevicePrimaryCtxRetain(self, result, device):
        _put(result, _CONTEXT)

    def CtxPushCurrent(self, context):
        assert context == _CONTEXT
        self.depth += 1

    def CtxPopCurrent(self, result):
        self.depth -= 1

    def CtxGetDevice(self, result):
        _put(result, 0, c_int)

    def ModuleLoadData(self, result, image):
        assert ctypes.string_at(image, 4) == b"\x7fELF"
        _put(result, 1)

    def ModuleGetFunction(self, result, module, entry):
        _put(result, len(self._functions))
        self._functions.append(self._kernels[ctypes.string_at(entry).decode()])

    def FuncSetAttribute(self, function, attribute, value):
        if _int(attribute) != 14:  # which allows large clusters
            assert _int(attribute) == 8  # the most dynamic shared memory
            self._limits[function] = _int(value)

    def _launch(self, cooperative, function, sizes, stream, parameters):
        kernel, sizes = self._functions[function], tuple(map(_int, sizes))
        assert sizes[3:] == (kernel.threads, 1, 1, kernel.shared_bytes)
        assert cooperative == kernel.cooperative and sizes[-1] <= self._limits[function]
        self.device.launch(kernel, self.device.load(kernel), sizes[:3], parameters, stream)

    def LaunchKernel(self, function, x, y, z, u, v, w, shared, stream, parameters, extra):
        assert not extra
        self._launch(False, function, (x, y, z, u, v, w, shared), stream, parameters)

    def LaunchCooperativeKernel(self, function, x, y, z, u, v, w, shared, stream, parameters):
        if _int(x) * _int(y) * _int(z) > self.device.target.cores:
            return _COOPERATIVE_LAUNCH_TOO_LARGE
        return self._launch(True, function, (x, y, z, u, v, w, shared), stream, parameters)

    def MemPoolCreate(self, result, properties):
        assert list((c_int * 4).from_address(properties)) == [1, 0, 1, 0]  # pinned, on device 0
        _put(result, _POOL)

    def MemPoolSetAttribute(self, pool, attribute, value):
        assert (pool, _int(attribute)) == (_POOL, 4) and c_uint64.from_address(value).value

    def MemAlloc(self, result, nbytes):
        if nbytes > self.device.target.memory_bytes:
            return _OUT_OF_MEMORY
        return _put(result, self.device.allocate(nbytes, None))

    def MemAllocFromPoolAsync(self, result, nbytes, pool, stream):
        assert pool == _POOL
        _put(result, self.device.allocate(nbytes, stream))

    def MemFree(self, address):
        if self.captures_apart and self.mode != _RELAXED:
            return _CAPTURE_UNSUPPORTED
        return self.device.free(address, None)

    def ThreadExchangeStreamCaptureMode(self, address):
        mode = c_int.from_address(address)
        self.mode, mode.value = mode.value, self.mode

    def MemFreeAsync(self, address, stream):
        self.device.free(address, stream)

    def MemsetD8Async(self, address, byte, nbytes, stream):
        assert not byte & 0xFF
        self.device.zero(address, nbytes, stream)

    def MemcpyDtoDAsync(self, target, source, nbytes, stream):
        self.device.copy(target, source, nbytes, stream)

    def MemcpyHtoDAsync(self, target, source, nbytes, stream):
        ctypes.memmove(self.device.memory.bytes(target, nbytes).ctypes.data, source, nbytes)

    def MemcpyDtoHAsync(self, target, source, nbytes, stream):
        ctypes.memmove(target, self.device.memory.bytes(source, nbytes).ctypes.data, nbytes)

    def StreamSynchronize(self, stream):
        self.device.synchronize(stream)

    def StreamIsCapturing(self, stream, result):
        if not stream and self.device.is_capturing(stream):
            return _CAPTURE_IMPLICIT
        return _put(result, self.device.is_capturing(stream), c_int)

    def EventCreate(self, result, flags):
        _put(result, _EVENT)

    def EventRecord(self, event, stream):
        self._recorded = {event: stream}

    def StreamWaitEvent(self, stream, event, flags):
        self.device.order(self._recorded[event], stream)

    def EventDestroy(self, event):
        del self._recorded[event]

    def PointerGetAttribute(self, result, attribute, address):
        assert _int(attribute) == 9  # the device's ordinal
        return _put(result, 0, c_int) if self.device.owns(address) else _INVALID_VALUE
