"""Deciding whether a model gives the same hidden states when it takes a row in chunks."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from scrimp.train_step._choosing_pieces import Leeway
from scrimp.train_step._hugging_face import head_input
from scrimp.train_step._losses import FunctionLoss
from scrimp.train_step._passes import Pass, Passes
from scrimp.train_step._pieces import Pieces, WholeRows
from scrimp.train_step._rows import RowBatch
from scrimp.train_step._trials import Trial
from scrimp.train_step.interception._calls import CannotSplit
from scrimp.train_step.long_rows._chunking import LONG_ROWS
from scrimp.train_step.long_rows._inputs import Inputs
from scrimp.train_step.long_rows._masks import Chunk
from scrimp.train_step.long_rows._transformers import Transformer
from scrimp.train_step.probing._probe import OutOfRoom
from scrimp.train_step.proving._structure import StructureProof
from scrimp.train_step.proving._tolerance import slack_of
from scrimp.utils._pytree import tensors_in

_SHORTEST_CHUNK = 128  # positions; a shorter one saves little, and is slow
_LONGEST_LEAST_CHUNK = 512
_LEAST_VALUES = 2**15  # in a chunk's hidden states, or Python's overhead is most of the time
_TOKENS = 13  # of a trial row; its chunks have 7 and 6, as few models have heads or layers
_CHUNK = math.ceil(_TOKENS / 2)
_TINY = 1e-30
_FIRST_EXAMPLE = 3  # tokens, so that the second is cut
# Shares of the largest hidden value. A deep model may amplify rounding at a position or two.
_USUAL_ROUNDING = 1e-4
_WORST_ROUNDING = 1e-2


class PositionProof:
    """What is known about taking a model's rows in chunks. The checks raise `WholeRows`.

    Attributes:
        obstacle: Why this model's rows stay whole, once that is known.
    """

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._has_structure = False
        self._confirmed: set[bool] = set()  # whether the rows were packed, in checks that passed
        self.obstacle: str | None = None

    def leeway(self, batch: RowBatch) -> Leeway | None:
        """Return the chunks that a batch may be cut into, or None if it has no long rows."""
        transformer = Transformer.inside(self._passes.module)
        tensors = [each for each in tensors_in(batch.batch) if each.dim() > 1]
        length = max((max(each.shape[1:]) for each in tensors), default=0)
        if transformer is None or length <= least_chunk(transformer):
            return None
        self.check_structure()
        least = least_chunk(transformer)
        most = min(length - 1, self._passes.device.profile.chunk_positions)
        return Leeway(Pieces(positions=least, longest=_longest_example(batch)), 0, most)

    def check_structure(self) -> None:
        """Trace a row, as a batch in which each position counts as a row of its own."""
        if not self._has_structure and not self.obstacle:
            self.obstacle = self._structural_obstacle()
            self._has_structure = not self.obstacle
        if self.obstacle:
            raise WholeRows(self.obstacle)

    def check_numbers(self, batch: RowBatch | None = None) -> None:
        """Compare a short row's hidden states, whole and in chunks. It is packed if `batch` is."""
        is_packed = batch is not None and _longest_example(batch) > 0
        if is_packed in self._confirmed:
            return
        try:
            agrees = self._agrees(is_packed)
        except OutOfRoom:
            raise WholeRows("there is no room to check that it can take them in chunks") from None
        if not agrees:
            self.obstacle = "the hidden states of a row in chunks are not those of the whole row"
            raise WholeRows(self.obstacle)
        self._confirmed.add(is_packed)

    def _structural_obstacle(self) -> str | None:
        transformer = Transformer.inside(self._passes.module)
        if transformer is None or not transformer.is_causal:
            return "the model is not a causal Transformer"
        layers: set[Any] = set()

        def loss(_: object, tokens: dict[str, Tensor]) -> tuple[Tensor, int]:
            count = len(tokens["input_ids"])
            row = {name: each[None] for name, each in tokens.items()}
            chunk = Chunk(range(count), None, count, count - 1)
            with transformer.on(chunk) as added:
                hidden = self._hidden(transformer, row | added)
            layers.update(chunk.traced_layers)
            return hidden.sum(), count

        places = torch.arange(_TOKENS, device="cpu")
        tokens = RowBatch({"input_ids": places + 1, "position_ids": places})
        try:
            StructureProof(self._passes.with_loss(FunctionLoss(loss))).check(tokens)
        except (CannotSplit, WholeRows) as obstacle:
            return _about_positions(str(obstacle))
        return None if layers else "it does not use transformers' interface for attention"

    def _agrees(self, is_packed: bool) -> bool:
        transformer = Transformer.inside(self._passes.module)
        assert transformer is not None
        found = []

        def loss(_: object, row: dict[str, Tensor]) -> tuple[Tensor, int]:
            found.append(self._hidden(transformer, row).float())
            long_rows = LONG_ROWS.get()
            if long_rows and not long_rows.has_chunked:
                raise WholeRows("it does not call the model that it names as its base")
            return found[-1].sum(), 1

        passes = self._passes.with_loss(FunctionLoss(loss))
        passes.traits.forget_precision()
        streaming = passes.streaming(int(passes.must_stream()))
        whole = Pass(_trial_row(is_packed), slice(0, 1), 0, streaming, forward_only=True)
        trial = Trial(passes)
        for how in whole, whole._replace(pieces=Pieces(positions=_CHUNK)):
            with trial.running():
                trial.execute(how)
        if found[0].shape != found[1].shape:
            return False
        is_coarse = passes.traits.has_half_precision
        slack = slack_of(passes.module, passes.device, has_half_precision=is_coarse)
        errors = (found[0] - found[1]).abs().amax(-1).flatten() / found[0].abs().max().clamp(
            min=_TINY
        )
        usual, worst = torch.stack([errors[_CHUNK:].median(), errors.max()]).tolist()
        return bool(usual <= slack * _USUAL_ROUNDING and worst <= slack * _WORST_ROUNDING)

    def _hidden(self, transformer: Transformer, inputs: dict[str, Any]) -> Tensor:
        """Go through any wrapper as far as the head, as the chunked loss does."""
        model: Any = self._passes.module
        head = getattr(model, "get_output_embeddings", lambda: None)()
        if head is None:
            return tensors_in(transformer.backbone(**inputs))[0]
        return head_input(model, head, inputs)


def least_chunk(transformer: Transformer) -> int:
    width = getattr(transformer.model.config.get_text_config(), "hidden_size", _LEAST_VALUES)
    positions = 1 << max(1, _LEAST_VALUES // width).bit_length() - 1
    return min(max(_SHORTEST_CHUNK, positions), _LONGEST_LEAST_CHUNK)


def _about_positions(obstacle: str) -> str:
    """Reword what the trace says of its rows."""
    if obstacle.startswith("scrimp cannot follow"):
        error = obstacle.partition("(")[2]
        return f"it has layers other than transformers' usual attention ({error}"
    obstacle = obstacle.replace("on the way to its loss, its rows", "outside attention, its rows")
    return obstacle.replace("row", "position")


def _trial_row(is_packed: bool) -> RowBatch:
    places = torch.arange(_TOKENS, device="cpu")[None]
    if is_packed:
        restarted = torch.where(places < _FIRST_EXAMPLE, places, places - _FIRST_EXAMPLE)
        return RowBatch({"input_ids": places + 1, "position_ids": restarted})
    return RowBatch({"input_ids": places + 1, "attention_mask": (places != 1).long()})


def _longest_example(batch: RowBatch) -> int:
    """Return a power of two that no example of a packed batch is longer than, or else 0."""
    if isinstance(batch.batch, Mapping):
        with suppress(WholeRows):
            inputs = Inputs(batch.batch)
            rows = [inputs.example_lengths(row) for row in range(inputs.height)]
            if any(len(lengths) > 1 for lengths in rows):
                return 1 << (max(map(max, rows)) - 1).bit_length()
    return 0
