"""Turning a measurement that wobbles into a figure that does not.

The size of the runtime decides how batches are cut, and so the last bits of every sum. It differs
a little between processes: with the state of the page cache, and with whether a vocabulary was
learned first. Rounding it up is not enough, as it may sit on the edge of a step. So figures are
also remembered in the user's cache folder, and used again for as long as they hold.
"""

import os
from contextlib import suppress
from pathlib import Path

from scrimp.memory._sizes import round_up


def stable_estimate(
    name: str, measured: int, step: int, earlier: int | None = None, *, for_later: bool = False
) -> int:
    """A multiple of `step` that is at least `measured`, and the same for measurements nearby.

    `earlier` is a figure that the caller has used before. It wins if it still holds.
    One `for_later` must be the next process's too, so any that only just holds or only just fails
    is forgotten.
    """
    wobble = step // 2
    fresh = round_up(measured + wobble, step)
    holding = range(round_up(measured, step), measured + step + 2 * wobble, step)
    if earlier is not None and earlier in holding:
        return earlier
    with suppress(OSError, RuntimeError):  # with no home or cache, rounding alone has to do
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "scrimp"
        marginal = round_up(measured - wobble // 2, step)
        if for_later and marginal < measured + wobble // 2:
            (folder / f"{name}-{marginal}").unlink(missing_ok=True)
        # Each figure is an empty file, which no crash or concurrent run can damage.
        marks = {size: folder / f"{name}-{size}" for size in holding}
        known = {size: mark.stat().st_mtime_ns for size, mark in marks.items() if mark.exists()}
        if known:
            return min(known, key=known.__getitem__)  # the oldest, so that the answer stays put
        folder.mkdir(parents=True, exist_ok=True)
        marks[fresh].touch()
    return fresh
