"""Translating so that all that goes in comes out, or else the line is named.

A sentence first goes to the model as it is. If something is lost, it goes again without its
protected text, which is then put back where the words around it went.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import regex

from scrimp.search._settings import SearchSettings
from scrimp.text._reading import clean, windows
from scrimp.text._sources import Direction
from scrimp.text.documents._casing import Truecaser, in_capitals
from scrimp.text.documents._glossary import Glossary, has_term
from scrimp.text.documents._loops import without_loops
from scrimp.text.documents._numbers import keeps_numbers
from scrimp.text.documents._placing import Template
from scrimp.text.documents._protected import UNSPACED, WORDS, Span, between, merged, protected
from scrimp.text.documents._sentences import Sentence, sentences
from scrimp.translation.backends._protocols import Inference
from scrimp.translation.inference._aligning import word_losses
from scrimp.translation.inference._hypotheses import Hypothesis, Joined
from scrimp.translation.inference._lines import LineTranslator

PLACED = "a placeholder, tag, number or code was put back by alignment, so check its place"
COPIED = "text with characters that the model lacks was copied as it is"
TERM = "a glossary term was put in, so check the grammar around it"
LOOP = "a repetition was cut"
EMPTY = "the model wrote nothing for a sentence, so its source was copied"
SHORT = "a translation is far shorter than its source"
IN_PARTS = "a sentence is too long for the model, and was translated in parts"

_CHARS_PER_TOKEN = 12  # a sentence with more than this for each allowed token is cut unread
_LINE_ENDS = regex.compile(r"\r(?!\n)|[\v\f\x1c-\x1e\x85\u2028\u2029]")
_BREAK = regex.compile(r"[^\S\n]{0,80}\n\s*")
_APOSTROPHE = regex.compile(r"(?<=\p{L})\u2019(?=\p{L})")
_UNSPACED, _DIGIT = regex.compile(UNSPACED), regex.compile(r"\d")
_SYNTAX = "%{}<>"  # a stray one of these breaks a format string or markup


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
    """How text is handled around the search."""

    split: bool = True
    raw: bool = False
    glossary: Glossary | None = None


@dataclass
class _Job:
    """A sentence on its way through the model."""

    line: int  # an index
    sentence: Sentence
    text: str  # in its normal case
    spans: list[Span]
    shouts: bool
    reasons: list[str] = field(default_factory=list)
    found: list[Hypothesis] = field(default_factory=list)


class FaithfulTranslator:
    def __init__(
        self,
        lines: LineTranslator[Inference],
        direction: Direction,
        search: SearchSettings,
        options: Options,
    ) -> None:
        self._lines, self._backend, self._tokenizer = lines, lines.backend, lines.backend.tokenizer
        self._direction, self._search, self._options = direction, search, options
        self._truecased = Truecaser(self._tokenizer)

    def __call__(
        self, lines: list[str], first: int
    ) -> tuple[list[Sequence[Hypothesis]], list[Review]]:
        """Return each line's best translations, and those to check, numbered from `first`."""
        lines = [_LINE_ENDS.sub(" ", line.removeprefix("\ufeff")) for line in lines]
        joiners = list(map(_Joiner, lines))
        reviews: dict[Review, None] = {}
        for jobs in windows(self._jobs(lines), lambda job: self._search.n_best * len(job.text)):
            self._translate(jobs)
            for job in jobs:
                joiners[job.line].add(job.sentence, job.found)
                reviews |= {Review(first + job.line, reason): None for reason in job.reasons}
        for number in (review.line for review in reviews if review.reason == IN_PARTS):
            self._lines.warn_of_parts(number)
        return [joiner.joined() for joiner in joiners], list(reviews)

    def _jobs(self, lines: list[str]) -> Iterator[_Job]:
        longest = _CHARS_PER_TOKEN * self._backend.limits.searched
        for index, line in enumerate(lines):
            for sentence in sentences(line, self._direction[0], longest, split=self._options.split):
                yield self._job(index, sentence)

    def _job(self, line: int, sentence: Sentence) -> _Job:
        text, spans, glossary = sentence.text, sentence.spans, self._options.glossary
        normal = self._truecased(text, spans)
        shouts = normal is not None and in_capitals("".join(between(text, spans)))
        text = normal or text
        if glossary:  # a term may have a number or a code in it
            markup = [span for span in spans if span.is_markup]
            terms = [
                t
                for t in glossary.spans(text)
                if not any(
                    s.start <= t.start and t.end < s.end + (s.start < t.start) for s in spans
                )
            ]
            spans = merged(merged(markup, terms), spans)
        if "\n" in text:
            spans = merged(spans, [Span(*m.span(), "break", m[0]) for m in _BREAK.finditer(text)])
        ids = self._encoded(text)
        if self._tokenizer.lacks(ids):
            if self._lacks("a\u2019a") and not self._lacks("a'a"):
                text = _APOSTROPHE.sub("'", text)
            runs = (run for run in regex.finditer(r"\S+", text) if self._lacks(run[0]))
            words = (
                w for run in runs for w in WORDS.finditer(text, *run.span()) if self._lacks(w[0])
            )
            spans = merged(
                spans, [Span(*w.span(), "unknown", sentence.text[slice(*w.span())]) for w in words]
            )
        is_long = sentence.is_cut or len(ids) >= self._backend.limits.searched
        return _Job(line, sentence, text, spans, shouts, [IN_PARTS] * is_long)

    def _lacks(self, text: str) -> bool:
        return self._tokenizer.lacks(self._encoded(text))

    def _encoded(self, text: str) -> list[int]:
        return self._tokenizer.encode_all([clean(text)], None)[0]

    def _translate(self, jobs: list[_Job]) -> None:
        whole = [job for job in jobs if not job.spans or self._may_keep_all(job)]
        for job, found in zip(
            whole, self._searched(whole, [job.text for job in whole]), strict=True
        ):
            if self._keeps_all(job, found[0].text):
                job.found = [
                    each for each in found if each is found[0] or self._keeps_all(job, each.text)
                ]
            else:
                job.reasons = [reason for reason in job.reasons if reason == IN_PARTS]
        self._translate_around([job for job in jobs if not job.found])
        for job in jobs:
            if job.shouts:
                job.found = [each._replace(text=_in_capitals(each.text, job)) for each in job.found]

    def _searched(self, jobs: list[_Job], texts: list[str]) -> Iterator[list[Hypothesis]]:
        """Yield each text's translations without their loops, and note the best one's faults."""
        for job, text, found in zip(
            jobs, texts, self._lines.search(texts, self._direction, self._search), strict=True
        ):
            cut = [each._replace(text=without_loops(each.text, text)) for each in found]
            job.reasons += [LOOP] * (cut[0] != found[0])
            if not cut[0].text and text:
                job.reasons.append(EMPTY)
                cut[0] = cut[0]._replace(text=clean(text))
            elif (size := _size(text)) > 40 and _size(cut[0].text) < 0.4 * size * min(
                1, self._lines.length_ratio
            ):
                job.reasons.append(SHORT)
            yield cut

    def _may_keep_all(self, job: _Job) -> bool:
        if any(span.kind in ("unknown", "break") for span in job.spans):
            return False
        return not self._lacks(job.text)

    def _keeps_all(self, job: _Job, translation: str) -> bool:
        if not job.spans:
            return True
        ours, theirs = job.sentence.spans, protected(translation)

        def exact(spans: list[Span]) -> tuple[Counter[str], list[str]]:
            kept = [span for span in spans if span.kind != "number"]
            return Counter(s.text for s in kept), [s.text for s in kept if s.keeps_its_order]

        def prose(text: str, spans: list[Span]) -> str:
            return " ".join(between(text, [span for span in spans if span.kind != "number"]))

        source, rest = prose(job.text, ours), prose(translation, theirs)
        terms = Counter(span.text for span in job.spans if span.kind == "term")
        return (
            exact(ours) == exact(theirs)
            and (
                not any(s.is_markup for s in ours)
                or all(c in source or c not in rest for c in _SYNTAX)
            )
            and (not _DIGIT.search(source) or keeps_numbers(source, rest, self._direction))
            and all(has_term(translation, term, count) for term, count in terms.items())
        )

    def _translate_around(self, jobs: list[_Job]) -> None:
        templates = [Template(job.text, job.spans) for job in jobs]
        texts = [t.text if regex.search(r"\p{L}", t.text) else "" for t in templates]
        found = [
            [each._replace(text=_without_spans(each.text, job, text)) for each in own]
            if text
            else [Hypothesis(template.text, 0.0)]
            for job, template, text, own in zip(
                jobs, templates, texts, self._searched(jobs, texts), strict=True
            )
        ]
        pairs = [(t, each.text) for t, own in zip(templates, found, strict=True) for each in own]
        losses = iter(word_losses(self._backend, pairs, self._direction))
        for job, template, text, own in zip(jobs, templates, texts, found, strict=True):
            job.found = [
                each._replace(text=template.filled(each.text, next(losses))) for each in own
            ]
            if not text:
                job.found = [Hypothesis(job.sentence.text, 0.0)]
            kinds = {span.kind for span in job.spans}
            is_placed = text and template.needs_alignment and kinds - {"unknown", "term", "break"}
            job.reasons += (
                [COPIED] * ("unknown" in kinds)
                + [TERM] * ("term" in kinds)
                + [PLACED] * bool(is_placed)
            )


def _without_spans(translation: str, job: _Job, source: str) -> str:
    """Drop what the model has made up, and that would clash with the spans that are put back."""
    has_markup, texts = any(span.is_markup for span in job.spans), {span.text for span in job.spans}
    made_up = [s for s in protected(translation) if s.text in texts or (has_markup and s.is_markup)]
    text = " ".join(between(translation, made_up))
    strays = "".join(c for c in _SYNTAX if has_markup and c not in source)
    return clean(text.translate(dict.fromkeys(map(ord, strays))))


def _in_capitals(translation: str, job: _Job) -> str:
    kept = {
        span.text for span in job.spans if span.kind != "term" and span.text != span.text.upper()
    }
    if not kept:
        return translation.upper()
    parts = regex.split(r"(\L<kept>)", translation, kept=kept)
    return "".join(part if index % 2 else part.upper() for index, part in enumerate(parts))


def _size(text: str) -> int:
    """Count the characters, and more for those of scripts in which one is a whole syllable."""
    return len(text) if text.isascii() else len(text) + 2 * len(_UNSPACED.findall(text))


class _Joiner:
    """Joins the translations of a line's sentences, with the line's own spacing."""

    def __init__(self, line: str) -> None:
        self._line, self._at, self._last, self._joined = line, 0, "", Joined()

    def add(self, sentence: Sentence, found: list[Hypothesis]) -> None:
        gap = self._line[self._at : sentence.start]
        # Chinese has no space between sentences, but its translation may need one.
        if not gap and self._at and self._last.isascii() and not self._line[self._at - 1].isascii():
            gap = " "
        self._joined.add(found, gap)
        self._at, self._last = sentence.start + len(sentence.text), found[0].text[-1:]

    def joined(self) -> Sequence[Hypothesis]:
        return self._joined.finished(self._line[self._at :] if self._line.strip() else "")
