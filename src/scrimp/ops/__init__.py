"""Hand-written kernels that take their tensors from an arena.

In docstrings, "Keeps" lists what an operation saves for its backward pass, and "Transient" lists
the memory that it needs only while it runs.
"""
