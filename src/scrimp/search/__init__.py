"""Beam search over any decoder."""
