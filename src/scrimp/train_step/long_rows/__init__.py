"""A causal Transformer that takes a long row a chunk of positions at a time."""
