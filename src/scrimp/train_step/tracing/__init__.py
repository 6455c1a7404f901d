"""Following which rows each tensor of a pass depends on, without computing the pass."""
