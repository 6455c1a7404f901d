"""Row-sparse gradients, and embedding tables that are sharded between processes."""

from scrimp.sparse._clipping import clip_grad_norm_
from scrimp.sparse._embedding import RowOptimizer, ShardedEmbedding
from scrimp.sparse._rows import Rows, merge, split

__all__ = ["RowOptimizer", "Rows", "ShardedEmbedding", "clip_grad_norm_", "merge", "split"]
