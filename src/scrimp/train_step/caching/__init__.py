"""Gradient caching: the loss sees the whole batch, while the model takes it in parts."""
