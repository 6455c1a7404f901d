"""Translating a catalogue with a function in place of a model."""

from typing import NamedTuple

from scrimp.text._sources import Reading
from scrimp.text.documents.formats._catalogue import Finding, Translation
from scrimp.text.documents.formats._choosing import chosen


class Result(NamedTuple):
    text: str
    findings: list[Finding]
    sources: list[str]
    holds_earlier: bool

    @property
    def reasons(self):
        return [each.reason for each in self.findings]


def marked(text):
    return f"«{text}»"


def translated(path, text, model=marked, *, onto=None, to="fr", reasons=(), out="out"):
    """Write `text` to `path`, and translate it onto an output that holds `onto`."""
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    output = path.with_stem(out)
    output.write_bytes((onto or "").encode())
    catalogue = chosen(path, output, Reading()).opened(Reading(), ("en", to))
    sources = [message.text for message in catalogue.messages]
    data, findings = catalogue.finished([Translation(model(each), reasons) for each in sources])
    return Result(data.decode(), list(findings), sources, catalogue.holds_earlier)
