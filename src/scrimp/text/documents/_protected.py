"""Finding the parts of a text that a translation must keep: placeholders, tags, numbers, codes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, cast

import regex

from scrimp.errors import InputError
from scrimp.text.documents._patterns import SLASHED, UNLIKE_PROSE, protected_pattern

# "open" and "close" are brackets or quotes. "unknown" has a character that the model lacks.
Kind = Literal[
    "tag", "placeholder", "literal", "number", "unknown", "term", "break", "open", "close"
]
Patterns = Sequence[regex.Pattern[str]]

_TAG_NAME = regex.compile(r"[<\[](/?)([\w:.-]+)")
_KEEPS_ITS_CONTENTS = regex.compile(
    r"(?i)[<\[](?:code|kbd|pre|samp|script|style|tt|var)[\s>\]]"
    r"|<.*\s(?:translate\s*=\s*['\"]?no\b|class\s*=\s*['\"][^'\"]*\bnotranslate\b)"
)
_UNNUMBERED = regex.compile(r"%(?!\d+\$|\(|\{|L?\d+$)[^%]+|\{(?:[:!][^{}]*)?\}")
_FILE_NAME = regex.compile(r"(?!\w+://|www\.)[^@\s]*(?:[A-Za-z][/\\]|[/\\.][A-Za-z])")
_MASKS = {"tag": " ", "number": "0"}
_DEEPEST = 16  # open tags that a closing one may skip


class Span(NamedTuple):
    """A part of a text. The translation has `text` in its place."""

    start: int
    end: int
    kind: Kind
    text: str

    @property
    def is_markup(self) -> bool:
        return self.kind in ("tag", "placeholder")

    @property
    def keeps_its_order(self) -> bool:
        """Whether a program would misread it after a swap with another, as it would `%s`."""
        return self.kind == "tag" or (self.is_markup and bool(_UNNUMBERED.fullmatch(self.text)))


def patterns_of(given: str | Sequence[str]) -> Patterns:
    """Compile the user's own expressions for text to protect."""
    patterns = []
    for each in [given] if isinstance(given, str) else given:
        try:
            patterns.append(regex.compile(each))
        except (regex.error, TypeError) as error:
            raise InputError(
                f"--protect {each!r} is not a regular expression ({error}). Correct it."
            ) from None
    return patterns


def protected(text: str, own: Patterns = ()) -> list[Span]:
    """Return the spans of `text`, in order. What matches `own` is kept as a placeholder is."""
    spans = []
    if UNLIKE_PROSE.search(text):
        for found in protected_pattern().finditer(text):
            spans.append(Span(*found.span(), cast(Kind, found.lastgroup), found[0]))
        spans = _with_kept_contents(text, spans)
        spans = _with_relative_paths(text, spans)
    for pattern in own:
        matches = (found for found in pattern.finditer(text) if found[0].strip())
        spans = _united(text, spans, [Span(*m.span(), "placeholder", m[0]) for m in matches])
    return spans


def _with_kept_contents(text: str, spans: list[Span]) -> list[Span]:
    """Make one span of an element that must not be translated."""
    elements = []
    for first, last in partners(spans).items():
        if first < last and _KEEPS_ITS_CONTENTS.match(spans[first].text):
            elements.append(Span(spans[first].start, spans[last].end, "placeholder", ""))
    return _united(text, spans, elements)


def _with_relative_paths(text: str, spans: list[Span]) -> list[Span]:
    """Two words with a slash are a path only if the text speaks of files."""
    if not any(span.kind == "literal" and _FILE_NAME.match(span.text) for span in spans):
        return spans
    paths = [Span(*found.span(), "literal", found[0]) for found in SLASHED.finditer(text)]
    return merged(spans, [path for path in paths if path.text.lower() != "and/or"])


def _united(text: str, spans: list[Span], others: list[Span]) -> list[Span]:
    """Add `others`. Spans that overlap become one placeholder."""
    if not others:
        return spans
    united: list[Span] = []
    for span in sorted(spans + others):
        if united and span.start < united[-1].end:
            last = united.pop()
            span = Span(last.start, max(last.end, span.end), "placeholder", "")
        united.append(span)
    return [span._replace(text=text[span.start : span.end]) for span in united]


def partners(spans: list[Span]) -> dict[int, int]:
    """Map the index of each span that opens or closes a pair to that of the other."""
    found: dict[int, int] = {}
    opened: list[tuple[str, int]] = []
    for index, span in enumerate(spans):
        name, closes = _side_of_a_pair(span)
        if name is None:
            continue
        if not closes:
            opened.append((name, index))
        elif name in (each for each, _ in opened[-_DEEPEST:]):
            while opened[-1][0] != name:  # such as <br>, which never closes
                opened.pop()
            _, first = opened.pop()
            found |= {index: first, first: index}
    return found


def _side_of_a_pair(span: Span) -> tuple[str | None, bool]:
    """Return the pair's name, or None if there is no pair, and whether the span closes it."""
    if span.kind in ("open", "close"):
        return "", span.kind == "close"
    tag = _TAG_NAME.match(span.text)
    if span.kind != "tag" or span.text.endswith("/>") or not tag:
        return None, False
    return tag[2].lower(), bool(tag[1])


def between(text: str, spans: list[Span]) -> Iterator[str]:
    """Yield the text before each span, and then that after the last."""
    start = 0
    for span in spans:
        yield text[start : span.start]
        start = span.end
    yield text[start:]


def merged(spans: list[Span], others: list[Span]) -> list[Span]:
    """Add those of `others` that overlap none of `spans`."""
    if not others:
        return sorted(spans)
    taken = {place for span in spans for place in range(span.start, span.end)}
    free = [span for span in others if taken.isdisjoint(range(span.start, span.end))]
    return sorted(spans + free)


def rewritten(
    text: str, spans: list[Span], rewrite: Callable[[str], str]
) -> tuple[str, list[Span]]:
    """Rewrite each stretch of text between the spans. Return the whole, and their new places."""
    first, *others = map(rewrite, between(text, spans))
    parts = [first]
    moved = []
    at = len(first)
    for span, after in zip(spans, others, strict=True):
        length = span.end - span.start
        moved.append(span._replace(start=at, end=at + length))
        parts += [text[span.start : span.end], after]
        at += length + len(after)
    return "".join(parts), moved


def masked(text: str, spans: list[Span]) -> str:
    """Hide what could pass for punctuation. A tag becomes spaces, and all else a word."""
    masks = [_MASKS.get(span.kind, "X") * (span.end - span.start) for span in spans]
    parts = zip(between(text, spans), [*masks, ""], strict=True)
    return "".join(part + mask for part, mask in parts)
