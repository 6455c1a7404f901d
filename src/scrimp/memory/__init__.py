"""Sizes, meters, devices and scratch space: all that knows where bytes live. Private."""
