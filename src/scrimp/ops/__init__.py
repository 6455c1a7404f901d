"""Hand-written kernels that take their tensors from an arena."""
