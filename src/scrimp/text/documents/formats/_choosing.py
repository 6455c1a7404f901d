"""Which files come back as files, by their names."""

import filecmp
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from scrimp.errors import InputError
from scrimp.text._encoding import suffix_of
from scrimp.text._reading import first_characters, read_lines, require_regular
from scrimp.text._sources import Direction, Reading
from scrimp.text._whole_files import parsed_bytes
from scrimp.text.documents.formats._catalogue import Catalogue
from scrimp.text.documents.formats._document import Document
from scrimp.text.documents.formats._json import JsonMessages
from scrimp.text.documents.formats._po import Po
from scrimp.text.documents.formats._subtitles import Subtitles
from scrimp.text.documents.formats._tables import GRIDS, Table
from scrimp.text.documents.formats._unsupported import (
    FORMATS,
    is_unsupported,
    refuse_if_structured,
    unsupported,
)
from scrimp.text.documents.formats._xliff import Xliff
from scrimp.text.tabular._file import JSON_SUFFIXES, has_tabular_suffix

_CatalogueKind = type[Po] | type[Xliff] | type[JsonMessages]
_CATALOGUES: dict[str, _CatalogueKind] = {
    ".po": Po,
    ".pot": Po,
    ".xlf": Xliff,
    ".xliff": Xliff,
    ".arb": JsonMessages,
    ".json": JsonMessages,
}
_SUBTITLES = ".srt", ".vtt"
_TABLES = *GRIDS, *JSON_SUFFIXES


@dataclass(frozen=True)
class CatalogueFile:
    kind: _CatalogueKind
    path: Path
    earlier: Path | None  # the file at --output, if it may hold translations

    def held_bytes(self) -> int:
        """An update holds both files."""
        return sum(self.kind.held_bytes(path) for path in (self.path, self.earlier) if path)

    def opened(self, reading: Reading, languages: Direction) -> Catalogue:
        return self.kind(self.path, reading, languages, self.earlier)


@dataclass(frozen=True)
class DocumentFile:
    """Subtitles, or a table."""

    path: Path
    table: Path | None = None  # where a table is written

    def held_bytes(self) -> int:
        return parsed_bytes(self.path)

    def opened(self, reading: Reading, direction: Direction) -> Document:
        if self.table:
            return Table(self.path, reading, direction, self.table)
        return Subtitles(self.path, reading, direction)


def chosen(
    path: Path, output: Path | None, reading: Reading
) -> CatalogueFile | DocumentFile | None:
    """Return `path` as a file that comes back as a file, or None if it gives plain lines."""
    suffix = suffix_of(path)
    wanted = suffix_of(output) if output else ""
    if suffix in _SUBTITLES:
        require_regular(path)
        _require_own_format(path, output, is_own=wanted == suffix)
        return DocumentFile(path)
    if suffix in _CATALOGUES and (suffix != ".json" or _holds_messages(path, reading, wanted)):
        require_regular(path)
        kind = _CATALOGUES[suffix]
        _require_own_format(path, output, is_own=_CATALOGUES.get(wanted) is kind)
        return CatalogueFile(kind, path, _earlier(path, output))
    if not has_tabular_suffix(path):
        refuse_if_structured(path, suffix)
    elif output and is_structured(output) and path.is_file() and _is_table(path, reading):
        if wanted not in _TABLES:
            raise InputError(
                f"{path} cannot be written as {wanted}. Give --output a .txt file for the "
                f"translations alone, or text:{path} to take it as lines. These come back in "
                f"their own format: {FORMATS}."
            )
        return DocumentFile(path, table=output)
    return None


def is_structured(path: Path) -> bool:
    """Return whether a name is that of a file with more in it than lines of text."""
    suffix = suffix_of(path)
    is_document = suffix in _CATALOGUES or suffix in _SUBTITLES
    return is_document or has_tabular_suffix(path) or is_unsupported(suffix)


def _require_own_format(path: Path, output: Path | None, *, is_own: bool) -> None:
    if output and is_structured(output) and not is_own:
        raise InputError(
            f"{path} comes back in its own format. Give --output the suffix {suffix_of(path)}."
        )


def _earlier(path: Path, output: Path | None) -> Path | None:
    """The input itself, or a copy of it, holds no translations of its own."""
    if not output or not output.is_file() or not output.stat().st_size:
        return None
    if path.is_file() and filecmp.cmp(path, output, shallow=False):
        return None
    return output


def _is_table(path: Path, reading: Reading) -> bool:
    if reading.columns or suffix_of(path) == ".xlsx":
        return True
    return not reading.table(path, (), (), count=1).is_plain_text(if_it_can_be=True)


def _holds_messages(path: Path, reading: Reading, wanted: str) -> bool:
    """Tell one object from JSON Lines. With a single line, only the output's suffix can."""
    if reading.columns or not path.is_file():
        return False
    start = first_characters(path, reading.encoding)[:1]
    if start not in ("", "[", "{"):
        raise unsupported(path, "JSON with comments, or not JSON at all")
    if start != "{":
        return False
    lines = filter(None, map(str.strip, read_lines(path, reading.encoding)))
    first = next(lines)
    with suppress(ValueError, RecursionError):
        json.loads(first)
        return wanted in (".json", ".arb") and next(lines, None) is None
    return True
