"""Gradients that touch a few rows of a tall table, and tables split between processes."""

from scrimp.sparse._clipping import clip_grad_norm_
from scrimp.sparse._embedding import RowOptimizer, ShardedEmbedding
from scrimp.sparse._rows import Rows, merge, split

__all__ = ["RowOptimizer", "Rows", "ShardedEmbedding", "clip_grad_norm_", "merge", "split"]
