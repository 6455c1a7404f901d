"""Support for `DistributedDataParallel`, with one gradient all-reduce for each update.

Ranks may split their batches differently, or retry with smaller micro-batches. So every pass runs
with the wrapper's synchronisation off, and gradients are summed here, in its process group. These
functions do nothing for a model that has no wrapper.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from scrimp.distributed._group import ALONE, Ranks
from scrimp.errors import InputError
from scrimp.train_step._precision import exact_dtype
from scrimp.train_step.interception._in_place import gradient_of

# The forms of a gradient. All ranks take the greatest that any of them has.
_NONE = 0
_DENSE = 1
_SPARSE = 2


def unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, DistributedDataParallel):
        module: nn.Module = model.module
        return module
    return model


def ranks_of(model: nn.Module) -> Ranks:
    """Return the ranks that train a model together."""
    if not isinstance(model, DistributedDataParallel):
        return ALONE
    if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        raise InputError(
            "SyncBatchNorm talks to the other ranks in every pass, and TrainStep's ranks make "
            "different numbers of passes. Use BatchNorm or GroupNorm."
        )
    wrapper: Any = model
    return Ranks.of_group(wrapper.process_group, wrapper.device)


@contextmanager
def unsynchronised(model: nn.Module) -> Iterator[None]:
    """Turn off the wrapper's synchronisation of buffers and gradients inside the context."""
    if not isinstance(model, DistributedDataParallel):
        yield
        return
    model.require_forward_param_sync = False
    with model.no_sync():
        yield


def broadcast_buffers(model: nn.Module, ranks: Ranks) -> None:
    """Broadcast rank 0's buffers, as the wrapper does before a forward pass."""
    if isinstance(model, DistributedDataParallel) and model.broadcast_buffers:
        for buffer in model.module.buffers():
            ranks.broadcast_(buffer.data)


def sum_gradients(weights: list[Tensor], ranks: Ranks) -> None:
    """Sum each gradient over the ranks, using zeros on a rank that has none."""
    if ranks is ALONE:
        return
    gradients = []
    forms = ranks.max(*map(_form_of, weights))
    for weight, form in zip(weights, forms, strict=True):
        if form == _SPARSE and weight.grad is None:
            no_rows = weight.detach()[:0].to(exact_dtype(weight)).to_sparse(1)
            weight.grad = no_rows.sparse_resize_(weight.shape, 1, weight.dim() - 1)
        if form != _NONE:
            gradients.append(gradient_of(weight))
    ranks.sum_each_(gradients)


def _form_of(weight: Tensor) -> int:
    if weight.grad is None:
        return _NONE
    return _SPARSE if weight.grad.is_sparse else _DENSE
