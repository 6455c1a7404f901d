"""Tabular files: CSV, TSV, JSON Lines and TMX."""
