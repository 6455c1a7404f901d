"""Learning a language model's answers, as the loop sees it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, count
from statistics import fmean
from typing import Any

import numpy as np

from scrimp.backends.causal._answering import Answer, longest_translation
from scrimp.backends.causal._format import ChatFormat
from scrimp.backends.causal._trainer import ChatBatch, ChatTrainer
from scrimp.data._labelled import Labelled, from_bytes
from scrimp.data._shuffling import shuffled
from scrimp.runs._progress import Progress, Scores
from scrimp.runs._protocols import Stop
from scrimp.settings._resolve import ResolvedRun
from scrimp.tasks._gain import GROUPS, against_the_start, bleu_against_the_start
from scrimp.tasks.chat._corpus import Corpus, Counts, Question
from scrimp.text._metrics import Metrics
from scrimp.text._reading import clean, shortened
from scrimp.text._significance import FEWEST_ROWS, Tallies, mean_loss
from scrimp.text._sources import Direction
from scrimp.utils._keys import Stream

SAMPLE_TOKENS = 32  # each reads all the weights, which is slow for an offloaded model
_SAMPLE_CHARS = 400
_LOSS_GROUPS = 32  # enough to tell a gain from noise; each takes a pass of its own
_VALIDATED_AT_ONCE = 64  # examples; few, so that their ids take no memory to speak of


def examples_per_update(run: ResolvedRun, counts: Counts) -> int:
    """`--batch-tokens` stands for as many examples as have that many answer tokens on average."""
    size = run.batch_size
    if size.unit == "sentences":
        return size.count
    return max(1, round(size.count * counts.examples / counts.answer_tokens))


class ChatTask:
    """The `Task` of a run's examples. Only rank 0 has the `corpus`, and it sends each batch."""

    def __init__(
        self,
        run: ResolvedRun,
        corpus: Corpus | None,
        counts: dict[str, Counts],
        form: ChatFormat,
        trainer: ChatTrainer,
        progress: Progress,
    ) -> None:
        self._corpus = corpus
        self._counts = counts
        self._form = form
        self._trainer = trainer
        self._ranks = trainer.ranks
        self._progress = progress
        self._seed = run.update.seed
        self._size = examples_per_update(run, counts["train"])
        self.per_epoch = math.ceil(counts["train"].examples / self._size)
        self.can_validate = counts["valid"].examples > 0

    def batches(self, first_step: int) -> AbstractContextManager[Iterator[dict[str, ChatBatch]]]:
        return nullcontext({"answers": self._batch(step)} for step in count(first_step))

    def validate(self, stop: Stop) -> Scores | None:
        counts = self._counts["valid"]
        tallies = self._losses(counts.examples, stop)
        if tallies is None:
            return None
        scores: Scores = {"loss": float(tallies[:, 0].sum()) / counts.answer_tokens}
        directions = {}
        for direction, ranges in self._directions():
            metrics = self._bleu(direction, ranges, stop)
            if metrics is None:
                return None
            directions["-".join(direction)] = metrics
        if not directions:
            return scores | against_the_start(self._progress, tallies, mean_loss)
        scores["directions"] = {name: metrics.scores() for name, metrics in directions.items()}
        scores["bleu"] = fmean(each["bleu"] for each in scores["directions"].values())
        return scores | bleu_against_the_start(self._progress, list(directions.values()))

    def merit(self, scores: Scores) -> tuple[float, ...]:
        return scores.get("bleu", 0.0), -scores["loss"]

    def caveats(self) -> Scores:
        return {"on_seen_text": True} if self._counts["train"].on_seen_text else {}

    def samples(self) -> list[list[str]]:
        """Answer a few questions. The answers from before training stay beside later ones."""
        sent = self._ranks.broadcast(self._corpus.samples if self._corpus else None)
        questions = [Question(*each) for each in sent]
        prompts = [question.prompt for question in questions]
        answers = self._trainer.answers(prompts, [SAMPLE_TOKENS] * len(prompts))
        when = "after" if self._progress.step else "before"
        rows = []
        for question, answer in zip(questions, answers, strict=True):
            text = self._text(answer) + ("" if answer.finished else " …")
            reference = self._text(self._answer_of(question.answer))
            shown = (shortened(each, _SAMPLE_CHARS) for each in (question.shown, text, reference))
            rows.append([when, *shown])
        before = [row for row in self._progress.samples if row[0] == "before"]
        if when == "after" and before:
            return list(chain.from_iterable(zip(before, rows, strict=True)))
        return rows

    def model_metadata(self) -> dict[str, Any]:
        return {"base": self._progress.fingerprints.get("base", [])}

    def _batch(self, step: int) -> ChatBatch:
        epoch, number = divmod(step - 1, self.per_epoch)
        total = self._counts["train"].examples
        places = range(total)[number * self._size : (number + 1) * self._size]
        data = b""
        if self._corpus:
            order = shuffled(places, total, self._seed, epoch, Stream.EXAMPLE_ORDER)
            data = b"".join(map(self._corpus.train.read, order))
        return ChatBatch(from_bytes(self._ranks.broadcast_bytes(data)))

    def _validation(self, ranges: Sequence[range]) -> Iterator[list[Labelled]]:
        for indices in ranges:
            for start in range(0, len(indices), _VALIDATED_AT_ONCE):
                data = b""
                if self._corpus:
                    wanted = indices[start : start + _VALIDATED_AT_ONCE]
                    data = b"".join(map(self._corpus.valid.read, wanted))
                yield from_bytes(self._ranks.broadcast_bytes(data))

    def _losses(self, examples: int, stop: Stop) -> Tallies | None:
        """Return the summed loss and the tokens of each of a few groups, or None if stopped."""
        groups = min(examples, _LOSS_GROUPS) if examples >= FEWEST_ROWS else 1
        tallies = np.zeros((groups, 2))
        for group, tally in enumerate(tallies):
            for sequences in self._validation([range(group, examples, groups)]):
                if self._ranks.max(stop())[0]:
                    return None
                tally += self._trainer.loss(sequences), sum(s.answer_tokens for s in sequences)
        return tallies

    def _directions(self) -> list[tuple[Direction, list[range]]]:
        sent = []
        if self._corpus:
            for direction, ranges in self._corpus.directions.items():
                sent.append([direction, [[each.start, each.stop] for each in ranges]])
        return [
            ((source, target), [range(*bounds) for bounds in ranges])
            for (source, target), ranges in self._ranks.broadcast(sent)
        ]

    def _bleu(self, direction: Direction, ranges: Sequence[range], stop: Stop) -> Metrics | None:
        metrics = Metrics(direction[1], chrf=False, groups=GROUPS)
        for sequences in self._validation(ranges):
            if self._ranks.max(stop())[0]:
                return None
            pairs = [sequence.first_answer() for sequence in sequences]
            limits = [longest_translation(len(reference)) for _, reference in pairs]
            answers = self._trainer.answers([prompt for prompt, _ in pairs], limits)
            for answer, (_, reference) in zip(answers, pairs, strict=True):
                metrics.add(clean(self._text(answer)), self._text(self._answer_of(reference)))
        return metrics

    def _answer_of(self, ids: list[int]) -> Answer:
        return Answer.until(self._form.stop_ids, ids)

    def _text(self, answer: Answer) -> str:
        return self._form.decode(answer.ids)
