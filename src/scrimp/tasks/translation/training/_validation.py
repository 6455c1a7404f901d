"""Validation loss and BLEU by direction, on held-out pairs or else on round trips."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np

from scrimp.backends._protocols import Trainable
from scrimp.data._corpus import Batch
from scrimp.runs._progress import Progress
from scrimp.runs._protocols import Stop
from scrimp.settings._objectives import Objectives
from scrimp.tasks._gain import GROUPS, bleu_against_the_start
from scrimp.tasks.translation.inference._lines import LineTranslator
from scrimp.tasks.translation.preprocess._texts import Texts
from scrimp.text._metrics import Metrics
from scrimp.text._reading import windows
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids, Tokenizer, sentence, sides_of

Scores = dict[str, float]

_SAMPLES = 6
_SAMPLE_CHARS = 400
_SEARCHED_LINES = 200


class Validation:
    """A run's validation, which is false if there is nothing to score. Only rank 0 has `texts`."""

    def __init__(
        self,
        objectives: Objectives,
        texts: Texts | None,
        translator: LineTranslator[Trainable],
        progress: Progress,
    ) -> None:
        self._progress = progress
        self._texts = texts
        self._translator = translator
        self._ranks = translator.backend.ranks
        self._objectives = objectives
        self._held_out = objectives.validation()
        self._round_trips = [] if self._held_out else objectives.round_trips

    def __bool__(self) -> bool:
        return bool(self._held_out or self._round_trips)

    def run(self, stop: Stop) -> dict[str, Any] | None:
        """Return the mean `loss` and `bleu` and the scores of all `directions`; None if stopped."""
        found = {}
        metrics = []
        for direction in self._held_out or self._round_trips:
            if self._held_out:
                route = [*direction]
                metrics.append(Metrics(direction[1], chrf=False, groups=GROUPS))
                scores = self._on_pairs(self._held_out[direction], direction, metrics[-1], stop)
            else:
                route = [*direction, direction[0]]
                scores = self._on_round_trip(direction, stop)
            if scores is None:
                return None
            found["-".join(route)] = scores
        means = {key: fmean(scores[key] for scores in found.values()) for key in ("loss", "bleu")}
        return {**means, "directions": found, **bleu_against_the_start(self._progress, metrics)}

    def samples(self) -> list[list[str]]:
        """Translate the first lines of the held-out text, or else of the training text.

        Each row of the result is [direction, source, translation, reference].
        """
        found = []
        directions = list(self._held_out or self._objectives.directions)[:_SAMPLES]
        for direction in directions:
            examples = self._first_examples(direction) if self._ranks.is_rank_zero else ()
            pairs = self._ranks.broadcast(list(islice(examples, _SAMPLES // len(directions))))
            lines = self._translator.greedy([source for source, _ in pairs], direction)
            for (source, reference), line in zip(pairs, lines, strict=True):
                found.append(["→".join(direction), source, line, reference])
        return found

    def _first_examples(self, direction: Direction) -> Iterator[tuple[str, str]]:
        text: Iterable[tuple[str, ...]] = self._held_out.get(direction, ())
        routes = [route for route in (direction, direction[:1]) if route in self._objectives.texts]
        if not text and routes:
            text = self._objectives.text(routes[0])
        for example in islice(text, _SEARCHED_LINES):
            if all(0 < len(side) <= _SAMPLE_CHARS for side in example):
                yield example[0], "".join(example[1:])

    def _on_pairs(
        self, text: Iterable[tuple[str, str]], direction: Direction, metrics: Metrics, stop: Stop
    ) -> Scores | None:
        """Return the cross-entropy per token and the greedy BLEU, or None if stopped."""
        translator = self._translator
        ranks = self._ranks
        loss = 0.0
        tokens = 0
        sides = sides_of(translator.backend.tokenizer, direction)
        source = windows(text if ranks.is_rank_zero else (), lambda pair: max(map(len, pair)))
        while pairs := ranks.broadcast(next(source, None)):
            if ranks.max(stop())[0]:
                return None
            batch = _scorable(pairs, sides, translator.limits.scored - 1)
            loss += translator.backend.loss(batch, direction)
            tokens += batch.target_tokens
            hypotheses = translator.greedy([source for source, _ in pairs], direction)
            for hypothesis, (_, reference) in zip(hypotheses, pairs, strict=True):
                metrics.add(hypothesis, reference)
        return {"loss": loss / max(1, tokens), **metrics.scores()}

    def _on_round_trip(self, out: Direction, stop: Stop) -> Scores | None:
        """Score training lines that are translated in direction `out` and back again.

        Copying the input would score perfectly, so BLEU is scaled down by the amount of copying.
        """
        lines = self._ranks.broadcast(self._texts.round_trip_lines(out[0]) if self._texts else None)
        pairs = list(zip(self._translator.greedy(lines, out), lines, strict=True))
        scores = self._on_pairs(pairs, (out[1], out[0]), Metrics(out[0], chrf=False), stop)
        if scores is None:
            return None
        likeness = Metrics(out[0], chrf=False)
        for pair in pairs:
            likeness.add(*pair)
        copied = likeness.scores()["bleu"]
        return scores | {"bleu": scores["bleu"] * max(0, 1 - copied / 100), "copied": copied}


def _scorable(pairs: list[tuple[str, str]], sides: list[Tokenizer], limit: int) -> Batch:
    """Encode the pairs that have no blank side as one batch, sorted by length."""
    parts = [part for pair in pairs if all(pair) for part in _parts(pair, sides, limit)]
    parts.sort(key=lambda part: (len(part[1]), len(part[0])))
    return Batch(np.arange(len(parts)), [part[0] for part in parts], [part[1] for part in parts])


def _parts(pair: tuple[str, str], sides: list[Tokenizer], limit: int) -> Iterator[list[Ids]]:
    """Yield the encoded pair. Above `limit`, split both sides into the same number of parts."""
    encoded = [side.encode_all([line], None)[0] for side, line in zip(sides, pair, strict=True)]
    count = max(1, math.ceil(max(map(len, encoded)) / limit))
    for index in range(count):
        yield [
            sentence(side, ids[len(ids) * index // count : len(ids) * (index + 1) // count])
            for side, ids in zip(sides, encoded, strict=True)
        ]
