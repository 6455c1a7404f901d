"""Support for `DistributedDataParallel`, with one gradient all-reduce for each update.

Ranks may split their batches differently, or retry with smaller micro-batches. So every pass runs
with the wrapper's synchronisation off, and gradients are summed here, in its process group.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from scrimp.distributed._group import reduced, reporting_lost_ranks
from scrimp.errors import InputError
from scrimp.train_step._precision import exact_dtype
from scrimp.train_step.interception._in_place import gradient_of


class Replicas:
    """The collectives of a `DistributedDataParallel` model. They do nothing for other models."""

    def __init__(self, model: nn.Module) -> None:
        self._wrapper: Any = model if isinstance(model, DistributedDataParallel) else None
        self.module: nn.Module = self._wrapper.module if self._wrapper else model
        self.rank = dist.get_rank(self._wrapper.process_group) if self._wrapper else 0
        if self._wrapper and any(isinstance(m, nn.SyncBatchNorm) for m in model.modules()):
            raise InputError(
                "SyncBatchNorm talks to the other ranks in every pass, and TrainStep's ranks make "
                "different numbers of passes. Use BatchNorm or GroupNorm."
            )

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Turn off the wrapper's synchronisation of buffers and gradients inside the context."""
        if self._wrapper is None:
            yield
            return
        self._wrapper.require_forward_param_sync = False
        with self._wrapper.no_sync():
            yield

    def broadcast_buffers(self) -> None:
        """Broadcast rank 0's buffers, as the wrapper does before a forward pass."""
        if self._wrapper and self._wrapper.broadcast_buffers:
            with reporting_lost_ranks():
                for buffer in self.module.buffers():
                    dist.broadcast(buffer.data, group=self._wrapper.process_group, group_src=0)

    def reduce(self, numbers: Sequence[float], how: str = "SUM") -> list[float]:
        """All-reduce `numbers` with the operation that `how` names."""
        if self._wrapper is None:
            return list(numbers)
        return reduced(numbers, how, self._wrapper.device, self._wrapper.process_group)

    def sum(self, numbers: Tensor) -> Tensor:
        """Return the sum over all ranks. For a model with no wrapper, that is `numbers` itself."""
        if self._wrapper is not None:
            with reporting_lost_ranks():
                dist.all_reduce(numbers := numbers.clone(), group=self._wrapper.process_group)
        return numbers

    def gather(self, text: str) -> list[str]:
        """Return each rank's text. torch's own gathering of objects would unpickle them."""
        if self._wrapper is None:
            return [text]
        data, ranks = list(text.encode()), dist.get_world_size(self._wrapper.process_group)
        table = torch.zeros(ranks, int(self.reduce([len(data)], "MAX")[0]), dtype=torch.int32)
        table[self.rank, : len(data)] = torch.tensor(data)
        rows = self.sum(table.to(self._wrapper.device)).tolist()
        return [bytes(row).rstrip(b"\0").decode() for row in rows]

    def sum_gradients(self, weights: list[Tensor]) -> None:
        """Sum each gradient over the ranks, using zeros on a rank that has none."""
        if self._wrapper is None:
            return
        own = [0 if w.grad is None else 1 + w.grad.is_sparse for w in weights]
        pending, group = [], self._wrapper.process_group
        with reporting_lost_ranks():
            for weight, kind in zip(weights, self.reduce(own, "MAX"), strict=True):
                if kind == 2 and weight.grad is None:
                    no_rows = weight.detach()[:0].to(exact_dtype(weight)).to_sparse(1)
                    weight.grad = no_rows.sparse_resize_(weight.shape, 1, weight.dim() - 1)
                if kind:
                    pending.append(dist.all_reduce(gradient_of(weight), group=group, async_op=True))
            for work in pending:
                work.wait()
