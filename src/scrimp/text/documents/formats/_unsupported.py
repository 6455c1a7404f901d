"""Structured files that scrimp cannot translate. As lines, their keys and code would change too."""

import re
from pathlib import Path

from scrimp.errors import InputError
from scrimp.text._encoding import opened

FORMATS = "plain text, SRT, WebVTT, PO, XLIFF, JSON, ARB, CSV, TSV, JSON Lines and XLSX"

# None of these is a language's usual code. For .ts, .ml or .pl, the contents decide.
_SUFFIXES = {
    "YAML": "yml yaml",
    "a properties file": "properties",
    "a settings file": "toml ini cfg conf desktop plist rc",
    "a message file": "strings stringsdict xcstrings resx resw resjson ftl",
    "JSON with extensions": "jsonc json5",
    "Markdown": "md markdown mdx",
    "text with markup": "rst adoc asciidoc tex rtf ipynb",
    "HTML": "html htm xhtml",
    "XML": "xml svg dita tbx sdlxliff mqxliff mxliff",
    "source code": "js jsx tsx vue svelte php py rb java dart swift",
    "a kind of subtitles": "ass ssa sbv ttml dfxp",
    "an office document": "docx odt odp ods pptx xls xlsm epub idml",
    "PDF": "pdf",
}
_KINDS = {f".{suffix}": kind for kind, names in _SUFFIXES.items() for suffix in names.split()}
_BINARY_STARTS = {
    b"PK\x03\x04": "a ZIP archive, such as an office document",
    b"\xd0\xcf\x11\xe0": "an office document",
    b"%PDF-": "PDF",
    b"\xde\x12\x04\x95": "a compiled gettext catalogue",
    b"bplist0": "a property list",
}
_TEXT_STARTS = {
    r"<(?:!doctype\s+html|html[\s>])": "HTML",
    r"<(?:\?xml\s|!doctype\s|(?:resources|ts|xliff|tmx|plist|svg)[\s>])": "XML",
    r"<\?php\s": "source code",
    r"\{\\rtf": "text with markup",
}


def is_unsupported(suffix: str) -> bool:
    return suffix in _KINDS


def refuse_if_structured(path: Path, suffix: str) -> None:
    """Refuse a file by its suffix or its start. One named .txt is text, unless it is binary."""
    kind = _KINDS.get(suffix)
    if kind is None and path.is_file():
        kind = _kind_by_start(path, is_text=suffix == ".txt")
    if kind:
        raise unsupported(path, kind)


def unsupported(path: Path, kind: str) -> InputError:
    return InputError(
        f"{path} is {kind}, which scrimp cannot translate without harming its structure. It takes "
        f"{FORMATS}. Export the text to one of those, or give --input text:{path} to translate "
        "every line of a text file whole."
    )


def _kind_by_start(path: Path, *, is_text: bool) -> str | None:
    with opened(path) as stream:
        start = stream.read(1024)
    for signature, kind in _BINARY_STARTS.items():
        if start.startswith(signature):
            return kind
    if is_text:
        return None
    # Without its byte order mark and its NULs, the start of UTF-16 reads as ASCII does.
    text = start.lstrip(b"\xef\xbb\xbf\xfe\xff").replace(b"\0", b"").decode("latin-1").lstrip()
    return next((kind for each, kind in _TEXT_STARTS.items() if re.match(each, text, re.I)), None)
