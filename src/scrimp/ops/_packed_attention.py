"""Multi-head attention on packed rows: as they lie if it is compiled, or else by padding them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from scrimp.ops._attention import Attention
from scrimp.ops._compute import Compute
from scrimp.ops._packing import Packing
from scrimp.ops.compiled._fused import Sentences

# Takes the result's gradient, and writes that of each `Projections`.
Backward = Callable[[Tensor, Sequence[Tensor]], None]


class Projections(NamedTuple):
    """Packed rows that have `parts` of the queries, the keys and the values side by side."""

    rows: Tensor
    packing: Packing
    parts: int


def attend(
    inputs: Sequence[Projections], heads: int, causal: bool, compute: Compute
) -> tuple[Tensor, Backward]:
    """Return the attention of the queries in `inputs`, and its backward pass."""
    first = inputs[0]
    out = compute.take(len(first.rows), first.rows.shape[1] // first.parts)
    forward = _compiled if compute.kernels else _padded
    return out, forward(inputs, heads, causal, compute, out)


def _compiled(
    inputs: Sequence[Projections], heads: int, causal: bool, compute: Compute, out: Tensor
) -> Backward:
    kernels = compute.kernels
    dim = out.shape[1]
    assert kernels is not None
    queries = Sentences(inputs[0].rows[:, :dim], inputs[0].packing.starts)
    keys = Sentences(inputs[-1].rows[:, -2 * dim :], inputs[-1].packing.starts)
    kernels.attend(queries, keys, heads, causal, out, compute.arena)

    def backward(grad: Tensor, grads: Sequence[Tensor]) -> None:
        parts = grads[0][:, :dim], grads[-1][:, -2 * dim :]
        kernels.attend(queries, keys, heads, causal, grad, compute.arena, parts)

    return backward


def _padded(
    inputs: Sequence[Projections], heads: int, causal: bool, compute: Compute, out: Tensor
) -> Backward:
    arena = compute.arena
    queries = inputs[0].packing
    keys = inputs[-1].packing
    shape = queries.sentences * heads, queries.width, keys.width
    # The causal mask hides padding too, since padding follows every real token.
    attention = Attention(shape, "causal" if causal else keys.key_bias, arena)

    def padded() -> list[Tensor]:
        return [each.packing.pad(each.rows, each.parts) for each in inputs]

    def by_part(batches: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(part for batch in batches for part in batch.unbind())

    with arena.frame():
        queries.unpad(attention.forward(*by_part(padded()))[None], out)

    def backward(grad: Tensor, grads: Sequence[Tensor]) -> None:
        with arena.frame():
            batches = padded()
            padded_grad = queries.pad_gradient(grad)
            batch_grads = [arena.take(*batch.shape) for batch in batches]
            attention.backward(padded_grad, by_part(batches), by_part(batch_grads))
            for each, batch_grad, packed in zip(inputs, batch_grads, grads, strict=True):
                each.packing.unpad(batch_grad, packed)

    return backward
