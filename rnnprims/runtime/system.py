"""What the operating system says of the machine: its caches, cores and memory."""

import os
from collections.abc import Iterator
from pathlib import Path


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def data_caches(folder: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> dict[int, int]:
    """Bytes by level, as far as Linux reports them."""
    sizes = {}
    for cache in folder.glob("index*"):
        level, kilobytes = _read(cache / "level"), _read(cache / "size").removesuffix("K")
        if _read(cache / "type") != "Instruction" and level.isdigit() and kilobytes.isdigit():
            sizes[int(level)] = int(kilobytes) << 10
    return {level: size for level, size in sizes.items() if size}


def usable_cores(root: Path = Path("/")) -> int:
    """The cores in this process's affinity mask, or its container's CPU quota if that is less."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([allowed or 1, *_cgroup_quotas(root)]))


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's bytes, or its container's limit if that is less."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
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
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("RNNPRIMS_CACHE_DIR") or Path(shared, "rnnprims"))
