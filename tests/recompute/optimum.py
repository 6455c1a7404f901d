"""The known optimum of a checkpointing schedule."""

from math import comb


def revolve(steps, states):
    """Return the fewest recomputed steps with `states` stored states, counting the initial one."""
    repeats = next(r for r in range(steps + 1) if comb(states + r, states) >= steps)
    return repeats * steps - comb(states + repeats, states + 1)
