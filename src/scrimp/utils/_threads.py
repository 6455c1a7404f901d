"""How torch's threads wait for work."""

import os
import sys

_SPINS = 2000


def spin_briefly() -> None:
    """Make idle OpenMP threads sleep soon, unless the user has chosen or torch is already loaded.

    By default they spin for milliseconds. Beside another busy process, that takes the core from the
    very thread that they are waiting for. libgomp reads the variable once, as it loads.
    """
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS))
