"""The memory that this process uses and has left, according to the operating system."""

import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from scrimp.memory._sizes import KIB

# For each cgroup version: the limit, the usage, and the reclaimable part of the usage.
_CGROUP_V2 = ("memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def heap_bytes() -> int:
    """Return the anonymous resident bytes, which unlike code pages do not vary with the cache."""
    kib = _field(Path("/proc/self/status"), "RssAnon:")
    return resident_bytes() if kib is None else kib * KIB


def peak_resident_bytes() -> int:
    """Return the highest resident size that this process has ever had."""
    # Linux's ru_maxrss starts at the parent's size after a fork, so prefer VmHWM.
    if (peak := _field(Path("/proc/self/status"), "VmHWM:")) is not None:
        return peak * KIB
    try:
        import resource
    except ImportError:  # Windows
        return int(getattr(psutil.Process().memory_info(), "peak_wset", resident_bytes()))
    unit = 1 if sys.platform == "darwin" else KIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def available_bytes() -> int:
    """Return the most that this process could hold: its resident bytes plus the free memory."""
    free = min([psutil.virtual_memory().available, *cgroup_headrooms(Path("/"))])
    return resident_bytes() + free


def cgroup_headrooms(root: Path) -> Iterator[int]:
    """Yield the bytes left under each cgroup memory limit that applies to this process."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, (limit_file, usage_file, cache) = root / "sys/fs/cgroup", _CGROUP_V2
        elif "memory" in controllers.split(","):
            mount, (limit_file, usage_file, cache) = root / "sys/fs/cgroup/memory", _CGROUP_V1
        else:
            continue
        # Any ancestor may hold the limit, and a container may see only the topmost one.
        leaf = Path(group.lstrip("/"))
        for folder in (mount / level for level in (leaf, *leaf.parents)):
            limit, usage = _read(folder / limit_file).strip(), _read(folder / usage_file).strip()
            if limit.isdigit() and usage.isdigit():
                reclaimable = _field(folder / "memory.stat", cache) or 0
                yield max(0, int(limit) - int(usage) + reclaimable)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _field(path: Path, name: str) -> int | None:
    """Return the number after `name` in a file of "name value" lines, or None if it is absent."""
    rows = map(str.split, _read(path).splitlines())
    return next((int(row[1]) for row in rows if row[:1] == [name]), None)
