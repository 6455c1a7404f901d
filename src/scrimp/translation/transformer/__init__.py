"""A pre-norm Transformer on packed tokens, and the arithmetic of its memory."""
