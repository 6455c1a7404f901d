"""Turning a measurement that wobbles into a figure that does not.

The size of the runtime decides how batches are cut, and so the last bits of every sum. It differs
a little between processes. Rounding it up is not enough, as it may sit on the edge of a step, so
figures are also remembered in the user's cache folder and used again while they still hold.
"""

import os
from contextlib import suppress
from pathlib import Path

from scrimp.memory._sizes import round_up


def steady(name: str, measured: int, step: int) -> int:
    """A multiple of `step`, at least `measured` and less than two steps above it."""
    fresh = round_up(measured + step // 4, step)
    with suppress(OSError, RuntimeError):  # with no home or cache, rounding alone has to do
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "scrimp"
        lowest = round_up(measured, step)
        # Each figure is an empty file, which no crash or concurrent run can damage.
        marks = {size: folder / f"{name}-{size}" for size in (lowest, lowest + step)}
        known = {size: mark.stat().st_mtime_ns for size, mark in marks.items() if mark.exists()}
        if known:
            return min(known, key=known.__getitem__)  # the oldest, so that the answer stays put
        folder.mkdir(parents=True, exist_ok=True)
        marks[fresh].touch()
    return fresh
