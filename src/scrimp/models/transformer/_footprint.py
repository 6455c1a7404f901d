"""The bytes that the Transformer takes from its arena. Tests check each sum against the real peak.

Symbols: e is the bytes in an operand (4, or 2 in bf16). For the source or the target side, `cells`
is the elements in its packed rows (rows × dim), and `padded` is the elements in its padded batch
(sentences × width × dim).
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from scrimp.memory._sizes import ALIGNMENT
from scrimp.models._footprint import ModelFootprint
from scrimp.models.transformer._spec import TransformerSpec
from scrimp.ops._geometry import (
    QUERY_CHUNK,
    Tiling,
    attention_floats,
    keeps_probabilities,
    padded_width,
)
from scrimp.planner._footprint import Shape

# Aligning can waste a little before each tensor. These bound how many are held at once.
_TENSORS_PER_BLOCK = 5
_OTHER_TENSORS = 32


class _Side(NamedTuple):
    """The sizes of the source or the target side of a micro-batch."""

    sentences: int
    rows: int
    width: int
    cells: int
    padded: int


class _Block(NamedTuple):
    """The bytes that one residual block needs."""

    kept: int  # saved for the backward pass, unless the block is checkpointed
    forward: int  # in addition to `kept`
    backward: int


@dataclass(frozen=True)
class TransformerFootprint(ModelFootprint):
    spec: TransformerSpec

    @property
    def blocks(self) -> int:
        return 2 * self.spec.encoder_layers + 3 * self.spec.decoder_layers

    def weight_bytes(self) -> int:
        return super().weight_bytes() + 4 * self.spec.positions * self.spec.dim

    def kernels(self, tiling: Tiling) -> int:
        return sum(tiling.kernels(height) for height, _ in self._matrices)

    def training_bytes(self, shape: Shape, tiling: Tiling, recomputed: int, loss_rows: int) -> int:
        e = self.operand_size
        spec = self.spec
        source, target = self._sides(shape, tiling)
        encoder, decoder = self._layers(source, target)
        held = 0
        peak = 0
        towers = (source, encoder, spec.encoder_layers), (target, decoder, spec.decoder_layers)
        for side, layer, layers in towers:
            blocks = len(layer) * layers
            held += (4 * (blocks + 1) + e) * side.cells  # each block's input, and the output
            transient = 0
            for index, block in enumerate(layer):
                # The layers in which this block is among the first `recomputed`.
                redone = min(layers, max(0, math.ceil((recomputed - index) / len(layer))))
                held += (layers - redone) * block.kept
                transient = max(transient, block.backward)
                if redone:
                    transient = max(transient, block.backward + block.kept)
            if side is source:
                held += 4 * source.cells  # the gradient of the encoder's output
            peak = max(peak, held + 4 * side.cells + transient)
            recomputed -= blocks
        rows = min(loss_rows, target.rows)
        loss = self._loss_bytes(rows) + max(e * rows * spec.dim, self._weight_staging)
        return max(peak, held + loss) + self._alignment

    def scoring_bytes(self, shape: Shape, tiling: Tiling, loss_rows: int) -> int:
        e = self.operand_size
        source, target = self._sides(shape, tiling)
        encoder, decoder = self._layers(source, target)
        loss = e * target.cells + self._loss_bytes(min(loss_rows, target.rows))
        decoding = 4 * target.cells + max(loss, self._inference(decoder))
        peak = 4 * source.cells + max(self._inference(encoder), e * source.cells + decoding)
        return peak + self._alignment

    def search_bytes(self, shape: Shape, tiling: Tiling, beam: int) -> int:
        e = self.operand_size
        spec = self.spec
        source, _ = self._sides(shape, tiling)
        encoder, _ = self._layers(source, source)
        filling = 3 * e * source.cells + 8 * source.padded + self._repacking(2 * source.padded)
        encoding = 4 * source.cells + max(self._inference(encoder), filling)

        hypotheses = shape.sentences * beam
        entries = shape.longest_target * beam
        keys_and_values = 2 * 4 * spec.decoder_layers  # bytes for each element of a state
        cache = keys_and_values * shape.sentences * entries * spec.dim
        ancestry = 4 * hypotheses * entries
        rows = tiling.pad(hypotheses)
        scores = 4 * hypotheses * spec.heads * max(entries, source.width)
        attention = (5 * e + 12) * rows * spec.dim + scores
        feed_forward = e * rows * spec.ffn + (e + 4) * rows * spec.dim
        output = e * rows * spec.dim + self.logits_bytes(hypotheses, rows - hypotheses)
        step = 4 * rows * spec.dim + max(attention, feed_forward, output)
        searching = cache + ancestry + 4 * beam * beam + step
        return keys_and_values * source.padded + max(encoding, searching) + self._alignment

    @cached_property
    def _matrices(self) -> set[tuple[int, ...]]:
        return {shape for shape in self.spec.shapes.values() if len(shape) == 2}

    @cached_property
    def _weight_staging(self) -> int:
        return self.staging_bytes(self._matrices)

    @property
    def _alignment(self) -> int:
        return ALIGNMENT * (_TENSORS_PER_BLOCK * self.blocks + _OTHER_TENSORS)

    def _mixed(self, elements: int) -> int:
        """Return the bytes of operands that torch's operators also need in fp32."""
        if self.kernel_threads:
            return self.operand_size * elements
        return 4 * elements + self.bf16_bytes(elements)

    def _loss_bytes(self, rows: int) -> int:
        return self._mixed(rows * self.vocab_size)

    def _repacking(self, elements: int) -> int:
        """Return the bytes to pad or unpad: an index per head's vector, and any bf16 copy."""
        return 8 * elements * self.spec.heads // self.spec.dim + self.bf16_bytes(elements)

    @staticmethod
    def _inference(layer: tuple[_Block, ...]) -> int:
        """Return the peak bytes of a layer's forward pass when no activations are saved."""
        return max(block.kept + block.forward for block in layer)

    def _sides(self, shape: Shape, tiling: Tiling) -> tuple[_Side, _Side]:
        def side(tokens: int, longest: int) -> _Side:
            rows = tiling.pad(tokens)
            width = padded_width(longest)
            dim = self.spec.dim
            return _Side(shape.sentences, rows, width, rows * dim, shape.sentences * width * dim)

        source = side(shape.source_tokens, shape.longest_source)
        return source, side(shape.target_tokens, shape.longest_target)

    def _layers(self, source: _Side, target: _Side) -> tuple[tuple[_Block, ...], ...]:
        """Return the costs of the blocks of an encoder layer and of a decoder layer."""
        return (
            (self._attention(source), self._feed_forward(source)),
            (self._attention(target), self._attention(target, source), self._feed_forward(target)),
        )

    def _attention(self, queries: _Side, encoded: _Side | None = None) -> _Block:
        """Return the cost of a self-attention block, or of cross-attention over `encoded`."""
        e = self.operand_size
        keys = encoded or queries
        if self.kernel_threads:
            inner = self._compiled_attention(queries, keys)
        else:
            inner = self._padded_attention(queries, keys)
        projections = e * (queries.cells + 2 * keys.cells)
        features = e * queries.cells
        own = projections + features
        branch = self._mixed(queries.cells)
        after = self._input_backward(queries)
        if encoded:
            after += e * encoded.cells  # this block's part of the encoder's gradient
        return _Block(
            kept=own + inner.kept,
            forward=max(inner.forward, branch),
            backward=branch + own + max(inner.backward, after),
        )

    def _padded_attention(self, queries: _Side, keys: _Side) -> _Block:
        """Return the cost of attention itself, on torch's operators."""
        qkv = queries.padded + 2 * keys.padded
        score_rows = queries.sentences * self.spec.heads * min(queries.width, QUERY_CHUNK)
        scores = 4 * score_rows * keys.width
        moving = self._repacking(qkv)
        # Transposed keys and a chunk of scores. The backward pass needs the same for the values.
        scoring = 4 * keys.padded + scores
        scoring_backward = scoring + 4 * score_rows
        kept = 0
        if keeps_probabilities(queries.width, keys.width):
            kept = scores
        else:
            scoring_backward += scoring  # to compute the probabilities again
        return _Block(
            kept=kept,
            forward=4 * (qkv + queries.padded) + max(scoring - kept, moving),
            backward=4 * (2 * qkv + queries.padded) + max(scoring_backward, moving),
        )

    def _compiled_attention(self, queries: _Side, keys: _Side) -> _Block:
        """Return the cost of attention itself, which is each thread's scratch memory."""
        threads = min(self.kernel_threads, queries.sentences * self.spec.heads)
        floats = partial(attention_floats, keys.width, self.spec.dim // self.spec.heads)
        return _Block(
            kept=0,
            forward=4 * threads * floats(backward=False),
            backward=4 * threads * floats(backward=True),
        )

    def _feed_forward(self, side: _Side) -> _Block:
        hidden = self.operand_size * side.rows * self.spec.ffn
        branch = self._mixed(side.cells)
        return _Block(hidden, branch, branch + hidden + self._input_backward(side))

    def _input_backward(self, side: _Side) -> int:
        """Return the bytes of the normalised input, its gradient and the weight-gradient buffers.

        This also covers a dropout mask.
        """
        return 2 * self.operand_size * side.cells + self._weight_staging
