"""Which files come back as files, by their names."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from scrimp.errors import InputError
from scrimp.text._reading import first_characters, read_lines, require_regular
from scrimp.text._sources import Direction, Reading
from scrimp.text.documents.formats._document import Document
from scrimp.text.documents.formats._json import JsonMessages
from scrimp.text.documents.formats._po import Po
from scrimp.text.documents.formats._subtitles import Subtitles
from scrimp.text.documents.formats._tables import GRIDS, JSON_LINES, Table, suffix_of
from scrimp.text.documents.formats._xliff import Xliff
from scrimp.text.tabular._file import has_tabular_suffix

Opener = Callable[[Path, Reading, Direction], Document]
_BY_SUFFIX: dict[str, Opener] = {".srt": Subtitles, ".vtt": Subtitles, ".po": Po, ".pot": Po}
_BY_SUFFIX |= {".xlf": Xliff, ".xliff": Xliff, ".arb": JsonMessages}


def opener_for(path: Path, output: Path | None, reading: Reading) -> Opener | None:
    """Return how to open `path` as a document, or None if it is translated into plain lines."""
    suffix, wanted = suffix_of(path), suffix_of(output) if output else ""
    if suffix in _BY_SUFFIX:
        require_regular(path)
        if wanted in _BY_SUFFIX and (
            _BY_SUFFIX[wanted] is not _BY_SUFFIX[suffix] or {suffix, wanted} == {".srt", ".vtt"}
        ):
            raise InputError(
                f"{path} comes back in its own format. Give --output the suffix {suffix}."
            )
        return _BY_SUFFIX[suffix]
    if not has_tabular_suffix(path) or not path.is_file():
        return None
    if suffix == ".json" and not reading.columns and _holds_messages(path, reading, wanted):
        return JsonMessages
    if output and wanted in (*GRIDS, *JSON_LINES):
        table = reading.table(path, reading.columns[:1], (), count=1)
        if reading.columns or suffix == ".xlsx" or not table.is_plain_text(if_it_can_be=True):
            return partial(Table, output=output)
    return None


def _holds_messages(path: Path, reading: Reading, wanted: str) -> bool:
    """Tell one object from JSON Lines. With a single line, only the output's suffix can."""
    if not first_characters(path, reading.encoding).startswith("{"):
        return False
    lines = filter(None, map(str.strip, read_lines(path, reading.encoding)))
    first = next(lines)
    with suppress(ValueError, RecursionError):
        json.loads(first)
        return wanted == ".json" and next(lines, None) is None
    return True
