"""A recurrent encoder-decoder with additive attention, and the arithmetic of its memory."""
