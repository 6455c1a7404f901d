"""The encoder-decoder: its weights, its loss and its gradients."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from scrimp.data._corpus import Batch
from scrimp.models._model import IGNORE_INDEX, Head, Model
from scrimp.models._spec import Half
from scrimp.models.transformer._blocks import BLOCKS, Backward, EncoderOutput, Side, layer_norm
from scrimp.models.transformer._spec import TransformerSpec
from scrimp.ops._compute import Compute
from scrimp.ops._dropout import KeyedDropout
from scrimp.ops._embeddings import Embedding
from scrimp.ops._packing import Packing
from scrimp.ops._weights import Weights
from scrimp.text._tokenizer import Ids


class Tower:
    """The encoder or the decoder: an embedding, residual blocks and a final norm."""

    def __init__(self, model: "Transformer", embedding: Embedding, name: Half) -> None:
        spec, weights = model.spec, model.layers
        is_decoder = name == "decoder"
        self._embedding = embedding
        self._sinusoids = model.sinusoids
        self._site = int(is_decoder)  # dropout sites are even in the encoder, odd in the decoder
        self.blocks = [
            BLOCKS[kind](weights, block, spec.heads, self._site + 2 * (1 + index), is_decoder)
            for index, (block, kind) in enumerate(spec.blocks(name))
        ]
        self.norm = layer_norm(weights, name)

    def embed(self, ids: Tensor, positions: Tensor, compute: Compute) -> Tensor:
        arena = compute.arena
        x = self._embedding.embed(ids, arena)
        with arena.frame():
            encodings = torch.index_select(self._sinusoids, 0, positions, out=arena.take(*x.shape))
            return x.add_(encodings)

    def infer(self, tokens: Ids, side: Side) -> Tensor:
        """Return the normalised output for each row."""
        x = self.embed(*self._columns(tokens, side.packing), side.compute)
        for block in self.blocks:
            block.infer_(x, side)
        return self.norm.forward(x, side.compute)

    def train(self, tokens: Ids, side: Side, recomputed: int) -> tuple[Tensor, Backward]:
        """Return the output and its backward pass, checkpointing the first `recomputed` blocks."""
        ids, positions = self._columns(tokens, side.packing)
        x = side.drop_(self.embed(ids, positions, side.compute), self._site)
        steps = []
        for index, block in enumerate(self.blocks):
            x, step = block.train(x, side, recompute=index < recomputed)
            steps.append(step)
        output, norm_backward = self.norm.train(x, side.compute)

        def backward(output_grad: Tensor) -> None:
            grad = side.compute.arena.take(*x.shape).zero_()
            norm_backward(output_grad, grad)
            for step in reversed(steps):
                step(grad)
            real = slice(side.packing.tokens)  # or a lazy optimizer updates the padding id's row
            self._embedding.backward(ids[real], side.drop_(grad, self._site)[real])

        return output, backward

    @staticmethod
    def _columns(tokens: Ids, packing: Packing) -> tuple[Tensor, Tensor]:
        """Return the token id and the position of each row."""
        return packing.column(tokens), packing.column(packing.position_of_token)


class Transformer(Model):
    spec: TransformerSpec

    def __init__(self, spec: TransformerSpec, weights: Weights) -> None:
        self.sinusoids = _sinusoids(spec.positions, spec.dim).to(weights.values.device)
        super().__init__(spec, weights)

    def _bind(self) -> None:
        super()._bind()
        self.encoder = Tower(self, self.source_embedding, "encoder")
        self.decoder = Tower(self, self.target_embedding, "decoder")

    def encode(self, sources: list[Ids], compute: Compute) -> EncoderOutput:
        side = _side(sources, compute)
        return EncoderOutput(self.encoder.infer(np.concatenate(sources), side), side.packing, None)

    def _infer(self, batch: Batch, compute: Compute) -> tuple[Tensor, Tensor]:
        encoded = self.encode(batch.sources, compute)
        side = replace(_side(batch.targets, compute), encoded=encoded)
        inputs, labels = _shifted(batch.targets, side.packing)
        return self.decoder.infer(inputs, side), labels

    def _train(
        self, batch: Batch, compute: Compute, dropout: KeyedDropout | None, blocks: int, head: Head
    ) -> Tensor:
        source = _with_dropout(_side(batch.sources, compute), batch, dropout)
        states, encoder_backward = self.encoder.train(np.concatenate(batch.sources), source, blocks)
        states_grad = compute.arena.take(*states.shape).zero_()
        with compute.arena.frame():
            target = _with_dropout(_side(batch.targets, compute), batch, dropout)
            target = replace(target, encoded=EncoderOutput(states, source.packing, states_grad))
            inputs, labels = _shifted(batch.targets, target.packing)
            blocks -= len(self.encoder.blocks)
            hidden, decoder_backward = self.decoder.train(inputs, target, blocks)
            losses = head(hidden, labels)
            decoder_backward(hidden)
        encoder_backward(states_grad)
        return losses


def _side(sentences: list[Ids], compute: Compute) -> Side:
    return Side(compute, Packing([len(sentence) for sentence in sentences], compute))


def _with_dropout(side: Side, batch: Batch, dropout: KeyedDropout | None) -> Side:
    """Return `side` with the dropout key of each row attached, if there is dropout."""
    if dropout is None:
        return side
    packing = side.packing
    sentences = packing.fill(batch.numbers[packing.sentence_of_token])
    keys = dropout.token_keys(sentences, packing.fill(packing.position_of_token))
    return replace(side, dropout=(dropout, keys))


def _shifted(targets: list[Ids], packing: Packing) -> tuple[Ids, Tensor]:
    """Return the decoder's inputs and labels. A sentence starts from the end token before it."""
    labels = np.concatenate(targets)
    return np.roll(labels, 1), packing.column(labels, IGNORE_INDEX)


def _sinusoids(positions: int, dim: int) -> Tensor:
    """Return position encodings: sines in the first half of a row, cosines in the second."""
    half = dim // 2
    rates = 10000.0 ** (-np.arange(half) / max(half, 1))
    embedding = np.zeros((positions, dim), np.float32)
    for position, row in enumerate(embedding):
        row[:half], row[half : 2 * half] = np.sin(position * rates), np.cos(position * rates)
    return torch.from_numpy(embedding)
