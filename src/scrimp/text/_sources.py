"""Resolving command-line file names to plain text files or columns of tabular files."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

from scrimp.errors import InputError
from scrimp.text._encoding import BLOCK, uncompressed_name
from scrimp.text._reading import LANGUAGE, first_characters, read_blocks, read_lines, windows
from scrimp.text._rules import RULES, RULES_BY_VERSION, TextRules
from scrimp.text.tabular._file import (
    LATER_SUFFIXES,
    TabularFile,
    has_tabular_suffix,
    is_read_whole,
)
from scrimp.text.tabular._rows import cell_of

FileName = str | os.PathLike[str]
Direction = tuple[str, str]  # the source and target languages

UNNAMED: Direction = ("src", "tgt")
_LINES = "text:"  # a prefix that marks a file as plain lines, whatever its suffix
_NOT_LANGUAGES = {"bpe", "csv", "dat", "in", "out", "raw", "ref", "tab", "tmx", "tok", "tsv", "txt"}
_NOT_LANGUAGES |= {"po", "pot", "srt", "vtt", "xlf"}

_log = logging.getLogger("scrimp")


@dataclass(frozen=True)
class Reading:
    """The flags that say how files are read."""

    encoding: str = "utf-8"
    columns: tuple[str, ...] = ()
    rules: TextRules = RULES
    header: bool | None = None

    def table(
        self, path: Path, asked: Sequence[str], languages: Sequence[str], count: int
    ) -> TabularFile:
        return TabularFile(
            path, self.encoding, tuple(asked), tuple(languages), count, self.rules, self.header
        )


@dataclass(frozen=True)
class TextFile:
    """One side of a corpus: a plain text file, or a column of a tabular file."""

    path: Path
    language: str | None  # None if unknown
    tabular: TabularFile | None = None
    side: int = 0  # an index into the columns that are read from the tabular file

    @staticmethod
    def named(name: FileName, rules: TextRules = RULES) -> "TextFile":
        """Parse a name, with its language in a prefix (`en:a.txt`) or a suffix (`train.en.gz`)."""
        name = os.fspath(name)
        if name.startswith(_LINES):
            return TextFile(Path(name.removeprefix(_LINES)).expanduser(), None)
        prefixed = re.fullmatch(f"({LANGUAGE}):(.+)", name)
        if prefixed:
            return TextFile(Path(prefixed[2]).expanduser(), in_usual_case(prefixed[1], rules))
        path = Path(name)
        suffix = uncompressed_name(path).suffix[1:]
        if re.fullmatch(LANGUAGE, suffix) and suffix.lower() not in _NOT_LANGUAGES:
            return TextFile(path, in_usual_case(suffix, rules))
        return TextFile(path, None)

    def absolute_name(self) -> str:
        """Return a name that gives the same file and language in any working directory."""
        name = str(self.path.absolute())
        implied = {self.named(name, rules).language for rules in RULES_BY_VERSION.values()}
        if implied == {self.language}:
            return as_lines(name)
        if self.language:
            return f"{self.language}:{name}"
        return _LINES + name

    def as_one_column(self, reading: Reading, *, warn: bool = True) -> "TextFile":
        """Return this file as one column if it is tabular, for text that has no pairs.

        Lines of prose can pass for CSV, so a CSV or TSV file is read as whole lines unless
        --columns is given.
        """
        if not has_tabular_suffix(self.path) or not self.path.is_file():
            return self
        is_catalogue = is_read_whole(self.path) and self.path.suffix != ".xlsx"
        if is_catalogue and not reading.rules.reads_catalogues:
            return self
        # Two names in --columns are meant for parallel text, so choose by language instead.
        asked = reading.columns if len(reading.columns) == 1 else ()
        languages = (self.language,) if self.language else ()
        tabular = reading.table(self.path, asked, languages, 1)
        if not asked and tabular.is_plain_text(if_it_can_be=True):
            return self
        if not tabular.is_structured and not reading.columns and not reading.header:
            if warn:
                _log.warning(f"{self.path} is read as whole lines. For a column, use --columns.")
            return self
        return replace(self, tabular=tabular)


def in_usual_case(language: str, rules: TextRules = RULES) -> str:
    """Put a code in lower case, apart from any region or script."""
    if not rules.lowers_language_codes:
        return language
    return re.sub("^[A-Za-z]+", lambda code: code[0].lower(), language)


def is_same_code(first: str | None, second: str | None) -> bool:
    return (first or "").lower() == (second or "").lower()


def as_lines(name: str) -> str:
    """Return a name for the same file that is not taken for a tabular file's name."""
    file = TextFile.named(name)
    if has_tabular_suffix(file.path) and not file.language:
        return _LINES + str(file.path)
    return name


def marked_as_lines(name: Path) -> Path | None:
    """Return the file that a name such as `text:app.yml` stands for, or None for other names."""
    if os.fspath(name).startswith(_LINES):
        return TextFile.named(name).path
    return None


def under_first_rules(name: FileName) -> FileName:
    """Return a name that reads now as `name` did when the later formats were plain text."""
    text = os.fspath(name)
    suffix = uncompressed_name(Path(text)).suffix
    if re.match(f"{_LINES}|{LANGUAGE}(,{LANGUAGE})?:", text):
        return name
    if suffix.lower() not in (*LATER_SUFFIXES, ".srt", ".vtt"):
        return name
    if re.fullmatch(LANGUAGE, suffix[1:]):
        return f"{suffix[1:]}:{text}"
    return _LINES + text


def paired_files(
    names: Sequence[FileName], flag: str, reading: Reading, languages: Sequence[str] = ()
) -> list[TextFile]:
    """Resolve `names` to a list that alternates between source and target.

    A tabular file supplies both sides. Its columns in `languages`, which default to those of the
    first pair, are used if it has them.
    """
    files: list[TextFile] = []
    for index, name in enumerate(names):
        if not languages and len(files) > 1 and files[0].language and files[1].language:
            languages = files[0].language, files[1].language
        awaits_target = len(files) % 2 == 1
        alone = index == len(names) - 1 and not awaits_target
        sides = _tabular_sides(os.fspath(name), reading, tuple(languages), alone=alone)
        if awaits_target and sides and sides[0].path.exists():
            _refuse_if_empty(files[-1].path, reading)
            raise InputError(
                f"{files[-1].path} in {flag} has no partner, as {name} holds both sides. "
                "Give files in pairs, a source and then its target, or tabular files."
            )
        if sides and not awaits_target:
            files += sides
        else:
            files.append(TextFile.named(name, reading.rules))
    if len(files) % 2:
        _refuse_if_empty(files[-1].path, reading)
        raise InputError(
            f"{flag} takes files in pairs, a source and then its target, but {files[-1].path} has "
            "no partner. A file alone must be tabular (TSV, CSV, JSON Lines, XLSX, TMX, PO or "
            "XLIFF) with rows of two columns or more."
        )
    return files


def _refuse_if_empty(path: Path, reading: Reading) -> None:
    if path.is_file() and not first_characters(path, reading.encoding):
        raise InputError(f"{path} is empty. Give a file with text in it.")


def absolute_names(files: Sequence[TextFile]) -> list[str]:
    """Return names for paired files that are valid in any working directory.

    A tabular file's name states its languages, so that a run folder opens without the file.
    """
    names = []
    for source, target in zip(files[::2], files[1::2], strict=True):
        if source.tabular:
            languages = source.language or UNNAMED[0], target.language or UNNAMED[1]
            names.append(f"{','.join(languages)}:{source.path.absolute()}")
        else:
            names += [source.absolute_name(), target.absolute_name()]
    return names


def _tabular_sides(
    name: str, reading: Reading, hint: tuple[str, ...], *, alone: bool
) -> list[TextFile]:
    """Return the source and target columns of a tabular file, or [] if `name` is not tabular."""
    languages: Sequence[str | None] = None, None
    stated = re.fullmatch(f"({LANGUAGE}),({LANGUAGE}):(.+)", name)
    if stated:
        codes = (in_usual_case(each, reading.rules) for each in stated.group(1, 2))
        languages = [None if each in UNNAMED else each for each in codes]
        path = Path(stated[3]).expanduser()
        hint = tuple(filter(None, languages)) or hint
    else:
        file = TextFile.named(name)
        is_named_as_plain = file.language is not None or name.startswith(_LINES)
        may_be_tabular = alone or has_tabular_suffix(file.path)
        if is_named_as_plain or not may_be_tabular:
            return []
        path = file.path
    tabular = reading.table(path, reading.columns, hint, 2)
    if not stated and path.exists():
        if tabular.is_plain_text(if_it_can_be=not alone):
            return []
        languages = tabular.layout().languages
    return [TextFile(path, language, tabular, side) for side, language in enumerate(languages)]


def input_blocks(path: Path, language: str, reading: Reading) -> Iterator[list[str]]:
    """Return blocks of lines to translate. Lines from a pipe are yielded as they arrive."""
    if (reading.columns or reading.header) and not has_tabular_suffix(path):
        name = "--columns" if reading.columns else "--header"
        raise InputError(f"{name} is for a table or a .tmx file, which {path} is not.")
    file = TextFile(path, language).as_one_column(reading)
    if file.tabular:
        return (block.sides[0] for block in read_together([file], reading.encoding))
    return read_blocks(path, reading.encoding)


class Block(NamedTuple):
    """Consecutive lines of each side, not yet cleaned."""

    numbers: list[int]  # line numbers
    sides: list[list[str]]
    longest: int  # characters in the longest line or row
    chars: int  # characters in all rows, or in the longer line of each pair


def read_together(files: Sequence[TextFile], encoding: str) -> Iterator[Block]:
    """Yield blocks of aligned lines from one file, or from a source and its target."""
    for block in windows(_examples(files, encoding), lambda example: example[1], BLOCK):
        numbers, sizes, lines = zip(*block, strict=True)
        sides = [list(side) for side in zip(*lines, strict=True)]
        yield Block(list(numbers), sides, max(sizes), sum(sizes))


def _examples(files: Sequence[TextFile], encoding: str) -> Iterator[tuple[int, int, Sequence[str]]]:
    """Yield each example as (line number, size in characters, the text of each side)."""
    tabular = files[0].tabular
    if tabular:
        keys = [tabular.layout().keys[file.side] for file in files]
        for line, chars, cells in tabular.rows():
            if cells or len(keys) == 1:  # skip a blank row, unless reading a single column
                yield line, chars, [cell_of(cells, key) for key in keys]
        return
    lines = zip_longest(*(read_lines(file.path, encoding) for file in files))
    for number, example in enumerate(lines, start=1):
        if None in example:
            _require_only_blanks(files, number - 1, chain([example], lines))
            return
        yield number, max(map(len, example)), example


def _require_only_blanks(
    files: Sequence[TextFile], paired: int, rest: Iterator[tuple[str | None, ...]]
) -> None:
    """Raise `InputError` unless the longer side's extra lines are blank, which shifts nothing."""
    counts = [paired, paired]
    has_text = False
    for example in rest:
        for side, line in enumerate(example):
            if line is None:
                continue
            counts[side] += 1
            if line.strip():
                has_text = True
    if has_text:
        raise InputError(
            f"{files[0].path} has {counts[0]} lines but {files[1].path} has {counts[1]}. Each line "
            "must translate the same line of the other file: find the missing or extra one."
        )
