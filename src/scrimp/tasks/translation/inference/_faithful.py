"""Translating so that all that goes in comes out, or else the line is named.

A sentence first goes to the model as it is. If something is lost, it goes again without its
protected text, which is then put back where the words around it went.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import regex

from scrimp.backends._protocols import Inference
from scrimp.search._settings import SearchSettings
from scrimp.tasks.translation.inference._aligning import word_losses
from scrimp.tasks.translation.inference._doubts import doubts
from scrimp.tasks.translation.inference._hypotheses import Hypothesis, Joined
from scrimp.tasks.translation.inference._lines import LineTranslator
from scrimp.tasks.translation.inference._preparing import Job, Preparer
from scrimp.text._reading import clean, windows
from scrimp.text._sources import Direction
from scrimp.text.documents import _reasons
from scrimp.text.documents._accelerators import with_accelerator
from scrimp.text.documents._apostrophes import with_safe_apostrophes
from scrimp.text.documents._checks import SYNTAX, faults, keeps_spans
from scrimp.text.documents._glossary import Glossary
from scrimp.text.documents._loops import without_loops
from scrimp.text.documents._placing import Template
from scrimp.text.documents._protected import Patterns, between, protected
from scrimp.text.documents._sentences import Dividing, Sentence

_CHARS_PER_TOKEN = 12  # a sentence with more than this for each allowed token is cut unread
_LINE_ENDS = regex.compile(r"\r(?!\n)|[\v\f\x1c-\x1e\x85\u2028\u2029]")
_LETTER = regex.compile(r"\p{L}")


class Review(NamedTuple):
    """A line that needs a person's eye, as a named tuple. `Translator.needs_review` lists these.

    Attributes:
        line: The line's number, from 1.
        reason: What to check, as a sentence without its capital and full stop.
    """

    line: int
    reason: str


@dataclass(frozen=True)
class Options:
    """How text is handled around the search.

    Attributes:
        keeps_breaks: Whether a translation may hold what a reader could take for a line's end.
    """

    split: bool = True
    raw: bool = False
    glossary: Glossary | None = None
    protect: Patterns = ()
    keeps_breaks: bool = False


class FaithfulTranslator:
    def __init__(
        self,
        lines: LineTranslator[Inference],
        direction: Direction,
        search: SearchSettings,
        options: Options,
    ) -> None:
        self._lines = lines
        self._direction = direction
        self._search = search
        self._options = options
        most_tokens = lines.backend.limits.searched
        longest = _CHARS_PER_TOKEN * most_tokens
        dividing = Dividing(direction[0], longest, options.split, options.protect)
        self._preparer = Preparer(lines.backend.tokenizer, most_tokens, dividing, options.glossary)

    def __call__(
        self, lines: list[str], first: int
    ) -> tuple[list[Sequence[Hypothesis]], list[Review]]:
        """Return each line's best translations, and those to check, numbered from `first`."""
        lines = [line.removeprefix("\ufeff") for line in lines]
        if not self._options.keeps_breaks:
            lines = [_LINE_ENDS.sub(" ", line) for line in lines]
        unmarked = list(map(self._preparer.unmarked, lines))
        joiners = [_Joiner(line) for line, _ in unmarked]
        jobs = (job for n, each in enumerate(unmarked) for job in self._preparer.jobs(n, *each))
        reviews: dict[Review, None] = {}  # a set that keeps its order
        for window in windows(jobs, lambda job: self._search.n_best * len(job.text)):
            self._translate(window)
            for job in window:
                joiners[job.line].add(job.sentence, job.found)
                reviews |= {Review(first + job.line, reason): None for reason in job.reasons}
        for review in reviews:
            if review.reason == _reasons.IN_PARTS:
                self._lines.warn_of_parts(review.line)
        return [joiner.joined() for joiner in joiners], list(reviews)

    def _translate(self, jobs: list[Job]) -> None:
        self._translate_whole([job for job in jobs if self._may_go_whole(job)])
        self._translate_around([job for job in jobs if not job.found])
        self._note_doubts(jobs)
        for job in jobs:
            job.found = [each._replace(text=self._finished(each.text, job)) for each in job.found]
            if job.is_too_long:
                job.reasons.append(_reasons.IN_PARTS)

    def _may_go_whole(self, job: Job) -> bool:
        if not job.taken_out:
            return True
        return "\n" not in job.text and not self._preparer.lacks(job.text)

    def _translate_whole(self, jobs: list[Job]) -> None:
        searched = self._searched([job.text for job in jobs])
        for job, ((best, *others), reasons) in zip(jobs, searched, strict=True):
            if self._keeps_all(job, best.text):
                job.found = [best, *(each for each in others if self._keeps_all(job, each.text))]
                job.reasons = reasons
                job.exchange = job.text, best.text

    def _keeps_all(self, job: Job, translation: str) -> bool:
        if not job.spans:
            return True
        return keeps_spans(job.text, job.spans, translation, self._direction, self._options.protect)

    def _translate_around(self, jobs: list[Job]) -> None:
        """Translate each sentence without its spans, and put them back."""
        work = []
        for job in jobs:
            job.reasons = _reasons_for_spans(job)
            template = Template(job.text, job.taken_out)
            if _LETTER.search(template.text):
                work.append((job, template))
            else:
                job.found = [Hypothesis(job.sentence.text, 0.0)]
        searched = self._searched([template.text for _, template in work])
        for (job, template), (found, reasons) in zip(work, searched, strict=True):
            job.found = [h._replace(text=_without_spans(h.text, job, template.text)) for h in found]
            job.exchange = template.text, found[0].text
            job.reasons += [reason for reason in reasons if reason != _reasons.ADDED_CODE]
            is_placed = any(span.kind != "term" for span in job.spans)
            if is_placed and template.needs_alignment:
                job.reasons.append(_reasons.PLACED)
        pairs = [(template, each.text) for job, template in work for each in job.found]
        losses = iter(word_losses(self._lines.backend, pairs, self._direction))
        for job, template in work:
            job.found = [h._replace(text=template.filled(h.text, next(losses))) for h in job.found]

    def _searched(self, texts: list[str]) -> list[tuple[list[Hypothesis], list[str]]]:
        """Return each text's translations without their loops, and the best one's faults."""
        results = []
        searched = self._lines.inspected(texts, self._direction, self._search)
        for text, result in zip(texts, searched, strict=True):
            found = [h._replace(text=without_loops(h.text, text)) for h in result.hypotheses]
            reasons = []
            if found[0] != result.hypotheses[0]:
                reasons.append(_reasons.LOOP)
            if result.is_cut:
                reasons.append(_reasons.CUT)
            if result.has_unknown:
                reasons.append(_reasons.UNSPELLED)
            if found[0].text:
                ratio = self._lines.length_ratio
                reasons += faults(text, found[0].text, self._direction[0], ratio)
            else:
                reasons.append(_reasons.EMPTY)
                found[0] = found[0]._replace(text=clean(text))
            results.append((found, reasons))
        return results

    def _note_doubts(self, jobs: list[Job]) -> None:
        """A sentence that is already named needs no further pass through the model."""
        jobs = [job for job in jobs if not job.reasons and job.exchange]
        exchanges = [job.exchange for job in jobs if job.exchange]
        for job, has_doubt in zip(
            jobs, doubts(self._lines.backend, exchanges, self._direction), strict=True
        ):
            if has_doubt:
                job.reasons.append(_reasons.UNSURE)

    def _finished(self, translation: str, job: Job) -> str:
        """Undo what was done to the sentence for the model's sake."""
        if job.shouts:
            translation = _in_capitals(translation, job)
        if job.has_arguments:
            translation = with_safe_apostrophes(translation, job.text, job.taken_out)
        if job.accelerator:
            translation = with_accelerator(translation, job.accelerator, self._options.protect)
        return translation


def _reasons_for_spans(job: Job) -> list[str]:
    kinds = {span.kind for span in job.taken_out}
    by_kind = {"unknown": _reasons.COPIED, "term": _reasons.TERM}
    return [reason for kind, reason in by_kind.items() if kind in kinds]


def _without_spans(translation: str, job: Job, source: str) -> str:
    """Drop what the model has made up, and that would clash with the spans that are put back."""
    texts = {span.text for span in job.spans}
    made_up = [s for s in protected(translation) if s.text in texts or s.is_markup]
    text = " ".join(between(translation, made_up))
    if any(span.is_markup for span in job.spans):
        text = text.translate({ord(sign): None for sign in SYNTAX if sign not in source})
    return clean(text)


def _in_capitals(translation: str, job: Job) -> str:
    spans = job.spans + job.taken_out
    kept = {span.text for span in spans if span.kind != "term" and span.text != span.text.upper()}
    if not kept:
        return translation.upper()
    parts = regex.split(r"(\L<kept>)", translation, kept=kept)
    return "".join(part if index % 2 else part.upper() for index, part in enumerate(parts))


class _Joiner:
    """Joins the translations of a line's sentences, with the line's own spacing."""

    def __init__(self, line: str) -> None:
        self._line = line
        self._at = 0
        self._last_character = ""
        self._joined = Joined()

    def add(self, sentence: Sentence, found: list[Hypothesis]) -> None:
        gap = self._line[self._at : sentence.start]
        # Chinese has no space between sentences, but its translation may need one.
        was_unspaced = self._at and not gap and not self._line[self._at - 1].isascii()
        if was_unspaced and self._last_character.isascii():
            gap = " "
        self._joined.add(found, gap)
        self._at = sentence.start + len(sentence.text)
        self._last_character = found[0].text[-1:]

    def joined(self) -> Sequence[Hypothesis]:
        return self._joined.finished(self._line[self._at :] if self._line.strip() else "")
