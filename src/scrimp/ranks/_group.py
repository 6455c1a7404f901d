"""The path under which a pickled `ShardedEmbedding` may name `Ranks`."""

from scrimp.distributed._group import Ranks

__all__ = ["Ranks"]
