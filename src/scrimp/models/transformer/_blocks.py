"""Residual blocks, each with its backward pass beside its forward pass.

They do not use autograd. With every tensor taken from one arena, the peak is known before the run,
nothing fragments, and no page is faulted in twice. `_footprint` mirrors their allocations.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from scrimp.ops._aten import relu_backward_
from scrimp.ops._compute import Compute
from scrimp.ops._dropout import KeyedDropout
from scrimp.ops._norm import LayerNorm
from scrimp.ops._packed_attention import Projections, attend
from scrimp.ops._packing import Packing
from scrimp.ops._weights import Weight
from scrimp.ops.compiled._fused import Masks

# A block's features, and the map from their gradient to that of its input projection.
Features = tuple[Tensor, Callable[[Tensor], Tensor]]
# Turns the gradient of a result into the gradient of its input, in place.
Backward = Callable[[Tensor], None]
Layers = Mapping[str, Weight]  # by role


@dataclass(frozen=True)
class EncoderOutput:
    """The encoder's output, as the decoder sees it."""

    states: Tensor
    packing: Packing
    grad: Tensor | None


@dataclass(frozen=True)
class Side:
    """What the blocks need in order to process the source or target tokens of one micro-batch."""

    compute: Compute
    packing: Packing
    ids: Tensor  # of each row
    positions: Tensor
    dropout: tuple[KeyedDropout, Tensor] | None = None  # with each row's key
    encoded: EncoderOutput | None = None  # on the target side only

    def drop_(self, x: Tensor, site: int) -> Tensor:
        """Apply the site's dropout mask in place. On a gradient, this is the backward pass."""
        if self.dropout is None:
            return x
        if self.compute.kernels:
            return self.compute.kernels.add_dropped(None, x, self._masks(site), x)
        dropout, keys = self.dropout
        return dropout.drop_(x, keys, site, self.compute.arena)

    def add_dropped(self, x: Tensor, branch: Tensor, site: int, out: Tensor) -> None:
        """Write `x + dropout(branch)` to `out`."""
        if self.compute.kernels:
            self.compute.kernels.add_dropped(x, branch, self._masks(site), out)
            return
        mask = self._mask(x, site)
        if mask is None:
            torch.add(x, self.compute.mixable(branch), out=out)
        else:
            torch.addcmul(x, self.compute.mixable(branch), mask, out=out)

    def dropped_operand(self, grad: Tensor, site: int) -> Tensor:
        """Return `dropout(grad)` in the operand dtype, and leave `grad` as it is."""
        compute = self.compute
        if compute.kernels and (self.dropout or compute.dtype != grad.dtype):
            out = compute.take(*grad.shape)
            return compute.kernels.add_dropped(None, grad, self._masks(site), out)
        mask = self._mask(grad, site)
        if mask is None:
            return compute.arena.cast(grad, compute.dtype)
        if mask.is_cuda and compute.dtype != mask.dtype:  # CUDA converts as it writes
            return torch.mul(mask, grad, out=compute.take(*grad.shape))
        return compute.arena.cast(mask.mul_(grad), compute.dtype)

    def _masks(self, site: int) -> Masks | None:
        if self.dropout is None:
            return None
        dropout, keys = self.dropout
        return dropout.masks(keys, site)

    def _mask(self, like: Tensor, site: int) -> Tensor | None:
        """Return the site's dropout mask in the shape of `like`, or None without dropout."""
        if self.dropout is None:
            return None
        dropout, keys = self.dropout
        return dropout.mask(keys, site, self.compute.arena.take(*like.shape))


def layer_norm(weights: Layers, owner: str) -> LayerNorm:
    return LayerNorm(weights[f"{owner}.norm.scale"], weights[f"{owner}.norm.shift"])


class Block(ABC):
    """A pre-norm residual block: x + dropout(output(features(input(norm(x))))).

    Keeps: x and, without activation checkpointing, the input projection and the features.
    """

    def __init__(self, weights: Layers, name: str, heads: int, site: int, causal: bool) -> None:
        self.norm = layer_norm(weights, name)
        self.input = weights[f"{name}.input"]
        self.output = weights[f"{name}.output"]
        self.name = name
        self.heads = heads
        self.site = site
        self.causal = causal

    @abstractmethod
    def features(self, projected: Tensor, side: Side) -> Features: ...

    def project(self, x: Tensor, compute: Compute) -> Tensor:
        """Normalise `x` and apply the input projection."""
        out = compute.take(len(x), len(self.input.value))
        with compute.arena.frame():
            return compute.linear(self.norm.forward(x, compute, transient=True), self.input, out)

    def infer_(self, x: Tensor, side: Side) -> None:
        """Apply the block to `x` in place, saving no activations."""
        with side.compute.arena.frame():
            features, _ = self.features(self.project(x, side.compute), side)
            side.compute.add_upcast(x, side.compute.linear(features, self.output))

    def train(self, x: Tensor, side: Side, *, recompute: bool) -> tuple[Tensor, Backward]:
        """Return the block's output and its backward pass, which may `recompute` the features."""
        compute = side.compute
        arena = compute.arena
        y = arena.take(*x.shape)
        with arena.frame(keep=not recompute):
            kept = self.features(self.project(x, compute), side)
            with arena.frame():
                side.add_dropped(x, compute.linear(kept[0], self.output), self.site, y)

        def backward(grad: Tensor) -> None:
            with arena.frame():
                if recompute:
                    features, features_backward = self.features(self.project(x, compute), side)
                else:
                    features, features_backward = kept
                branch_grad = side.dropped_operand(grad, self.site)
                features_grad = compute.linear_backward(branch_grad, features, self.output)
                projected_grad = features_backward(features_grad)
                normed, norm_backward = self.norm.train(x, compute, transient=True)
                norm_backward(compute.linear_backward(projected_grad, normed, self.input), grad)

        return y, backward


class FeedForward(Block):
    def features(self, projected: Tensor, side: Side) -> Features:
        hidden = projected.relu_()
        return hidden, lambda grad: relu_backward_(grad, hidden)


class SelfAttention(Block):
    def features(self, projected: Tensor, side: Side) -> Features:
        compute = side.compute
        rows = Projections(projected, side.packing, 3)
        out, attention_backward = attend([rows], self.heads, self.causal, compute)

        def backward(grad: Tensor) -> Tensor:
            projected_grad = compute.take(*projected.shape)
            attention_backward(grad, [projected_grad])
            return projected_grad

        return out, backward


class CrossAttention(Block):
    def __init__(self, weights: Layers, name: str, heads: int, site: int, causal: bool) -> None:
        super().__init__(weights, name, heads, site, causal=False)
        self.keys_values = weights[f"{name}.memory"]

    def features(self, projected: Tensor, side: Side) -> Features:
        compute = side.compute
        encoded = side.encoded
        assert encoded is not None
        states = encoded.states
        keys_values = compute.linear(states, self.keys_values)
        rows = Projections(projected, side.packing, 1), Projections(keys_values, encoded.packing, 2)
        out, attention_backward = attend(rows, self.heads, False, compute)

        def backward(grad: Tensor) -> Tensor:
            assert encoded.grad is not None
            projected_grad = compute.take(*projected.shape)
            with compute.arena.frame():
                keys_values_grad = compute.take(*keys_values.shape)
                attention_backward(grad, [projected_grad, keys_values_grad])
                states_grad = compute.linear_backward(keys_values_grad, states, self.keys_values)
                compute.add_upcast(encoded.grad, states_grad)
            return projected_grad

        return out, backward


BLOCKS: dict[str, type[Block]] = {
    "self_attention": SelfAttention,
    "cross_attention": CrossAttention,
    "feed_forward": FeedForward,
}
