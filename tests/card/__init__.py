"""A stand-in for a CUDA card, so that the CUDA path runs in every test run.

Its tensors are real CPU tensors whose storages carry a label. It refuses to mix devices, limits and
reports memory, finds races between streams, and counts launches, copies and waits for the host. It
says nothing about CUDA's own kernels, their speed, or the fragmentation of the real allocator.
"""

from tests.card._patches import stand_in

__all__ = ["stand_in"]
