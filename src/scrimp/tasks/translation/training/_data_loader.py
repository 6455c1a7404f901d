"""The data loader: rank 0 prefetches each update's batches from disk and broadcasts them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from itertools import count

import numpy as np

from scrimp.backends._inputs import Lexicons
from scrimp.backends._protocols import Backend, WeightedBatch
from scrimp.data._batches import Batches
from scrimp.data._corpus import Batch, Counts
from scrimp.data._noise import Noise
from scrimp.data._prefetcher import Prefetcher
from scrimp.distributed._group import Ranks
from scrimp.planner._planner import longest_back_translation
from scrimp.search._settings import GREEDY
from scrimp.settings._objectives import Objective
from scrimp.settings._resolve import ResolvedRun
from scrimp.tasks.translation.preprocess._texts import Texts
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids, Tokenizer, sentence
from scrimp.utils._keys import Stream, keyed_bits, keyed_uniform

_AHEAD = "128KiB"
_APART = 2**40  # the offset between objectives, for both seeds and sentence numbers


class DataLoader:
    """The source of each update's batches, on every rank. Only rank 0 has `texts`."""

    def __init__(
        self,
        run: ResolvedRun,
        texts: Texts | None,
        lexicons: Lexicons,
        tokenizer: Tokenizer,
        ranks: Ranks,
    ) -> None:
        config = run.config
        self._config = config
        self._tokenizer = tokenizer
        self._ranks = ranks
        self._objectives = objectives = run.objectives.all
        self._swaps = {tuple(key.split()): self._table(*pair) for key, pair in lexicons.items()}
        self.has_paragraphs = bool(texts and texts.has_paragraphs())
        facts = None
        if texts:
            self._batches = [
                Batches(texts.corpora[each.text], run.batch_size, config.seed + index * _APART)
                for index, each in enumerate(objectives)
            ]
            counts = {"-".join(route): asdict(c.counts) for route, c in texts.corpora.items()}
            facts = max(batches.per_epoch for batches in self._batches), counts
        per_epoch, counts = ranks.broadcast(facts)
        self.per_epoch: int = per_epoch  # of the largest text
        self.counts = {name: Counts(**found) for name, found in counts.items()}
        written = list(dict.fromkeys(each.generated[1] for each in objectives if each.generated))
        foreign = ranks.broadcast(texts and texts.foreign_subwords(written))
        self._banned = {
            language: np.array(tokenizer.banned_ids() + subwords, np.int64)
            for language, subwords in zip(written, foreign, strict=True)
        }
        if any(each.denoises for each in objectives):
            rates = config.word_shuffle or 0, config.word_dropout or 0, config.word_blank or 0
            self._noise = Noise(*rates, tokenizer.blank, tokenizer.word_starts())

    @property
    def length_ratio(self) -> float:
        """The largest ratio of target tokens to source tokens among the parallel texts."""
        pairs = (counts for counts in self.counts.values() if counts.source_tokens)
        return max((counts.target_tokens / counts.source_tokens for counts in pairs), default=1.0)

    @property
    def overlaps_validation(self) -> bool:
        """Whether the model trains on sentences that validation translates."""
        return any(counts.overlapping for counts in self.counts.values())

    @contextmanager
    def reading(
        self, first_step: int, backend: Backend
    ) -> Iterator[Iterator[dict[str, WeightedBatch]]]:
        """Yield an iterator over each update's batches by objective name, from `first_step` on.

        Back-translation is not prefetched, so it always uses the current weights.
        """
        ranks = self._ranks
        packed = (
            [self._batch(index, step).to_bytes() for index in self._active(step)]
            for step in count(first_step)
        )

        def named(step: int, ahead: Prefetcher[list[bytes]] | None) -> dict[str, WeightedBatch]:
            active = self._active(step)
            found = {}
            batches = next(ahead) if ahead else [b""] * len(active)
            for index, data in zip(active, batches, strict=True):
                objective = self._objectives[index]
                batch = Batch.from_bytes(ranks.broadcast_bytes(data))
                if objective.generated:
                    batch = self._back_translated(batch, objective.generated, backend)
                direction = self._direction(objective, step)
                found[objective.name] = WeightedBatch(batch, direction, objective.weight.at(step))
            return found

        with Prefetcher(packed, "cpu", _AHEAD) if ranks.is_rank_zero else nullcontext() as ahead:
            yield (named(step, ahead) for step in count(first_step))

    def _active(self, step: int) -> list[int]:
        return [index for index, each in enumerate(self._objectives) if each.weight.at(step)]

    def _direction(self, objective: Objective, step: int) -> Direction:
        """Return the direction to train. Word swapping gives denoising another source language."""
        language = objective.route[0]
        key = (self._config.seed, step)
        partners = [b for a, b in self._swaps if a == language and objective.denoises]
        rate = self._config.word_swap or 0
        if partners and keyed_uniform(*key, Stream.WORD_SWAP).item() < rate:
            return partners[keyed_bits(*key, Stream.SWAP_LANGUAGE).item() % len(partners)], language
        return objective.trained

    def _batch(self, index: int, step: int) -> Batch:
        objective = self._objectives[index]
        batch = self._batches[index].for_update(step)
        batch = replace(batch, numbers=batch.numbers + index * _APART)
        if not objective.denoises:
            return batch
        source, target = self._direction(objective, step)
        if source != target:
            batch = replace(batch, sources=[self._swaps[target, source][s] for s in batch.sources])
        return self._noise.applied(batch, (self._config.seed, step))

    def _back_translated(self, batch: Batch, direction: Direction, backend: Backend) -> Batch:
        limits = [longest_back_translation(len(source) - 1) for source in batch.sources]
        banned = self._banned[direction[1]]
        side = self._tokenizer.side(direction[1], target=False)
        found = backend.search(batch.sources, direction, limits, GREEDY, banned)
        return replace(batch, sources=[sentence(side, ids) for ((_, ids),) in found])

    def _table(self, subwords: list[int], matches: list[int]) -> Ids:
        """Return an array that maps each subword id to its match, or to itself if it has none."""
        table = np.arange(len(self._tokenizer), dtype=np.int32)
        table[subwords] = matches
        return table
