"""An exported network's `is_supported`, which asks the CPU or the system."""

import functools
import operator

from llvmlite import ir

from rnnprims.conf.platforms import Platform
from rnnprims.cpu.codegen.vector import I8, I32, I64, Kernel, Value, intrinsic
from rnnprims.jit.linker import x86_function
from rnnprims.runtime.system import AMX_REQUEST, ARM_FEATURES

_EAX, _EBX, _ECX, _EDX = range(4)
# By LLVM's name: CPUID's leaf, subleaf, register and bit.
_CPUID = {
    "fma": (1, 0, _ECX, 12), "xsave": (1, 0, _ECX, 27), "avx": (1, 0, _ECX, 28),
    "f16c": (1, 0, _ECX, 29), "avx2": (7, 0, _EBX, 5), "avx512f": (7, 0, _EBX, 16),
    "avx512dq": (7, 0, _EBX, 17), "avx512bw": (7, 0, _EBX, 30), "avx512vl": (7, 0, _EBX, 31),
    "avx512vnni": (7, 0, _ECX, 11), "amx-bf16": (7, 0, _EDX, 22), "amx-tile": (7, 0, _EDX, 24),
    "amx-int8": (7, 0, _EDX, 25), "avxvnni": (7, 1, _EAX, 4), "avx512bf16": (7, 1, _EAX, 5),
}  # fmt: skip
_SAVED_REGISTERS = {"avx": 0x6, "avx512f": 0xE0, "amx-tile": 0x60000}  # bits of XCR0
_WINDOWS_FEATURES = {"dotprod": 43, "bf16": 68}
# LLVM has no intrinsic for CPUID. (leaf, subleaf, int32[4]) saves rbx, moves the arguments, asks,
# and stores the four registers. The other reads XCR0.
X86_SOURCE = x86_function(
    "rnnprims.cpuid", "53 4989d0 89f8 89f1 0fa2 418900 41895804 41894808 4189500c 5b c3"
) + x86_function("rnnprims.xgetbv", "31c9 0f01d0 c3")


def emit_is_supported(module: ir.Module, name: str, platform: Platform) -> None:
    """On x86 it needs `X86_SOURCE`."""
    with Kernel(module, name, "", I32) as kernel:
        room = kernel.local(64)
        if platform.features and platform.architecture == "x86_64":
            _require_of_x86(kernel, platform, room)
        for feature in platform.features if platform.architecture == "aarch64" else ():
            kernel.return_unless(_arm_has(kernel, platform.system, feature, room), 0)
        kernel.result = kernel.constant(I32, 1)


def _require_of_x86(kernel: Kernel, platform: Platform, registers: Value) -> None:
    def ask(instruction: str, leaf: int = 0, subleaf: int = 0) -> Value:
        numbers = (kernel.constant(I32, number) for number in (leaf, subleaf))
        answer = intrinsic(f"rnnprims.{instruction}", I32, *numbers, registers)
        answer.ir.cconv = answer.ir.callee.calling_convention = "x86_64_sysvcc"
        return answer

    features = "xsave", "avx", *platform.features
    kernel.return_unless(ask("cpuid") >= 7, 0)  # the last leaf
    for leaf, subleaf, register, bit in map(_CPUID.__getitem__, features):
        ask("cpuid", leaf, subleaf)
        kernel.return_unless(((registers + 4 * register).load(I32) >> bit & 1) > 0, 0)
    saved = functools.reduce(operator.or_, (_SAVED_REGISTERS.get(name, 0) for name in features))
    kernel.return_unless((ask("xgetbv") & saved).compare("==", saved), 0)
    if platform.target.has_amx and platform.system == "linux":
        request = (kernel.constant(I64, number) for number in AMX_REQUEST)
        kernel.return_unless(intrinsic("syscall", I64, *request).compare("==", 0), 0)


def _arm_has(kernel: Kernel, system: str, feature: str, room: Value) -> Value:
    entry, bit, name = ARM_FEATURES[feature]
    if system == "linux":
        return (intrinsic("getauxval", I64, kernel.constant(I64, entry)) >> bit & 1) > 0
    if system == "windows":
        number = kernel.constant(I32, _WINDOWS_FEATURES[feature])
        return intrinsic("IsProcessorFeaturePresent", I32, number).compare("!=", 0)
    key, zero = f"hw.optional.arm.{name}\0".encode(), kernel.constant(I64, 0)
    (room + 16).store(kernel.constant(ir.VectorType(I8, len(key)), list(key)))
    room.store(kernel.constant(ir.VectorType(I64, 2), [0, 8]))  # the answer, and its size
    intrinsic("sysctlbyname", I32, room + 16, room, room + 8, zero, zero)
    return room.load(I64) > 0
