"""Translating in the compiled search alone. Nothing here imports torch."""
