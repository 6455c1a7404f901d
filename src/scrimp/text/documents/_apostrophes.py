"""Apostrophes in messages with arguments. ICU and Java take a plain one as the start of a quote."""

import regex

from scrimp.text.documents._protected import Span, between, protected, rewritten

_ARGUMENT = regex.compile(r"(?<![{$%#])\{\s*\w+\s*[,}]")
_INSIDE_A_WORD = regex.compile(r"(?<=\p{L})(?:''?|\u2019)(?=\p{L})")
_TYPOGRAPHIC = "\u2019"


def has_arguments(line: str) -> bool:
    return "{" in line and bool(_ARGUMENT.search(line))


def with_plain_apostrophes(text: str) -> str:
    """Java's sources double them, and many models know only the plain one."""
    return _INSIDE_A_WORD.sub("'", text)


def with_safe_apostrophes(translation: str, source: str, spans: list[Span]) -> str:
    """Use the typographic apostrophe, which means nothing to a formatter.

    `spans` are the source's, with their quotes. The source's own quotes stay as they are.
    """
    if "'" not in translation:
        return translation
    prose = _INSIDE_A_WORD.sub("", " ".join(between(source, spans)))
    has_quotes = "'" in prose or any(span.kind == "open" and "'" in span.text for span in spans)

    def made_safe(text: str) -> str:
        if has_quotes:
            return _INSIDE_A_WORD.sub(_TYPOGRAPHIC, text)
        return text.replace("'", _TYPOGRAPHIC)

    quoted = [span.text for span in spans if "'" in span.text and span.is_markup]
    own = [regex.compile(r"\L<quoted>", quoted=quoted)] if quoted else []
    safe, _ = rewritten(translation, protected(translation, own), made_safe)
    return regex.sub(r"(?<=\p{L})'(?=[{#])", _TYPOGRAPHIC, safe)
