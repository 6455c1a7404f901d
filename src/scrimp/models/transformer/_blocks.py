"""Residual blocks, each with its backward pass beside its forward pass.

They do not use autograd. With every tensor taken from one arena, the peak is known before the run,
nothing fragments, and no page is faulted in twice. `_footprint` mirrors their allocations.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from scrimp.ops._aten import relu_backward_
from scrimp.ops._attention import Attention
from scrimp.ops._compute import Compute
from scrimp.ops._dropout import KeyedDropout
from scrimp.ops._norm import LayerNorm
from scrimp.ops._packing import Packing
from scrimp.ops._weights import Weight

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
        dropout, keys = self.dropout
        return dropout.drop_(x, keys, site, self.compute.arena)

    def mask(self, like: Tensor, site: int) -> Tensor | None:
        """Return the site's dropout mask in the shape of `like`, or None without dropout."""
        if self.dropout is None:
            return None
        dropout, keys = self.dropout
        return dropout.mask(keys, site, self.compute.arena.take(*like.shape))


class Cache(Protocol):
    """The keys and values that a search keeps for each attention block, by the block's name."""

    compute: Compute

    def append(self, block: str, projected: Tensor) -> None:
        """Store this step's keys and values, which follow the queries in `projected`."""

    def attend(self, block: str, projected: Tensor) -> Tensor:
        """Return the attention of the queries in `projected` over the stored keys and values."""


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
        self.name, self.heads, self.site, self.causal = name, heads, site, causal

    @abstractmethod
    def features(self, projected: Tensor, side: Side) -> Features: ...

    @abstractmethod
    def step_features(self, projected: Tensor, cache: Cache) -> Tensor: ...

    def project(self, x: Tensor, compute: Compute) -> Tensor:
        """Normalise `x` and apply the input projection."""
        out = compute.take(len(x), len(self.input.value))
        with compute.arena.frame():
            return compute.linear(self.norm.forward(x, compute, transient=True), self.input, out)

    def branch(self, features: Tensor, compute: Compute) -> Tensor:
        """Apply the output projection, and return the residual branch."""
        return compute.mixable(compute.linear(features, self.output))

    def infer_(self, x: Tensor, side: Side) -> None:
        """Apply the block to `x` in place, saving no activations."""
        with side.compute.arena.frame():
            features, _ = self.features(self.project(x, side.compute), side)
            x += self.branch(features, side.compute)

    def step(self, x: Tensor, cache: Cache) -> None:
        """Update `x`, which has one row for each hypothesis, by one step of decoding."""
        compute = cache.compute
        with compute.arena.frame():
            x += self.branch(self.step_features(self.project(x, compute), cache), compute)

    def train(self, x: Tensor, side: Side, *, recompute: bool) -> tuple[Tensor, Backward]:
        """Return the block's output and its backward pass, which may `recompute` the features."""
        compute, arena = side.compute, side.compute.arena
        y = arena.take(*x.shape)
        with arena.frame(keep=not recompute):
            kept = self.features(self.project(x, compute), side)
            with arena.frame():
                branch, mask = self.branch(kept[0], compute), side.mask(x, self.site)
                if mask is None:
                    torch.add(x, branch, out=y)
                else:
                    torch.addcmul(x, branch, mask, out=y)

        def backward(grad: Tensor) -> None:
            with arena.frame():
                features, features_backward = (
                    self.features(self.project(x, compute), side) if recompute else kept
                )
                mask = side.mask(grad, self.site)
                if mask is not None and mask.is_cuda and compute.dtype != mask.dtype:
                    branch_grad = torch.mul(mask, grad, out=compute.take(*grad.shape))
                else:
                    masked = grad if mask is None else mask.mul_(grad)
                    branch_grad = arena.cast(masked, compute.dtype)
                features_grad = compute.linear_backward(branch_grad, features, self.output)
                projected_grad = features_backward(features_grad)
                normed, norm_backward = self.norm.train(x, compute, transient=True)
                norm_backward(compute.linear_backward(projected_grad, normed, self.input), grad)

        return y, backward


class FeedForward(Block):
    def features(self, projected: Tensor, side: Side) -> Features:
        hidden = projected.relu_()
        return hidden, lambda grad: relu_backward_(grad, hidden)

    def step_features(self, projected: Tensor, cache: Cache) -> Tensor:
        return projected.relu_()


class SelfAttention(Block):
    def step_features(self, projected: Tensor, cache: Cache) -> Tensor:
        cache.append(self.name, projected)
        return cache.attend(self.name, projected)

    def features(self, projected: Tensor, side: Side) -> Features:
        compute, arena, packing = side.compute, side.compute.arena, side.packing
        out = compute.take(len(projected), projected.shape[1] // 3)
        shape = packing.sentences * self.heads, packing.width, packing.width
        # The causal mask hides padding too, since padding follows every real token.
        attention = Attention(shape, "causal" if self.causal else packing.key_bias, arena)
        with arena.frame():
            q, k, v = packing.pad(projected, 3).unbind()
            packing.unpad(attention.forward(q, k, v)[None], out)

        def backward(grad: Tensor) -> Tensor:
            projected_grad = compute.take(*projected.shape)
            with arena.frame():
                qkv = packing.pad(projected, 3)
                padded_grad = packing.pad_gradient(grad)
                qkv_grad = arena.take(*qkv.shape)
                attention.backward(padded_grad, qkv.unbind(), qkv_grad.unbind())
                return packing.unpad(qkv_grad, projected_grad)

        return out, backward


class CrossAttention(Block):
    def __init__(self, weights: Layers, name: str, heads: int, site: int, causal: bool) -> None:
        super().__init__(weights, name, heads, site, causal=False)
        self.keys_values = weights[f"{name}.memory"]

    def step_features(self, projected: Tensor, cache: Cache) -> Tensor:
        return cache.attend(self.name, projected)

    def features(self, projected: Tensor, side: Side) -> Features:
        compute, arena, encoded = side.compute, side.compute.arena, side.encoded
        assert encoded is not None
        target, source, states = side.packing, encoded.packing, encoded.states
        keys_values = compute.linear(states, self.keys_values)
        out = compute.take(*projected.shape)
        shape = target.sentences * self.heads, target.width, source.width
        attention = Attention(shape, source.key_bias, arena)
        with arena.frame():
            q = target.pad(projected, 1)[0]
            k, v = source.pad(keys_values, 2).unbind()
            target.unpad(attention.forward(q, k, v)[None], out)

        def backward(grad: Tensor) -> Tensor:
            assert encoded.grad is not None
            projected_grad = compute.take(*projected.shape)
            with arena.frame():
                keys_values_grad = compute.take(*keys_values.shape)
                with arena.frame():
                    q = target.pad(projected, 1)
                    kv = source.pad(keys_values, 2)
                    padded_grad = target.pad_gradient(grad)
                    q_grad, kv_grad = arena.take(*q.shape), arena.take(*kv.shape)
                    out = q_grad[0], *kv_grad.unbind()
                    attention.backward(padded_grad, (q[0], *kv.unbind()), out)
                    target.unpad(q_grad, projected_grad)
                    source.unpad(kv_grad, keys_values_grad)
                states_grad = compute.linear_backward(keys_values_grad, states, self.keys_values)
                compute.add_upcast(encoded.grad, states_grad)
            return projected_grad

        return out, backward


BLOCKS: dict[str, type[Block]] = {
    "self_attention": SelfAttention,
    "cross_attention": CrossAttention,
    "feed_forward": FeedForward,
}
