"""Files that a library has to parse whole: PO, XLIFF and workbooks. Their size is limited."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from scrimp.errors import InputError
from scrimp.memory._sizes import MIB
from scrimp.text._encoding import decode, opened
from scrimp.text._reading import fault

LARGEST = 32 * MIB
# What a file takes once it is parsed.
_BYTES_PER_BYTE = 48
_BYTES_PER_TEXT = 400  # a text is a line or a quoted string
_LIBRARY_BYTES = 16 * MIB  # for importing the parser
_CHARSET = re.compile(rb'^"?Content-Type:[^\n]*charset=([\w.-]+)', re.MULTILINE)


def library(name: str, path: Path) -> Any:
    try:
        return import_module(name)
    except ImportError:
        package = name.partition(".")[0]
        raise InputError(
            f"{path} needs the {package} package. Install scrimp[documents]."
        ) from None


def parsed_bytes(path: Path) -> int:
    """Return the memory that a file takes once it is parsed. Refuse one that is too large."""
    size = 0
    texts = 0
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    else:
        with opened(path) as stream:
            while size <= LARGEST:
                block = stream.read(MIB)
                if not block:
                    break
                size += len(block)
                texts += max(block.count(b"\n"), block.count(b'"') // 2)
    if size > LARGEST:
        raise InputError(
            f"{path} is above the limit of {LARGEST // MIB} MiB, uncompressed, for a file that is "
            "read whole. Split it, or save its text as TSV or plain lines."
        )
    return _LIBRARY_BYTES + _BYTES_PER_BYTE * size + _BYTES_PER_TEXT * texts


def whole_bytes(path: Path) -> bytes:
    parsed_bytes(path)
    with opened(path) as stream:
        return stream.read()


def whole_text(path: Path, encoding: str) -> str:
    """Return a file's text, with its own line endings."""
    parsed_bytes(path)
    parts = []
    with opened(path) as stream:
        for text, problem in decode(stream, encoding):
            parts.append(text)
            if problem:
                raise fault(path, 1 + sum(part.count("\n") for part in parts), problem)
    return "".join(parts)


def po_encoding(path: Path, encoding: str) -> str:
    """Return the charset that a PO file declares, or else `encoding`."""
    declared = _CHARSET.search(whole_bytes(path))
    if not declared or declared[1] == b"CHARSET":
        return encoding
    charset = declared[1].decode()
    try:
        "".encode(charset)
    except LookupError:
        raise InputError(f"{path} has the unknown charset {charset}. Correct it.") from None
    return charset


def parsed_by_polib(path: Path, encoding: str) -> Any:
    """Return polib's reading of a PO file, which runs under text rules 2 go on with."""
    polib = library("polib", path)
    text = whole_text(path, po_encoding(path, encoding))
    try:
        # polib takes one line for a path, and would also end a line at a Unicode separator.
        lines = re.sub("[\x0b\x0c\x1c-\x1e\x85\u2028\u2029]", " ", text)
        return polib.pofile(f"{lines}\n\n", encoding="utf-8")
    except (OSError, ValueError) as error:
        stated = re.search(r"line (\d+)", str(error))
        line = int(stated[1]) if stated else 1
        raise fault(path, line, "this is not PO. msgfmt can show why.") from None


def parsed_xliff(path: Path) -> Any:
    """Return the root element of an XLIFF file. No entity is expanded, and no DTD is read."""
    from lxml import etree

    parser = etree.XMLParser(resolve_entities=False, no_network=True, strip_cdata=False)
    try:
        root: Any = etree.fromstring(whole_bytes(path).lstrip(b" \t\r\n"), parser)
    except etree.XMLSyntaxError as error:
        reason = f"this is not XML ({error.msg[:100]})"
        raise fault(
            path, error.lineno or 1, f"{reason}. Check that the file is complete."
        ) from None
    rules = root.getroottree().docinfo.internalDTD
    declares_entities = rules is not None and bool(rules.entities())
    uses_entities = next(root.iter(etree.Entity), None) is not None
    if declares_entities or uses_entities:
        raise fault(
            path, 1, "it has entities, and none is expanded. Write their text in their place."
        )
    if etree.QName(root).localname != "xliff":
        raise fault(path, root.sourceline, "this XML is not XLIFF. Export it as XLIFF 1.2 or 2.")
    return root


def parsed_workbook(path: Path, **options: bool) -> Any:
    openpyxl = library("openpyxl", path)
    with refusing_damage(path):
        parsed_bytes(path)
        with zipfile.ZipFile(path) as archive:
            parts = (archive.read(n) for n in archive.namelist() if n.endswith((".xml", ".rels")))
            if any(b"<!DOCTYPE" in part.replace(b"\0", b"") for part in parts):
                raise InputError(f"{path} has a DOCTYPE, and no entity is expanded. Save it again.")
        return openpyxl.load_workbook(path, **options)


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    """Report whatever goes wrong in the block as damage to the workbook at `path`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # of many kinds, from zipfile, the XML parser and openpyxl
        reason = f"{type(error).__name__}: {str(error)[:100]}"
        raise InputError(f"{path} is not an .xlsx workbook ({reason}). Save it again.") from None
