"""Where the user keeps files that a program can do without."""

from pathlib import Path

import platformdirs


def user_cache_folder() -> Path | None:
    """Return the folder that all programs' caches share, or None for a user who has no home.

    It is `$XDG_CACHE_HOME`, or else the system's usual one. It may not exist yet.
    """
    try:
        folder = platformdirs.user_cache_path()
    except RuntimeError:
        return None
    # Some releases of platformdirs leave the ~ in the path instead of raising.
    return folder if folder.is_absolute() else None
