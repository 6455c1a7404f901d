"""CPU kernels in C++, which are built on installing if there is a compiler.

Each has a torch fallback. docs/kernels.md says when they are used.
"""
