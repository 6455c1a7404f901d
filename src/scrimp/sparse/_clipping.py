"""Gradient clipping that gives sparse gradients the norm of their dense equivalent."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from scrimp.errors import InputError
from scrimp.memory._foreach import foreach_
from scrimp.memory._windows import sum_of_squares
from scrimp.sparse._embedding import ShardedEmbedding
from scrimp.sparse._rows import Rows, merge

Holder = Tensor | Rows | nn.Module


@torch.no_grad()
def clip_grad_norm_(parameters: Holder | Iterable[Holder], max_norm: float) -> Tensor:
    """Scale gradients in place so that their joint 2-norm is at most `max_norm`.

    If the norm is not finite, the gradients are left unchanged. If a `ShardedEmbedding` is
    included, every rank must call this function, and the other gradients must already be the same
    on all ranks.

    Args:
        parameters: A parameter with a dense or sparse gradient, a `Rows`, a module, or an iterable
            of these. A module stands for its parameters and every `ShardedEmbedding` in it.
        max_norm: The largest norm to allow.

    Returns:
        The norm before clipping, as a scalar tensor.

    Raises:
        InputError: If `max_norm` is negative or NaN, or another rank looks up an invalid id.
        ScrimpError: If contact with another rank is lost.
    """
    if not max_norm >= 0:
        raise InputError(f"max_norm must be 0 or more, but got {max_norm}.")
    holders = [parameters] if isinstance(parameters, Holder) else parameters
    distinct = {id(leaf): leaf for holder in holders for leaf in _leaves(holder)}
    squares = 0.0
    row_values = []
    grads = []
    for leaf in distinct.values():
        if isinstance(leaf, ShardedEmbedding):
            own = leaf._deliver()
            if own is not None:
                squares += leaf._shard.ranks.sum(sum_of_squares(own.values))[0]
                row_values.append(own.values)
        elif isinstance(leaf, Rows):
            squares += sum_of_squares(merge([leaf]).values)
            row_values.append(leaf.values)
        elif leaf.grad is not None:
            grads.append(leaf.grad)
    norm = math.sqrt(squares + float(total_norm(grads)) ** 2)
    if max_norm < norm < math.inf:
        foreach_("mul_", row_values + grads, max_norm / norm)
    return torch.tensor(norm)


def total_norm(grads: Sequence[Tensor]) -> Tensor:
    """Return the 2-norm of dense or sparse gradients. The host does not wait for a GPU."""
    values = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    if any(each.is_cuda for each in values):
        return nn.utils.get_total_norm(values)
    return torch.tensor(sum(map(sum_of_squares, values)) ** 0.5, dtype=torch.float64, device="cpu")


def _leaves(holder: Holder) -> Iterator[Tensor | Rows | ShardedEmbedding]:
    """Yield everything in `holder` that can hold a gradient."""
    if isinstance(holder, nn.Module):
        yield from holder.parameters()
        yield from (module for module in holder.modules() if isinstance(module, ShardedEmbedding))
    else:
        yield holder
