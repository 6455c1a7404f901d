"""Translating, scoring and exporting with a trained run."""
