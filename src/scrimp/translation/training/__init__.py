"""The training loop, and what opens, feeds and validates it."""
