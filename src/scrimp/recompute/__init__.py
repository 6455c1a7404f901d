"""Loops that keep a few states and compute the rest again. Private."""
