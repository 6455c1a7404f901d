"""Undoing what a pass changes besides the gradients, so that measuring leaves no trace."""
