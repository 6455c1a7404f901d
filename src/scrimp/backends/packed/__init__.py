"""Packed exports: small folders that translate with neither torch nor transformers."""
