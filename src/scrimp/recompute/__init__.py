"""The implementation of `scan`: loops that store a few states and recompute the rest. Private."""
