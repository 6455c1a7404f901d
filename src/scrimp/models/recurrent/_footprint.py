"""The bytes that the recurrent model takes from its arena. Tests check them against the real peak.

Most sums count vectors of `dim` fp32 values, as multiples of the numbers of source rows, target
rows, attention slots (padded source positions) and sentences.
"""

from dataclasses import dataclass

from scrimp.memory._sizes import ALIGNMENT
from scrimp.models._footprint import ModelFootprint
from scrimp.models.recurrent._spec import RecurrentSpec
from scrimp.ops._geometry import Tiling, padded_width, saved_per_row
from scrimp.planner._footprint import Shape

# Aligning can waste a little before each tensor. These bound how many are held at once.
_TENSORS_PER_SWEEP = 7
_OTHER_TENSORS = 32


@dataclass(frozen=True)
class RecurrentFootprint(ModelFootprint):
    """The memory formulas of the recurrent model.

    Only attention's tanh is recomputed, since one sentence's saved activations are small compared
    with the embeddings.
    """

    spec: RecurrentSpec

    @property
    def blocks(self) -> int:
        return 0

    def kernels(self, tiling: Tiling) -> int:
        # Weights of one shape may differ in whether their matmul's result is written or added.
        roles = self.spec.layer_roles.items()
        kinds = {(role.split(".")[-1], shape) for role, shape in roles if len(shape) == 2}
        heights = [shape[0] for name, shape in kinds if name != "score"]
        return sum(map(tiling.kernels, (*heights, self.spec.vocab_size)))

    def training_bytes(self, shape: Shape, tiling: Tiling, recomputed: int, loss_rows: int) -> int:
        spec = self.spec
        saved = self._saved
        sentences, sources, targets, slots = self._counts(shape)
        encoder = sources + spec.encoder_layers * 2 * ((saved + 1) * sources + 2 * sentences)
        decoder = 8 * targets + spec.decoder_layers * ((saved + 1) * targets + 2 * sentences)
        weights = 4 * (targets + sentences) * padded_width(shape.longest_source)
        held = 3 * slots + 2 * sentences + encoder + decoder + tiling.pad(targets)

        decoder_grads = (5 + spec.decoder_layers) * targets + 2 * sentences + slots
        encoder_grads = 2 * spec.encoder_layers * sources + max(sources, 3 * sentences)
        backward = 3 * slots + sentences + max(decoder_grads, encoder_grads)
        rows = min(loss_rows, tiling.pad(targets))
        loss = self.bf16_bytes(rows * spec.dim) + self.logits_bytes(rows)
        staging = self.staging_bytes([(spec.vocab_size, spec.dim)])
        loss += max(self.operand_size * rows * spec.dim, staging)
        return self._bytes(held) + weights + max(self._bytes(backward), loss) + self._alignment

    def scoring_bytes(self, shape: Shape, tiling: Tiling, loss_rows: int) -> int:
        sentences, _, targets, slots = self._counts(shape)
        layers = self.spec.decoder_layers
        padded = tiling.pad(targets)
        attending = self._bytes((8 + self._saved) * targets + 2 * sentences + slots)
        attending += 4 * slots
        upper = (4 + layers + self._saved) * targets + 2 * sentences
        rows = min(loss_rows, padded)
        loss = self.bf16_bytes(rows * self.spec.dim) + self.logits_bytes(rows)
        loss += self._bytes((5 + layers) * targets + padded)
        decoding = self._bytes(2 * sentences) + max(attending, self._bytes(upper), loss)
        return self._bytes(3 * slots) + max(self._encoding(shape), decoding) + self._alignment

    def search_bytes(self, shape: Shape, tiling: Tiling, beam: int) -> int:
        sentences, _, _, slots = self._counts(shape)
        live = sentences * beam
        rows = tiling.pad(live)
        held = self._bytes(2 * sentences + 2 * self.spec.decoder_layers * live + rows)
        step = self._bytes(4 * live + max(beam * slots, self._saved * live)) + 4 * beam * slots
        output = self.bf16_bytes(rows * self.spec.dim) + self.logits_bytes(live, rows - live)
        searching = held + max(step, output)
        return self._bytes(3 * slots) + max(self._encoding(shape), searching) + self._alignment

    @property
    def _saved(self) -> int:
        """The number of vectors that a cell saves for each row."""
        return saved_per_row(self.spec.cell, 1, 0)

    @property
    def _alignment(self) -> int:
        sweeps = 2 * self.spec.encoder_layers + self.spec.decoder_layers
        return ALIGNMENT * (_TENSORS_PER_SWEEP * sweeps + _OTHER_TENSORS)

    def _bytes(self, vectors: int) -> int:
        return 4 * self.spec.dim * vectors

    def _encoding(self, shape: Shape) -> int:
        """Return the encoder's peak bytes when no activations are saved."""
        per_row = 1 + 2 * self.spec.encoder_layers + self._saved
        return self._bytes(per_row * shape.source_tokens + 2 * shape.sentences)

    @staticmethod
    def _counts(shape: Shape) -> tuple[int, int, int, int]:
        """Return the numbers of sentences, source rows, target rows and attention slots."""
        slots = shape.sentences * padded_width(shape.longest_source)
        return shape.sentences, shape.source_tokens, shape.target_tokens, slots
