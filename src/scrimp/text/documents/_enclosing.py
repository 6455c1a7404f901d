"""Keeping protected text inside its quotes and brackets, and beside what it is joined to."""

from collections import Counter

import regex

from scrimp.text.documents._protected import Span, masked, merged

_INNER = r"[^\n{0}]{{1,300}}"
_BRACKETS = "()", "[]", "\uff08\uff09"
_QUOTES = '""', "“”", "„“", "«»", "»«", "「」", "\u2018\u2019", "\u201a\u2018", "\u2039\u203a", "''"


def _pairs(marks: tuple[str, ...], *, is_quote: bool) -> str:
    """A mark that can be an apostrophe counts only at the edge of a word."""
    patterns = []
    for opening, closing in (map(regex.escape, pair) for pair in marks):
        pattern = f"(?P<open>{opening}{{1,2}}){_INNER.format(opening + closing)}"
        pattern += f"(?P<close>{closing}{{1,2}})"
        if is_quote:
            pattern = rf"(?<![\p{{Latin}}]){pattern}(?![\p{{Latin}}])"
        patterns.append(pattern)
    return "|".join(patterns)


_PAIRS = {
    "brackets": regex.compile(_pairs(_BRACKETS, is_quote=False)),
    "quotes": regex.compile(_pairs(_QUOTES, is_quote=True)),
}
_JOINING = regex.compile(r"[^\w\s()\[\]\"'\p{Pi}\p{Pf}]{1,3}")
_CODE = "placeholder", "literal"


def surroundings(text: str, spans: list[Span]) -> Counter[tuple[str, ...]]:
    """Count the facts about placeholders and codes that a translation must not change."""
    facts: Counter[tuple[str, ...]] = Counter()
    code = [span for span in spans if span.kind in _CODE]
    if not code:
        return facts
    prose = masked(text, spans)
    for kind, pattern in _PAIRS.items():
        for pair in pattern.finditer(prose):
            facts.update((kind, span.text) for span in _inside(pair, code))
    for run in _with_joined_runs(text, code):
        if run not in code:
            facts["joined", run.text] += 1
    return facts


def with_surroundings(text: str, spans: list[Span]) -> list[Span]:
    """Widen and add spans, so that putting them back also restores what is around them."""
    spans = _with_joined_runs(text, spans)
    for pattern in reversed(_PAIRS.values()):
        for pair in pattern.finditer(masked(text, spans)):
            spans = _with_pair(text, spans, pair)
    return _with_joined_runs(text, spans)


def _with_pair(text: str, spans: list[Span], pair: regex.Match[str]) -> list[Span]:
    inside = _inside(pair, spans)
    if not any(span.kind in (*_CODE, "number") for span in inside):
        return spans
    contents = text[pair.end("open") : pair.start("close")]
    if len(inside) == 1 and contents.strip() == inside[0].text:
        whole = Span(*pair.span(), inside[0].kind, text[slice(*pair.span())])
        return [whole if span is inside[0] else span for span in spans]
    if all(span.kind == "number" for span in inside):
        return spans
    opening = Span(*pair.span("open"), "open", pair["open"])
    closing = Span(*pair.span("close"), "close", pair["close"])
    return merged(spans, [opening, closing])


def _inside(pair: regex.Match[str], spans: list[Span]) -> list[Span]:
    return [span for span in spans if pair.start() < span.start < pair.end()]


def _with_joined_runs(text: str, spans: list[Span]) -> list[Span]:
    """Make one span of those that only signs join, as in %m/%d/%Y."""
    runs: list[Span] = []
    for span in spans:
        if runs and _are_joined(text, runs[-1], span):
            first = runs.pop()
            kind = span.kind if first.kind == "number" else first.kind
            span = Span(first.start, span.end, kind, text[first.start : span.end])
        runs.append(span)
    return runs


def _are_joined(text: str, first: Span, second: Span) -> bool:
    if not {first.kind, second.kind} <= {*_CODE, "number"}:
        return False
    return first.end == second.start or bool(_JOINING.fullmatch(text, first.end, second.start))
