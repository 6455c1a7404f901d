"""Training a model whose weights, gradients and optimizer state do not fit in the budget."""
