"""Saving and loading tensors in bounded memory."""
