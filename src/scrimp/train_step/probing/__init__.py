"""Measuring the memory that a pass or an optimizer step needs."""
