"""Checking, before a batch is split, that its parts give the gradient of the whole."""
