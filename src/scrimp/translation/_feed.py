"""Each update's batch, on every rank. The leader reads it from disk, a little ahead."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from itertools import count

from scrimp.errors import InputError
from scrimp.loading._prefetcher import Prefetcher
from scrimp.memory._devices import Device
from scrimp.ranks._group import Ranks
from scrimp.text._batches import Batches
from scrimp.text._corpus import Batch, Corpus, Counts
from scrimp.text._vocabulary import Vocabulary
from scrimp.translation._config import TrainConfig, batch_size, parallel_text
from scrimp.translation._inputs import Inputs
from scrimp.translation._run_folder import RunFolder

_AHEAD = "128KiB"


class Feed:
    def __init__(
        self,
        config: TrainConfig,
        inputs: Inputs,
        vocabulary: Vocabulary,
        folder: RunFolder,
        ranks: Ranks,
    ) -> None:
        self._ranks, facts = ranks, None
        with ranks.together():
            if ranks.leads:
                corpus = _corpus(config, inputs, vocabulary, folder)
                self._batches = Batches(corpus, batch_size(config), config.seed)
                facts = self._batches.per_epoch, asdict(corpus.counts)
        per_epoch, counts = ranks.share(facts)
        self.per_epoch: int = per_epoch
        self.counts = Counts(**counts)

    @contextmanager
    def reading(self, first_step: int, device: Device) -> Iterator[Iterator[Batch]]:
        ranks = self._ranks
        packed = (self._batches.for_update(step).to_bytes() for step in count(first_step))
        with Prefetcher(packed, device.torch, _AHEAD) if ranks.leads else nullcontext() as ahead:
            yield (
                Batch.from_bytes(ranks.share_bytes(next(ahead) if ahead else b"")) for _ in count()
            )


def _corpus(
    config: TrainConfig, inputs: Inputs, vocabulary: Vocabulary, folder: RunFolder
) -> Corpus:
    marks = inputs.fingerprints
    origin = json.dumps([marks["train"], marks["vocab"], config.tokens, config.max_len])
    corpus = Corpus.load(folder.corpus, origin) or Corpus.build(
        folder.corpus, origin, parallel_text(config, "train"), vocabulary, config.max_len
    )
    if not corpus.counts.pairs:
        raise InputError(
            f"No training pair is left: {corpus.counts.blank} have a blank side, and "
            f"{corpus.counts.too_long} have more tokens than --max-len {config.max_len}. "
            "Check the files, or raise --max-len."
        )
    return corpus
