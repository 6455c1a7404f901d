"""Keeping tensors outside the budget: in host memory, or in a file."""
