"""Finding the parts of a text that a translation must keep: placeholders, tags, numbers, codes."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import regex

Kind = Literal["tag", "placeholder", "literal", "number", "unknown", "term", "break"]

UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTER = rf"[\w--{UNSPACED}]"
_HOST = rf"[{_LETTER}\-]{{1,63}}"
_WORD_STARTS, _WORD_ENDS = rf"(?<!{_LETTER})", rf"(?!{_LETTER})"
# Every repetition has a limit or stops at a space, so that no text takes quadratic time.
_TAG = r"""
    </?[A-Za-z\d][\w:.-]{0,40}(?:\s[^<>]{0,1000})?/?> | <!--.{0,1000}?--> | \{\\[^{}]{1,200}\}
  | \[/?(?i:[bius]|url|img|color|size|quote|code)(?:=[^\[\]]{1,200})?\]
"""
_PLACEHOLDER = r"""
    %(?:\d{1,3}\$|\([\w.]{1,80}\))?[-+\#0]{0,5}(?:\d{1,4}|\*)?(?:\.(?:\d{1,4}|\*))?
        (?:hh|ll|[hlLzjt])?[diuoxXeEfFgGaAcspr@](?<!\d%\p{L}(?=\p{L}))
  | %% | %L?\d{1,2} | %[A-Z_]{2,40}% | &(?:\w{2,32}|\#\w{1,8}); | \\[nrt]
  | \{%[^{}]{0,200}%\} | [$%\#]?\{\{[^{}]{0,200}\}\}\}? | [$%\#]?\{[^{}]{0,200}\}
  | \$[A-Za-z_]\w{0,80}\$?
"""
_LITERAL = rf"""
    {_WORD_STARTS}(?i:https?://|ftp://|www\.)
        (?:[^\s<>"()\p{{Han}}\u3000-\u303f]|\([^\s()]{{0,200}}\))+
        (?<![.,;:!?'\]}}»”])
  | {_WORD_STARTS}{_LETTER}[{_LETTER}.+\-]{{0,63}}@{_HOST}(?:\.{_HOST}){{1,8}}
  | `[^`\n]{{1,200}}`
  | (?:(?=[\p{{Extended_Pictographic}}\p{{Regional_Indicator}}]|[\d\#*]\ufe0f?\u20e3)\X){{1,64}}
  | {_WORD_STARTS}(?=[\w./-]{{0,40}}(?:[A-Za-z]\d|[A-Z][-/]\d|\d-?[A-Z](?![a-z])|[A-Za-z\d]_\w))
        [A-Za-z\d_]{{1,80}}(?:[-./][A-Za-z\d_]{{1,80}}){{0,16}}{_WORD_ENDS}
"""
DIGITS = r"\d{1,100}(?:[.,:'\u00a0\u202f]\d{1,100}){0,20}"
_NUMBER = rf"""
    (?:[\p{{Sc}}\#]|(?<!\S)[-+\u2212])?{DIGITS}(?:[-/\u2013]{DIGITS}){{0,8}}
    (?:[%\p{{Sc}}]|[\p{{Ll}}--{UNSPACED}]{{1,4}}{_WORD_ENDS})?
"""
_PROTECTED = regex.compile(
    rf"(?P<tag>{_TAG})|(?P<placeholder>{_PLACEHOLDER})|(?P<literal>{_LITERAL})|(?P<number>{_NUMBER})",
    regex.VERBOSE | regex.V1 | regex.DOTALL,
)
# Nearly all prose has none of these, and is spared the search.
_SIGNS = regex.compile(
    r"[<\[{%&\\$@`_\d\p{Extended_Pictographic}\p{Regional_Indicator}]|://|[Ww]\."
)
_TAG_NAME = regex.compile(r"[<\[](/?)([\w:.-]+)")
_UNNUMBERED = regex.compile(r"%(?!\d+\$|\(|\{|L?\d+$)[^%]+|\{(?:[:!][^{}]*)?\}")
# A word, or one character of a script with no spaces, or one punctuation mark.
WORDS = regex.compile(rf"{_LETTER}+(?:-{_LETTER}+)*(?:['\u2019](?={_LETTER}))?|(?=\S)\X", regex.V1)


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


def protected(text: str) -> list[Span]:
    if not _SIGNS.search(text):
        return []
    return [Span(*m.span(), m.lastgroup, m[0]) for m in _PROTECTED.finditer(text)]  # type: ignore[arg-type]


def is_one_code(text: str) -> bool:
    """Return whether `text` is nothing but tags and placeholders."""
    return bool(text) and sum(len(s.text) for s in protected(text) if s.is_markup) == len(text)


def partners(spans: list[Span]) -> dict[int, int]:
    """Map the index of each tag that opens or closes a pair to that of the other."""
    found: dict[int, int] = {}
    opened: list[tuple[str, int]] = []
    for index, span in enumerate(spans):
        if (
            span.kind != "tag"
            or span.text.endswith("/>")
            or not (tag := _TAG_NAME.match(span.text))
        ):
            continue
        if not tag[1]:
            opened.append((tag[2].lower(), index))
        elif tag[2].lower() in (name for name, _ in opened[-16:]):
            while (last := opened.pop())[0] != tag[2].lower():  # such as <br>, which never closes
                pass
            found |= {index: last[1], last[1]: index}
    return found


def between(text: str, spans: list[Span]) -> Iterator[str]:
    """Yield the text before each span, and then that after the last."""
    start = 0
    for span in spans:
        yield text[start : span.start]
        start = span.end
    yield text[start:]


def merged(spans: list[Span], others: list[Span]) -> list[Span]:
    """Add those of `others` that overlap none of `spans`."""
    taken = {place for span in spans for place in range(span.start, span.end)} if others else set()
    return sorted(
        spans + [span for span in others if taken.isdisjoint(range(span.start, span.end))]
    )
