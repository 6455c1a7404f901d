"""Turning a noisy memory measurement into a stable estimate.

The size of the runtime decides how batches are split, and so the last bits of every sum. It differs
a little between processes: with the state of the page cache, and with whether a vocabulary was
learned first. Rounding it up is not enough, as it may lie close to a rounding boundary. So
estimates are also stored in the user's cache folder, and reused for as long as they are valid.
"""

from contextlib import suppress

from scrimp.memory._sizes import round_up
from scrimp.utils._cache import user_cache_folder


def stable_estimate(
    name: str, measured: int, step: int, earlier: int | None = None, *, for_later: bool = False
) -> int:
    """Return a multiple of `step` that is at least `measured`, and stable under small changes.

    `earlier` is an estimate that the caller has used before, and is returned if it is still valid.
    With `for_later`, delete a cached estimate near the measurement, so that the next process picks
    the same value.
    """
    noise = step // 2
    fresh = round_up(measured + noise, step)
    valid = range(round_up(measured, step), measured + step + 2 * noise, step)
    if earlier is not None and earlier in valid:
        return earlier
    cache = user_cache_folder()
    if cache is None:
        return fresh
    folder = cache / "scrimp"
    with suppress(OSError):  # with no usable cache folder, only round up
        marginal = round_up(measured - noise // 2, step)
        if for_later and marginal < measured + noise // 2:
            (folder / f"{name}-{marginal}").unlink(missing_ok=True)
        # Each estimate is an empty file, which no crash or concurrent run can damage.
        files = {size: folder / f"{name}-{size}" for size in valid}
        known = {size: file.stat().st_mtime_ns for size, file in files.items() if file.exists()}
        if known:
            return min(known, key=known.__getitem__)  # the oldest, for a stable answer
        folder.mkdir(parents=True, exist_ok=True)
        files[fresh].touch()
    return fresh
