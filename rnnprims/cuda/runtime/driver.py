"""Every call to the CUDA driver. The tests' emulator stands in for this module's devices.

Work goes to a device's primary context, which PyTorch, CuPy and Numba use too. Addresses and
streams are plain integers. A device's methods are for use inside `with device:`.
"""

import functools
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from rnnprims.cuda.codegen.compiler import machine_code
from rnnprims.cuda.codegen.jit import CudaKernel
from rnnprims.cuda.codegen.ptx import VECTOR
from rnnprims.cuda.tiling import PORTABLE_CLUSTER, CudaTarget
from rnnprims.runtime.lazy import lazy

_SUCCESS = cuda.CUresult.CUDA_SUCCESS
_OLDEST_ARCHITECTURE = 80  # the first with asynchronous copies
_STATIC_SHARED_BYTES = 1024  # which the linker reports for a kernel that declares none
_KEPT_POOL_BYTES = 256 << 20  # freed bytes that stay mapped between calls
_CAPTURE_ADVICE = ". Make the same call once before the capture, and give it device arrays"
# These say that a launch asks for more than the context has. Unlike a fault, they are not sticky.
_REFUSALS = (
    cuda.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,
    cuda.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE,
    cuda.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
    cuda.CUresult.CUDA_ERROR_NOT_SUPPORTED,
)


class LaunchRefusedError(RuntimeError):
    """Nothing of the launch has run, and the device can still be used."""

    @property
    def fault(self) -> str:
        return f"was refused with {str(self).removeprefix('engine: ')}"


def _checked(returned: tuple[Any, ...]) -> Any:
    """Each binding returns a status, and then its result if it has one."""
    if returned[0] != _SUCCESS:
        name = returned[0].name
        advice = _CAPTURE_ADVICE if name.startswith("CUDA_ERROR_STREAM_CAPTURE") else ""
        raise (MemoryError if name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError)(
            f"engine: {name}{advice}"
        )
    return returned[-1]


class Device:
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        handle = _checked(cuda.cuDeviceGet(ordinal))
        self.target = _describe(handle)
        self._context = _checked(cuda.cuDevicePrimaryCtxRetain(handle))
        self._functions: dict[CudaKernel, Any] = {}

    def __enter__(self) -> None:
        _checked(cuda.cuCtxPushCurrent(self._context))

    def __exit__(self, *exception: object) -> None:
        _checked(cuda.cuCtxPopCurrent())

    def load(self, kernel: CudaKernel) -> Any:
        """Compiles a kernel, once, and returns what `launch` takes."""
        if kernel not in self._functions:
            entry, cubin = machine_code(kernel, self.target.name)
            module = _checked(cuda.cuModuleLoadData(cubin))
            function = _checked(cuda.cuModuleGetFunction(module, entry.encode()))
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(cuda.cuFuncSetAttribute(function, limit, kernel.shared_bytes))
            if kernel.cluster > PORTABLE_CLUSTER:
                large = (
                    cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
                )
                _checked(cuda.cuFuncSetAttribute(function, large, 1))
            self._functions[kernel] = function
        return self._functions[kernel]

    def launch(
        self, kernel: CudaKernel, function: Any, grid: tuple[int, ...], parameters: int, stream: int
    ) -> None:
        """`parameters` is the address of a table of pointers to the kernel's arguments. The driver
        reads them before this returns."""
        (x, y, z), threads, shared = grid, kernel.threads, kernel.shared_bytes
        if kernel.cooperative:
            returned = cuda.cuLaunchCooperativeKernel(
                function, x, y, z, threads, 1, 1, shared, stream, parameters
            )
        else:
            returned = cuda.cuLaunchKernel(
                function, x, y, z, threads, 1, 1, shared, stream, parameters, 0
            )
        if returned[0] != _SUCCESS:
            if returned[0] in _REFUSALS:
                raise LaunchRefusedError(f"engine: {returned[0].name}")
            _checked(returned)

    def is_capturing(self, stream: int) -> bool:
        """Whether work on this stream goes into a graph or, on the default one, would end the
        capture of another stream that waits for it."""
        returned = cuda.cuStreamIsCapturing(stream)
        if returned[0] == cuda.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
            return True
        return _checked(returned) != cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE

    @lazy
    def _pool(self) -> Any:
        """A memory pool of our own: the default one unmaps its memory at each synchronisation."""
        properties = cuda.CUmemPoolProps()
        properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.ordinal
        pool = _checked(cuda.cuMemPoolCreate(properties))
        threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        _checked(cuda.cuMemPoolSetAttribute(pool, threshold, cuda.cuuint64_t(_KEPT_POOL_BYTES)))
        return pool

    def allocate(self, nbytes: int, stream: int | None) -> int:
        """Allocates in stream order, which is quick. If `stream` is None, any stream may use it."""
        if stream is None:
            return int(_checked(cuda.cuMemAlloc(max(nbytes, 1))))
        return int(_checked(cuda.cuMemAllocFromPoolAsync(max(nbytes, 1), self._pool, stream)))

    def free(self, address: int, stream: int | None) -> None:
        """Any stream may be in a capture, and no call finds out. Only in the relaxed mode does
        freeing leave that capture valid."""
        exchange = cuda.cuThreadExchangeStreamCaptureMode
        mode = _checked(exchange(cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            _checked(
                cuda.cuMemFree(address) if stream is None else cuda.cuMemFreeAsync(address, stream)
            )
        finally:
            exchange(mode)

    def zero(self, address: int, nbytes: int, stream: int) -> None:
        _checked(cuda.cuMemsetD8Async(address, 0, nbytes, stream))

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        _checked(cuda.cuMemcpyDtoDAsync(target, source, nbytes, stream))

    def upload(self, address: int, array: np.ndarray, stream: int) -> None:
        """Pageable memory has been read when this returns, unless a graph is being captured: see
        `capture.send`. Pinned memory is read later."""
        _checked(cuda.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, stream))

    def download(self, array: np.ndarray, address: int, stream: int) -> None:
        _checked(cuda.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, stream))

    def synchronize(self, stream: int) -> None:
        _checked(cuda.cuStreamSynchronize(stream))

    def order(self, earlier: int, later: int) -> None:
        """Makes one stream wait for what another holds now. The host does not wait."""
        event = _checked(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        _checked(cuda.cuEventRecord(event, earlier))
        _checked(cuda.cuStreamWaitEvent(later, event, 0))
        _checked(cuda.cuEventDestroy(event))

    def owns(self, address: int) -> bool:
        attribute = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return cuda.cuPointerGetAttribute(attribute, address) == (_SUCCESS, self.ordinal)


def _describe(handle: Any) -> CudaTarget:
    def attribute(name: str) -> int:
        known = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _checked(cuda.cuDeviceGetAttribute(known, handle))

    name = _checked(cuda.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode()
    version = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    if version < _OLDEST_ARCHITECTURE:
        raise RuntimeError(
            f"engine: expected a GPU of sm_{_OLDEST_ARCHITECTURE} or later, "
            f"found {name} (sm_{version})"
        )
    return CudaTarget(
        name=f"sm_{version}",
        vector_bytes=VECTOR,
        tiles=(),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        cores=attribute("MULTIPROCESSOR_COUNT"),
        device_name=name,
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - _STATIC_SHARED_BYTES,
        memory_bytes=_checked(cuda.cuDeviceTotalMem(handle)),
        cooperative=bool(attribute("COOPERATIVE_LAUNCH")),
    )


@functools.cache
def _start() -> None:
    try:
        _checked(cuda.cuInit(0))
    except (RuntimeError, OSError) as error:  # a missing driver raises; a missing GPU is a status
        raise RuntimeError(
            "engine: 'cuda' needs an NVIDIA GPU and its driver, but CUDA did not start: "
            + str(error).removeprefix("engine: ")
        ) from None
    found, needed = _checked(cuda.cuDriverGetVersion()) // 1000, cuda.CUDA_VERSION // 1000
    if found < needed:
        raise RuntimeError(
            f"engine: expected a driver for CUDA {needed}, found one for CUDA {found}: update "
            f"it, or pip install 'numba-cuda[cu{found}]'"
        )


@functools.cache
def device_at(ordinal: int) -> Device:
    _start()
    return Device(ordinal)


def current_device() -> Device:
    """The device of this thread's context, as PyTorch, CuPy or Numba set it; or else the first."""
    _start()
    status, handle = cuda.cuCtxGetDevice()
    return device_at(int(handle) if status == _SUCCESS else 0)
