"""One pass over the text before training, to measure it, sample it and detect damage."""

import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from scrimp.errors import InputError
from scrimp.text._alignment import Misalignment, MisalignmentFinder
from scrimp.text._encoding import decompressor_bytes
from scrimp.text._reading import line_bytes, require_regular, shortened
from scrimp.text._sources import Block, TextFile, read_together
from scrimp.text._whole_files import parsed_bytes
from scrimp.text.tabular._file import is_read_whole

_log = logging.getLogger("scrimp")
_SHOWN_CHARS = 100
_LINE_CHARS = 8  # what a sampled line counts for beyond its text, so that blank lines count
_FILE_CHARS_PER_CHAR = 8  # of a tabular file's text, as TMX is mostly markup


@dataclass
class Survey:
    """Statistics and a sample of one side of a corpus."""

    lines: int = 0
    longest: int = 0  # characters in its longest line
    held_bytes: int = 0  # memory needed to read it, beyond a usual block
    sample: list[str] = field(default_factory=list)  # evenly spaced lines
    # The line number and text of the first and the last example that has no blank side.
    shown: list[tuple[int, str]] = field(default_factory=list)
    _crc: int = 0
    _stride: int = 1
    _weight: int = 0

    @property
    def fingerprint(self) -> str:
        """A checksum of the text, whatever its format, compression, encoding and line endings."""
        return f"{self.lines}:{self._crc:08x}"

    def add(self, lines: list[str], sample_chars: int) -> None:
        """Count a block of lines, and thin the sample to keep it within `sample_chars`."""
        self._crc = zlib.crc32("\n".join([*lines, ""]).encode(), self._crc)
        self.longest = max(self.longest, max(map(len, lines)))
        if sample_chars:
            picked = lines[-self.lines % self._stride :: self._stride]
            self.sample += picked
            self._weight += _weight(picked)
            while self._weight > sample_chars and len(self.sample) > 1:
                self.sample = self.sample[::2]
                self._stride *= 2
                self._weight = _weight(self.sample)
        self.lines += len(lines)


def survey(files: Sequence[TextFile], encoding: str, sample_chars: int = 0) -> list[Survey]:
    """Read one file, or a source and its target, and return a `Survey` of each side."""
    for file in files:
        require_regular(file.path)
        _refuse_contradiction(file)
    found = [Survey() for _ in files]
    finder = MisalignmentFinder()
    longest = 0
    chars = 0
    for block in read_together(files, encoding):
        for side, lines in zip(found, block.sides, strict=True):
            side.add(lines, sample_chars)
        if len(files) == 2:
            finder.add(block.numbers, *block.sides)
        _record_first_and_last(block, found)
        longest = max(longest, block.longest)
        chars += block.chars
    paths = list(dict.fromkeys(file.path for file in files))
    names = " and ".join(map(str, paths))
    if not found[0].lines:
        raise InputError(f"There is no text in {names}. Give files that are not empty.")
    tabular = files[0].tabular
    if tabular:
        _log.info(f"{names}: reading {tabular.layout().described}.")
    found[0].held_bytes = line_bytes(longest) + _file_bytes(paths, chars, is_tabular=bool(tabular))
    misalignment = finder.finish()
    if misalignment:
        _log.warning(_misalignment_warning(names, misalignment))
    return found


def _file_bytes(paths: list[Path], chars: int, *, is_tabular: bool) -> int:
    """Return the memory that decompressing and parsing take, for `chars` characters of text."""
    if is_tabular:
        chars *= _FILE_CHARS_PER_CHAR
    held = sum(decompressor_bytes(path, chars) for path in paths)
    if is_tabular and is_read_whole(paths[0]):
        held += parsed_bytes(paths[0])
    return held


def _refuse_contradiction(file: TextFile) -> None:
    """Raise `InputError` if a language given for one side is that of the other side's column."""
    if file.tabular and file.language and not file.tabular.asked:
        layout = file.tabular.layout()
        if layout.languages[file.side] != file.language and file.language in layout.languages:
            raise InputError(
                f"The languages given for {file.path} do not match its columns, which are "
                f"{layout.described}. Correct them, or name the columns with --columns."
            )


def _record_first_and_last(block: Block, found: list[Survey]) -> None:
    """Update `Survey.shown` with the first and the last example that has no blank side."""

    def is_whole(place: int) -> bool:
        return all(lines[place].strip() for lines in block.sides)

    def shown(lines: list[str], place: int) -> tuple[int, str]:
        return block.numbers[place], shortened(lines[place], _SHOWN_CHARS)

    places = range(len(block.numbers))
    first = next(filter(is_whole, places), None)
    if first is None:
        return
    last = next(filter(is_whole, reversed(places)))
    for side, lines in zip(found, block.sides, strict=True):
        earliest = side.shown[0] if side.shown else shown(lines, first)
        side.shown = [earliest, shown(lines, last)]


def _misalignment_warning(names: str, misalignment: Misalignment) -> str:
    sign = "the lengths of sources and targets stop agreeing"
    if misalignment.offset:
        count = abs(misalignment.offset)
        unit = "lines" if count > 1 else "line"
        where = "below" if misalignment.offset > 0 else "above"
        sign = f"each source's length fits the target {count} {unit} {where} it"
    return (
        f"The sides of {names} may have slipped against each other at about line "
        f"{misalignment.line}: from there, {sign}. Look there for a missing or an extra line."
    )


def _weight(lines: list[str]) -> int:
    """Return how many characters `lines` count for against the sample's limit."""
    return sum(map(len, lines)) + _LINE_CHARS * len(lines)
