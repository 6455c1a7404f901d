"""The models in plain PyTorch: autograd, float64, and one sentence at a time."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from scrimp.data._corpus import Batch
from scrimp.memory._arena import Arena
from scrimp.models._architectures import build_model
from scrimp.models.recurrent._spec import RecurrentSpec
from scrimp.models.transformer._spec import TransformerSpec
from scrimp.ops._compute import Compute
from scrimp.ops._geometry import Tiling

END = 2
ARCHS = ["transformer", "lstm", "gru"]


def make_spec(arch="transformer", ffn=40, heads=3, **changes):
    common = {"vocab_size": 37, "dim": 24, "encoder_layers": 2, "decoder_layers": 2}
    common |= {"tie_source": True, "tie_output": True} | changes
    if arch == "transformer":
        return TransformerSpec(ffn=ffn, heads=heads, positions=400, **common)
    return RecurrentSpec(cell=arch, **common)


def make_model(spec, device="cpu", dtype=torch.float32):
    model = build_model(spec, torch.device(device), dtype, trainable=True)
    model.initialise(seed=3)
    noise = torch.randn(len(model.weights.values), generator=torch.Generator().manual_seed(1))
    model.weights.values += 0.05 * noise.to(device)  # so that the norms' parameters matter
    model.weights.refresh_operands()
    return model


def make_compute(model, tiles=(), nbytes=2**26):
    """Return a `Compute` whose arena is all NaN, so that any read of unwritten memory shows."""
    scratch = torch.full((nbytes,), 255, dtype=torch.uint8, device=model.weights.values.device)
    return Compute(Arena(scratch), model.dtype, Tiling(tiles))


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
        self.stored = {n: value.cpu().double().requires_grad_() for n, value in named.items()}
        self.w = {role: self.stored[self.spec.stored(role)] for role in self.spec.roles}

    def summed_loss(self, batch, smoothing=0.0):
        total = 0
        for number, source, target in zip(batch.numbers, batch.sources, batch.targets, strict=True):
            logits = self.logits(source.tolist(), [END, *target[:-1].tolist()], number)
            labels = torch.tensor(target.tolist())
            total += F.cross_entropy(logits, labels, label_smoothing=smoothing, reduction="sum")
        return total

    def flat_grads(self):
        grads = (torch.zeros_like(w) if w.grad is None else w.grad for w in self.stored.values())
        return torch.cat([grad.flatten() for grad in grads])

    def _embed(self, side, ids):
        if side == "encoder":
            return self.w["tables.source"][ids] * math.sqrt(self.spec.dim)
        rows = self.w["tables.target"][ids] + self.w.get("tables.language", 0)
        return rows * math.sqrt(self.spec.dim)

    def logits(self, source, inputs, number=0):
        memory = self._tower("encoder", source, None, number)
        hidden = self._tower("decoder", inputs, memory, number)
        return hidden @ self.w["tables.output"].T

    def _tower(self, side, ids, memory, number):
        half, site = self.spec.dim // 2, int(side == "decoder")
        angles = torch.arange(len(ids))[:, None] / 10000 ** (torch.arange(half).double() / half)
        positions = F.pad(torch.cat([angles.sin(), angles.cos()], 1), (0, self.spec.dim % 2))
        x = self._drop(self._embed(side, ids) + positions, number, site)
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


class RecurrentReference(Reference):
    def logits(self, source, inputs, number=0):
        spec, w, dim = self.spec, self.w, self.spec.dim
        x = self._embed("encoder", source)
        for layer in range(spec.encoder_layers):
            x = self._drop(x, number, 2 * layer)
            ahead = self._run(f"encoder.{layer}.forward", x)
            back = self._run(f"encoder.{layer}.backward", x.flip(0)).flip(0)
            x = torch.cat([ahead, back], 1) + (x if layer else 0)
        memory, keys = x, x @ w["attention.keys"].T

        h, c = torch.tanh(w["decoder.start"] @ memory[0, dim:]), memory.new_zeros(dim)
        outputs, contexts = [], []
        for row in self._drop(self._embed("decoder", inputs), number, 1):
            scores = torch.tanh(keys + w["attention.query"] @ h) @ w["attention.score"][0]
            contexts.append(scores.softmax(0) @ memory)
            weight = torch.cat([w["decoder.0.input"], w["decoder.context"]], 1)
            h, c = self._step("decoder.0", torch.cat([row, contexts[-1]]), h, c, weight)
            outputs.append(h)
        x = torch.stack(outputs)
        for layer in range(1, spec.decoder_layers):
            x = self._drop(x, number, 2 * layer + 1)
            x = x + self._run(f"decoder.{layer}", x)
        x = torch.tanh(torch.cat([x, torch.stack(contexts)], 1) @ w["decoder.readout"].T)
        return self._drop(x, number, 2 * spec.decoder_layers + 1) @ w["tables.output"].T

    def _run(self, name, rows):
        h = c = rows.new_zeros(self.spec.dim)
        outputs = []
        for row in rows:
            h, c = self._step(name, row, h, c, self.w[f"{name}.input"])
            outputs.append(h)
        return torch.stack(outputs)

    def _step(self, name, x, h, c, input_weight):
        bias = self.w[f"{name}.bias"]
        weights = input_weight, self.w[f"{name}.hidden"], bias, torch.zeros_like(bias)
        if self.spec.cell == "gru":
            return torch.gru_cell(x[None], h[None], *weights)[0], c
        return [part[0] for part in torch.lstm_cell(x[None], (h[None], c[None]), *weights)]


def reference_of(model, dropout=None):
    kind = RecurrentReference if isinstance(model.spec, RecurrentSpec) else Reference
    return kind(model, dropout)
