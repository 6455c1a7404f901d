"""Translating and scoring with a trained run."""
