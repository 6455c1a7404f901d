"""Backends, each of which fits one kind of model to a memory budget."""
