"""Whether a folder, or a GPU's host, can take what is offloaded."""

import os
import shutil
from pathlib import Path

import psutil

from scrimp.memory import _host
from scrimp.memory._devices import Device
from scrimp.memory._sizes import format_size

_RAM_FILE_SYSTEMS = ("tmpfs", "ramfs", "devtmpfs", "rootfs", "hugetlbfs")
_RAM_DEVICES = ("/dev/zram", "/dev/ram")


def is_in_ram(folder: Path) -> bool:
    """Return whether `folder` is on a file system that is backed by RAM."""
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    if not mounts:
        return False
    # If two mounts have the same mount point, the later mount hides the earlier.
    mount = max(reversed(mounts), key=lambda m: len(m.mountpoint))
    return mount.fstype in _RAM_FILE_SYSTEMS or mount.device.startswith(_RAM_DEVICES)


def nearest_folder(path: Path) -> Path:
    """Return `path` if it is a folder, or else the nearest folder above it."""
    path = path.resolve()
    return next(each for each in (path, *path.parents) if each.is_dir())


def host_free_bytes() -> int:
    return _host.available_bytes() - _host.resident_bytes()


def offload_obstacle(device: Device, folder: Path, nbytes: int, saved_bytes: int) -> str | None:
    """Return why a run cannot offload `nbytes` of arrays, or None if it can.

    A GPU's go to host memory. A CPU's go to `folder`, which also needs room for the `saved_bytes`
    that saves will add.
    """
    if not device.is_host:
        return _shortage("host memory", host_free_bytes(), nbytes)
    if is_in_ram(folder):
        return f"{folder} is kept in RAM; put --out on a disk"
    if not os.access(folder, os.W_OK):
        return f"{folder} cannot be written; give another --out"
    return _shortage(str(folder), shutil.disk_usage(folder).free, nbytes + saved_bytes)


def _shortage(place: str, free: int, needed: int) -> str | None:
    if free >= needed:
        return None
    return f"{place} has {format_size(free)} free of the {format_size(needed)} that it needs"
