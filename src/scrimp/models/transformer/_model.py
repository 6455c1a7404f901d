"""The encoder-decoder: its weights, its loss and its gradients."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scrimp.data._corpus import Batch
from scrimp.models._model import IGNORE_INDEX, Head, Model
from scrimp.models._spec import Half
from scrimp.models.transformer._blocks import BLOCKS, Backward, EncoderOutput, Side, layer_norm
from scrimp.models.transformer._spec import SINUSOIDS, TransformerSpec, sinusoids
from scrimp.ops._compute import Compute
from scrimp.ops._dropout import KeyedDropout
from scrimp.ops._embeddings import Embedding
from scrimp.ops._packing import Packing
from scrimp.ops._weights import Weights
from scrimp.text._tokenizer import Ids


class Tower:
    """The encoder or the decoder: an embedding, residual blocks and a final norm."""

    def __init__(self, model: "Transformer", embedding: Embedding, name: Half) -> None:
        spec = model.spec
        weights = model.layers
        is_decoder = name == "decoder"
        self._embedding = embedding
        self._sinusoids = model.sinusoids
        self._heads = spec.heads
        self._site = int(is_decoder)  # dropout sites are even in the encoder, odd in the decoder
        self.blocks = [
            BLOCKS[kind](weights, block, spec.heads, self._site + 2 * (1 + index), is_decoder)
            for index, (block, kind) in enumerate(spec.blocks(name))
        ]
        self.norm = layer_norm(weights, name)

    def side(
        self,
        sentences: list[Ids],
        compute: Compute,
        dropout: tuple[KeyedDropout, NDArray[np.int64]] | None = None,
        encoded: EncoderOutput | None = None,
    ) -> tuple[Side, Tensor]:
        """Pack the sentences on the device, and return them with each row's label.

        `dropout` comes with each sentence's number. The decoder's inputs are its labels, shifted
        so that a sentence starts from the end token before it.
        """
        lengths = list(map(len, sentences))
        labels = np.concatenate(sentences, dtype=np.int64)
        positions = np.arange(len(labels)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        inputs = labels if encoded is None else np.roll(labels, 1)
        columns: list[NDArray[Any]] = [inputs, positions, labels]
        if dropout:
            masks, numbers = dropout
            sites = self.blocks[-1].site + 1
            columns.append(masks.host_keys(np.repeat(numbers, lengths), positions, sites))
        packing = Packing(lengths, self._heads, compute, columns)
        ids, places, targets, *keys = packing.columns
        if packing.tokens < packing.rows:
            targets[packing.tokens :] = IGNORE_INDEX
        keyed = (masks, keys[0]) if dropout else None
        return Side(compute, packing, ids, places, keyed, encoded), targets

    def embed(self, ids: Tensor, positions: Tensor, compute: Compute) -> Tensor:
        arena = compute.arena
        x = self._embedding.embed(ids, arena)
        with arena.frame():
            encodings = torch.index_select(self._sinusoids, 0, positions, out=arena.take(*x.shape))
            return x.add_(encodings)

    def infer(self, side: Side) -> Tensor:
        """Return the normalised output for each row."""
        x = self.embed(side.ids, side.positions, side.compute)
        for block in self.blocks:
            block.infer_(x, side)
        return self.norm.forward(x, side.compute)

    def train(self, side: Side, recomputed: int) -> tuple[Tensor, Backward]:
        """Return the output and its backward pass, checkpointing the first `recomputed` blocks."""
        x = side.drop_(self.embed(side.ids, side.positions, side.compute), self._site)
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
            self._embedding.backward(side.ids[real], side.drop_(grad, self._site)[real])

        return output, backward


class Transformer(Model):
    spec: TransformerSpec

    def __init__(self, spec: TransformerSpec, weights: Weights) -> None:
        positions = torch.from_numpy(sinusoids(spec.positions, spec.dim))
        self.sinusoids = positions.to(weights.values.device)
        super().__init__(spec, weights)

    def _bind(self) -> None:
        super()._bind()
        self.encoder = Tower(self, self.source_embedding, "encoder")
        self.decoder = Tower(self, self.target_embedding, "decoder")

    def tensor_at(self, name: str) -> Tensor:
        """Return the tensor that `spec.network` calls `name`."""
        if name == SINUSOIDS:
            return self.sinusoids
        return self.weights[name].value

    def encode(self, sources: list[Ids], compute: Compute) -> EncoderOutput:
        side, _ = self.encoder.side(sources, compute)
        return EncoderOutput(self.encoder.infer(side), side.packing, None)

    def _infer(self, batch: Batch, compute: Compute) -> tuple[Tensor, Tensor]:
        encoded = self.encode(batch.sources, compute)
        side, labels = self.decoder.side(batch.targets, compute, encoded=encoded)
        return self.decoder.infer(side), labels

    def _train(
        self, batch: Batch, compute: Compute, dropout: KeyedDropout | None, blocks: int, head: Head
    ) -> Tensor:
        keyed = (dropout, batch.numbers) if dropout else None
        source, _ = self.encoder.side(batch.sources, compute, keyed)
        states, encoder_backward = self.encoder.train(source, blocks)
        states_grad = compute.arena.take(*states.shape).zero_()
        with compute.arena.frame():
            encoded = EncoderOutput(states, source.packing, states_grad)
            target, labels = self.decoder.side(batch.targets, compute, keyed, encoded)
            hidden, decoder_backward = self.decoder.train(target, blocks - len(self.encoder.blocks))
            losses = head(hidden, labels)
            decoder_backward(hidden)
        encoder_backward(states_grad)
        return losses
