"""The memory that this process uses and has left, according to the operating system."""

import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from scrimp.memory._linux import kernel_text
from scrimp.memory._sizes import KIB

_STATUS = Path("/proc/self/status")


class _CgroupFiles(NamedTuple):
    """The names of a memory cgroup's files, and of the fields in its `memory.stat`."""

    mount: str
    limits: tuple[str, ...]
    usage: str
    caches: tuple[str, ...]  # the kernel takes these back before it throttles or kills
    mapped: str  # the part of the caches that processes have resident


_CGROUP_V2 = _CgroupFiles(
    mount="sys/fs/cgroup",
    limits=("memory.max", "memory.high"),  # above the second, a process is slowed to a crawl
    usage="memory.current",
    caches=("inactive_file", "active_file", "slab_reclaimable"),
    mapped="file_mapped",
)
_CGROUP_V1 = _CgroupFiles(
    mount="sys/fs/cgroup/memory",
    limits=("memory.limit_in_bytes",),
    usage="memory.usage_in_bytes",
    caches=("total_inactive_file", "total_active_file"),
    mapped="total_mapped_file",
)


def resident_bytes() -> int:
    return int(_process(os.getpid()).memory_info().rss)


@cache
def _process(pid: int) -> psutil.Process:
    """A pass asks for its memory thousands of times, and making one takes most of that time."""
    return psutil.Process(pid)


def heap_bytes() -> int:
    """Return the anonymous resident bytes, which unlike code pages do not vary with the cache."""
    kib = _field(_STATUS, "RssAnon:")
    return resident_bytes() if kib is None else kib * KIB


def peak_resident_bytes() -> int:
    """Return the highest resident size that this process has ever had."""
    # Linux's ru_maxrss starts at the parent's size after a fork, so prefer VmHWM.
    peak = _field(_STATUS, "VmHWM:")
    if peak is not None:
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
    for line in kernel_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            files = _CGROUP_V2
        elif "memory" in controllers.split(","):
            files = _CGROUP_V1
        else:
            continue
        # Any ancestor may hold the limit, and a container may see only the topmost one.
        leaf = Path(group.lstrip("/"))
        for level in (leaf, *leaf.parents):
            headroom = _headroom(root / files.mount / level, files)
            if headroom is not None:
                yield headroom


def _headroom(folder: Path, files: _CgroupFiles) -> int | None:
    """Return a cgroup's lowest limit less what it cannot reclaim, or None if it has no limit."""
    words = (kernel_text(folder / name).strip() for name in files.limits)
    limits = [int(word) for word in words if word.isdigit()]
    usage = kernel_text(folder / files.usage).strip()
    if not limits or not usage.isdigit():
        return None
    statistics = folder / "memory.stat"
    cached = sum(_field(statistics, name) or 0 for name in files.caches)
    reclaimable = max(0, cached - (_field(statistics, files.mapped) or 0))
    return max(0, min(limits) - int(usage) + reclaimable)


def _field(path: Path, name: str) -> int | None:
    """Return the number after `name` in a file of "name value" lines, or None if it is absent."""
    rows = map(str.split, kernel_text(path).splitlines())
    return next((int(row[1]) for row in rows if row[:1] == [name]), None)
