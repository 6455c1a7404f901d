"""The Transformer in plain PyTorch: autograd, float64, and one sentence at a time."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from scrimp.memory._stack import Stack
from scrimp.nn._compute import Compute
from scrimp.nn._geometry import Tiling
from scrimp.text._corpus import Batch
from scrimp.translation.transformer._model import Transformer
from scrimp.translation.transformer._spec import TransformerSpec

END = 2


def make_spec(**changes):
    sizes = {"vocab_size": 37, "dim": 24, "ffn": 40, "heads": 3, "positions": 400}
    layers = {"encoder_layers": 2, "decoder_layers": 2, "tie_source": True, "tie_output": True}
    return TransformerSpec(**sizes | layers | changes)


def make_model(spec, device="cpu", dtype=torch.float32):
    model = Transformer(spec, torch.device(device), dtype, trainable=True)
    model.initialise(seed=3)
    noise = torch.randn(len(model.weights.values), generator=torch.Generator().manual_seed(1))
    model.weights.values += 0.05 * noise.to(device)  # so that the norms' parameters matter
    model.weights.refresh_operands()
    return model


def make_compute(model, tiles=(), nbytes=2**26):
    """Its scratch is all NaN, which would spread from any read of memory that was not written."""
    scratch = torch.full((nbytes,), 255, dtype=torch.uint8, device=model.weights.values.device)
    return Compute(Stack(scratch), model.dtype, Tiling(tiles))


def make_batch(lengths, vocab_size=37):
    random = np.random.default_rng(0)
    sources, targets = (
        [np.append(random.integers(3, vocab_size, n - 1), END).astype(np.int32) for n in side]
        for side in zip(*lengths, strict=True)
    )
    return Batch(np.arange(len(lengths)) * 7 + 1, sources, targets)


class Reference:
    def __init__(self, model, dropout=None):
        self.spec, self.dropout, self.device = model.spec, dropout, model.weights.values.device
        named = model.weights.named(model.weights.values)
        self.w = {name: value.cpu().double().requires_grad_() for name, value in named.items()}

    def summed_loss(self, batch, smoothing=0.0):
        total = 0
        for number, source, target in zip(batch.numbers, batch.sources, batch.targets, strict=True):
            logits = self.logits(source.tolist(), [END, *target[:-1].tolist()], number)
            labels = torch.tensor(target.tolist())
            total += F.cross_entropy(logits, labels, label_smoothing=smoothing, reduction="sum")
        return total

    def flat_grads(self):
        return torch.cat([weight.grad.flatten() for weight in self.w.values()])

    def logits(self, source, inputs, number=0):
        memory = self._tower("encoder", self.spec.source_table, source, None, number)
        hidden = self._tower("decoder", self.spec.target_table, inputs, memory, number)
        return hidden @ self.w[self.spec.output_table].T

    def _tower(self, side, table, ids, memory, number):
        half, site = self.spec.dim // 2, int(side == "decoder")
        angles = torch.arange(len(ids))[:, None] / 10000 ** (torch.arange(half).double() / half)
        positions = F.pad(torch.cat([angles.sin(), angles.cos()], 1), (0, self.spec.dim % 2))
        x = self._drop(self.w[table][ids] * math.sqrt(self.spec.dim) + positions, number, site)
        for name, kind in self.spec.blocks(side):
            h = self._norm(x, name) @ self.w[f"{name}.input"].T
            if kind == "feed_forward":
                h = h.relu()
            elif kind == "self_attention":
                h = self._attend(*h.chunk(3, 1), causal=side == "decoder")
            else:
                h = self._attend(h, *(memory @ self.w[f"{name}.memory"].T).chunk(2, 1))
            site += 2
            x = x + self._drop(h @ self.w[f"{name}.output"].T, number, site)
        return self._norm(x, side)

    def _norm(self, x, name):
        scale, shift = self.w[f"{name}.norm.scale"], self.w[f"{name}.norm.shift"]
        return F.layer_norm(x, scale.shape, scale, shift)

    def _attend(self, *qkv, causal=False):
        heads = (t.unflatten(1, (self.spec.heads, -1)).transpose(0, 1) for t in qkv)
        return F.scaled_dot_product_attention(*heads, is_causal=causal).transpose(0, 1).flatten(1)

    def _drop(self, x, number, site):
        if self.dropout is None:
            return x
        keys = self.dropout.token_keys(np.full(len(x), number), np.arange(len(x)))
        return x * self.dropout.mask(keys, site, torch.empty(x.shape, device=self.device)).cpu()
