"""Dividing lines into sentences, each in the form that the model knows best."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import regex

from scrimp.tasks.translation.inference._hypotheses import Hypothesis
from scrimp.text._reading import clean
from scrimp.text._tokenizer import Tokenizer
from scrimp.text.documents._accelerators import Accelerator, without_accelerator
from scrimp.text.documents._apostrophes import has_arguments, with_plain_apostrophes
from scrimp.text.documents._casing import Truecaser, in_capitals
from scrimp.text.documents._enclosing import with_surroundings
from scrimp.text.documents._glossary import Glossary
from scrimp.text.documents._patterns import WORDS
from scrimp.text.documents._protected import Span, between, merged, rewritten
from scrimp.text.documents._sentences import Dividing, Sentence, sentences

_BREAK = regex.compile(r"[^\S\n]{0,80}\n\s*")


@dataclass
class Job:
    """A sentence on its way through the model.

    Attributes:
        line: The index of its line.
        text: The sentence as the model gets it.
        spans: All that is protected in `text`.
        taken_out: What the model does not get if it fails to keep `spans`, or cannot read `text`.
        shouts: Whether it was in capitals.
        has_arguments: Whether its line has one of ICU's or Java's.
        reasons: Why the best of `found` needs a person's eye.
        exchange: What the model was given in the end, and what it wrote.
    """

    line: int
    sentence: Sentence
    text: str
    spans: list[Span]
    taken_out: list[Span]
    shouts: bool
    is_too_long: bool
    has_arguments: bool
    accelerator: Accelerator | None
    reasons: list[str] = field(default_factory=list)
    found: list[Hypothesis] = field(default_factory=list)
    exchange: tuple[str, str] | None = None


class Preparer:
    """Makes the jobs for one model. A sentence of `most_tokens` is too long for it."""

    def __init__(
        self, tokenizer: Tokenizer, most_tokens: int, dividing: Dividing, glossary: Glossary | None
    ) -> None:
        self._tokenizer = tokenizer
        self._most_tokens = most_tokens
        self._dividing = dividing
        self._glossary = glossary
        self._truecaser = Truecaser(tokenizer, dividing.language)
        self._needs_plain_apostrophes = self.lacks("a\u2019a") and not self.lacks("a'a")

    def unmarked(self, line: str) -> tuple[str, Accelerator | None]:
        return without_accelerator(line, self._dividing.protect, self._truecaser.is_one_word)

    def jobs(self, index: int, line: str, accelerator: Accelerator | None) -> Iterator[Job]:
        """Yield the jobs of a line that `unmarked` has returned."""
        is_a_format = has_arguments(line)
        for sentence in sentences(line, self._dividing):
            text = sentence.text
            spans = self._with_terms(sentence)
            normal = self._truecased(text, spans)
            shouts = normal is not None and in_capitals("".join(between(text, sentence.spans)))
            text, spans = normal or (text, spans)
            if is_a_format or self._needs_plain_apostrophes:
                text, spans = rewritten(text, spans, with_plain_apostrophes)
            breaks = [Span(*found.span(), "break", found[0]) for found in _BREAK.finditer(text)]
            taken_out = merged(with_surroundings(text, spans), breaks)
            ids = self._encoded(text)
            if self._tokenizer.lacks(ids):
                taken_out = merged(taken_out, list(self._unknown_words(text, sentence.text)))
            has_key = accelerator and 0 <= accelerator.at - sentence.start < len(sentence.text)
            yield Job(
                line=index,
                sentence=sentence,
                text=text,
                spans=spans,
                taken_out=taken_out,
                shouts=shouts,
                is_too_long=sentence.is_cut or len(ids) >= self._most_tokens,
                has_arguments=is_a_format,
                accelerator=accelerator if has_key else None,
            )

    def lacks(self, text: str) -> bool:
        return self._tokenizer.lacks(self._encoded(text))

    def _encoded(self, text: str) -> list[int]:
        return self._tokenizer.encode_all([clean(text)], None)[0]

    def _with_terms(self, sentence: Sentence) -> list[Span]:
        """A term may have a number or a code in it, but is never a mere part of one."""
        spans = sentence.spans
        if not self._glossary:
            return spans
        terms = [
            term
            for term in self._glossary.spans(sentence.text)
            if not any(_is_a_part(term, span) for span in spans)
        ]
        markup = [span for span in spans if span.is_markup]
        return merged(merged(markup, terms), spans)

    def _truecased(self, text: str, spans: list[Span]) -> tuple[str, list[Span]] | None:
        """The model reads a term's own words, so those get their normal case too."""
        edges = []
        for span in spans:
            if span.kind == "term":
                edges += [span._replace(end=span.start), span._replace(start=span.end)]
            else:
                edges.append(span)
        normal = self._truecaser(text, edges)
        if normal is None:
            return None
        moved = iter(normal[1])
        whole = [s._replace(end=next(moved).end) if s.kind == "term" else s for s in moved]
        return normal[0], whole

    def _unknown_words(self, text: str, original: str) -> Iterator[Span]:
        spellings = {word.casefold(): word for word in WORDS.findall(original)}
        for run in regex.finditer(r"\S+", text):
            if not self.lacks(run[0]):
                continue
            for word in WORDS.finditer(text, *run.span()):
                if self.lacks(word[0]):
                    yield Span(*word.span(), "unknown", spellings.get(word[0].casefold(), word[0]))


def _is_a_part(term: Span, span: Span) -> bool:
    is_inside = span.start <= term.start and term.end <= span.end
    return is_inside and term.end - term.start < span.end - span.start
