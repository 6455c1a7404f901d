"""Batches made ahead of time, on the right device. Private."""
