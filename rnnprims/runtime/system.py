"""All that differs between operating systems: caches, cores, memory, forks and C functions."""

import contextlib
import ctypes
import functools
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import threadpoolctl

IS_LINUX, IS_MACOS, IS_WINDOWS = (sys.platform == name for name in ("linux", "darwin", "win32"))

# For compiled code to call: give up the core, and C11's clock.
C_YIELD = "SwitchToThread" if IS_WINDOWS else "sched_yield"
C_CLOCK = "_timespec64_get" if IS_WINDOWS else "timespec_get"
# The relocations of Windows's own object files do not reach across the address space.
TRIPLE_SUFFIX = "-elf" if IS_WINDOWS else ""

_OPENMP_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
# By LLVM's name: the entry and bit of Linux's auxiliary vector, and macOS's name.
ARM_FEATURES = {"dotprod": (16, 20, "FEAT_DotProd"), "bf16": (26, 14, "FEAT_BF16")}
_PF_FORKNOEXEC = 0x40
AMX_REQUEST = 158, 0x1023, 18  # SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _sysctl(name: str) -> int:
    """A number of macOS's, or 0 if it has none of this name."""
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, 0)
    return value.value


def data_caches(folder: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> dict[int, int]:
    """One core's bytes by level, as far as Linux or macOS reports them."""
    sizes = {}
    if IS_MACOS:  # of a performance core, on a machine that has two kinds
        prefix = "hw.perflevel0" if _sysctl("hw.nperflevels") else "hw"
        sizes[1] = _sysctl(f"{prefix}.l1dcachesize")
        sizes[2] = _sysctl(f"{prefix}.l2cachesize") // (_sysctl(f"{prefix}.cpusperl2") or 1)
    for cache in folder.glob("index*"):
        level, kilobytes = _read(cache / "level"), _read(cache / "size").removesuffix("K")
        if _read(cache / "type") != "Instruction" and level.isdigit() and kilobytes.isdigit():
            sizes[int(level)] = int(kilobytes) << 10
    return {level: size for level, size in sizes.items() if size}


def arm_features() -> list[str]:
    """The dot products that this Arm CPU has. LLVM's list of its features leaves them out."""
    return [
        feature
        for feature, (entry, bit, name) in ARM_FEATURES.items()
        if (IS_LINUX and ctypes.CDLL(None).getauxval(entry) >> bit & 1)
        or (IS_MACOS and _sysctl(f"hw.optional.arm.{name}"))
    ]


@functools.cache
def request_amx() -> bool:
    """Whether Linux lets this x86 process use AMX. A signal's frame then has room for the tile
    registers, so Linux refuses if a thread's signal stack is too small, and refuses later ones."""
    request = map(ctypes.c_long, AMX_REQUEST)
    return IS_LINUX and ctypes.CDLL(None).syscall(*request) == 0


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or its container's CPU quota if that is less. On
    macOS, the performance cores: a step waits for its slowest thread."""
    if IS_LINUX:
        allowed = len(cpus_under_openmp() or os.sched_getaffinity(0))
    elif IS_WINDOWS:
        import psutil

        allowed = len(psutil.Process().cpu_affinity())
    else:
        allowed = (IS_MACOS and _sysctl("hw.perflevel0.logicalcpu")) or os.cpu_count() or 1
    return max(1, min([allowed, *_cgroup_quotas(root)]))


def physical_cores() -> int | None:
    """The machine's cores, not counting hyperthreads, or None if the system does not tell."""
    import psutil

    return psutil.cpu_count(logical=False)


def cpus_under_openmp() -> set[int]:
    """The process's CPUs if OpenMP is told to bind threads, and otherwise none. A runtime then pins
    the main thread, whose own mask no longer tells."""
    settings = {os.environ.get(name, "").strip().lower() for name in _OPENMP_BINDING}
    if not IS_LINUX or settings <= {"", "false", "none", "disabled"}:
        return set()
    cpus = os.sched_getaffinity(0)
    # Asking a runtime starts it, which may pin this thread. So none is asked if it has all CPUs.
    runtimes = threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers
    for runtime in (each.dynlib for each in runtimes if len(cpus) < (os.cpu_count() or 1)):
        for place in range(runtime.omp_get_num_places()):
            numbers = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
            runtime.omp_get_place_proc_ids(place, numbers)
            cpus.update(numbers)
    return cpus


def openmp_functions() -> tuple[int, int] | None:
    """`GOMP_parallel` and `omp_get_thread_num`, from where a framework's own calls resolve. None in
    a forked child, whose runtime would wait for the threads of its parent."""
    stat = _read(Path("/proc/self/stat")).rpartition(")")[2].split()
    if IS_WINDOWS or (stat and int(stat[6]) & _PF_FORKNOEXEC):
        return None
    found = [getattr(ctypes.CDLL(None), n, 0) for n in ("GOMP_parallel", "omp_get_thread_num")]
    parallel, thread_number = (ctypes.cast(each, ctypes.c_void_p).value for each in found)
    return (parallel, thread_number) if parallel and thread_number else None


def at_fork(**hooks: Callable[[], object]) -> None:
    if not IS_WINDOWS:
        os.register_at_fork(**hooks)


def swap_signal_handler(number: int, handler: Any) -> Any:
    """Python's handler alone. `signal.signal` also replaces what C code, such as gevent's or
    faulthandler's, has installed."""
    if IS_WINDOWS:
        return signal.signal(number, handler)
    sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(256)
    sigaction(number, None, action)
    previous = signal.signal(number, handler)
    sigaction(number, action, None)
    return previous


def copy_owner(original: Path, copy: Path) -> bool:
    """Whether the copy has the original's owner. Only root may give a file away."""
    status = original.stat()
    with contextlib.suppress(OSError):
        if not IS_WINDOWS:
            os.chown(copy, status.st_uid, status.st_gid)
    return copy.stat().st_uid == status.st_uid


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's bytes, or its container's limit if that is less."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for new, old in _cgroup_folders(root, "memory"):
        texts = _read(new / "memory.max"), _read(old / "memory.limit_in_bytes")
        limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


def _cgroup_quotas(root: Path) -> Iterator[int]:
    """Whole cores."""
    for new, old in _cgroup_folders(root, "cpu"):
        for quota in (
            _read(new / "cpu.max").split(),
            [_read(old / "cpu.cfs_quota_us"), _read(old / "cpu.cfs_period_us")],
        ):
            if len(quota) == 2 and all(map(str.isdigit, quota)) and int(quota[1]):
                yield int(quota[0]) // int(quota[1])


def _cgroup_folders(root: Path, controller: str) -> Iterator[tuple[Path, Path]]:
    """Each control group above this process: where version 2 and version 1 would keep it."""
    groups = {Path()}
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            groups |= {own, *own.parents}
    mount = root / "sys/fs/cgroup"
    return ((mount / group, mount / controller / group) for group in groups)


def cache_folder() -> Path:
    if chosen := os.environ.get("RNNPRIMS_CACHE_DIR"):
        return Path(chosen)
    import platformdirs  # Here, so that `perf.gpu` runs from a checkout with nothing installed.

    return platformdirs.user_cache_path("rnnprims", appauthor=False)
